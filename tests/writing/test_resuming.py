"""`write_resumable` to Parquet on a local disk."""

import contextlib
import io
import re
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import eventually, setting_of
from pyspark.sql import functions as F
from resuming import CHECKS, FOLDER_CHECKS, Model, Target, check_a_reader_meanwhile, last_answers

import spark_gpu_bind as sgb
from spark_gpu_bind.errors import DataError, OutputError, ScoringError, SettingError
from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.writing import keys, resumable
from spark_gpu_bind.writing.record import Record
from spark_gpu_bind.xgboost import XGBClassifier


@pytest.fixture(scope="module")
def spark():
    conf = {"spark.sql.shuffle.partitions": 6}
    with simulated_cluster(1, master="local[2,2]", conf=conf) as cluster:
        yield cluster.spark


@pytest.fixture
def model(spark, tmp_path):
    return Model(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def target(spark, out):
    return Target(spark, lambda: spark.read.parquet(str(out)), path=out)


def doubled(todo):
    return todo.withColumn("y", F.col("id") * 2)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def files_with_rows(out):
    return [file for file in out.glob("*.parquet") if pq.read_metadata(file).num_rows]


@pytest.mark.versions
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.lowest
def test_a_folder_of_parquet(target, model, check):
    check(target, model)


@pytest.mark.parametrize("check", FOLDER_CHECKS)
def test_kills_and_retries_keep_the_finished_rows(target, model, check):
    check(target, model)


@contextlib.contextmanager
def streamed(spark, out):
    """Gives a function that returns all rows that Spark's file stream has read from the output."""
    rows = spark.readStream.schema("id long, y long, error string").parquet(str(out))
    query = rows.writeStream.format("memory").queryName(f"q{uuid.uuid4().hex}").start()
    try:
        yield lambda: query.processAllAvailable() or spark.table(query.name).collect()
    finally:
        query.stop()


@pytest.mark.versions
def test_a_file_stream_gets_every_row_once(spark, target, model, out):
    model.will("wait", 100)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, spark.range(0, 200, 1, 1), model, commit_seconds=0.1)
        try:
            assert eventually(lambda: model.is_waiting(100) and target.stored())
            with streamed(spark, out) as rows_so_far:
                assert 0 < len(rows_so_far()) <= 100
                model.will_not("wait", 100)
                call.result()
                assert sorted(row.id for row in rows_so_far()) == list(range(200))
        finally:
            model.will_not("wait", 100)


def test_a_file_stream_gets_the_rows_of_a_retry_and_no_good_row_again(spark, target, model, out):
    model.will("refuse", 1)
    target.write(4, model)
    model.will_not("refuse", 1)
    with streamed(spark, out) as rows_so_far:
        assert len(rows_so_far()) == 4
        target.write(4, model, retry_errors=True)
        assert sorted(row.id for row in rows_so_far() if row.error is None) == [0, 1, 2, 3]


def test_many_commits_leave_only_rows_and_load_the_model_once(spark, target, model, out):
    read = spark.sparkContext.accumulator(0)

    def counted(batches):
        for batch in batches:
            read.add(batch.num_rows)
            yield batch

    def function(todo):
        return model(todo.mapInArrow(counted, todo.schema))

    check_a_reader_meanwhile(target, model, function)
    assert sorted(pq.read_table(out)["id"].to_pylist()) == list(range(500))
    assert ((model.folder / "loads").read_text(), read.value) == ("x", 500)
    assert set(files_in(out)) == {*out.glob("*.parquet"), out / "_spark_gpu_bind/record.json"}


@pytest.mark.parametrize(
    "options",
    [{"direct_read": False}, {"shared": True, "prepare": list}, {"shared": True, "concurrency": 2}],
    ids=str,
)
def test_rows_are_committed_long_before_sparks_batch_is_scored(target, tmp_path, options):
    check_a_reader_meanwhile(target, Model(tmp_path, **options))


def test_format_1_is_resumed(target, out):
    (out / "_spark_gpu_bind").mkdir(parents=True)
    record = (
        '{"format": 1, "key": ["id"], "version": "a", "columns": {"id": "bigint", "y": "bigint"}}'
    )
    (out / "_spark_gpu_bind/record.json").write_text(record)
    pq.write_table(pa.table({"id": [1], "y": [7]}), out / f"part-{uuid.uuid4()}.parquet")
    target.write(3, doubled, version="a")
    assert target.stored() == {0: 0, 1: 7, 2: 4}
    assert Record.parse(record.encode(), "").digest == "694a31859be7d0c2"  # names its leftovers


