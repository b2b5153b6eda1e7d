"""Commented Spark settings for each platform. conf/ holds the same text with portable paths."""

import contextlib
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from spark_gpu_bind import settings
from spark_gpu_bind.cli import conf_sections as sections
from spark_gpu_bind.cli.doctor import reading
from spark_gpu_bind.devices.rapids_pool import SHARE_SETTING
from spark_gpu_bind.driver import jvm_libraries, rapids
from spark_gpu_bind.driver.jvm_masking import agent_option
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.jvm.launcher import JAR, LAUNCHER

Platform = Literal["standalone", "yarn", "kubernetes", "local"]
DeployMode = Literal["client", "cluster"]


@dataclass(frozen=True)
class Paths:
    """Where the settings look for this package.

    Attributes:
        python: The executors' Python.
        guarded_python: The driver's Python.
        discovery: The discovery script. YARN ships it if it is relative, or there is an archive.
        archive: A packed environment that holds `python`, or "" if the hosts have the package.
        launcher: The package's jvm/home folder on the cluster, if it is not where it is here.
    """

    python: str
    guarded_python: str
    discovery: str
    archive: str = ""
    launcher: str = ""


PORTABLE = Paths("python3", "spark-gpu-bind-python", "conf/discover-gpus.sh")
# Settings whose values are lists, and what separates their items.
_LISTS = {
    "spark.yarn.dist.files": ",",
    "spark.yarn.dist.archives": ",",
    "spark.plugins.defaultList": ",",
    "spark.driver.defaultJavaOptions": " ",
    "spark.driver.extraJavaOptions": " ",
    "spark.yarn.appMasterEnv.PATH": ":",
}


def render(
    platform: Platform,
    deploy_mode: DeployMode,
    gpus: int,
    paths: Paths,
    jvm: bool | None = None,
    guard_jvm: bool = True,
) -> str:
    """A Spark properties file, with `gpus` for each executor.

    `jvm` masks their JVMs too, and None leaves that to the driver's Python. `guard_jvm` then hides
    the GPUs from the driver's JVM.
    """
    client_only = platform == "local" or (platform == "standalone" and not jvm)
    if deploy_mode == "cluster" and client_only:
        raise SettingError(f"Spark runs Python on {platform} in client mode only. Use that.")
    if paths.archive and platform != "yarn":
        raise SettingError(f"--archive is for yarn. On {platform}, install the package instead.")
    parts = [
        sections.HEADING,
        sections.PACKED_PYTHON if paths.archive else sections.PLATFORMS_PYTHON,
        "" if platform == "local" else sections.AMOUNTS,
        sections.PLATFORMS[platform],
    ]
    if platform == "yarn":
        shipped = paths.archive or not os.path.isabs(paths.discovery)
        parts.append(sections.SHIPPED_DISCOVERY if shipped else sections.INSTALLED_DISCOVERY)
    if deploy_mode == "cluster":
        parts += [sections.CLUSTER_MODE[platform], sections.PACKED_DRIVER if paths.archive else ""]
    if jvm:
        parts += _jvm_sections(platform, paths, guard_jvm)
    elif jvm is False:
        parts.append(sections.UNMASKED_JVMS)
    jar = Path(paths.launcher, JAR.name) if paths.launcher and deploy_mode == "cluster" else JAR
    values = vars(paths) | {
        "launcher": paths.launcher or str(LAUNCHER),
        "agent": agent_option(jar, hide_gpus=guard_jvm and platform != "local"),
    }
    return "".join(parts).format(
        platform=platform,
        deploy_mode=deploy_mode,
        gpus=settings.count("--gpus", gpus),
        script=Path(paths.discovery).name,
        **{name: _escaped(value) for name, value in values.items()},
    )


def _jvm_sections(platform: Platform, paths: Paths, guard: bool) -> list[str]:
    if platform == "local":
        return [sections.LOCAL_JVM]
    return [
        sections.EXECUTOR_JVMS,
        sections.LAUNCHER if paths.launcher or platform == "kubernetes" else "",
        sections.DRIVER_JVM if guard else sections.DRIVER_PLUGIN,
        # Its cluster mode ignores the default options.
        sections.STANDALONE_DRIVER_JVM if platform == "standalone" else "",
    ]


def installed_command(name: str) -> str:
    """The path of the command `name` of this package, or `name` itself if it is not found."""
    beside = [Path(sysconfig.get_path("scripts"), name), Path(sys.argv[0]).parent / name]
    return next((str(p.absolute()) for p in beside if p.exists()), shutil.which(name) or name)


