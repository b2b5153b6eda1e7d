"""Seeded tables and plans, and the check that both routes give what Spark itself collects."""

import datetime
import decimal
import math
import random
import sys

import numpy as np
from pyspark import cloudpickle
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.sql import Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

import spark_gpu_bind as sgb

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # executors cannot import the tests
WORDS = ["", "a", "naïve", "日本語", "x" * 12, "long " * 300]
SCALARS = {
    T.BooleanType(): lambda r: r.random() < 0.5,
    T.ByteType(): lambda r: r.randint(-128, 127),
    T.ShortType(): lambda r: r.randint(-(2**15), 2**15 - 1),
    T.IntegerType(): lambda r: r.randint(-(2**31), 2**31 - 1),
    T.LongType(): lambda r: r.randint(-(2**63), 2**63 - 1),
    T.FloatType(): lambda r: r.choice([r.randint(-99, 99) / 8, math.inf, -0.0]),
    T.DoubleType(): lambda r: r.choice([r.random(), -math.inf, 1e300]),
    T.DecimalType(10, 2): lambda r: decimal.Decimal(r.randint(-(10**9), 10**9)) / 100,
    T.DecimalType(30, 0): lambda r: decimal.Decimal(r.randint(-(10 ** r.randint(0, 27)), 10**20)),
    T.StringType(): lambda r: r.choice(WORDS),
    T.BinaryType(): lambda r: r.randbytes(r.choice([0, 4, 12, 900])),
    T.DateType(): lambda r: datetime.date(1900, 1, 1) + datetime.timedelta(r.randint(0, 99999)),
}
PLANS = {
    "filtered": lambda t: t.where("id % 7 != 3"),
    "joined": lambda t: t.join(t.select("id").where("id % 3 > 0").hint("merge"), "id"),
    "split": lambda t: t.where(F.rand(1) < 0.8).sample(True, 1.0, 1),
    "united": lambda t: t.union(t.withColumn("id", F.col("id") + 10**6)),
    "coalesced": lambda t: t.repartition(5, "id").coalesce(2),
    "top": lambda t: t.orderBy(F.desc("id")).limit(900),
    "windowed": lambda t: t.withColumn("id", F.max("id").over(Window.partitionBy(F.col("id") % 9))),
}


def random_type(chance, depth=0):
    pick = chance.random() if depth < 2 else 1
    if pick < 0.35:
        return T.ArrayType(random_type(chance, depth + 1))
    if pick < 0.45:
        return T.StructType([T.StructField(f, random_type(chance, depth + 1)) for f in "pq"])
    return VectorUDT() if pick < 0.55 and not depth else chance.choice(list(SCALARS))


def random_value(chance, kind, nulls):
    if chance.random() < nulls:
        return None
    if isinstance(kind, T.ArrayType):
        length = chance.choice([0, 1, 3, 3, 70 if kind.elementType in SCALARS else 2])
        return [random_value(chance, kind.elementType, nulls) for _ in range(length)]
    if isinstance(kind, T.StructType):
        return tuple(random_value(chance, field.dataType, nulls) for field in kind)
    if isinstance(kind, VectorUDT):
        return chance.choice([DenseVector([chance.random(), 2]), SparseVector(2, {1: 3.0})])
    return SCALARS[kind](chance)


def random_table(spark, seed, rows=1200, columns=12):
    chance = random.Random(seed)
    kinds = [(random_type(chance), chance.choice([0, 0.2, 0.2, 1])) for _ in range(columns)]
    schema = T.StructType().add("id", "long")
    for n, (kind, _) in enumerate(kinds):
        schema.add(f"v{n}", kind)
    data = [(n, *(random_value(chance, *kind) for kind in kinds)) for n in range(rows)]
    return spark.createDataFrame(spark.sparkContext.parallelize(data, 2), schema)


def plain(value):
    """The same Python value, whether it comes from Spark's collect or from Arrow."""
    if isinstance(value, DenseVector | SparseVector):
        return plain(VectorUDT().serialize(value))
    if isinstance(value, dict):
        return plain(list(value.values()))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value * 100)
    return bytes(value) if isinstance(value, bytearray) else value


def delivered(frame, workers=2, **options):
    def rows(ctx):
        return [repr(plain(row)) for batch in ctx.store.batches() for row in batch.to_pylist()]

    return sgb.run(rows, frame, workers, device="cpu", progress=False, **options)


def route_of(frame):
    plan = frame._jdf.queryExecution().executedPlan().toString()
    return "mapped" if "mapped_rows" in plan else "Arrow"


def seen_by_a_model(frame, columns, mapped):
    def describe(*batches):
        lists = [[v.tolist() if isinstance(v, np.ndarray) else v for v in b] for b in batches]
        return [repr(plain(row)) for row in zip(*lists, strict=True)]

    options = {"device": "cpu", "ragged": True, "direct_read": mapped}
    scored = frame.select(
        "id", sgb.predict_udf(lambda _: describe, "string", "numpy", **options)(*columns)
    )
    assert route_of(scored) == ("mapped" if mapped else "Arrow")
    return sorted(map(tuple, scored.collect()))


def assert_routes_agree(frame, model_columns):
    mapped, arrow = (delivered(frame, direct_read=choice) for choice in (True, False))
    assert sorted(mapped[0] + mapped[1]) == sorted(repr(plain(row)) for row in frame.collect())
    assert mapped == arrow
    assert mapped[0] and mapped[1]
    seen = seen_by_a_model(frame, model_columns, True)
    assert seen == seen_by_a_model(frame, model_columns, False)
    assert len(seen) == len(mapped[0] + mapped[1])