def test_a_task_that_dies_after_a_commit_loses_only_what_it_had_not_kept(spark, target, model):
    model.will("wait", 300)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, spark.range(0, 400, 1, 1), model, commit_seconds=0.1)
        assert eventually(lambda: model.is_waiting(300))
        eventually(lambda: len(target.stored()) >= 200)
        kept = target.stored()
        model.will("die", 300)
        assert call.result() == sgb.WriteSummary(400, 0, 0, 0)
    answers = model.answers()
    assert len(kept) >= 200 and all(answers[n] == [y] for n, y in kept.items())
    assert target.stored() == last_answers(answers)


def test_a_row_that_always_fails_ends_the_call_with_its_error(target, model):
    model.will("refuse", 7)
    with pytest.raises(ScoringError, match=r"(?s)cannot read 7.*run the same call again"):
        target.write(100, model.strict)
    assert 7 not in target.stored()


@pytest.mark.parametrize("bound", [32 << 20, 1], ids=["broadcast", "shuffled"])
@pytest.mark.parametrize("done", [20, 180])
def test_every_way_to_find_the_missing_rows_keeps_all_slots_busy(
    spark, target, monkeypatch, bound, done
):
    def function(todo):
        return todo.selectExpr("*", "spark_partition_id() y", "if(id < fails, 'no', null) e")

    def rows(count, fails):
        return spark.range(0, count, 1, 2).selectExpr("id", "string(id % 7) k", f"{fails} fails")

    monkeypatch.setattr(keys, "_BROADCAST_BYTES", bound)
    options = {"key": ["k", "id"], "error_col": "e"}
    assert target.write(rows(done, 10), function, **options).failed == 10
    summary = target.write(rows(200, 0), function, retry_errors=True, **options)
    assert summary == sgb.WriteSummary(210 - done, done - 10, 0, 0)
    assert set(target.stored("e").items()) == {(n, None) for n in range(200)}
    assert {y for n, y in target.stored().items() if n >= done} == {0, 1}


def test_keys_of_every_kind_are_found_again(spark, out):
    rows = spark.range(6).selectExpr(
        "double(array('nan', '-0.0', 'inf', '1e-300', '1', '2')[int(id)]) `a.b`",
        "timestamp_micros(id) `when`",
        "binary(string(id)) `c``d`",
        "named_struct('n', nullif(id, 1)) s",
        "array(id) l",
        "array('', ' ', 'a', 'A', 'é', 'a ')[int(id)] t",
        "cast(id / 3 as decimal(30, 9)) m",
    )
    key = [name.upper() for name in rows.columns]
    assert sgb.write_resumable(rows.limit(4), lambda todo: todo, out, key=key).written == 4
    assert sgb.write_resumable(rows, lambda todo: todo, out, key=key[::-1]).written == 2
    assert spark.read.parquet(str(out)).count() == 6


def test_a_path_is_not_a_pattern_and_columns_may_come_in_another_order(spark, tmp_path):
    out = tmp_path / "run=1" / "a [b]{c}* 100%20é"
    sgb.write_resumable(spark.range(5), doubled, f"{out}/", key="id")
    swapped = lambda todo: doubled(todo).select("y", "id")  # noqa: E731
    assert sgb.write_resumable(spark.range(8), swapped, out, key="id").skipped == 5
    tables = [pq.ParquetFile(file).read() for file in out.glob("*.parquet")]
    assert sorted(tuple(row.values()) for t in tables for row in t.to_pylist()) == [
        (n, n * 2) for n in range(8)
    ]


def test_an_empty_input_leaves_a_table_with_the_columns(target):
    assert target.write(0, doubled, progress=True) == sgb.WriteSummary(0, 0, 0, 0)
    assert (target.read().columns, target.stored()) == (["id", "y"], {})


def test_an_output_without_rows_takes_a_corrected_call(target):
    target.write(0, lambda todo: todo.selectExpr("id", "'text' y"), version=1)
    target.write(3, doubled, version=2)
    assert target.stored() == {0: 0, 1: 2, 2: 4}


def test_a_cached_copy_of_the_output_does_not_hide_its_rows(target):
    target.write(3, doubled)
    cached = target.read().cache()
    cached.count()
    assert [target.write(6, doubled).written for _ in range(2)] == [3, 0]
    assert len(target.stored()) == 6
    cached.unpersist()


def test_a_damaged_file_is_never_taken_for_missing_rows(spark, target, out):
    target.write(3, doubled)
    (file,) = files_with_rows(out)
    file.write_bytes(file.read_bytes()[:-3])
    ignoring = setting_of(spark, "spark.sql.files.ignoreCorruptFiles", "true")
    with ignoring, pytest.raises(Exception, match=file.name):
        target.write(3, doubled)


