"""A Scorer as a Spark column function, on every Spark version."""

import functools
import hashlib
import pickle
import re
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import Broadcast, cloudpickle
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructType

from spark_gpu_bind import logs
from spark_gpu_bind.data.sources import lanes
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.executor.early_imports import Import
from spark_gpu_bind.inference import vectors
from spark_gpu_bind.inference.contracts import Scorer
from spark_gpu_bind.inference.counters import Counters
from spark_gpu_bind.inference.first_imports import imports_of
from spark_gpu_bind.inference.loop import Loop
from spark_gpu_bind.inference.model import LocalRunner
from spark_gpu_bind.inference.shared.client import shared_runner
from spark_gpu_bind.jvm import java_parts
from spark_gpu_bind.jvm.java_parts import Part
from spark_gpu_bind.spark import pandas_bypass, result_stream

# jvm/parts/common/Mark.java knows a scorer by this text, and writes the route that follows it.
_MARK, _UNPLANNED, _ARROW = "spark_gpu_bind_scorer:", "?", "A"
_MAPPED_ROUTES = {"M": lanes.with_rows, "C": lanes.with_columns}
_NODE_LENGTH, _NAME_LENGTH = 36, 64  # the mark ends with these two
_MOST_INLINE_BYTES = 512 << 10  # from 1 MiB, Spark would broadcast the whole pickle, mark and all
_NATIVE = hasattr(F, "arrow_udf")  # from Spark 4.1
_WITHOUT_RULES = (
    "Scorers are nondeterministic UDFs, which Spark may run again for a sort or a union"
)
_WITHOUT_MERGING = "Each task scores one partition, so a model runs dry at the end of each"
_WITHOUT_COUNTING = "Scorers count nothing"
log = logs.logger(__name__)


def plain_name(text: str) -> str:
    """Spark's SQL page would take other characters for HTML."""
    return re.sub(r"[^A-Za-z0-9_./-]", "_", text)[-_NAME_LENGTH:]


def column_function(
    spark: SparkSession,
    scorer: Scorer,
    identity: str,
    returns: DataType,
    title: str,
    name: str,
    on_gpu: bool,
    mapped: bool,
    shared: bool = False,
    task_rows: int = 0,
) -> Callable[..., Column]:
    """One of Spark's own UDFs, for any number of columns. `mapped` asks for the mapped route.

    Calls with one `identity` on the same rows are one call. A task takes several partitions while
    they have no more than `task_rows` together. The counts go by the `name`.
    """
    import pandas as pd

    cluster = Cluster(spark)
    if on_gpu:
        cluster.require_task_gpus()
    once = java_parts.load_rules(spark, Part.ONCE, _WITHOUT_RULES)
    mapped = mapped and java_parts.load_route(spark, Part.LANES)
    mark = f"{_MARK}{_UNPLANNED if once else _ARROW}{mapped:d}{shared:d}"
    mark += hashlib.sha256(identity.encode()).hexdigest()[:32]
    if task_rows and not (once and java_parts.load_rules(spark, Part.MERGING, _WITHOUT_MERGING)):
        task_rows = 0
    java_parts.load_rules(spark, Part.COUNTING, _WITHOUT_COUNTING)
    mark += f"{task_rows:08x}{'':{_NODE_LENGTH}}{plain_name(name):{_NAME_LENGTH}}"
    job = _Job(scorer, on_gpu, cluster.in_process, shared, imports_of(scorer) if shared else ())
    sent: Any = _Marked(mark if once or mapped else _ARROW, job, None if cluster.connect else spark)

    def evaluate(inputs: Iterator[object]) -> Iterator[object]:
        yield from sent(inputs)

    aliases: Any = typing  # Spark 3.5 recognises only the typing module's
    kind = returns if _NATIVE else vectors.without_vectors(returns)
    taken = pa.Array if _NATIVE else pd.Series
    made = pd.DataFrame if isinstance(kind, StructType) and not _NATIVE else taken
    evaluate.__annotations__ = {
        "inputs": aliases.Iterator[aliases.Tuple[taken, ...]],
        "return": aliases.Iterator[made],
    }
    evaluate.__name__ = title
    udf = getattr(F, "arrow_udf" if _NATIVE else "pandas_udf")(evaluate, kind)
    function: Callable[..., Column] = udf if once else udf.asNondeterministic()
    if kind == returns:
        return function
    return lambda *columns: vectors.with_vectors(function(*columns), returns).alias(title)


@dataclass
class _Job:
    scorer: Scorer
    on_gpu: bool
    may_lease: bool
    shared: bool
    imports: tuple[Import, ...]  # with which a shared model begins
    route: str = _UNPLANNED
    node: str = ""  # of the plan, if that takes the counts

    def __call__(self, inputs: Iterator[object]) -> Iterator[object]:
        if self.route == _UNPLANNED:
            raise SettingError(
                "This scorer's column was made for another Spark session, so this one might score "
                "a row twice. Use with_column or register, or make the column with this one active."
            )
        mapped = _MAPPED_ROUTES.get(self.route)
        log.debug("The task's rows take the %s route.", "mapped" if mapped else "Arrow")
        rows = (list(each) if isinstance(each, tuple) else [each] for each in inputs)
        source = rows if _NATIVE else pandas_bypass.from_spark(inputs)
        start = (
            functools.partial(shared_runner, imports=self.imports) if self.shared else LocalRunner
        )
        runner = start(self.scorer, self.on_gpu, self.may_lease)
        loop = Loop(self.scorer, runner, Counters.of_this_task(self.node))
        for results in loop.score(mapped(source) if mapped else source):
            yield results if _NATIVE else pandas_bypass.to_spark(results)


@dataclass(frozen=True)
class _Marked:
    """Is unpickled as the job itself."""

    mark: str
    job: _Job
    spark: SparkSession | None  # if it has broadcasts

    def __reduce__(self) -> tuple[object, ...]:
        pickled = cloudpickle.dumps(self.job)  # type: ignore[no-untyped-call]
        if self.spark and len(pickled) > _MOST_INLINE_BYTES:
            pickled = self.spark.sparkContext.broadcast(pickled)
        return _received, (self.mark, pickled)


def _received(mark: str, pickled: "bytes | Broadcast[bytes]") -> _Job:
    job: _Job = pickle.loads(pickled if isinstance(pickled, bytes) else pickled.value)
    job.route = mark.removeprefix(_MARK)[0]
    job.node = mark[-_NODE_LENGTH - _NAME_LENGTH : -_NAME_LENGTH].strip()
    result_stream.flush_each_batch()
    return job
