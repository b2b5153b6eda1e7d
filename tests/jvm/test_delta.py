"""Delta runs DELETE, UPDATE and MERGE as several queries, and each could take another sample."""

import pytest
from clusters.downloads import delta_jars
from plans import Sampler

from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.cluster
MERGE = "merge into t using (select id n from range(20)) on id = n"


@pytest.fixture(scope="module")
def spark():
    conf = {
        "spark.driver.extraClassPath": ":".join(map(str, delta_jars())),
        "spark.databricks.delta.snapshotPartitions": 2,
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
