"""A Scorer as a Spark column function, on every Spark version."""

import functools
import pickle
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructType

from spark_gpu_bind.data.sources import lanes
from spark_gpu_bind.driver.preflight import Cluster
from spark_gpu_bind.executor.protocol.command import SHARED_MARK
from spark_gpu_bind.inference import pandas_bridge
from spark_gpu_bind.inference.pipeline import Model, Scorer, Staged, score
from spark_gpu_bind.jvm import rows_loader

# jvm/rows/Planner.java knows a scorer by these names, near the start of its pickle.
_MARK, _MAPPED_MARK = "spark_gpu_bind_scorer", "spark_gpu_bind_scorer_mapped"
_MOST_INLINE_BYTES = 512 << 10  # from 1 MiB, Spark would broadcast the whole pickle, mark and all
Stream = Callable[[Iterator[list[pa.Array]]], Iterator[pa.Array]]


def column_function(
    spark: SparkSession,
    scorer: Scorer[Model, Staged],
    returns: DataType,
    title: str,
    on_gpu: bool,
    mapped: bool,
    shared: Callable[..., Iterator[pa.Array]] | None = None,
) -> Callable[..., Column]:
    """One of Spark's own UDFs, for any number of columns.

    `mapped` asks for the mapped route. `shared` stands in for `score`, and calls a shared model.
    """
    import pandas as pd

    cluster, native = Cluster(spark), hasattr(F, "arrow_udf")  # from Spark 4.1
    if on_gpu:
        cluster.require_task_gpus()
    rows_loader.load(spark, warn=mapped)  # on either route, it has each row scored only once
    stream: Any = functools.partial(shared or score, scorer, on_gpu, cluster.in_process)
    if not cluster.connect:
        stream = _BroadcastIfLarge(stream, spark)
    sent = returns if native else pandas_bridge.without_vectors(returns)

    def evaluate(inputs: Iterator[Any]) -> Iterator[Any]:
        given = (item if isinstance(item, tuple) else (item,) for item in inputs)
        if native:
            yield from stream(lanes.with_rows(given))
            return
        from spark_gpu_bind.inference.pandas_results import to_pandas  # pandas is slow to import

        rows = lanes.with_rows([*map(pandas_bridge.from_pandas, each)] for each in given)
        for result in stream([*map(pandas_bridge.as_pandas_would, each)] for each in rows):
            yield to_pandas(result)

    aliases: Any = typing  # Spark 3.5 recognises only the typing module's
    taken = pa.Array if native else pd.Series
    made = pd.DataFrame if isinstance(sent, StructType) and not native else taken
    evaluate.__annotations__ = {
        "inputs": aliases.Iterator[aliases.Tuple[taken, ...]],
        "return": aliases.Iterator[made],
    }
    evaluate.__name__ = title
    mark = (_MAPPED_MARK if mapped else _MARK) + (SHARED_MARK if shared else "")
    evaluate.__code__ = evaluate.__code__.replace(co_name=mark)
    udf: Callable[..., Column] = getattr(F, "arrow_udf" if native else "pandas_udf")(evaluate, sent)
    if sent == returns:
        return udf
    return lambda *columns: pandas_bridge.with_vectors(udf(*columns), returns).alias(title)


@dataclass(frozen=True)
class _BroadcastIfLarge:
    """Is unpickled as the stream itself."""

    stream: Stream
    spark: SparkSession

    def __reduce__(self) -> tuple[Callable[..., Stream], tuple[object]]:
        pickled = cloudpickle.dumps(self.stream)  # type: ignore[no-untyped-call]
        if len(pickled) <= _MOST_INLINE_BYTES:
            return pickle.loads, (pickled,)
        return _from_broadcast, (self.spark.sparkContext.broadcast(pickled),)


def _from_broadcast(pickled: Any) -> Stream:
    return typing.cast(Stream, pickle.loads(pickled.value))
