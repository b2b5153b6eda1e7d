"""A scorer that samples and counts its rows, and seeded queries around it."""

import collections
import random
import sys
import uuid

import numpy as np
from pyspark import cloudpickle
from pyspark.sql import Window
from pyspark.sql import functions as F

import spark_gpu_bind as sgb

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # executors cannot import the tests


class Sampler:
    """Its answer for a row is new each time. It notes every row that it sees, with that answer."""

    def __init__(self, folder, **options):
        self.notes = notes = folder / uuid.uuid4().hex
        notes.touch()

        def model(ids, *_):
            answers = np.random.default_rng().integers(0, 1 << 20, len(ids)) / (1 << 20)
            with notes.open("a") as file:
                file.write("".join(f"{n} {y}\n" for n, y in zip(ids, answers, strict=True)))
            return answers

        self.score = sgb.predict_udf(lambda _: model, "double", "numpy", device="cpu", **options)

    def answers(self):
        """Since the last call. Fails if a row was scored twice."""
        pairs = [line.split() for line in self.notes.read_text().splitlines()]
        self.notes.write_text("")
        counts = collections.Counter(int(n) for n, _ in pairs)
        assert [n for n, count in counts.items() if count > 1] == [], "rows were scored again"
        return {int(n): float(y) for n, y in pairs}


def others(frame, every=3):
    return frame.sparkSession.range(0, 140, every, 2).toDF("other")


def in_sql(text):
    def step(frame):
        others(frame).createOrReplaceTempView("others")
        frame.createOrReplaceTempView(name := f"t{uuid.uuid4().hex}")
        return frame.sparkSession.sql(text.replace("$t", name))

    return step


def joined(how, hint, condition="id = other"):
    def step(frame):
        both = frame.join(others(frame).hint(hint), F.expr(condition), how)
        return both.select(*frame.columns)

    return step


# Each takes and gives rows with a distinct `id`, a `k` and a `text`.
BEFORE = {
    "filter": lambda t: t.where("id % 5 > 0"),
    "anti join": joined("left_anti", "broadcast"),
    "semi join": joined("left_semi", "merge"),
    "inner join": joined("inner", "broadcast"),
    "outer join": joined("left", "shuffle_hash"),
    "in": in_sql("select * from $t where id in (select other from others)"),
    "not exists": in_sql(
        "select * from $t where not exists (select 1 from others where other = id)"
    ),
    "distinct": lambda t: t.distinct(),
    "dropDuplicates": lambda t: t.dropDuplicates(["id"]),
    "group": lambda t: t.groupBy("id").agg(F.max("k").alias("k"), F.max("text").alias("text")),
    "union": lambda t: t.where("id < 70").union(t.where("id >= 70")),
    "top": lambda t: t.orderBy("id").limit(90),
    "sort": lambda t: t.orderBy(F.desc("id")),
    "window": lambda t: t.withColumn("k", F.max("k").over(Window.partitionBy("k"))),
    "rollup": lambda t: (
        t.rollup("id").agg(F.max("k").alias("k"), F.max("text").alias("text")).dropna()
    ),
    "pandas": lambda t: t.mapInPandas(lambda batches: batches, t.schema),
    "computed": lambda t: t.withColumn("id", F.col("id") + 1),
}
# Each takes and gives rows with an `id`, a `k` and a `y`.
AFTER = {
    "filter on y": lambda s: s.where("y > 0.5"),
    "filter on both": lambda s: s.where("y < 0.8 and k > 0"),
    "filter on either": lambda s: s.where("y < 0.3 or k = 1"),
    "anti join": joined("left_anti", "merge"),
    "outer join": joined("full", "merge"),
    "right join": joined("right", "broadcast"),
    "join on y": joined("inner", "broadcast", "int(y * 30) = other"),
    "cartesian": joined("inner", "shuffle_replicate_nl", "other < y * 7"),
    "nested loop": joined("right", "broadcast", "other < y * 7"),
    "distinct": lambda s: s.distinct(),
    "group": lambda s: s.groupBy("k").agg(F.max("y").alias("y"), F.count("*").alias("id")).select("id", "k", "y"),
    "rollup": lambda s: s.rollup("k", "y").agg(F.count_distinct("id").alias("id")).select("id", "k", "y"),
    "sort": lambda s: s.orderBy("y"),
    "ranges": lambda s: s.repartitionByRange(3, "y"),
    "top": lambda s: s.orderBy("y", "id", "k").limit(40),
    "window": lambda s: s.withColumn("y", F.sum("y").over(Window.partitionBy("k"))),
    "union": lambda s: s.where("y > 0.6").union(s.where("y <= 0.4 and id > 9")),
    "self-join": lambda s: s.join(s.selectExpr("id + 1 id", "y z"), "id").selectExpr("id", "k", "y - z y"),
    "except": lambda s: s.subtract(s.where("y > 0.7")),
    "intersect": lambda s: s.intersectAll(s.where("k < 3")),
    "semi join of a union": lambda s: others(s).union(others(s, 2)).join(s.where("y > 0.5"), F.expr("other = id"), "semi").selectExpr("other id", "int(other % 4) k", "0.5d y"),
    "above the mean": in_sql("select * from $t where y * 2 > (select max(y) from $t)"),
    "correlated": in_sql("select * from $t a where y < (select max(y) from $t b where b.k = a.k)"),
    "exists": in_sql("select * from $t where exists (select 1 from others where other = int(y * 50))"),
    "lateral": in_sql("select id, k, y + n y from $t, lateral (select count(*) n from others where other < y * 20)"),
    "with": in_sql("with w as (select * from $t) select * from w where y > 0.2 union all select * from w"),
}  # fmt: skip


def random_steps(seed):
    """Neighbouring seeds go through all steps in turn, among others at random."""
    chance, before, after = random.Random(seed), list(BEFORE), list(AFTER)
    first = [before[seed % len(before)], *chance.sample(before, chance.randint(0, 1))]
    last = [after[seed % len(after)], *chance.sample(after, chance.randint(0, 2))]
    return first, chance.sample(last, len(last))


def assert_scored_once(table, sampler, before, after, **options):
    """The result must be that of the same query over a stored copy of the scored rows."""
    for step in before:
        table = BEFORE[step](table)
    query = sampler.score.with_column(table, "y", "id", "text", **options).select("id", "k", "y")
    for step in after:
        query = AFTER[step](query)
    got, answers, reaching = query.collect(), sampler.answers(), table.collect()
    assert answers.keys() <= {row.id for row in reaching}, "it saw rows that were excluded"
    # A row that was not scored cannot matter, whatever its value.
    rows = ", ".join(f"({r.id}L, {r.k}, {answers.get(r.id, 0.5)}d)" for r in reaching)
    stored = table.sparkSession.sql(
        f"select * from values (null, null, null){rows and ', '}{rows} t(id, k, y)"
    )
    stored = stored.where("id is not null")
    for step in after:
        stored = AFTER[step](stored)
    assert sorted(map(repr, map(tuple, got))) == sorted(map(repr, map(tuple, stored.collect())))
