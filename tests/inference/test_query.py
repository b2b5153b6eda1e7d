"""Each row that reaches a scorer is scored once, whatever the query does around it."""

import pytest
from harness import setting_of, thorough
from plans import AFTER, Sampler, assert_scored_once, in_sql, random_steps
from pyspark.sql import functions as F
from scoring import assert_first_result_is_not_held_back

import spark_gpu_bind as sgb
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import simulated_cluster

pytestmark = pytest.mark.versions
ADAPTIVE = "spark.sql.adaptive.enabled"
ROWS = 120


@pytest.fixture(scope="module")
def spark():
    with simulated_cluster(
        1, master="local[2]", conf={"spark.sql.shuffle.partitions": 3}
    ) as cluster:
        yield cluster.spark


@pytest.fixture(scope="module", autouse=True)
def older_session(spark):
    """It has run a query before there was any scorer."""
    (session := spark.newSession()).range(1).collect()
    return session


@pytest.fixture(scope="module")
def table(spark, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("table"))
    columns = ["id", "int(id % 4) k", "string(id) text", "struct(id a, string(id) b) pair"]
    spark.range(0, ROWS, 1, 2).selectExpr(*columns).write.parquet(folder, mode="overwrite")
    spark.read.parquet(folder).createOrReplaceTempView("t")
    return spark.table("t")


@pytest.fixture
def sampler(spark, table, tmp_path):
    (sampler := Sampler(tmp_path)).score.register(spark, "f")
    return sampler


def plan_of(frame):
    with setting_of(frame.sparkSession, "spark.sql.maxMetadataStringLength", 9999):
        return frame._jdf.queryExecution().executedPlan().toString()


