"""`Images` in scoring and training, on the CPU. tests/hardware/test_images.py has the GPU's part."""

import pictures
import pytest

import spark_gpu_bind as sgb
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.errors import NoGpuError, SettingError
from spark_gpu_bind.inference.image_inputs import ImagePreparation

SMALL = sgb.Images(resize=64, crop=56)


def table_of(spark, files):
    rows = [(name, file and bytearray(file)) for name, file in files.items()]
    return spark.createDataFrame(rows, "name string, content binary").repartition(2)


def summing(device):
    return lambda batch: batch.sum((-1, -2))


@pytest.mark.versions
@pytest.mark.parametrize(
    "options", [{"shared": True, "batch_size": 7}, {"direct_read": False}, {"each_row": True}]
)
def test_each_row_gets_its_picture_or_its_error(spark, options):
    good = {
        name: file
        for name, file in pictures.good().items()
        if "strip" not in name and "3000" not in name
    }
    files = good | {name: file for name, (file, _) in pictures.bad().items()}
    score = sgb.predict_udf(
        summing, "array<long>", "numpy", device="cpu", prepare=SMALL, max_error_share=1, **options
    )
    rows = score.with_column(table_of(spark, files), "y", "content", error_col="error").collect()
    assert len(rows) == len(files)
    for row in rows:
        if row.name in good:
            assert row.y == pictures.by_pillow(good[row.name]).sum((1, 2)).tolist(), row.name
        else:
            assert row.y is None and pictures.bad()[row.name][1] in row.error, row.name


def test_a_bad_file_or_a_column_of_paths_fails_the_job_with_the_cause(spark):
    score = sgb.predict_udf(summing, "array<long>", "numpy", device="cuda", prepare=SMALL)
    files = table_of(spark, {"a.jpg": pictures.good()["grey"], "b.jpg": b"<html>"})
    with pytest.raises(Exception, match=r"(?s)is no image.*for the row content = b'<html>'"):
        files.select(score("content")).collect()
    with pytest.raises(Exception, match=r"column 'name' is of type.*binaryFile"):
        files.select(score("name")).collect()


def test_the_cpu_does_not_stand_in_for_a_decoder_that_was_asked_for():
    with pytest.raises(NoGpuError, match=r"images-cu13 extra, or pass Images\(decoder='cpu'\)"):
        ImagePreparation(SMALL, 1).start_decoder(Device("GPU-0", "0", 0, "a card"))
    with pytest.raises(SettingError, match="Pass format='torch'"):
        sgb.predict_udf(summing, "long", "numpy", prepare=sgb.Images(crop=8, decoder="gpu"))


def test_a_rows_pieces_may_be_files(spark):
    frames = [pictures.good()[name] for name in ("grey", "alpha")] + [b"no frame"]
    score = sgb.predict_udf(
        summing, "array<long>", "numpy", split=lambda n: frames[:n], prepare=SMALL, shared=True
    )
    *whole, bad = score.with_column(spark.range(0, 4, 1, 1), "y", "id", error_col="e").collect()
    sums = [pictures.by_pillow(frame).sum((1, 2)).tolist() for frame in frames[:2]]
    assert [row.y for row in whole] == [[], sums[:1], sums]
    assert bad.y is None and "no image" in bad.e and bad.e.endswith("(piece 2)")


def test_training_gets_each_picture_beside_its_own_row(spark):
    files = {name: file for name, file in pictures.good().items() if name.startswith("turned")}

    def train(ctx):
        batches = ctx.batches(2, "numpy", shuffle=True, epochs=2, prepare={"Content": SMALL})
        return [pair for b in batches for pair in zip(b["name"], b["content"], strict=True)]

    seen = [pair for rank in sgb.run(train, table_of(spark, files), workers=2) for pair in rank]
    assert sorted(name for name, _ in seen) == sorted([*files] * 2)
    assert all((pixels == pictures.by_pillow(files[name])).all() for name, pixels in seen)


def test_training_stops_at_a_bad_file(spark):
    def train(ctx):
        return len(list(ctx.batches(1, "numpy", prepare={"content": SMALL})))

    files = {"whole": pictures.good()["grey"], "half": pictures.bad()["half"][0]}
    with pytest.raises(sgb.GpuBindError, match=r"'content' has a bad file.*cut short"):
        sgb.run(train, table_of(spark, files), workers=1)
