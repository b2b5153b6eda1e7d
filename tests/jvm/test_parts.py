"""The Java parts fail apart, and lanes fail no query that the Arrow route can run."""

import shutil
import sys
import textwrap

import pytest
from harness import ROOT, last_json, python, run, thorough

pytestmark = pytest.mark.slow
JOB = """
import json, warnings, zipfile, numpy as np, spark_gpu_bind as sgb
from pyspark.sql import functions as F
from spark_gpu_bind.testing import simulated_cluster
{before}
with simulated_cluster(1, master="local[2]") as cluster, warnings.catch_warnings(record=True) as caught:
    spark = cluster.spark
    spark.range(200).write.parquet("{folder}/table")
    draw = lambda x: np.random.default_rng().random(len(x))
    score = sgb.predict_udf(lambda _: draw, "double", "numpy", device="cpu")
    table = spark.read.parquet("{folder}/table").distinct()
    high = table.withColumn("y", score("id")).where("y > 0.5")
    assert min(row.y for row in high.collect()) > 0.5
    wide = spark.read.parquet("{folder}/table").select(score(F.array(*[F.col("id").cast("float")] * 9)))
    plan = wide._jdf.queryExecution().executedPlan().toString()
    assert sgb.run(lambda ctx: ctx.rows, table, device="cpu") == [len(wide.collect())]
working = [word for word in ("scorer_result", "mapped_rows", "PackColumns") if word in plan]
print(json.dumps([working, [str(w.message) for w in caught if "through Arrow" in str(w.message)]]))
"""
# As in a jar that was compiled for another Spark: a class calls a method that this one lacks.
MISFIT = """
from spark_gpu_bind.jvm import compiler
def build_jar(*arguments, build=compiler.build_jar):
    with zipfile.ZipFile(jar := build(*arguments)) as built:
        files = {{name: built.read(name) for name in built.namelist()}}
    old = files[name := "spark_gpu_bind/{name}.class"]
    files[name] = old.replace(b"{method}", b"{method}".upper())
    assert files[name] != old
    with zipfile.ZipFile(jar, "w") as changed:
        for name, data in files.items():
            changed.writestr(name, data)
    return jar
compiler.build_jar = build_jar
"""


@pytest.mark.parametrize(
    ("name", "method", "working", "told"),
    [
        ("RowSender", "getSizeInBytes", ["scorer_result"], None),
        thorough("Pruning", "containsPattern", ["mapped_rows"], "nondeterministic"),
    ],
)
def test_a_part_that_does_not_link_is_off_and_the_others_work(
    tmp_path, name, method, working, told
):
    done = python(JOB.format(before=MISFIT.format(name=name, method=method), folder=tmp_path))
    found, warned = last_json(done)
    assert found == working and len(warned) == (told is None)
    assert method.upper() in (done.stderr if told else warned[0]) and (told or "") in done.stderr


def test_a_part_that_does_not_compile_is_off_and_the_others_work(tmp_path):
    copy = shutil.copytree(
        ROOT / "spark_gpu_bind",
        tmp_path / "spark_gpu_bind",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (copy / "jvm/parts/packing/Scans.java").write_text("class Scans extends Absent {}")
    job = JOB.format(before="", folder=tmp_path)
    done = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{job}")
    assert last_json(done) == [["scorer_result", "mapped_rows"], []]
    assert done.stderr.count("Spark builds arrays of features itself") == 1


LENGTHS = """
import spark_gpu_bind as sgb
from spark_gpu_bind.testing import simulated_cluster
with simulated_cluster(1, master="local[1]", conf={conf}) as cluster:
    score = sgb.predict_udf(lambda _: lambda texts: list(map(len, texts)), "long", "numpy", device="cpu")
    scored = cluster.spark.range(0, {rows}, 1, 1).selectExpr("repeat(string(id % 10), {size}) text").select(score("text").alias("n"))
    assert "mapped_rows" in scored._jdf.queryExecution().executedPlan().toString()
    print(scored.repartition(2).groupBy().sum().first()[0])
"""


def test_a_row_of_an_eighth_of_the_heap_is_scored():
    job = LENGTHS.format(conf={"spark.driver.memory": "2400m"}, rows=1, size=300 << 20)
    assert last_json(python(job)) == 300 << 20


def test_lanes_leave_a_small_disk_to_spark(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if run([*unshare, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    small = 'for at in /dev/shm "$0"; do mount -t tmpfs -o size=64m small "$at"; done; exec "$@"'
    job = LENGTHS.format(conf={"spark.local.dir": str(tmp_path)}, rows=200_000, size=1000)
    done = run([*unshare, "sh", "-ec", small, tmp_path, sys.executable, "-c", textwrap.dedent(job)])
    assert last_json(done) == 200_000_000
