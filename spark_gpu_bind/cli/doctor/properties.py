"""The doctor's checks of a Spark properties file, for settings that hang or waste GPUs."""

import re
import unicodedata
from collections.abc import Iterator

from spark_gpu_bind.cli.doctor import jvm, rapids, scheduling
from spark_gpu_bind.cli.doctor.findings import ERROR, OK, WARNING, Finding, in_file
from spark_gpu_bind.cli.doctor.reading import Conf, MalformedFileError, flag, parse, read
from spark_gpu_bind.driver.configure import WORKER, WORKER_SETTING
from spark_gpu_bind.driver.guard import HOOK, HOOK_SETTING
from spark_gpu_bind.driver.session_settings import executor_settings
from spark_gpu_bind.errors import SettingError, did_you_mean

__all__ = ["examine", "examine_file", "parse", "read"]
# Their values name a module, a class, a master or a program, so every character counts.
_EXACT_KEYS = re.compile(
    r"spark\.(master|submit\.deployMode|plugins.*|gpuBind\..*|pyspark\.(driver\.)?python"
    r"|python\.\w+\.module|\w+\.resource\.\w+\.(discoveryScript|vendor))"
)


def examine_file(path: str, exclusive: bool = False) -> list[Finding]:
    """The findings about a file. Raises SettingError if it cannot be opened as text."""
    try:
        return examine(read(path), exclusive)
    except MalformedFileError as error:
        return [in_file(ERROR, str(error), "Double each backslash, or use forward slashes.")]


def examine(conf: Conf, exclusive: bool = False) -> list[Finding]:
    """The findings about a file's settings; a single "ok" where there are none.

    `exclusive` says that a GPU of this host admits only one process.
    """
    findings = [*_invisible_characters(conf)]
    try:
        resource = executor_settings(conf).resource_in_conf(conf)
        for check in (
            _spelling(conf, resource),
            _binding(conf),
            scheduling.examine(conf, resource),
            jvm.examine(conf, resource),
            rapids.examine(conf, resource, exclusive),
        ):
            findings += check
    except SettingError as error:
        findings.append(in_file(ERROR, str(error), "Correct the setting."))
    return findings or [in_file(OK, "Nothing in the file would hang or waste GPUs.")]


def _is_invisible(character: str) -> bool:
    return character != " " and unicodedata.category(character) in ("Cc", "Cf", "Zs", "Zl", "Zp")


def _invisible_characters(conf: Conf) -> Iterator[Finding]:
    retype = "Type the line again with plain spaces, and double each backslash."
    for key, value in conf.items():
        visible = "".join(character for character in key if not _is_invisible(character))
        if not (visible or value).startswith("spark."):
            continue  # such as a comment after a byte order mark, which Spark skips
        if visible != key:
            remedy = "Save the file without a byte order mark." if key[0] == "\ufeff" else retype
            yield in_file(ERROR, f"Spark ignores {key if visible else value!r}.", remedy)
        elif any(map(_is_invisible, value[:1] + value[-1:])) or re.search(r"\w:[\t\n\r\f]", value):
            # Other values may be secrets.
            if _EXACT_KEYS.fullmatch(key):
                yield in_file(ERROR, f"Spark reads {key} as {value!r}.", retype)
            else:
                yield in_file(WARNING, f"The value of {key} has an invisible character.", retype)


def _spelling(conf: Conf, resource: str) -> Iterator[Finding]:
    known = [HOOK_SETTING] + [
        f"spark.{owner}.resource.{resource}.{part}"
        for owner in ("task", "executor", "worker", "driver")
        for part in ("amount", "discoveryScript", "vendor")
    ]
    for key in conf:
        if key in known or any(map(_is_invisible, key)) or key.startswith("spark.yarn."):
            continue  # YARN has requests of its own
        word = key.lower()
        if word == HOOK_SETTING or (f".{resource.lower()}." in word and ".resource" in word):
            hint = did_you_mean(key, known).strip() or "Correct or remove it."
            yield in_file(ERROR, f"Spark ignores {key!r}.", hint)


def _binding(conf: Conf) -> Iterator[Finding]:
    daemon = flag(conf, "spark.python.use.daemon", True)
    key, module = (HOOK_SETTING, HOOK) if daemon else (WORKER_SETTING, WORKER)
    if conf.get(key) != module:
        yield in_file(ERROR, "The hook is off: tasks drift to GPU 0.", f"Set {key} {module}")
    if not conf.get("spark.pyspark.driver.python", "").endswith("spark-gpu-bind-python"):
        remedy = "Set spark.pyspark.driver.python spark-gpu-bind-python, or call guard_driver()."
        yield in_file(WARNING, "The driver is not guarded.", remedy)
    if conf.get("spark.pyspark.python", "").endswith("spark-gpu-bind-python"):
        remedy = "Use it for spark.pyspark.driver.python only."
        yield in_file(WARNING, "The driver's wrapper is the executors' Python.", remedy)
    if not (flag(conf, "spark.python.worker.reuse", True) and daemon):
        remedy = "Turn the daemon and worker reuse on; the hook makes reuse safe."
        yield in_file(WARNING, "Every task pays for a new CUDA context.", remedy)
