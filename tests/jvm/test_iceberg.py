"""Iceberg has a reader and column vectors of its own, which apply deletes and schema changes."""

import math
import uuid

import pytest
import resuming
from clusters.downloads import maven_jars
from generated import assert_routes_agree
from plans import Sampler
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import simulated_cluster

RUNTIME = {(3, 5): "3.5_2.12", (4, 0): "4.0_2.13", (4, 1): "4.1_2.13"}.get(spark_version()[:2])
pytestmark = [
    pytest.mark.versions,
    pytest.mark.skipif(not RUNTIME, reason="Iceberg has no runtime for this Spark"),
]
NUMBERS = ["part", "widened", "renamed", "added", "few", "nulls", "money", "large", "real", "id"]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    (jar,) = maven_jars(f"org.apache.iceberg:iceberg-spark-runtime-{RUNTIME}:1.12.0")
    conf = {
        "spark.driver.extraClassPath": jar,
        "spark.executor.extraClassPath": jar,
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.execution.arrow.maxRecordsPerBatch": 50,
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": tmp_path_factory.mktemp("lake"),
    }
    with simulated_cluster(2, conf=conf) as cluster:
        yield cluster.spark


@pytest.mark.parametrize("version", [2, 3], ids=["position deletes", "deletion vectors"])
def test_models_and_ranks_get_a_changed_tables_rows(spark, version):
    name = f"lake.rows{version}"

    def rows(start, *later):
        return spark.range(start, start + 600, 1, 1).selectExpr(
            "id", "int(id % 2) part", "int(id * 3) widened", "float(id / 8) renamed", "id % 3 few",
            "nullif(id % 4, 1) nulls", "decimal(id) money", "shiftleft(id, 40) large", "id / 7 real", *later,
        )  # fmt: skip

    writer = rows(0).withColumnRenamed("renamed", "old").writeTo(name).partitionedBy("part")
    for setting, value in {
        "format-version": str(version),
        "write.delete.mode": "merge-on-read",
        "read.parquet.vectorization.batch-size": "110",
    }.items():
        writer = writer.tableProperty(setting, value)
    writer.create()
    for change in (
        "alter widened type long",
        "rename column old to renamed",
        "add column added int",
    ):
        spark.sql(f"alter table {name} {change}")
    rows(600, "int(-id) added").writeTo(name).append()
    spark.sql(f"delete from {name} where id % 5 = 0 or id between 200 and 450")
    assert spark.table(f"{name}.delete_files").count() > 0

    table = spark.table(name).join(F.broadcast(spark.range(1100)), "id")
    floats = table.select("id", F.array([F.col(n).cast("float") for n in NUMBERS]).alias("x"))
    echo = sgb.predict_udf(lambda _: lambda x: x, "array<float>", "numpy", device="cpu")
    scored = floats.select("id", echo("x"))
    seen = {id: [None if math.isnan(n) else n for n in x] for id, x in scored.collect()}
    assert seen == dict(floats.collect())
    assert sorted(seen) == [n for n in range(1100) if n % 5 and not 200 <= n <= 450]
    assert "PackColumns" in scored._jdf.queryExecution().executedPlan().toString()
    assert_routes_agree(floats, ["id", "x"])


def test_an_append_scores_rows_that_it_reads_twice_once(spark, tmp_path):
    sampler = Sampler(tmp_path)
    scored = spark.range(20).withColumn("y", sampler.score("id"))
    for write in ("create", "append"):
        getattr(scored.union(scored).writeTo("lake.twice"), write)()
        assert sorted(spark.table("lake.twice").collect()) == sorted(
            [*sampler.answers().items()] * 2
        )
        spark.sql("delete from lake.twice")