def main(
    platform: Platform,
    deploy_mode: DeployMode,
    gpus: int,
    jvm: bool | None = None,
    archive: str | None = None,
    with_defaults: str | None = None,
    rapids_share: str | None = None,
) -> int:
    """Print the settings with this installation's paths. main.py describes the arguments.

    An empty `with_defaults` means the file that Spark reads.
    """
    commands = map(installed_command, ("spark-gpu-bind-python", "spark-gpu-bind-discover"))
    paths = Paths(sys.executable, *commands)
    if archive is not None:
        paths = _packed(archive, paths.guarded_python if deploy_mode == "client" else None)
    session = _session(platform, gpus, with_defaults, rapids_share)
    jvm, reason = jvm_libraries.choice(session, jvm), ""
    if jvm is None and (reason := jvm_libraries.why_masked(session)):
        jvm = True
    text = render(platform, deploy_mode, gpus, paths, jvm, reason != jvm_libraries.ON_YARN)
    text += _rapids_section(session, rapids_share)
    if with_defaults is not None:
        text = _after_defaults(with_defaults or _site_file(), text)
    sys.stdout.buffer.write(text.encode())  # Spark reads UTF-8, whatever the locale
    return 0


def _session(
    platform: Platform, gpus: int, with_defaults: str | None, rapids_share: str | None
) -> dict[str, str]:
    """What a job's settings will be, as far as they decide about JVMs and spark-rapids."""
    site: dict[str, str] = {}
    if with_defaults is not None:
        site = reading.read(with_defaults or _site_file())
    else:
        with contextlib.suppress(SettingError):  # there need be none
            site = reading.read(_site_file())
    session = site | {"spark.master": platform, "spark.executor.resource.gpu.amount": str(gpus)}
    if rapids_share is not None:  # so it will be turned on, if the site has not
        if not rapids_share.strip():
            raise SettingError("--rapids-share is empty. Give a share, such as 0.5.")
        session |= {SHARE_SETTING: rapids_share.strip(), "spark.plugins": rapids.PLUGIN}
    return session


def _rapids_section(session: dict[str, str], share: str | None) -> str:
    # The file replaces the site's daemon and worker modules.
    rapids.refuse_python_support({k: v for k, v in session.items() if not k.endswith(".module")})
    if session["spark.master"] != "local":
        rapids.require_one_gpu(session, "gpu", masked=False)
    added = rapids.division(session) | ({SHARE_SETTING: share.strip()} if share else {})
    lines = "".join(f"{key} {value}\n" for key, value in added.items())
    return sections.RAPIDS + lines if added else ""


def _packed(archive: str, drivers_own: str | None) -> Paths:
    location = archive.strip().removesuffix("#environment")
    if not location.lower().endswith((".tar.gz", ".tgz", ".tar", ".zip")) or "," in location:
        raise SettingError(
            f"--archive is {archive!r}. Give one .tar.gz, .tgz, .tar or .zip file, with no #name."
        )
    libraries = f"environment/lib/python{sysconfig.get_python_version()}/site-packages"
    return Paths(
        python="./environment/bin/python",
        guarded_python=drivers_own or "./environment/bin/spark-gpu-bind-python",
        discovery=str(Path(__file__).absolute().with_name("discover-gpus.sh")),
        archive=location if ":/" in location else os.path.abspath(os.path.expanduser(location)),
        launcher=f"{libraries}/spark_gpu_bind/jvm/home",
    )


def _site_file() -> str:
    if folder := os.environ.get("SPARK_CONF_DIR"):
        return f"{folder}/spark-defaults.conf"
    if home := os.environ.get("SPARK_HOME"):
        return f"{home}/conf/spark-defaults.conf"
    raise SettingError(
        "Neither SPARK_CONF_DIR nor SPARK_HOME is set. Name your site's spark-defaults.conf: "
        "--with-defaults FILE."
    )


def _after_defaults(path: str, text: str) -> str:
    """The site's file and then `text`. Of two values for one setting, Spark takes the later."""
    site, ours = reading.read(path), reading.parse(text)
    differing = {key for key in ours if site.get(key) and site[key] != ours[key]}
    if replaced := sorted(differing - _LISTS.keys()):
        print(f"These replace the values in {path}: {', '.join(replaced)}", file=sys.stderr)
    if lists := sorted(differing & _LISTS.keys()):
        text += "\n# The lists that both of the above set, joined.\n"
    for key in lists:
        # A site's file may hold our item already.
        joined = site[key] if ours[key] in site[key] else ours[key] + _LISTS[key] + site[key]
        text += f"{key} {_escaped(joined)}\n"
    # The blank line ends a last line that has a backslash.
    return f"{Path(path).read_text('utf-8-sig', 'replace')}\n\n{text}"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
