"""Beside Comet and spark-rapids, columns reach scorers and ranks as columns, and give Spark's rows.

Neither engine runs on the newest Spark. Without a GPU, spark-rapids only explains its plans, and
the columns come from Spark's own scans.
"""

import contextlib
import random
import re
import time

import numpy as np
import pyspark
import pytest
from clusters.downloads import maven_jars
from generated import PLANS, delivered, plain, random_table
from harness import setting_of
from plans import Sampler, assert_scored_once, random_steps
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

import spark_gpu_bind as sgb
from spark_gpu_bind.data.sources.delivery import deliver
from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import embedded_cluster, simulated_cluster
from spark_gpu_bind.xgboost import XGBClassifier, XGBRegressor

pytestmark = pytest.mark.versions
COMETS = {(3, 5): "3.5_2.12:0.12.0", (4, 1): "4.1_2.13:1.2.0"}
RAPIDS = "com.nvidia:rapids-4-spark_2.13:26.08.1"
SWITCHES = "spark.rapids.sql.enabled", "spark.comet.enabled"
FEATURES = [f"f{n}" for n in range(12)]
only_for_rapids = pytest.mark.skipif(pyspark.__version__ != "4.2.0", reason="needs Spark 4.2.0")
ENGINES = [
    pytest.param(
        "comet", marks=pytest.mark.skipif(spark_version() not in COMETS, reason="no Comet")
    ),
    pytest.param("explained", marks=only_for_rapids),
    pytest.param("rapids", marks=[only_for_rapids, pytest.mark.hardware]),
]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def spark(engine):
    if engine == "comet":
        name = f"org.apache.datafusion:comet-spark-spark{COMETS[spark_version()]}"
        conf = {
            "spark.plugins": "org.apache.spark.CometPlugin",
            "spark.shuffle.manager": "org.apache.spark.sql.comet.execution.shuffle.CometShuffleManager",
            "spark.memory.offHeap.enabled": True,
            "spark.memory.offHeap.size": "1g",
        }
    else:
        name, conf = RAPIDS, {"spark.plugins": "com.nvidia.spark.SQLPlugin"}
        conf["spark.rapids.sql.mode"] = "explainOnly" if engine == "explained" else None
        conf["spark.rapids.sql.explain"] = "NONE"
    (jar,) = maven_jars(name, without=["*:*"])
    conf |= {f"spark.{who}.extraClassPath": jar for who in ("driver", "executor")}
    conf |= {
        "spark.sql.session.timeZone": "UTC",
        "spark.task.maxFailures": 1,
        **dict.fromkeys(SWITCHES, True),
    }
    options = {
        "task_gpus": 0.5,
        "memory_mb": 2048,
        "conf": conf | {"spark.sql.ansi.enabled": False},
    }
    with contextlib.ExitStack() as stack:
        if engine == "rapids":
            yield stack.enter_context(embedded_cluster(["0"], **options))
        else:
            yield stack.enter_context(simulated_cluster(1, **options)).spark


@pytest.fixture
def stored(spark, tmp_path):
    def store(frame):
        with without_engine(spark):
            frame.write.parquet(path := str(tmp_path / str(random.random())))
        return spark.read.parquet(path)

    return store


@pytest.fixture
def joined(spark, stored):
    values = [
        f"nullif(float(sin(id * {n + 1})), float(sin(7))) {name}" for n, name in enumerate(FEATURES)
    ]
    facts = stored(spark.range(0, 30_000, 1, 3).selectExpr("id", "int(id % 9) shop", *values))
    shops = stored(spark.range(8).selectExpr("int(id) shop", "float(id) size"))
    return facts.join(F.broadcast(shops), "shop").withColumn(
        "label", F.expr("if(f0 * f1 > 0, 1, 0)")
    )


@contextlib.contextmanager
def without_engine(spark):
    with setting_of(spark, SWITCHES[0], False), setting_of(spark, SWITCHES[1], False):
        yield


def scorer(model, returns, **options):
    return sgb.predict_udf(lambda _: model, returns, "numpy", device="cpu", **options)


def rows_of(frame):
    return sorted(repr(plain(row)) for row in frame.collect())


def steps(plan, below=""):
    """The names of a plan's nodes, once it has run: all, or those under the one named `below`."""
    if isinstance(plan, DataFrame):
        return steps(plan._jdf.queryExecution().executedPlan(), below)
    name = plan.nodeName()
    if name == "AdaptiveSparkPlan" or name.endswith("QueryStage"):
        return steps(plan.plan() if name.endswith("Stage") else plan.executedPlan(), below)
    children = [plan.children().apply(n) for n in range(plan.children().size())]
    rest = "" if name.startswith(below) else below
    return "".join([f"{name} " * (not below), *(steps(child, rest) for child in children)])


