"""Small pieces are merged into one Parquet file by rewriting its footer. Readers must not notice."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import setting_of

from spark_gpu_bind.testing import simulated_cluster
from spark_gpu_bind.writing.driver import Driver

COLUMNS = [
    "string(id % 3)", "sha(string(id))", "nullif(id % 5, 0)", "id / 7", "id % 2 = 0", "int(null)",
    "sequence(0, id % 4)", "map(id, array(string(id)))", "named_struct('a', id, 'b', binary('x'))",
    "cast(id / 3 as decimal(30, 9))", "date_from_unix_date(int(id))",
]  # fmt: skip


@pytest.fixture(scope="module")
def spark():
    with simulated_cluster(1, master="local[2]") as cluster:
        yield cluster.spark


def write_pieces(spark, folder, chance, count):
    chosen = [f"{text} c{n}" for n, text in enumerate(chance.sample(COLUMNS, chance.randint(1, 6)))]
    rows = spark.range(0, chance.choice([count, 300, 9000]), 1, count).selectExpr("id", *chosen)
    rows.write.options(
        compression=chance.choice(["snappy", "zstd", "none"]),
        **{
            "parquet.page.row.count.limit": chance.choice([50, 20_000]),
            "parquet.block.size": chance.choice([4096, 1 << 27]),
            "parquet.enable.dictionary": chance.choice([True, False]),
            "parquet.bloom.filter.enabled#id": chance.choice([True, False]),
            "parquet.bloom.filter.expected.ndv#id": 1000,
            "parquet.writer.version": chance.choice(["v1", "v2"]),
        },
    ).parquet(str(folder))
    return rows, sorted(folder.glob("part-*"))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.versions), *range(1, 10)])
def test_a_merged_file_has_its_pieces_rows_for_every_reader(spark, tmp_path, seed):
    chance, driver, out = random.Random(seed), Driver(spark), tmp_path / "out"
    rows, pieces = write_pieces(spark, tmp_path / "pieces", chance, chance.randint(2, 6))
    expected = pa.concat_tables(map(pq.read_table, pieces))
    driver.ask("publish", path=str(out), pieces=list(map(str, pieces)))

    (file,) = out.iterdir()
    assert pq.read_table(out).equals(expected) and not any(map(Path.exists, pieces))
    with setting_of(spark, "spark.sql.files.maxPartitionBytes", file.stat().st_size // 3):
        merged = spark.read.parquet(str(out))
        assert sorted(merged.collect()) == rows.collect()
        last = expected.num_rows - 1
        assert merged.where(f"id = {last}").collect() == rows.where(f"id = {last}").collect()


def test_pieces_with_other_columns_start_another_file(spark, tmp_path):
    for name in "ab":
        spark.range(0, 3, 1, 1).toDF(name).write.parquet(str(tmp_path / name))
    pieces = [str(file) for file in tmp_path.glob("[ab]/part-*")]
    Driver(spark).ask("publish", path=str(tmp_path / "out"), pieces=pieces)
    assert sorted(pq.read_schema(file).names for file in tmp_path.glob("out/*")) == [["a"], ["b"]]


def test_a_filter_does_not_take_one_pieces_index_for_anothers(spark, tmp_path):
    """The pieces have the same layout, so the second's old offsets lead to the first's indexes."""
    plain = {"compression": "none", "parquet.enable.dictionary": False}
    spark.range(0, 200, 1, 2).write.options(**plain).parquet(str(tmp_path / "pieces"))
    pieces = sorted(map(str, tmp_path.glob("pieces/part-*")))
    Driver(spark).ask("publish", path=(out := str(tmp_path / "out")), pieces=pieces)
    assert spark.read.parquet(out).where("id = 150").collect() == [(150,)]


def test_row_groups_are_all_numbered_or_none_is(spark, tmp_path):
    """Comet and the other readers that are built on Arrow for Rust refuse a mixture."""
    spark.range(0, 200, 1, 2).write.parquet(str(tmp_path / "pieces"))
    pieces = sorted(map(str, tmp_path.glob("pieces/part-*")))
    Driver(spark).ask("publish", path=str(tmp_path / "out"), pieces=pieces)
    (data,), java = map(Path.read_bytes, tmp_path.glob("out/*")), spark._jvm
    footer = java.java.io.ByteArrayInputStream(data[-8 - int.from_bytes(data[-8:-4], "little") :])
    groups = java.org.apache.parquet.format.Util.readFileMetaData(footer).getRow_groups()
    assert [group.isSetOrdinal() for group in groups] == [False, False]