@pytest.mark.parametrize(
    "seed",
    [*range(len(AFTER)), *map(thorough, range(len(AFTER), 200))],
)
def test_a_random_query_gives_what_it_gives_on_stored_results(spark, table, sampler, seed):
    with setting_of(spark, ADAPTIVE, (seed + seed // len(AFTER)) % 2 == 0):
        rows = table.drop("pair")
        assert_scored_once(rows, sampler, *random_steps(seed), direct_read=seed % 3 > 0)


@pytest.mark.parametrize(
    "before", [["rollup"], ["group", "not exists"], ["union", "dropDuplicates"]]
)
def test_copies_of_a_frame_are_known_though_spark_renews_their_ids(table, sampler, before):
    assert_scored_once(table.drop("pair"), sampler, before, ["self-join"])


def test_calls_that_are_written_in_other_ways_are_one_call(table, sampler):
    high = table.where(sampler.score(F.col("id")) > 0.5).where("f(id) > 0.5")
    rows = high.select(
        "id", sampler.score("id"), sampler.score(F.col("id") + 999, "text")
    ).collect()
    answers = sampler.answers()
    assert rows and all((y, z) == (answers[n], answers[n + 999]) for n, y, z in rows)


@pytest.mark.parametrize(
    "between",
    [
        lambda t: t.select((F.col("id") + 1).cast("long").alias("x")),
        lambda t: t.withColumn("x", F.col("id") + 1).distinct().offset(1),
        lambda t: in_sql("select id + 1 x from $t")(t.observe("seen", F.count("*"))),
    ],
    ids=["renamed", "distinct", "view"],
)
def test_a_later_call_on_the_same_values_gets_the_filters_answer(table, sampler, between):
    high = between(table.where("f(id + 1) > 0.5"))
    rows, answers = high.select("x", sampler.score("x")).collect(), sampler.answers()
    assert rows and all(y == answers[x] > 0.5 for x, y in rows)


@pytest.mark.parametrize(
    "formula",
    [
        "nullif(id, -1)",
        "if(id in (select -id from range(1, 3)), -1, id)",
        "transform(array(id), n -> n + round(k / 9, 0))[0]",
    ],
)
def test_formulas_of_any_shape_are_compared(spark, sampler, formula):
    value = f"bigint({formula})"
    high = f"select *, {value} x from t where f({value}) > 0.5 and f({value} + 999) >= 0"
    rows, answers = spark.sql(f"select id, f(x) from ({high})").collect(), sampler.answers()
    assert dict(rows) == {n: y for n, y in answers.items() if n < ROWS and y > 0.5}


def test_a_formula_that_an_outer_join_made_null_is_another_value(spark, table):
    text = sgb.predict_udf(lambda _: lambda x: list(map(str, x)), "string", "numpy", device="cpu")
    formula = "coalesce(text, 'none')"
    right = table.where("id = 0").selectExpr("id", "text", f"{formula} x")
    joined = spark.range(2).join(right, "id", "left").withColumn("y", text(F.expr(formula)))
    assert sorted(joined.select("y", text("x")).collect()) == [("0", "0"), ("none", "None")]


@pytest.mark.skipif(spark_version() < (4, 1), reason="This Spark has neither")
def test_a_sql_function_scores_once_and_a_recursion_is_refused(spark, sampler):
    spark.sql("create temporary function wrapped(x long) returns double return f(x)")
    rows = spark.sql("select id, wrapped(id) from t where wrapped(id) > 0.5").collect()
    assert dict(rows) == {n: y for n, y in sampler.answers().items() if y > 0.5}
    recursion = "with recursive r(n) as (select 1 union all select n + 1 from r where {}) {}"
    with pytest.raises(Exception, match="part of a recursive WITH"):
        spark.sql(recursion.format("n < 4 and f(n) >= 0", "select * from r")).collect()
    rows = spark.sql(recursion.format("n < 4", "select n, f(n) from r")).collect()
    assert dict(rows) == sampler.answers() and len(rows) == 4


EVERY, LATE = set(range(ROWS)), set(range(6, ROWS))
OTHERS = "(select id n from range(0, 120, 2))"


@pytest.mark.parametrize(
    ("query", "scored"),
    [
        ("select id, f(id) y from t where f(id) > 0.5 and id > 5", LATE),
        ("select id, f(id) y from t order by f(id)", EVERY),
        ("select min(id) id, f(id) y from t group by f(id) having f(id) > 0.1", EVERY),
        ("select id, max(f(id)) y from t where f(id) > 0.3 group by id", EVERY),
        ("select max(id) id, f(max(id)) y from t group by k having y > 0.1", {116, 117, 118, 119}),
        ("select id, max(f(id)) over (partition by id) y from t", EVERY),
        ("select id, explode(array(f(id), f(id))) y from t", EVERY),
        ("select id, nullif(f(id), 2) y from (select * from t order by id limit 6)", EVERY - LATE),
        ("select id, f(id) y from (select /*+ coalesce(1) */ * from t where id < 6) limit 9", EVERY - LATE),
        (f"select id, f(id) y from t join {OTHERS} on id = n and f(id) > 0.5", EVERY),
        (f"select id, f(id, n) y from t join {OTHERS} on id = n and f(id, n) > 0.5", set(range(0, ROWS, 2))),
        ("select id, y from range(4) a(j), lateral (select k, id, f(id) y from t) where j = k and id > 5", LATE),
        ("select id, y from range(4) a(j), lateral (select id, f(id) y from t where j = k) where y > 0.5", EVERY),
        ("select id, y from t, lateral (select f(id) y) where y > 0.5", EVERY),
        ("select id, (select max(f(b.id)) from t b where b.id = a.id) y from t a", EVERY),
        ("select id, y from (select id, f(id) y from t) where id in (select id from t where f(id) > 0.5)", EVERY),
        ("select * from (select id, (select max(f(b.id)) from t b where b.id = a.id) y from t a) where y > 0.5", EVERY),
        ("with s as (select id, y from range(4) a(j), lateral (select id, f(id) y from t where j = k)) select * from s union all select * from s", EVERY),
        ("with g as (select max(id) id, f(max(id)) y from t group by k) select * from g union all select * from g", {116, 117, 118, 119}),
        ("select id from (select id, f(id) y from t)", set()),
        ("select id from t a where exists (select f(b.id) from t b where a.id = b.id)", set()),
    ],
)  # fmt: skip
def test_sql_scores_the_rows_that_reach_it_once(spark, sampler, query, scored):
    rows, answers = spark.sql(query).collect(), sampler.answers()
    assert answers.keys() == scored and rows
    assert all(row.y == answers[row.id] for row in rows if "y" in row)


def test_each_nondeterministic_call_is_one_sample_wherever_it_is_read(spark, table, sampler):
    spark.udf.register("fresh", fresh := sampler.score.asNondeterministic())
    scored = table.select("id", fresh("id").alias("y"))
    named = "with s as (select id, fresh(id) y from t) select * from s where y > 0.5 union all "
    for query in (
        scored.where("y > 0.5").union(scored.where("y <= 0.5")),
        spark.sql(f"{named} select * from s where y <= 0.5"),
    ):
        assert sorted(query.collect()) == sorted(sampler.answers().items()) != []
    rows = table.select(fresh("id"), fresh("id"), sampler.score("id")).collect()
    assert sum(len(set(row)) == 3 for row in rows) > ROWS - 3


def test_a_correlated_count_keeps_its_value_for_no_rows(spark, table):
    sgb.predict_udf(lambda _: lambda n: n + 7, "long", "numpy", device="cpu").register(spark, "g")
    query = "select id, (select g(count(*)) from t where k = a.id) from range(3, 5) a order by id"
    assert spark.sql(query).collect() == [(3, 37), (4, 7)]


def test_a_limit_is_not_scored_in_each_partition(table, sampler):
    rows = table.limit(5).select("id", sampler.score("id")).collect()
    assert dict(rows) == sampler.answers() and len(rows) == 5


@pytest.mark.parametrize("direct_read", [True, False])
def test_a_small_result_reaches_spark_while_the_model_is_on_the_next(spark, tmp_path, direct_read):
    assert_first_result_is_not_held_back(spark, tmp_path, direct_read=direct_read)


def test_a_runtime_filter_comes_before_the_scorer(spark, table, sampler):
    bloom = "spark.sql.optimizer.runtime.bloomFilter.applicationSideScanSizeThreshold"
    with setting_of(spark, bloom, 0), setting_of(spark, "spark.sql.autoBroadcastJoinThreshold", -1):
        few = table.where("text like '1%'").select("id")
        query = table.withColumn("y", sampler.score("id")).join(few, "id").select("id", "y")
        assert "might_contain" in plan_of(query)
        rows, answers = dict(query.collect()), sampler.answers()
    assert rows.items() <= answers.items() and len(rows) == 31 and len(answers) < ROWS


@pytest.mark.parametrize("sources", ["parquet", ""])
def test_filters_reach_the_scan_and_unread_columns_and_fields_do_not(
    spark, table, sampler, sources
):
    with setting_of(spark, "spark.sql.sources.useV1SourceList", sources):
        scored = spark.read.parquet(*table.inputFiles()).withColumn(
            "y", sampler.score("id", "text")
        )
        once = plan_of(scored.where("y > 0.5 and k = 1").select("pair.a", "y"))
        twice = plan_of(scored.where("k = 1").select("y").union(scored.where("k = 2").select("y")))
        unread = plan_of(scored.select("k"))
    assert (
        "EqualTo(k,1)" in once
        and "struct<id:bigint,k:int,text:string,pair:struct<a:bigint>>" in once
    )
    assert (
        "Or(EqualTo(k,1),EqualTo(k,2))" in twice and "struct<id:bigint,k:int,text:string>" in twice
    )
    assert "ReadSchema: struct<k:int>" in unread and "predict" not in unread


def test_sorted_rows_that_are_read_twice_keep_their_order(table, sampler):
    scored = table.orderBy(F.desc("id")).select("id", sampler.score("id"))
    rows, answers = scored.union(scored).collect(), sampler.answers()
    assert rows == [(n, answers[n]) for n in reversed(range(ROWS))] * 2


def test_a_query_that_cannot_share_its_scored_rows_is_refused(spark, table, sampler):
    scored = table.select(sampler.score("id"))
    with (
        setting_of(spark, "spark.sql.exchange.reuse", False),
        pytest.raises(Exception, match="Write them out first"),
    ):
        scored.union(scored).collect()


@pytest.mark.parametrize("source", ["from scored", "with s as (select id, f(id) y from t) from s"])
def test_two_inserts_get_one_sample_or_neither_runs(spark, table, sampler, source):
    table.withColumn("y", sampler.score("id")).createOrReplaceTempView("scored")
    for name in "ab":
        spark.sql(f"drop table if exists {name}")
        spark.sql(f"create table {name} (id long, y double) using parquet")
    both = "insert into a select id, y where y > 0.5 insert into b select id, y where y <= 0.5"
    if spark_version() < (4, 0):
        with pytest.raises(Exception, match="runs each INSERT as a query of its own"):
            spark.sql(f"{source} {both}")
        spark.sql("from t insert into a select 0, 0 where false insert into b select id, f(id)")
    else:
        spark.sql(f"{source} {both}")
    written = spark.table("a").union(spark.table("b")).collect()
    assert sorted(written) == sorted(sampler.answers().items()) and len(written) == ROWS


def test_unequal_copies_of_a_correlated_scorer_are_refused(spark, sampler):
    scored = "select id, y from range(4) a(j), lateral (select id, f(id) y from t where j = k)"
    query = f"with s as ({scored}) select * from s where id < 9 union all select * from s"
    with pytest.raises(Exception, match="correlated subquery"):
        spark.sql(query).collect()
    assert sampler.answers() == {}


def test_caches_streams_and_other_sessions_score_once(
    spark, older_session, table, sampler, tmp_path
):
    cached = table.withColumn("y", sampler.score("id")).distinct().where("y >= 0").cache()
    assert cached.count() == ROWS
    assert dict(cached.select("id", "y").collect()) == sampler.answers()
    cached.unpersist()
    for session in (older_session, spark.newSession()):
        scored = session.range(9).select("id", sampler.score("id").alias("y"))
        assert dict(scored.where("y >= 0").orderBy("y").collect()) == sampler.answers()
    rate = spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 20).load()
    scored = rate.select("value", sampler.score("value").alias("y"))
    writer = scored.union(scored).writeStream.format("memory").queryName("twice").trigger(once=True)
    writer.option("checkpointLocation", str(tmp_path / "state")).start().awaitTermination()
    assert sorted(spark.table("twice").collect()) == sorted([*sampler.answers().items()] * 2) != []


def test_planning_does_not_copy_what_is_below_the_scorer(table, sampler):
    """Each step reads `x` three times, so a copy of the last would have 3^40 parts."""
    frame = table.withColumn("x", F.col("id") + 0.0)
    for n in range(40):
        frame = frame.withColumn(
            "x", F.when(F.col("x") > 999 + n, F.col("x") * 0.9).otherwise(F.col("x"))
        )
    score = sampler.score(F.col("x").cast("long"))
    rows = frame.where(score >= 0).select("id", score).collect()
    assert dict(rows) == sampler.answers()


def test_with_the_rules_off_results_stay_right(spark, table, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_GPU_BIND_PLANNER_RULES", "false")
    sampler, left = Sampler(tmp_path), table.join(spark.range(6), "id", "anti").distinct()
    query = sampler.score.with_column(left, "y", "id", error_col="e").where("e is null and y > 0.5")
    assert not any(word in plan_of(query) for word in ("mapped_rows", "scorer_", "Scorer"))
    rows, answers = query.select("id", "y").collect(), sampler.answers()
    assert answers.keys() == LATE and dict(rows) == {n: y for n, y in answers.items() if y > 0.5}
    twice = sgb.predict_udf(lambda _: lambda n: n * 2, "long", "numpy", device="cpu")
    assert spark.range(3).select(twice(twice("id"))).collect() == [(0,), (4,), (8,)]