def assert_no_rows_below(frame, node):
    below = steps(frame, node)
    assert "Scan" in below and not re.search("ColumnarToRow|RowToColumnar|Pack", below), steps(
        frame
    )


def description(*batches):
    lists = [[v.tolist() if isinstance(v, np.ndarray) else v for v in b] for b in batches]
    return [repr(plain(row)) for row in zip(*lists, strict=True)]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 7))]
)
def test_generated_tables_and_plans_give_sparks_rows(spark, stored, seed):
    table = random_table(spark, seed)
    table = stored(table.drop(*(name for name, kind in table.dtypes if kind == "vector")))
    frame = list(PLANS.values())[seed](table)
    taken = [
        name
        for name, kind in frame.dtypes
        if re.fullmatch(r"(array<)?(float|double|string|binary)>?", kind)
    ]
    describe = scorer(description, "string", ragged=True, batch_size=77)
    with without_engine(spark):
        expected = rows_of(describe.with_column(frame, "seen", "id", *taken))
    assert rows_of(describe.with_column(frame, "seen", "id", *taken)) == expected
    ranks = delivered(frame)
    assert ranks == delivered(frame, direct_read=False) and all(ranks)
    assert sorted(ranks[0] + ranks[1]) == rows_of(frame)


def test_a_scan_s_columns_reach_a_scorer_and_its_results_come_back_as_columns(spark, stored):
    table = stored(
        spark.range(0, 40_000, 1, 2).selectExpr(
            "id",
            "if(id % 11 = 0, null, array_repeat(float(id), int(id % 90))) x",
            "if(id % 5000 = 7, repeat('long', 900000), string(id)) text",
            "timestamp_seconds(id) at",
            "if(id % 3 = 0, null, map(string(id), array(id, null))) tags",
        )
    )

    def model(x, text):
        return [
            {"doubled": 2 * row, "size": len(words)} for row, words in zip(x, text, strict=True)
        ]

    score = scorer(model, "doubled array<float>, size int", ragged=True, skip_nulls=True)
    scored = score.with_column(table, "y", "x", "text")
    right = (
        "y.doubled <=> transform(x, v -> 2 * v) and y.size <=> if(x is null, null, length(text))"
    )
    right += " and unix_seconds(at) = id and tags[string(id)][0] <=> if(id % 3 = 0, null, id)"
    counted = scored.select(F.count_if(F.expr(right)), F.count_distinct("id"))
    assert tuple(counted.collect()[0]) == (40_000, 40_000)
    some = scored.select("id", "y").where("id < 50")
    assert len(some.collect()) == 50
    whole = scored.select("id", "y.size")
    assert len(whole.limit(5).collect()) == 5
    assert len(whole.collect()) == 40_000
    assert_no_rows_below(whole, "Scorer")
    assert "ColumnarToRow" in steps(whole)


def test_results_of_each_kind_meet_their_rows_when_they_come_slowly(spark, stored):
    """Under spark-rapids, a batch's first results do not wait for its last."""
    table = stored(spark.range(0, 4000, 1, 1).selectExpr("id", "array(string(id), null) words"))

    def model(ids):
        time.sleep(0.7)
        return [
            None if n % 7 == 0 else {"v": [n, n], "odd": n % 2 == 1, "s": f"é{n}"}
            for n in ids.tolist()
        ]

    score = scorer(model, "v array<double>, odd boolean, s string", batch_size=1000)
    scored = score.with_column(table, "y", "id").selectExpr("id + 1", "words", "y")
    assert [plain(row) for row in scored.collect()] == [
        [n + 1, [str(n), None], None if n % 7 == 0 else [[n, n], n % 2 == 1, f"é{n}"]]
        for n in range(4000)
    ]
    assert not re.search("BackToHost|ToGpu|RowToColumnar", steps(scored))
    assert len(scored.limit(3).collect()) == 3
    only_results = score.with_column(table.where("id < 9"), "y", "id").select(F.count("y"))
    assert only_results.first()[0] == 7


def test_two_uses_of_a_scorer_that_keep_other_columns_share_no_wrong_shuffle(spark, stored):
    table = stored(spark.range(0, 500, 1, 2).selectExpr("id a", "id + 1000 b"))
    add = scorer(lambda a, b: a + b, "long")
    both = [add.with_column(table, "y", "a", "b").select(kept, "y").repartition(3) for kept in "ab"]
    assert sorted(map(tuple, both[0].union(both[1]).collect())) == [
        (n + offset, 2 * n + 1000) for offset in (0, 1000) for n in range(500)
    ]


