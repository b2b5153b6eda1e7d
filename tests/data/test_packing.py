"""Arrays that are packed at the scan must be the arrays that Spark itself makes."""

import math
import random

import pytest
from generated import SCALARS, delivered, plain
from harness import setting_of
from pyspark.sql import functions as F
from pyspark.sql import types as T

import spark_gpu_bind as sgb
from spark_gpu_bind.testing import simulated_cluster

NUMBERS = [kind for kind in SCALARS if isinstance(kind, T.NumericType)]
ROWS, WIDTH = 700, 71  # more than one word of null bits, and an odd number of floats
COLUMNS = [f"v{n}" for n in range(WIDTH)]


@pytest.fixture(scope="module")
def spark():
    conf = {f"spark.sql.{kind}.columnarReaderBatchSize": 250 for kind in ("parquet", "orc")}
    with simulated_cluster(2, conf=conf) as cluster:
        yield cluster.spark


@pytest.fixture(scope="module")
def folder(spark, tmp_path_factory):
    chance, folder = random.Random(0), tmp_path_factory.mktemp("tables")
    kinds = [(chance.choice(NUMBERS), chance.choice([0, 0, 0.2, 1])) for _ in COLUMNS]
    fields = [T.StructField(name, kind) for name, (kind, _) in zip(COLUMNS, kinds, strict=True)]
    schema = T.StructType([T.StructField("id", T.LongType()), *fields])

    def value(kind, nulls):
        odd = kind in (T.FloatType(), T.DoubleType()) and chance.random() < 0.1
        return None if chance.random() < nulls else math.nan if odd else SCALARS[kind](chance)

    rows = [(n, *(value(*kind) for kind in kinds)) for n in range(ROWS)]
    table = spark.createDataFrame(rows, schema).coalesce(1).selectExpr("*", "int(id % 2) part")
    for kind in ("parquet", "orc"):
        table.write.partitionBy("part").format(kind).save(str(folder / kind))
    return folder


def lookup(spark):
    """Gives a row no match, one or three, some of them null."""
    rows = "(0, 1f), (1, null), (1, 2f), (1, null), (2, 3f)"
    return spark.sql(f"select * from values {rows} t(key, v3)")


def joined(table, how, hint="broadcast"):
    keyed = table.drop("v3").withColumn("key", F.col("id") % 4)
    return keyed.join(lookup(table.sparkSession).hint(hint), "key", how)


PLANS = {
    "plain": lambda t: t,
    "joined": lambda t: joined(t, "left").withColumn("v66", F.expr("nullif(id % 3, 1) + v3")),
    "filtered": lambda t: t.where("id % 97 = 3 or id > 600 or v5 > 0 and id < 99"),
    "joined from the right": lambda t: F.broadcast(lookup(t.sparkSession)).join(
        t.drop("v3"), F.expr("key = id % 4 and not v4 <=> 7")
    ),
    "by a partition": lambda t: t.withColumn("v0", F.col("part")).where("part = 1"),
    "random": lambda t: t.withColumn("v1", F.rand(1)).where(F.rand(2) < 0.5),
    "with its origin": lambda t: t.withColumn(
        "v7", F.expr("crc32(input_file_name()) + _metadata.file_size")
    ),
    "by a subquery": lambda t: t.where("id > (select max(id) from range(300))"),
}


def with_array(frame, columns=COLUMNS):
    floats = ", ".join(f"float({name})" for name in columns)
    return frame.selectExpr("id", "v7", f"array({floats}) x")


def bits(values):
    return repr([None if value is None else float(value).hex() for value in values])


def scored(frame):
    def model(rows):
        return [bits(row) for row in rows.tolist()]

    score = sgb.predict_udf(lambda _: model, "string", "numpy", device="cpu")
    return frame.select("id", "v7", score("x"))


def plan_of(frame):
    return frame._jdf.queryExecution().executedPlan().toString()


def assert_a_model_sees_sparks_arrays(frame, packed=True):
    """A model gets NaN for a null."""
    wanted = [
        repr((id, other, bits(math.nan if value is None else value for value in x)))
        for id, other, x in frame.collect()
    ]
    query = scored(frame)
    assert sorted(repr(tuple(row)) for row in query.collect()) == sorted(wanted) != []
    assert ("PackColumns" in plan_of(query)) == packed


@pytest.mark.parametrize(
    "plan",
    [pytest.param(name, marks=[pytest.mark.versions] * (name == "joined")) for name in PLANS],
)
def test_a_scorer_gets_sparks_arrays(spark, folder, plan):
    assert_a_model_sees_sparks_arrays(
        with_array(PLANS[plan](spark.read.parquet(str(folder / "parquet"))))
    )


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.versions)])
def test_ranks_get_sparks_arrays_with_their_nulls(spark, folder, workers):
    frame = with_array(PLANS["joined"](spark.read.parquet(str(folder / "parquet"))))
    store = spark._jsparkSession.sharedState().statusStore()
    before = store.executionsCount()
    got = delivered(frame, workers, balance=False)
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    queries = store.executionsList(before, 99)
    plans = [queries.apply(n).physicalPlanDescription() for n in range(queries.size())]
    wanted = sorted(repr(plain(row)) for row in frame.collect())
    assert sorted(row for own in got for row in own) == wanted
    assert any("PackColumns" in plan for plan in plans)


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(("spark.sql.sources.useV1SourceList", ""), marks=pytest.mark.versions),
        ("spark.sql.adaptive.enabled", "false"),
        ("spark.sql.codegen.maxFields", "3"),
        ("spark.sql.codegen.factoryMode", "NO_CODEGEN"),
        ("spark.sql.columnVector.offheap.enabled", "true"),
    ],
    ids=lambda setting: setting[0],
)
def test_it_holds_for_sparks_other_readers_and_ways_to_run(spark, folder, setting):
    with setting_of(spark, *setting):
        for kind in ("parquet", "orc"):
            table = spark.read.format(kind).load(str(folder / kind))
            assert_a_model_sees_sparks_arrays(with_array(PLANS["joined"](table)))


