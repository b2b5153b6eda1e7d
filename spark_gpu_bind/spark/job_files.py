"""What Spark gives a worker so that the job's functions unpickle and run, for another process."""

import importlib
import sys
from typing import NamedTuple

from pyspark import SparkFiles

from spark_gpu_bind.spark import worker_internals


class JobFiles(NamedTuple):
    import_path: list[str]
    folder: str | None  # that of SparkFiles.get
    broadcasts: dict[int, str]

    @classmethod
    def of_this_worker(cls) -> "JobFiles":
        return cls(list(sys.path), SparkFiles._root_directory, worker_internals.broadcast_paths())

    def adopt(self) -> None:
        is_new = not set(self.import_path) <= set(sys.path)
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        if is_new:  # only then, since it reads every archive on the path again
            importlib.invalidate_caches()
        SparkFiles._root_directory, SparkFiles._is_running_on_worker = self.folder, True
        worker_internals.adopt_broadcasts(self.broadcasts)