@pytest.mark.parametrize("direct_read", [True, False])
def test_rows_from_a_shuffle_a_cache_or_a_list_arrive(spark, stored, direct_read):
    table = stored(spark.range(0, 3000, 1, 6).selectExpr("id", "string(id) text"))
    twice = scorer(lambda x: 2 * x, "long", direct_read=direct_read)
    listed = spark.createDataFrame([(n, str(n)) for n in range(3000)], table.schema)
    for source in (
        table.repartition(7, "text"),
        table.where("id >= 0").cache(),
        listed,
        table.coalesce(2),
    ):
        rows = twice.with_column(source, "y", "id").collect()
        assert sorted(map(tuple, rows)) == [(n, str(n), 2 * n) for n in range(3000)]
    (rank,) = delivered(
        table.where("id >= 0").select("id"), 1, balance=False, direct_read=direct_read
    )
    assert sorted(rank) == sorted(repr([n]) for n in range(3000))
    spark.catalog.clearCache()


@pytest.mark.parametrize(
    "seed", [3, 8, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(9, 35))]
)
def test_each_row_is_scored_once(spark, stored, tmp_path, seed):
    table = stored(spark.range(0, 140, 1, 3).selectExpr("id", "int(id % 4) k", "string(id) text"))
    before, after = random_steps(seed)
    assert_scored_once(table, Sampler(tmp_path), before, after)


def test_columns_pass_the_node_that_merges_small_partitions(spark, engine, stored):
    table = stored(spark.range(0, 3000, 1, 6).selectExpr("id", "string(id) text"))
    twice = scorer(lambda x: 2 * x, "long", concurrency=2)
    for source in (table, table.repartition(7, "text")):
        scored = twice.with_column(source, "y", "id")
        assert sorted(map(tuple, scored.collect())) == [(n, str(n), 2 * n) for n in range(3000)]
        assert "MergePartitions" in steps(scored, "Scorer")
        if source is table or engine != "explained":  # Spark's own shuffle gives rows
            assert_no_rows_below(scored, "Scorer")


def test_a_resumable_write_scores_what_is_missing(spark, stored, tmp_path):
    table, sampler = stored(spark.range(0, 140, 1, 3)), Sampler(tmp_path)
    output, answers = str(tmp_path / "output"), {}
    for rows in (table.where("id < 50"), table):
        sgb.write_resumable(
            rows, lambda todo: sampler.score.with_column(todo, "y", "id"), output, key="id"
        )
        more = sampler.answers()
        assert not answers.keys() & more.keys()
        answers |= more
    assert sorted(map(tuple, spark.read.parquet(output).collect())) == sorted(answers.items())
    assert len(answers) == 140


def test_a_joined_table_is_fitted_and_scored_without_becoming_rows(spark, engine, joined):
    options = {
        "features": [*FEATURES, "size"],
        "n_estimators": 4,
        "device": "cpu",
        "progress": False,
    }
    for kind in (XGBRegressor, XGBClassifier):
        model = kind(**options).fit(joined)
        scored = model.transform(joined).select("id", "f3", "prediction")
        got = rows_of(scored)
        with without_engine(spark):
            assert rows_of(model.transform(joined).select("id", "f3", "prediction")) == got
            if kind is XGBRegressor:
                assert kind(**options).fit(joined).saved_booster == model.saved_booster
        if engine == "explained":
            assert_all_on_gpu_below(scored, "CountedExec")
        else:
            assert_no_rows_below(scored, "Scorer")
            assert not re.search("BackToHost|ToGpu|RowToColumnar", steps(scored))

    # Comet 0.12 cannot compute a row's rank, and above a comparison of floats it rebuilds our node.
    ranks, label = (2, "label") if spark_version() >= (4, 0) else (1, "size")
    blocks = deliver(joined.select(F.array(*FEATURES), label), ranks, True, True)
    assert len(blocks.partitions.collect()) == ranks
    blocks.release()
    if engine == "explained":
        assert_all_on_gpu_below(blocks.partitions, "KeepColumnsExec")
    else:
        assert_no_rows_below(blocks.partitions, "KeepColumns")


def assert_all_on_gpu_below(frame, node):
    """spark-rapids indents each node under its parent, and marks with ! what stays on the CPU."""
    explain = frame.sparkSession._jvm.com.nvidia.spark.rapids.ExplainPlan.explainPotentialGpuPlan
    with setting_of(frame.sparkSession, "spark.sql.adaptive.enabled", False):
        text = explain(frame.select("*")._jdf, "ALL")
    nodes = re.findall(r"^( *)(\S) ?(?:Exec )?<(\w+Exec)>", text, re.MULTILINE)
    at = [name for _, _, name in nodes].index(node)
    below = []
    for indent, mark, name in nodes[at + 1 :]:
        if len(indent) <= len(nodes[at][0]):
            break
        below.append((mark, name))
    assert ("*", "BroadcastHashJoinExec") in below and {mark for mark, _ in below} == {"*"}, text
