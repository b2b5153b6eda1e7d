"""`Images` with the GPU's decoder. It needs the images-cu12 or images-cu13 extra."""

import itertools
import random
from importlib import resources

import numpy as np
import pictures
import pytest
from harness import real_cluster
from PIL import Image

import spark_gpu_bind as sgb
from spark_gpu_bind.devices.inventory import context_holders, read_inventory

pytestmark = pytest.mark.hardware
MEAN_OFF, MOST_OFF = 0.1, 4  # as docs/images.md states them
ON_THE_GPU = sgb.Images(resize=256, crop=224, decoder="gpu")
PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "camera.png",
)


@pytest.fixture(scope="module")
def spark():
    with real_cluster(task_gpus=0.25, memory_mb=4096, conf={"spark.task.maxFailures": 1}) as spark:
        yield spark


def table_of(spark, files):
    rows = [(name, file and bytearray(file)) for name, file in files.items()]
    return spark.createDataFrame(rows, "name string, content binary").repartition(4)


def as_bytes(device):
    def model(batch):
        assert "cuda" in str(batch.device).lower()
        return [
            (row.get() if hasattr(row, "get") else row.cpu().numpy()).tobytes() for row in batch
        ]

    return model


def pixels_of(spark, files, images=ON_THE_GPU, load=as_bytes, **options):
    score = sgb.predict_udf(load, "binary", prepare=images, max_error_share=1, **options)
    rows = score.with_column(table_of(spark, files), "y", "content", error_col="error")
    return {
        row.name: row.error or np.frombuffer(row.y, images.dtype).reshape(3, *images.crop)
        for row in rows.drop("content").collect()
    }


def assert_as_by_pillow(made, files):
    for name, file in files.items():
        off = abs(made[name].astype(int) - pictures.by_pillow(file, 256, 224))
        assert off.mean() <= MEAN_OFF and off.max() <= MOST_OFF, (name, off.mean(), off.max())


@pytest.mark.parametrize("options", [{"shared": True, "batch_size": 7}, {"format": "cupy"}])
def test_each_row_gets_its_picture_or_its_error(spark, options):
    files = pictures.good() | {name: file for name, (file, _) in pictures.bad().items()}
    made = pixels_of(spark, files, **options)
    if options.get("shared"):
        assert len(context_holders()[read_inventory().cards[0].uuid]) == 1
    for name, (_, words) in pictures.bad().items():
        assert isinstance(made[name], str) and words in made[name], name
    assert_as_by_pillow(made, pictures.good())
    # The two decoders round differently, which shows that the GPU's did the work.
    assert (made["4:2:0"] != pictures.by_pillow(files["4:2:0"], 256, 224)).any()


def test_a_damaged_file_gives_what_it_gives_on_the_cpu_and_harms_no_other_row(spark):
    files = pictures.for_the_gpu() | {str(n): file for n, file in enumerate(pictures.damaged(600))}
    made = pixels_of(spark, files, shared=True)
    assert_as_by_pillow(made, pictures.for_the_gpu())
    for name, wanted in pixels_of(
        spark, files, sgb.Images(256, 224, decoder="cpu"), shared=True
    ).items():
        assert isinstance(made[name], str) == isinstance(wanted, str), name
        # Numbers that overflow are rounded differently. Another file's pixels would be far off.
        assert isinstance(wanted, str) or abs(made[name].astype(int) - wanted).mean() < 5, name


def test_a_batch_of_large_images_fits_in_little_memory(spark):
    def load(device):
        import torch

        held = torch.empty(
            torch.cuda.mem_get_info()[0] - (3 << 30), dtype=torch.uint8, device=device
        )
        return lambda batch: as_bytes(held)(batch)

    file = pictures.saved(pictures.photograph().resize((8000, 6000)), quality=30)
    made = pixels_of(spark, dict.fromkeys(map(str, range(120)), file), load=load, shared=True)
    assert_as_by_pillow(made, {"0": file})  # decoded at once, a task's files would take 4 GiB
    assert all((each == made["0"]).all() for each in made.values())
    assert (made["0"] != pictures.by_pillow(file, 256, 224)).any()


def test_a_pretrained_model_names_the_same_class_with_either_decoder(spark):
    def load(device):
        import timm

        network = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
        return lambda batch: network(batch).argmax(1)

    photos = [Image.open(resources.files("skimage.data") / name) for name in PHOTOGRAPHS]
    photos += map(pictures.photograph, ["china.jpg", "flower.jpg"])
    chance, files = random.Random(0), {}
    for n, photo in zip(range(1000), itertools.cycle(photos)):
        left, top, right, bottom = (chance.uniform(0, 0.2) * side for side in photo.size * 2)
        part = photo.crop((left, top, photo.width - right, photo.height - bottom))
        files[str(n)] = pictures.saved(part, quality=chance.randrange(60, 96))
    classes = []
    for decoder in ("gpu", "cpu"):
        images = sgb.Images(
            256, 224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), decoder=decoder
        )
        score = sgb.predict_udf(load, "int", prepare=images, shared=True)
        classes.append(dict(table_of(spark, files).select("name", score("content")).collect()))
    agreed = sum(classes[0][name] == classes[1][name] for name in files)
    print(f"{agreed} of {len(files)} agree, among {len(set(classes[1].values()))} classes")
    assert agreed >= 0.98 * len(files) and len(set(classes[1].values())) >= len(photos)


def test_training_gets_pictures_on_its_gpu(spark):
    def train(ctx):
        seen = {}
        for batch in ctx.batches(5, shuffle=True, prepare={"content": ON_THE_GPU}):
            assert batch["content"].is_cuda
            seen.update(zip(batch["name"], batch["content"].cpu().numpy(), strict=True))
        return seen

    (made,) = sgb.run(train, table_of(spark, pictures.good()), workers=1)
    assert_as_by_pillow(made, pictures.good())
