"""Send this package to executors that do not have it. --py-files does not reach the daemon."""

import atexit
import functools
import importlib.resources
import importlib.util
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path

from spark_gpu_bind import logs
from spark_gpu_bind.errors import SettingError

log = logs.logger(__name__)
_FILES, _PYTHONPATH = "spark.files", "spark.executorEnv.PYTHONPATH"


@functools.cache
def package_archive() -> Path:
    """Zip this package and NVML's binding, once for each process.

    The driver's own copy may be a zip file too, as it is under --py-files.

    Returns:
        The archive, which is deleted when this process exits.

    Raises:
        SettingError: The driver has no nvidia-ml-py.
    """
    nvml = importlib.util.find_spec("pynvml")
    if nvml is None or not hasattr(nvml.loader, "get_data"):
        raise SettingError("ship=True sends nvidia-ml-py too. Install it for the driver's Python.")
    folder = tempfile.mkdtemp(prefix="spark-gpu-bind-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    archive = Path(folder, "spark_gpu_bind.zip")
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as target:
        target.writestr("pynvml.py", nvml.loader.get_data(nvml.origin))  # type: ignore[union-attr]
        for name, data in _contents(importlib.resources.files("spark_gpu_bind"), "spark_gpu_bind"):
            target.writestr(name, data)
            mode = 0o755 if data.startswith(b"#!") else 0o644
            target.getinfo(name).external_attr = (stat.S_IFREG | mode) << 16
    return archive


def shipping_settings(conf: Mapping[str, str], in_process: bool) -> dict[str, str]:
    """The settings that put the archive on the path of each executor's Python.

    Args:
        conf: The session's settings so far. Their files and their path are kept.
        in_process: Whether the master is local[N].

    Returns:
        New values for spark.files and spark.executorEnv.PYTHONPATH.

    Raises:
        SettingError: The driver has no nvidia-ml-py.
    """
    archive = package_archive()
    # Spark puts files in an executor's working folder, and local[N] has none.
    location = str(archive) if in_process else archive.name
    log.debug("Shipping %s, which workers import as %s", archive, location)
    # Not spark.yarn.dist.files: in cluster mode, YARN has read that before the driver starts.
    return {
        _FILES: extended(conf.get(_FILES, ""), ",", archive.as_uri()),
        _PYTHONPATH: extended(conf.get(_PYTHONPATH, ""), ":", location),
    }


def _contents(entry: Traversable, name: str) -> Iterator[tuple[str, bytes]]:
    if entry.is_file():
        yield name, entry.read_bytes()
    elif entry.name != "__pycache__":
        for child in entry.iterdir():
            yield from _contents(child, f"{name}/{child.name}")


def extended(items: str, separator: str, item: str) -> str:
    return separator.join(dict.fromkeys(filter(None, [*items.split(separator), item])))
