"""Delta as an output. And its DELETE, UPDATE and MERGE, whose queries could each take a sample."""

import pytest
import resuming
from clusters.downloads import delta_jars
from plans import Sampler

from spark_gpu_bind.errors import OutputError
from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.cluster
MERGE = "merge into t using (select id n from range(20)) on id = n"


@pytest.fixture(scope="module")
def spark():
    conf = {
        "spark.driver.extraClassPath": ":".join(map(str, delta_jars())),
        "spark.databricks.delta.snapshotPartitions": 2,
        "spark.sql.execution.arrow.maxRecordsPerBatch": 20,
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    }
    with simulated_cluster(1, master="local[2]", conf=conf) as cluster:
        writer = cluster.spark.range(40).selectExpr("id", "-1d y").writeTo("t").using("delta")
        writer.tableProperty("delta.enableDeletionVectors", "true").create()
        yield cluster.spark


@pytest.fixture
def sampler(spark, tmp_path):
    (sampler := Sampler(tmp_path)).score.register(spark, "f")
    return sampler


@pytest.mark.parametrize(
    "statement",
    [
        "update t set y = 1 where f(id) > 0.5",
        "delete from t where id > 3 and f(id) > 0.5",
        f"{MERGE} and f(id) > 0.5 when matched then delete",
        f"{MERGE} when matched and f(id) > 0.5 then update set y = 1",
    ],
)
def test_a_scorer_in_a_condition_is_refused_before_a_row_is_scored(spark, sampler, statement):
    with pytest.raises(Exception, match="Score them in the source of a MERGE"):
        spark.sql(statement)
    assert sampler.answers() == {}


def test_an_assignment_and_the_source_of_a_merge_are_scored_once(spark, sampler):
    spark.sql("update t set y = f(id) where id > 9")
    rows = dict.fromkeys(range(10), -1) | sampler.answers()
    assert sorted(spark.table("t").collect()) == sorted(rows.items())
    spark.sql(
        "merge into t using (select id, f(id) y from t) s on t.id = s.id "
        "when matched and s.y > 0.5 then delete"
    )
    kept = [(n, rows[n]) for n, y in sampler.answers().items() if y <= 0.5]
    assert sorted(spark.table("t").collect()) == sorted(kept)


@pytest.fixture
def model(spark, tmp_path):
    return resuming.Model(tmp_path)


@pytest.fixture
def target(spark, tmp_path):
    path = str(tmp_path / "it's a `table")
    read = spark.read.format("delta").load
    return resuming.Target(spark, lambda: read(path), path=path, format="delta")


@pytest.mark.parametrize(
    "check", [*resuming.CHECKS[1:], resuming.check_pieces_that_a_killed_driver_left]
)
def test_a_table_is_resumed(target, model, check):
    check(target, model)


def test_many_commits_end_as_one_file(target, model):
    resuming.check_a_reader_meanwhile(target, model)
    assert len(target.read().inputFiles()) == 1
    assert target.write(501, model, format=None).written == 1


def test_a_named_table_may_be_made_beforehand_and_have_its_work_elsewhere(spark, model, tmp_path):
    spark.sql(
        "create table made (y long, error string, id long) using delta partitioned by (error)"
    )
    target = resuming.Target(spark, lambda: spark.table("made"), table="default.`made`")
    with pytest.raises(OutputError, match="'error' is string there and absent here"):
        target.write(3, model.strict)
    assert target.write(3, model, work_dir=tmp_path / "it's ${x}").written == 3
    assert target.write(5, model).written == 2
    assert {n: [y] for n, y in target.stored().items()} == model.answers()
    with pytest.raises(OutputError, match="Leave work_dir out"):
        target.write(5, model, work_dir=tmp_path)
    with pytest.raises(OutputError, match="no record of the model"):
        target.write(50, lambda todo: todo.selectExpr("id", "0d y"), table="t")
    spark.range(0).write.saveAsTable("plain")
    with pytest.raises(OutputError, match="not a table of Delta or Iceberg, but of parquet"):
        target.write(5, lambda todo: todo, table="plain")
