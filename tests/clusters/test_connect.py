import pytest
from harness import last_json, python

from spark_gpu_bind.spark.version import spark_version
from spark_gpu_bind.testing import SimulatedMachine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.versions,
    pytest.mark.skipif(spark_version() < (4, 0), reason="PySpark 3.5 ships no Connect server"),
]

CONNECT = """
import contextlib, io, json, os, tempfile, warnings
from pyspark.sql import SparkSession, functions as F
import spark_gpu_bind as sgb
from spark_gpu_bind.testing.touch import touch_gpu, touch_gpu_in_native_thread
from spark_gpu_bind.xgboost import XGBClassifier, XGBModel

warnings.filterwarnings("error", "Rows go through Arrow")
builder = SparkSession.builder.remote("local[2]").config("spark.ui.enabled", "false")
builder = builder.config("spark.connect.grpc.binding.address", "127.0.0.1")
spark = sgb.configure(builder).getOrCreate()
seen = {"session": type(spark).__module__, "mask": os.environ.get("CUDA_VISIBLE_DEVICES")}
arrivals = tempfile.mkdtemp()
if other := hasattr(type(spark), "newSession") and spark.newSession():
    other.range(1).collect()  # before there are rules to inherit

@F.udf("array<string>")
def gpu_while_both_run(id):
    import time
    os.mkdir(f"{arrivals}/{id}")
    while len(os.listdir(arrivals)) < 2:
        time.sleep(0.05)
    return [touch_gpu_in_native_thread(), sgb.assignment().device.uuid]

seen["tasks"] = [row[0] for row in spark.range(0, 2, 1, 2).select(gpu_while_both_run("id")).collect()]
report = sgb.audit(spark)
holders = [(gpu.uuid, h) for e in report.executors for gpu in e.gpus for h in gpu.holders]
seen["audit"] = {"problems": report.problems, "held": [[uuid, h.assigned] for uuid, h in holders]}
# After the audit, since a gang ends the idle workers on its cards.
seen["ranks"] = sgb.run(lambda ctx: [touch_gpu(), ctx.device.uuid], workers=2)

seen["counts at first"] = sgb.scoring_counts(spark)
score = sgb.predict_udf(lambda device: lambda ids: ids * 2, "long", "numpy")
seen["scores"] = [row[0] for row in spark.range(3).select(score("id")).collect()]
invert = sgb.predict_udf(lambda device: lambda ids: [1 // int(n) for n in ids], "long", "numpy", prepare=list, shared=True, name="invert")
seen["errors"] = invert.with_column(spark.range(2), "y", "id", error_col="error").collect()
seen["counts"] = [[each.scorer, each.rows, each.errors] for each in sgb.scoring_counts(spark)]
async def negated(number):
    return -number
ask = sgb.predict_udf(lambda device: negated, "long", each_row=True, shared=True, timeout=60)
seen["calls"] = [row[0] for row in spark.range(0, 40, 1, 8).select(ask("id")).collect()]
with contextlib.redirect_stdout(io.StringIO()) as plan:
    score.with_column(spark.range(3), "y", "id").explain()
seen["plan"] = plan.getvalue()
import numpy as np
draw = sgb.predict_udf(lambda device: lambda ids: np.random.default_rng().random(len(ids)), "double", "numpy")
drawn = spark.range(200).distinct().withColumn("y", draw("id"))
seen["drawn"] = drawn.where("y > 0.5").union(drawn.where("y <= 0.5")).orderBy("id").select("id").collect()
spark.range(99).write.parquet(files := tempfile.mkdtemp(), mode="overwrite")
last = sgb.predict_udf(lambda device: lambda rows: rows[:, -1], "long", "numpy")
packed = spark.read.parquet(files).select(last(F.array(*[F.col("id").cast("float")] * 9)))
with contextlib.redirect_stdout(io.StringIO()) as plan:
    packed.explain()
seen["packed"] = ["PackColumns" in plan.getvalue(), sorted(row[0] for row in packed.collect())]
table = spark.range(200).selectExpr("string(id % 4) kind", "if(id % 2 = 0, 'even', 'odd') label")
XGBClassifier(workers=2, device="cpu", n_estimators=5).fit(table).save(path := tempfile.mkdtemp())
scored = XGBModel.load(path).transform(table).collect()
seen["classes"] = [[row.kind, row.prediction, float(row.probability[1])] for row in scored]
seen["audited"] = sgb.audit(spark).to_dict()["scorers"][-1]
out, seen["resumed"] = tempfile.mkdtemp(), []
for count, scorer in (3, invert), (5, score):
    function = lambda todo: scorer.with_column(todo, "y", "id", error_col="error")
    done = sgb.write_resumable(spark.range(count), function, out, key="id", retry_errors=True)
    seen["resumed"].append([done.written, done.skipped, done.failed])
seen["resumed"].append(sorted(spark.read.parquet(out).collect()))
try:
    seen["too many"] = sgb.run(lambda ctx: None, workers=3, wait_for_slots=2)
except sgb.GpuBindError as error:
    seen["too many"] = f"{type(error).__name__}: {error}"
if other:
    made_for_the_first = draw("id")
    try:
        seen["other session"] = other.range(3).select(made_for_the_first).collect()
    except Exception as error:
        seen["other session"] = str(error)
    seen["own column"] = draw.with_column(other.range(3), "y", "id").collect()
print("\\n" + json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """GPU 0, where unbound code would land, is not among the server's."""
    machine = SimulatedMachine(tmp_path_factory.mktemp("connect"), 3)
    found = last_json(python(CONNECT, machine, CUDA_VISIBLE_DEVICES="1,2"))
    assert found["session"] == "pyspark.sql.connect.session"
    return found | {"gpus": sorted(machine.uuids[1:])}


