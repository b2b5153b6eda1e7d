"""The doctor's checks of a properties file for jobs that use GPUs from the JVM."""

from collections.abc import Iterator

from spark_gpu_bind.cli.doctor.findings import ERROR, WARNING, Finding, in_file
from spark_gpu_bind.cli.doctor.reading import Conf, whole_number
from spark_gpu_bind.driver.jvm_libraries import ON_YARN, choice, why_masked
from spark_gpu_bind.driver.jvm_masking import DRIVER_OPTIONS_SETTING, masks_jvms
from spark_gpu_bind.driver.session_settings import is_in_process
from spark_gpu_bind.jvm.launcher import JAR

_USE_CONF = "Add the settings of `spark-gpu-bind conf PLATFORM --jvm`."


def examine(conf: Conf, resource: str) -> Iterator[Finding]:
    """Findings about the masking of JVMs, and about libraries that need it."""
    if not masks_jvms(conf):
        # The guarded Python masks them, but no job in Scala, and none that has said not to.
        wrapped = conf.get("spark.pyspark.driver.python", "").endswith("spark-gpu-bind-python")
        reason, left_open = why_masked(conf), choice(conf, None) is not False
        if reason and not (reason == ON_YARN and wrapped and left_open):
            yield in_file(WARNING, f"The JVMs are not masked, so {reason}.", _USE_CONF)
        return
    options = [
        conf.get(key, "") for key in (DRIVER_OPTIONS_SETTING, "spark.driver.extraJavaOptions")
    ]
    if not any("-javaagent:" in text and JAR.name in text for text in options):
        yield in_file(ERROR, "The driver's JVM cannot load the plugin, nor hide GPUs.", _USE_CONF)
    key = f"spark.executor.resource.{resource}.amount"
    hides = not any(f"{JAR.name}=classes-only" in text for text in options)  # for a JVM library
    if (
        hides
        and (gpus := whole_number(conf, key)) > 1
        and not is_in_process(conf.get("spark.master", ""))
    ):
        yield in_file(
            WARNING,
            f"Each executor's JVM sees its {gpus} GPUs, and a thread that sets no device uses the "
            "first, whichever its task was given.",
            f"For JVM libraries, set {key} 1, and run an executor for each GPU.",
        )
