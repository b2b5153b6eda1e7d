"""A gang under dynamic allocation, where jvm/parts/allocation/ gets its executors and runs it."""

import contextlib
import uuid

from pyspark.sql import DataFrame, Row, SparkSession

from spark_gpu_bind.driver import preflight
from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.jvm.java_parts import CATALOG


class Allocation:
    """The executors of one launch."""

    def __init__(
        self, cluster: preflight.Cluster, workers: int, whole_gpus: bool, wait: float
    ) -> None:
        self._spark: SparkSession = cluster.spark
        cpus = cluster.whole_gpu_cpus(whole_gpus)
        if cause := java_parts.obstacle(self._spark, java_parts.Part.ALLOCATION):
            raise PreflightError(
                "Under dynamic allocation, ranks get their executors through this package's Java, "
                f"which this session cannot load ({cause}). Set "
                "spark.dynamicAllocation.enabled=false and a number of executors."
            )
        self._name, self._workers = f"spark_gpu_bind_{uuid.uuid4().hex}", workers
        wait = max(wait, preflight.FIRST_EXECUTOR_SECONDS)  # each one has yet to be started
        self._request = f"{workers}, double('{wait}'), '{cluster.resource}', {cpus}"

    def collect(self, stage: DataFrame) -> list[Row]:
        """Ask for the executors, run the barrier stage once they are there, and let them go."""
        ranks = ", ".join(f"({rank})" for rank in range(self._workers))
        result = f"{CATALOG}.`Allocation$Result`('{self._name}', col1, {self._request})"
        stage.createTempView(self._name)
        try:
            return self._spark.sql(f"select col1, {result} from values {ranks}").collect()
        finally:
            with contextlib.suppress(Exception):  # the session may be gone
                self._spark.catalog.dropTempView(self._name)

    def release_row_holders(self) -> None:
        """Once the ranks have their rows, the executors that only made those may go."""
        self._call("Loaded")

    def end(self) -> None:
        """Stop any wait for executors, which is no job that could be cancelled."""
        self._call("End")

    def _call(self, function: str) -> None:
        with contextlib.suppress(Exception):  # the session may be gone
            call = f"{CATALOG}.`Allocation${function}`('{self._name}')"
            self._spark.sql(f"select {call} from values (0)").collect()
