"""The doctor's checks of a properties file for jobs that use GPUs from the JVM."""

import re
from collections.abc import Iterator

from spark_gpu_bind.cli.doctor.findings import ERROR, WARNING, Finding, in_file
from spark_gpu_bind.cli.doctor.reading import Conf, items, whole_number
from spark_gpu_bind.driver.jvm_masking import DRIVER_OPTIONS_SETTING, masks_jvms
from spark_gpu_bind.driver.session_settings import is_in_process
from spark_gpu_bind.jvm.launcher import JAR

_GPU_LIBRARY = re.compile(r"com\.nvidia\.spark|rapids-4-spark|xgboost4j(-spark)?-gpu")
_USE_CONF = "Add the settings of `spark-gpu-bind conf PLATFORM --jvm`."


def examine(conf: Conf, resource: str) -> Iterator[Finding]:
    """Findings about the masking of JVMs, and about libraries that need it."""
    if not masks_jvms(conf):
        libraries = items(conf, "spark.plugins", "spark.jars", "spark.jars.packages")
        if found := next(filter(None, map(_GPU_LIBRARY.search, libraries)), None):
            message = f"The JVMs are not masked, so threads of {found[0]} can open GPU 0."
            yield in_file(WARNING, message, _USE_CONF)
        return
    options = (
        conf.get(key, "") for key in (DRIVER_OPTIONS_SETTING, "spark.driver.extraJavaOptions")
    )
    if not any("-javaagent:" in text and JAR.name in text for text in options):
        yield in_file(ERROR, "The driver's JVM cannot load the plugin, nor hide GPUs.", _USE_CONF)
    key = f"spark.executor.resource.{resource}.amount"
    if (gpus := whole_number(conf, key)) > 1 and not is_in_process(conf.get("spark.master", "")):
        yield in_file(
            WARNING,
            f"Each executor's JVM sees its {gpus} GPUs, and a thread that sets no device uses the "
            "first, whichever its task was given.",
            f"For JVM libraries, set {key} 1, and run an executor for each GPU.",
        )
