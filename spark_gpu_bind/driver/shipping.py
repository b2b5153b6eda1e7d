"""Send this package to executors that do not have it. --py-files does not reach the daemon."""

import atexit
import functools
import importlib.util
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.processes import PACKAGE_ROOT

_PYTHONPATH = "spark.executorEnv.PYTHONPATH"


@functools.cache
def package_archive() -> Path:
    nvml = importlib.util.find_spec("pynvml")
    if nvml is None or nvml.origin is None or not Path(PACKAGE_ROOT).is_dir():
        raise SettingError("ship=True needs spark-gpu-bind and nvidia-ml-py installed by pip.")
    folder = tempfile.mkdtemp(prefix="spark-gpu-bind-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    archive = Path(folder, "spark_gpu_bind.zip")
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as target:
        target.write(nvml.origin, "pynvml.py")
        for source in sorted(Path(PACKAGE_ROOT, "spark_gpu_bind").rglob("*.py")):
            target.write(source, source.relative_to(PACKAGE_ROOT))
    return archive


def shipping_settings(conf: Mapping[str, str], in_process: bool) -> dict[str, str]:
    archive = package_archive()
    files = "spark.yarn.dist.files" if conf.get("spark.master") == "yarn" else "spark.files"
    # Spark puts files in an executor's working folder, and local[N] has none.
    location = str(archive) if in_process else archive.name
    return {
        files: _extended(conf.get(files, ""), ",", archive.as_uri()),
        _PYTHONPATH: _extended(conf.get(_PYTHONPATH, ""), ":", location),
    }


def _extended(items: str, separator: str, item: str) -> str:
    return separator.join(dict.fromkeys(filter(None, [*items.split(separator), item])))