def test_a_merge_scores_its_source_once(spark, tmp_path):
    """Spark reads the source twice: for the files to rewrite, and for their rows."""
    spark.range(40).selectExpr("id", "-1d y").writeTo("lake.scores").create()
    sampler = Sampler(tmp_path)
    spark.range(20, 60).withColumn("y", sampler.score("id")).createOrReplaceTempView("source")
    spark.sql(
        "merge into lake.scores t using source s on t.id = s.id "
        "when matched then update set * when not matched then insert *"
    )
    assert (
        dict(spark.table("lake.scores").collect())
        == dict.fromkeys(range(20), -1) | sampler.answers()
    )


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
def test_updates_and_deletes_that_call_a_scorer_change_only_their_rows(spark, tmp_path, mode):
    sampler, name = Sampler(tmp_path), f"lake.{mode[:4]}d"
    sampler.score.register(spark, "f")
    writer = (
        spark.range(40).selectExpr("id", "-1d y", "id div 10 p").writeTo(name).partitionedBy("p")
    )
    for change in ("update", "delete"):
        writer = writer.tableProperty(f"write.{change}.mode", mode)
    writer.create()
    rows = dict.fromkeys(range(40), -1)
    for statement, changed in [
        (f"update {name} set y = f(id) where id > 24", range(25, 40)),
        (f"update {name} set y = f(id) where id in (select id from range(12, 14))", (12, 13)),
    ]:
        spark.sql(statement)
        answers = sampler.answers()
        rows |= {n: answers[n] for n in changed}
        assert sorted(spark.table(name).select("id", "y").collect()) == sorted(rows.items())
    spark.sql(f"delete from {name} where id in (select id from range(9) where f(id) > 0.5)")
    deleted = {n for n, y in sampler.answers().items() if y > 0.5}
    assert sorted(row.id for row in spark.table(name).collect()) == sorted(rows.keys() - deleted)


@pytest.mark.parametrize(
    ("statement", "scored", "becomes"),
    [
        ("delete from $t where p = 1 and f(id) > 0.5", range(10, 20), None),
        ("delete from $t where f(id) > 0.5 or not f(id + 99) > 0.5", range(40), None),
        ("update $t set y = 1 where f(id) > 0.5", range(40), 1),
        ("merge into $t using (select id n from range(40)) on id = n and f(id) > 0.5 when matched then delete", range(40), None),
    ],
)  # fmt: skip
def test_the_condition_of_a_copy_on_write_is_scored_once(
    spark, tmp_path, statement, scored, becomes
):
    (sampler := Sampler(tmp_path)).score.register(spark, "f")
    rows = spark.range(40).selectExpr("id", "-1 y", "id div 10 p")
    rows.writeTo("lake.conditions").partitionedBy("p").createOrReplace()
    spark.sql(statement.replace("$t", "lake.conditions"))
    answers = sampler.answers()
    assert answers.keys() & range(40) == set(scored)
    met = {n for n in scored if answers[n] > 0.5 or answers.get(n + 99, 1) <= 0.5}
    wanted = [(n, becomes if n in met else -1) for n in range(40) if becomes or n not in met]
    assert sorted(spark.table("lake.conditions").select("id", "y").collect()) == wanted


def test_a_copy_on_write_update_that_scans_twice_is_refused(spark, tmp_path):
    (sampler := Sampler(tmp_path)).score.register(spark, "f")
    spark.range(40).selectExpr("id", "-1 y").writeTo("lake.refused").create()
    with pytest.raises(Exception, match="the table that it changes"):
        spark.sql(
            "update lake.refused set y = 1 where f(id) > 0.5 and id in (select * from range(9))"
        )
    assert sampler.answers() == {}


@pytest.fixture
def model(spark, tmp_path):
    return resuming.Model(tmp_path)


@pytest.fixture
def target(spark):
    name = f"lake.scores.t{uuid.uuid4().hex}"
    return resuming.Target(spark, lambda: spark.table(name), table=name, format="iceberg")


@pytest.mark.parametrize("check", [resuming.check_a_grown_input, resuming.check_retried_errors])
def test_a_table_is_resumed(target, model, check):
    check(target, model)


def test_many_commits_end_as_one_file(spark, target, model):
    resuming.check_a_reader_meanwhile(target, model)
    assert spark.table(f"{target.where['table']}.files").count() == 1


def test_a_name_may_stand_for_the_path_and_small_numbers_are_widened(spark):
    rows = spark.range(5).selectExpr("smallint(id) id")
    for count, written in ((3, 3), (5, 2)):
        where = {"path": "lake.small", "format": "iceberg", "key": "id"}
        assert sgb.write_resumable(rows.limit(count), lambda t: t, **where).written == written
    assert sorted(spark.table("lake.small").collect()) == rows.collect()