@pytest.mark.versions
def test_a_wide_scan_gives_batches_under_the_sessions_own_settings(spark, tmp_path):
    names = [f"v{n}" for n in range(130)]
    table = spark.range(0, 600, 1, 1).selectExpr("id", *(f"id * {n[1:]} {n}" for n in names))
    table.write.parquet(folder := str(tmp_path / "wide"))
    (tmp_path / "wide/torn.parquet").write_text("not Parquet, and so read only if that is allowed")
    frame = with_array(spark.read.schema(table.schema).parquet(folder), names)
    with setting_of(spark, "spark.sql.files.ignoreCorruptFiles", "true"):
        assert_a_model_sees_sparks_arrays(frame)
        assert "Batched: true" in plan_of(scored(frame)) and "Batched: false" in plan_of(frame)
    with pytest.raises(Exception, match=r"torn\.parquet"):
        scored(frame).collect()


@pytest.mark.parametrize("most_fields", [100, 9])
def test_a_join_still_prunes_partitions_as_it_runs(spark, folder, most_fields):
    table = spark.read.parquet(str(folder / "parquet"))
    wanted = spark.range(9).selectExpr("int(id) part", "id n").where("n = 1").hint("broadcast")
    frame = with_array(table.join(wanted, "part"))
    with setting_of(spark, "spark.sql.codegen.maxFields", most_fields):
        assert_a_model_sees_sparks_arrays(frame)
        assert "dynamicpruning" in plan_of(scored(frame))


@pytest.mark.versions
def test_a_join_that_leaves_the_partition_column_unread_is_packed(spark, tmp_path):
    names = [f"v{n}" for n in range(8)]
    table = spark.range(60).selectExpr("id", "id % 2 part", *(f"id * {n[1]}d {n}" for n in names))
    table.write.partitionBy("part").parquet(folder := str(tmp_path / "table"))
    small = spark.range(5).selectExpr("id", "id * 2d extra")
    both = spark.read.parquet(folder).join(F.broadcast(small), "id", "left")
    frame = with_array(both, [*names, "extra"])
    assert_a_model_sees_sparks_arrays(frame)
    assert len(delivered(frame, 1, balance=False)[0]) == 60


def test_other_plans_and_other_queries_are_left_as_spark_made_them(spark, folder):
    table = spark.read.parquet(str(folder / "parquet"))
    built = F.broadcast(table).join(spark.range(ROWS + 9), "id", "right")
    for frame in (joined(table, "inner", "merge"), built, table.orderBy("id").limit(9)):
        assert_a_model_sees_sparks_arrays(with_array(frame), packed=False)
    assert_a_model_sees_sparks_arrays(with_array(table, COLUMNS[:3]), packed=False)
    assert "PackColumns" not in plan_of(with_array(table))


@pytest.mark.versions
def test_a_plain_projection_in_its_place_gives_the_same_bytes(spark, folder):
    with setting_of(spark, "spark.sql.adaptive.enabled", "false"):
        table = spark.read.parquet(str(folder / "parquet"))
        node = scored(with_array(table))._jdf.queryExecution().executedPlan()
        while "ColumnarToRow" not in node.nodeName():
            node = node.children().head()
        packing = node.child().child()
        execution = spark._jvm.org.apache.spark.sql.execution
        usual = execution.ProjectExec(
            packing.projectList(), execution.ColumnarToRowExec(packing.child())
        )
        rows = [
            [row.getBinary(row.numFields() - 1) for row in plan.executeTake(40)]
            for plan in (node, usual)
        ]
    assert packing.nodeName() == "PackColumns" and len(rows[0]) == 40 and rows[0] == rows[1]


def test_a_stream_keeps_its_state_under_a_scorer(spark, folder, tmp_path):
    """A stream has a planner of its own, which alone knows about state."""
    source = str(folder / "parquet")
    reader = spark.readStream.schema(spark.read.parquet(source).schema)
    totals = reader.option("maxFilesPerTrigger", 1).parquet(source).agg(F.count("id").alias("n"))
    echo = sgb.predict_udf(lambda _: lambda n: n, "long", "numpy", device="cpu")
    writer = totals.select(echo("n")).writeStream.format("memory").queryName("totals")
    writer = writer.outputMode("complete").option("checkpointLocation", str(tmp_path))
    query = writer.trigger(availableNow=True).start()
    query.awaitTermination()
    assert len(query.recentProgress) >= 2 and spark.table("totals").first()[0] == ROWS
