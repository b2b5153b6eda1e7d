"""Bind every PySpark task to the GPU that Spark assigned it, and keep the driver off all GPUs.

    import spark_gpu_bind as sgb
    spark = sgb.configure(SparkSession.builder).getOrCreate()

On the driver, `configure` turns on the executor hook and `guard_driver`, and `audit` checks the
result. In a task, `assignment` tells the GPU and `cached` keeps a model on it; `on_gpu` binds a
task where the hook cannot be set. `predict_udf` scores a column, `Images` decodes files for it,
`llm_udf` scores with a language model, and `scoring_counts` tells what they did. `write_resumable`
lets such a job be killed and go on. `run` trains on several GPUs. Outside Spark, `bind_process`
binds a program.

`spark_gpu_bind.xgboost` has estimators, `spark_gpu_bind.testing` simulates GPUs, and
`spark_gpu_bind.errors` has the errors, which all derive from `GpuBindError`.
"""

from typing import TYPE_CHECKING

from spark_gpu_bind.facade import lazy_attributes

if TYPE_CHECKING:
    from spark_gpu_bind.auditing.counts import ScoringCounts, scoring_counts
    from spark_gpu_bind.auditing.job import audit
    from spark_gpu_bind.auditing.report import AuditReport
    from spark_gpu_bind.binding.assignment import Assignment, Device, assignment
    from spark_gpu_bind.binding.cache import cached
    from spark_gpu_bind.binding.launcher import bind_process
    from spark_gpu_bind.data.images.spec import Images
    from spark_gpu_bind.driver.configure import configure
    from spark_gpu_bind.driver.guard import guard_driver
    from spark_gpu_bind.errors import GpuBindError
    from spark_gpu_bind.executor.decorator import on_gpu
    from spark_gpu_bind.gang.driver.checkpoints import load_checkpoint
    from spark_gpu_bind.gang.driver.function import run
    from spark_gpu_bind.gang.driver.script import run_script
    from spark_gpu_bind.gang.network import Network
    from spark_gpu_bind.gang.rank.context import RankContext
    from spark_gpu_bind.inference.predict import PredictUdf, predict_udf
    from spark_gpu_bind.llm.udf import llm_udf
    from spark_gpu_bind.writing.resumable import WriteSummary, write_resumable

__version__ = "0.2.0"
__all__ = [
    "Assignment",
    "AuditReport",
    "Device",
    "GpuBindError",
    "Images",
    "Network",
    "PredictUdf",
    "RankContext",
    "ScoringCounts",
    "WriteSummary",
    "assignment",
    "audit",
    "bind_process",
    "cached",
    "configure",
    "guard_driver",
    "llm_udf",
    "load_checkpoint",
    "on_gpu",
    "predict_udf",
    "run",
    "run_script",
    "scoring_counts",
    "write_resumable",
]

__getattr__, __dir__ = lazy_attributes(
    globals(),
    {
        "binding.assignment": ("Assignment", "Device", "assignment"),
        "binding.cache": ("cached",),
        "binding.launcher": ("bind_process",),
        "data.images.spec": ("Images",),
        "gang.rank.context": ("RankContext",),
        "gang.driver.checkpoints": ("load_checkpoint",),
        "gang.driver.function": ("run",),
        "gang.driver.script": ("run_script",),
        "gang.network": ("Network",),
        "inference.predict": ("PredictUdf", "predict_udf"),
        "llm.udf": ("llm_udf",),
        "writing.resumable": ("WriteSummary", "write_resumable"),
        "auditing.counts": ("ScoringCounts", "scoring_counts"),
        "auditing.job": ("audit",),
        "auditing.report": ("AuditReport",),
        "driver.configure": ("configure",),
        "driver.guard": ("guard_driver",),
        "errors": ("GpuBindError",),
        "executor.decorator": ("on_gpu",),
    },
)
