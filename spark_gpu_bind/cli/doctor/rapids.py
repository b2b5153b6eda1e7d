"""The doctor's checks of a properties file that turns spark-rapids on."""

from collections.abc import Iterator

from spark_gpu_bind.cli.doctor.findings import OK, WARNING, Finding, in_file
from spark_gpu_bind.cli.doctor.reading import Conf
from spark_gpu_bind.devices.rapids_pool import SHARE_SETTING, RapidsPool
from spark_gpu_bind.driver import rapids
from spark_gpu_bind.driver.guard import HOOK, HOOK_SETTING
from spark_gpu_bind.driver.session_settings import is_in_process


def examine(conf: Conf, resource: str, exclusive: bool) -> Iterator[Finding]:
    """What its pool takes. Raises SettingError for settings that `configure` would refuse."""
    if not rapids.uses_gpus(conf):
        return
    if conf.get(HOOK_SETTING) == HOOK:
        rapids.refuse_python_support(conf)
    if not is_in_process(conf.get("spark.master", "")):
        rapids.require_one_gpu(conf, resource, masked=True)
    if rapids.is_divided(conf):
        yield in_file(OK, _in_words(rapids.pool_of(conf)))
    else:
        yield in_file(
            WARNING,
            "By this file alone, spark-rapids' pool takes all of each GPU's memory.",
            "Add the settings of `spark-gpu-bind conf PLATFORM --rapids-share "
            f"{rapids.asked_share(conf) or rapids.DEFAULT_SHARE:g}`.",
        )
    if exclusive and rapids.leaves_room(conf):
        yield in_file(
            WARNING,
            "spark-rapids keeps Python tasks off a GPU in exclusive-process mode, as here.",
            f"Use default mode or MPS. If Python needs no GPU, set {SHARE_SETTING} 1",
        )


def _in_words(pool: RapidsPool) -> str:
    if pool == RapidsPool():
        return "spark-rapids has no pool, and takes GPU memory without a limit as it needs it."
    if not pool.fraction:
        return f"spark-rapids' pool takes {pool.extra >> 20} MiB of each GPU."
    less = f", less {-pool.extra >> 20} MiB" if pool.extra < 0 else ""
    return f"spark-rapids' pool takes {pool.fraction:.0%} of each GPU's free memory{less}."