def test_a_retry_that_was_stopped_keeps_its_rows(target, model, monkeypatch):
    model.will("refuse", 1, 2)
    target.write(9, model)
    model.will_not("refuse", 1, 2)
    model.answers()

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resumable.Files, "replace", interrupted)
        target.write(9, model, retry_errors=True)
    assert target.write(9, model) == sgb.WriteSummary(0, 9, 0, 0)
    assert model.answers() == {n: [target.stored()[n]] for n in (1, 2)}


def test_a_file_of_good_and_failed_rows_is_resumed_but_never_rewritten(spark, target, model, out):
    def without_a_scorer(todo):
        return todo.selectExpr("id", "-id y", "if(id = 1, 'no', null) error")

    target.write(3, without_a_scorer)  # it is not told of the errors
    (file,) = files_with_rows(out)
    before = file.read_bytes()
    digest = Record.parse((out / "_spark_gpu_bind/record.json").read_bytes(), "").digest
    (retried := out / f"_spark_gpu_bind/retried-{digest}").mkdir()  # as a killed retry leaves it
    row = {"id": [1], "y": [7], "error": pa.nulls(1, pa.string())}
    pq.write_table(pa.table(row), retried / f"part-{uuid.uuid4()}.parquet")
    assert target.write(4, model) == sgb.WriteSummary(1, 3, 0, 1)
    model.answers()
    with pytest.raises(OutputError, match=f"{file.name} without .* Copy the good rows"):
        target.write(4, model, retry_errors=True)
    assert (file.read_bytes(), model.answers()) == (before, {})

    good, new = target.read().where("error is null"), out.with_name("new")
    target.write(good, lambda rows: rows, path=new)
    assert target.write(4, model, path=new, retry_errors=True) == sgb.WriteSummary(1, 3, 0, 0)


def test_a_column_of_results_and_errors_counts_as_failed(target, model):
    model.will("refuse", 1)
    safe = model.score.with_errors()
    assert target.write(4, lambda todo: todo.withColumn("y", safe("id"))).failed == 1


@pytest.mark.parametrize("direct_read", [True, False])
def test_xgboost_scores_only_new_rows(spark, target, tmp_path, direct_read):
    table = spark.range(300).selectExpr("id", "float(id % 7) x", "int(id % 7 > 3) label")
    fitted = XGBClassifier(workers=1, device="cpu", n_estimators=3, features=["x"]).fit(table)
    fitted.set(fitted.getParam("direct_read"), direct_read)
    table.write.parquet(source := str(tmp_path / "source"))
    table = spark.read.parquet(source)
    assert target.write(table.where("id < 100"), fitted.transform).written == 100
    assert target.write(table, fitted.transform).written == 200
    assert sorted(target.read().collect()) == sorted(fitted.transform(table).collect())


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("screen", [Terminal, io.StringIO])
def test_progress_moves_while_a_task_runs(spark, target, model, monkeypatch, screen):
    monkeypatch.setattr("spark_gpu_bind.writing.progress._LINE_SECONDS", 0.2)
    target.write(100, model)
    model.will("refuse", 105)
    model.will("wait", 300)
    moved = r"(1[2-9]\d|[23]\d\d)/400 rows \[[\d:]+, [\d:]+ left, +[\d.]+ rows/s, 1 errors\]"
    with contextlib.redirect_stderr(shown := screen()), ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, spark.range(0, 400, 1, 1), model, progress=True)
        seen = eventually(lambda: re.search(moved, shown.getvalue()))
        model.will_not("wait", 300)
        call.result()
    assert seen and "400/400 rows" in shown.getvalue().splitlines()[-1]
    assert ("\r" in shown.getvalue()) == (screen is Terminal)


def twice(batches):
    for batch in batches:
        yield batch
        yield batch


def all_but_one(batches):
    for batch in batches:
        yield batch.slice(1)


def shifted(batches):
    for batch in batches:
        yield batch.assign(id=batch.id + 1000)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: doubled(t).drop("id"), "drops or alters the key id"),
        (lambda t: doubled(t).withColumn("id", F.col("id") + 1), "drops or alters the key id"),
        (lambda t: doubled(t).withColumn("id", F.col("id").cast("int")), "from bigint to int"),
        (lambda t: doubled(t).where("y > 4"), "its Filter could give none or several"),
        (lambda t: t.select("id", F.explode(F.array("id", "id")).alias("y")), "its Generate"),
        (lambda t: doubled(t).union(doubled(t)), "its Union"),
        (lambda t: doubled(t.sparkSession.range(9)), "not made from its argument"),
        (
            lambda t: t.withColumn("y", F.udf(lambda n: n, "long")("id")).orderBy("y"),
            "would hold back",
        ),
        (lambda t: doubled(t).select("id", "y", "y"), "2 columns are named 'y'"),
        (lambda t: doubled(t.mapInArrow(twice, "id long")), "a key twice"),
        (lambda t: doubled(t.mapInArrow(all_but_one, "id long")), "no row for 1 of"),
        (lambda t: doubled(t.mapInPandas(shifted, "id long")), "one that it was not given"),
    ],
)
def test_a_function_that_does_not_keep_each_key_once_is_refused(target, function, message):
    target.write(3, doubled)
    with pytest.raises(DataError, match=message):
        target.write(9, function)
    assert target.stored() == {0: 0, 1: 2, 2: 4}


