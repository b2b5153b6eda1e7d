"""A rank's rows and their order depend on the table's contents, the seed, the epoch and the ranks."""

import itertools
import json
import runpy
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from harness import setting_of
from hypothesis import given
from hypothesis import strategies as st

import spark_gpu_bind as sgb
from spark_gpu_bind.data import contents
from spark_gpu_bind.data.store import RowStore
from spark_gpu_bind.gang.rank import order

RELEASED = Path(__file__).with_name("released")
SCHEMA = pa.schema(
    {
        "flag": pa.bool_(),
        "text": pa.string(),
        "lists": pa.list_(pa.list_(pa.int8())),
        "pair": pa.struct({"a": pa.binary(), "b": pa.null()}),
        "map": pa.map_(pa.string(), pa.float32()),
    }
)
VALUES = {
    "flag": st.booleans(),
    "text": st.text("aé", max_size=3),
    "lists": st.lists(st.none() | st.lists(st.none() | st.integers(0, 2), max_size=3), max_size=3),
    "pair": st.fixed_dictionaries({"a": st.none() | st.binary(max_size=2)}),
    "map": st.dictionaries(st.sampled_from("ab"), st.sampled_from([None, 1.5])),
}
TABLES = st.lists(st.fixed_dictionaries({k: st.none() | v for k, v in VALUES.items()}), max_size=12)


def store_of(rows, cuts=(), budget=1 << 20, schema=SCHEMA):
    store, whole = RowStore(schema, budget), pa.RecordBatch.from_pylist(rows, schema)
    edges = sorted({0, len(rows), *(cut for cut in cuts if cut < len(rows))})
    store.extend(whole[start:end] for start, end in itertools.pairwise(edges))
    return store


def rows_of(batches):
    return [row for batch in batches for row in batch.to_pylist()]


@given(TABLES, st.sets(st.integers(1, 11)), st.sampled_from([1, 99, 1 << 20]), TABLES)
def test_order_and_digest_do_not_depend_on_blocks_or_on_what_spilled(rows, cuts, budget, others):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "STRETCH_BYTES", 50)
        patch.setattr(order, "WINDOW_BYTES", 120)
        whole, cut = (order.by_contents(s) for s in (store_of(rows), store_of(rows, cuts, budget)))
        shuffled = rows_of(whole.batches([1]))
        assert shuffled == rows_of(cut.batches([1]))
    assert sorted(map(repr, shuffled)) == sorted(map(repr, rows_of(whole.batches(None))))
    assert whole.digest() == cut.digest()
    other = store_of(others + rows[len(others) :])
    same = rows_of(other.batches()) == rows_of(whole.batches(None))
    assert (contents.digest(other.batches()) == contents.digest(whole.batches(None))) == same


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.sampled_from([1 << 20, 40]))
def test_ranks_even_out_their_shares_unless_that_would_move_too_much(counts, most_bytes):
    schema, ids = pa.schema({"id": pa.int64()}), itertools.count()
    stores = [store_of([{"id": next(ids)} for _ in range(n)], {2, 7}, 20, schema) for n in counts]
    offers, meeting = [None] * len(counts), threading.Barrier(len(counts), timeout=60)

    def even_out(rank):
        def gather(offer):
            offers[rank] = offer
            meeting.wait()
            return offers

        return order.even_out(stores[rank], rank, counts, gather)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(counts)) as ranks:
        patch.setattr(order, "MOST_MOVED_BYTES", most_bytes)
        answers = list(ranks.map(even_out, range(len(counts))))
    held = [[row["id"] for row in rows_of(store.batches())] for store in stores]
    assert answers == [list(map(len, held))] * len(counts) == [[s.rows for s in stores]] * len(held)
    assert sorted(itertools.chain(*held)) == list(range(sum(counts)))
    assert max(answers[0]) - min(answers[0]) <= 1 or (most_bytes == 40 and answers[0] == counts)


@pytest.mark.versions
def test_partitions_routes_and_checkpoints_change_nothing_that_a_rank_is_served(spark, tmp_path):
    def served(ctx):
        order.STRETCH_BYTES, order.WINDOW_BYTES = 200, 600
        ctx.training._order = None
        return [
            [batch["id"].tolist() for batch in ctx.batches(8, "numpy", columns=["id"], **options)]
            for options in (
                {},
                {"shuffle": True, "epochs": 2},
                {"split": "validation"},
                {"drop_last": True},
            )
        ]

    def run(table, **options):
        held_out = table.where("id % 10 = 0")
        return sgb.run(served, table, 2, device="cpu", validation=held_out, **options)

    table = spark.range(0, 99, 1, 1).selectExpr("id", "repeat('x', id % 7) text", "null nothing")
    table = table.withColumn("nothing", table.nothing.cast("int"))
    first, second = expected = run(table)
    assert [sum(map(len, rank[0])) for rank in expected] == [50, 49]
    assert sorted(itertools.chain(*first[0], *second[0])) == list(range(99))
    assert sorted(itertools.chain(*first[2], *second[2])) == list(range(0, 99, 10))
    assert first[3] == first[0][:6] and second[3] == second[0][:6]
    backwards = table.repartition(5).sortWithinPartitions("id", ascending=False)
    assert run(backwards, checkpoint_dir=tmp_path, memory_budget=100) == expected
    with setting_of(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 2):
        assert run(table.repartition(3, "text"), direct_read=False) == expected


@pytest.mark.parametrize(
    "name", [pytest.param("mapped", marks=pytest.mark.versions), "arrow", "unbalanced"]
)
def test_checkpoints_of_format_1_resume_in_their_own_order(spark, tmp_path, name):
    run = runpy.run_path(str(RELEASED / "make.py"))["run"]
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    if name == "mapped":  # and again from one that this version has saved
        with pytest.raises(sgb.GpuBindError, match="InterruptedError"):
            run(spark, name, folder, stop=16)
    assert run(spark, name, folder) == json.loads((RELEASED / "undisturbed.json").read_text())[name]


@pytest.mark.versions
def test_a_table_of_many_columns_is_ordered(spark):
    table = spark.range(9).selectExpr(*(f"id + {n} c{n}" for n in range(100)))
    assert sgb.run(lambda ctx: ctx.rows, table, 2, device="cpu", validation=table) == [5, 4]


@pytest.mark.versions
def test_rows_that_sparks_keys_call_equal_have_one_order_and_digest(spark):
    def served(ctx):
        order = ctx.training.settle()
        return order.digest(), [row["times"] for row in rows_of(order.batches(None))]

    columns = ["map('at', timestamp_micros(id div 2)) times", "if(id % 2 = 0, 0d, double('-0')) x"]
    up, down = (spark.range(*ends, 1).selectExpr(*columns) for ends in [(0, 8, 1), (7, -1, -1)])
    options = {"device": "cpu", "direct_read": False}
    assert sgb.run(served, up, **options) == sgb.run(served, down, **options)