def test_the_client_is_guarded(seen):
    assert seen["mask"] == ""


@pytest.mark.parametrize("kind", ["tasks", "ranks"])
def test_two_at_once_are_each_on_their_own_gpu(seen, kind):
    assert sorted(seen[kind]) == [[uuid, uuid] for uuid in seen["gpus"]]


def test_the_audit_finds_the_workers_on_their_gpus(seen):
    assert seen["audit"]["problems"] == []
    assert sorted(seen["audit"]["held"]) == [[uuid, [uuid]] for uuid in seen["gpus"]]


def test_a_function_scores_each_row(seen):
    assert seen["scores"] == [0, 2, 4]
    assert seen["calls"] == [-n for n in range(40)]
    assert "mapped_rows" in seen["plan"]
    assert seen["packed"] == [True, list(range(99))]


def test_the_client_gets_each_scorers_counts(seen):
    assert seen["counts at first"] == []
    assert seen["counts"] == [["lambda", 3, 0], ["invert", 2, 1]]
    assert seen["audited"]["scorer"].startswith("xgboost-") and seen["audited"]["rows"] == 200


def test_a_scorer_that_samples_gives_each_row_one_answer(seen):
    assert seen["drawn"] == [[n] for n in range(200)]


def test_a_column_is_refused_in_a_session_without_the_rules(seen):
    if "other session" not in seen:
        pytest.skip("This client cannot open a second session")
    assert "made for another Spark session" in seen["other session"]
    assert [row[0] for row in seen["own column"]] == [0, 1, 2]


def test_a_fitted_saved_and_loaded_model_scores_each_row(seen):
    expected = sorted([[str(n), ("even", "odd")[n % 2]] for n in range(4)] * 50)
    assert sorted(row[:2] for row in seen["classes"]) == expected
    assert all(abs(odd - int(kind) % 2) < 0.2 for kind, _, odd in seen["classes"])


def test_a_write_resumes_and_retries_its_errors(seen):
    rows = [[n, y, None] for n, y in enumerate([0, 1, 0, 6, 8])]
    assert seen["resumed"] == [[3, 0, 1], [3, 2, 0], rows]


def test_too_many_workers_are_refused(seen):
    assert seen["too many"].startswith("PreflightError: 3 workers must run at once")


def test_a_shared_model_reports_bad_rows(seen):
    assert seen["errors"][1] == [1, 1, None]
    assert seen["errors"][0][1] is None and "ZeroDivisionError" in seen["errors"][0][2]