def test_a_function_may_look_values_up_and_arrange_rows_before_it_scores(spark, target, model):
    names = spark.range(5).selectExpr("id k", "string(id) name")
    rows = spark.range(20).withColumn("k", F.col("id") % 5).join(names, "k")

    def function(todo):
        return model(todo.repartition(3).sortWithinPartitions("name")).drop("k")

    assert target.write(rows, function).written == 20
    assert target.stored() == last_answers(model.answers())


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("nullif(id, 4)", r"\(id\) is null in 1 rows"),
        ("least(id, 7)", r"1 values repeat, such as \(7\)"),
        ("monotonically_increasing_id()", "computed anew in each run"),
        ("map(id, id)", "cannot compare the key"),
    ],
)
def test_bad_keys_are_refused_before_a_row_is_scored(spark, target, model, key, message):
    with pytest.raises(DataError, match=message):
        target.write(spark.range(9).selectExpr(f"{key} id"), model)
    assert model.answers() == {}


def test_a_key_that_parquet_would_round_is_refused(spark, target):
    rounding = setting_of(spark, "spark.sql.parquet.outputTimestampType", "TIMESTAMP_MILLIS")
    with rounding, pytest.raises(DataError, match="would round the key"):
        target.write(spark.range(3).selectExpr("timestamp_micros(id) id"), lambda todo: todo)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": "idd"}, DataError, "Did you mean 'id'"),
        ({"key": []}, SettingError, "name one column"),
        ({"key": "x"}, OutputError, r"has the key \['id'\]"),
        ({"version": "b"}, OutputError, "version=None, and this call has version='b'"),
        ({"commit_seconds": "60s"}, SettingError, "a number of seconds"),
        ({"retry_errors": True}, SettingError, "finds no column of errors"),
        ({"format": "csv"}, SettingError, "parquet, delta, iceberg"),
        ({"format": "delta"}, OutputError, "holds something that"),
        ({"table": "t"}, SettingError, "either a path or table="),
        ({"table": "t; drop table u", "path": None}, SettingError, "give a name such as"),
        ({"table": "t", "path": None}, SettingError, "pass format='delta'"),
        ({"path": ""}, SettingError, "give a folder's path"),
        ({"path": "nowhere://bucket/x"}, OutputError, "nowhere"),
    ],
)
def test_other_arguments_are_refused_and_change_nothing(
    spark, target, out, options, error, message
):
    rows = spark.range(9).selectExpr("id", "-id x")
    target.write(rows.limit(3), doubled)
    before = files_in(out)
    with pytest.raises(error, match=message):
        target.write(rows, doubled, **options)
    assert files_in(out) == before


def test_a_place_that_holds_something_else_is_left_alone(spark, target, out):
    def assert_refused(message):
        before = files_in(out.parent)
        with pytest.raises(OutputError, match=message):
            target.write(9, doubled)
        assert files_in(out.parent) == before

    out.write_text("notes")
    assert_refused("is a file")
    out.unlink()
    doubled(spark.range(3)).write.parquet(str(out))
    assert_refused("did not put there: part-0000")
    shutil.rmtree(out)
    target.write(3, doubled)
    (file,) = files_with_rows(out)
    shutil.copy(file, copy := out / f"part-{'0' * 36}.parquet")
    assert_refused("more than once")
    copy.unlink()
    (record := out / "_spark_gpu_bind/record.json").write_text('{"format": 2}')
    assert_refused("from a later release")
    record.unlink()
    assert_refused("no record of the model")


def test_a_writer_whose_claim_was_taken_over_commits_no_more(spark, target, model, out):
    model.will("wait", 5)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(target.write, spark.range(0, 9, 1, 1), model)
        assert eventually(lambda: model.is_waiting(5))
        for _ in range(2):  # it may be renewing the claim
            for claim in out.glob("_spark_gpu_bind/.spark-gpu-bind-*"):
                claim.unlink()
            time.sleep(0.3)
        model.will_not("wait", 5)
        with pytest.raises(OutputError, match="took the output over"):
            call.result()
    assert target.stored() == {}
