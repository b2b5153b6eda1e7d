"""A task of the head start. It imports little, so that the resident starts at once."""

import importlib

from pyspark import TaskContext

from spark_gpu_bind import logs
from spark_gpu_bind.executor.early_imports import Import
from spark_gpu_bind.executor.folder import executor_folder
from spark_gpu_bind.executor.pool.worker import gpus_from_hook
from spark_gpu_bind.executor.resident import Resident
from spark_gpu_bind.executor.task_gpus import TaskGpus

SERVER = "spark_gpu_bind.inference.shared.server:serve"
_OF_A_WORKER = ("pandas", "spark_gpu_bind.inference.column_function")
log = logs.logger(__name__)


def start_resident(imports: tuple[Import, ...], on_gpu: bool) -> None:
    try:
        if task := TaskContext.get():
            executor_folder().note_own_stage(task.stageId())
        given = gpus_from_hook() if on_gpu else TaskGpus()
        if given and (given.gpus or not on_gpu):
            Resident(given.gpus, given.addresses, SERVER, imports).start_early()
            for module in _OF_A_WORKER:
                importlib.import_module(module)
    except Exception:
        log.debug("The head start fails. A scoring task will tell why.", exc_info=True)
