"""Images on the CPU, with the parts of the GPU's way that need no GPU."""

import ctypes
import io
import pickle
import threading

import numpy as np
import pictures
import pyarrow as pa
import pytest
from harness import eventually
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

import spark_gpu_bind as sgb
from spark_gpu_bind.data.images import codec, decoder, jpeg, pillow
from spark_gpu_bind.data.images.spec import placed
from spark_gpu_bind.data.images.staging import DECODED, Stager
from spark_gpu_bind.errors import DataError, ScoringError, SettingError
from spark_gpu_bind.inference.image_inputs import ImagePreparation

SMALL = sgb.Images(resize=64, crop=56)


def staged(files, images=SMALL, to_gpu=False, share=0):
    column = files if isinstance(files, pa.ChunkedArray) else pa.chunked_array([files], pa.binary())
    return [made for _, made in Stager(placed(images, to_gpu, True), 2).runs(column, share)]


@pytest.mark.lowest
def test_each_kind_of_file_gives_what_pillow_gives():
    files = pictures.good()
    (batch,) = staged(list(files.values()))
    assert batch.dtype == np.uint8 and batch.flags.c_contiguous
    for (name, file), made in zip(files.items(), batch, strict=True):
        is_strip = name in ("strip", "size (3000, 70)")
        assert abs(made.astype(int) - pictures.by_pillow(file)).max() <= is_strip, name


def test_sizes_may_be_pairs_and_values_scaled():
    file, mean, std = pictures.good()["4:4:4"], [0.485, 0.456, 0.406], np.array([0.2, 0.3, 0.4])
    images = sgb.Images((30, 50), mean=mean, std=std, interpolation="bicubic")
    stretched = np.asarray(Image.open(io.BytesIO(file)).resize((50, 30), Image.Resampling.BICUBIC))
    ((made,),) = staged([file], images)
    assert made.dtype == np.float32
    np.testing.assert_allclose(made, ((stretched / 255 - mean) / std).transpose(2, 0, 1), atol=1e-5)
    assert sgb.Images(crop=(20, 60)).framing(100, 100) == (60, 60, 20, 0)


def test_a_grey_png_of_16_bits_is_not_made_white():
    grey = np.asarray(pictures.photograph().convert("L"))
    files = [pictures.saved(Image.fromarray(v), "PNG") for v in (grey, grey * np.uint16(257))]
    ((plain, deep),) = staged(files)
    assert (plain == deep).all()


def test_a_tag_that_pillow_cannot_write_back_does_not_spoil_a_file():
    (exif := Image.Exif()).update({pictures.ORIENTATION: 6, 0x010F: "a maker"})
    as_resolution = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")
    photo = pictures.photograph()
    ((odd, plain),) = staged([pictures.saved(photo, exif=e) for e in (as_resolution, exif)])
    assert (odd == plain).all()


def test_a_long_strip_is_not_resized_whole():
    strip = pictures.saved(Image.new("RGB", (1, 2_000_000), (1, 2, 3)), "PNG")
    ((made,),) = staged([strip], sgb.Images(256, 224))  # that would take 500 GB
    assert (made.T == (1, 2, 3)).all()


@pytest.mark.lowest
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("lenient", [False, True])
def test_a_bad_file_is_an_error_even_where_pillow_is_told_to_fill_it(monkeypatch, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    outcomes = staged([file for file, _ in pictures.bad().values()])
    for (name, (_, words)), outcome in zip(pictures.bad().items(), outcomes, strict=True):
        assert isinstance(outcome, DataError) and words in str(outcome), name
    assert ImageFile.LOAD_TRUNCATED_IMAGES is lenient


@pytest.mark.parametrize("to_gpu", [False, True])
def test_max_pixels_holds_for_both_decoders(to_gpu):
    file = pictures.good()["size (256, 256)"]
    fits, too_large = (
        staged([file], sgb.Images(crop=8, max_pixels=n), to_gpu)[0] for n in (65536, 65535)
    )
    assert not isinstance(fits, DataError) and "256 x 256 pixels" in str(too_large)


def test_large_images_wait_for_each_other():
    decodes, entered = pillow._Decodes(), threading.Event()

    def second():
        with decodes.room_for(80_000_000):
            entered.set()

    with decodes.room_for(80_000_000):
        threading.Thread(target=second).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)


def test_only_whole_plain_jpegs_go_to_the_gpu():
    assert all(jpeg.plain_header(memoryview(file)) for file in pictures.for_the_gpu().values())
    others = [*pictures.for_the_cores().values()]
    others += [file for name, (file, _) in pictures.bad().items() if "an end" not in name]
    assert not any(jpeg.plain_header(memoryview(file)) for file in others if file)


@settings(max_examples=300)
@given(st.dictionaries(st.integers(2, 700), st.integers(0, 255), max_size=3), st.integers(4, 900))
def test_a_damaged_header_is_read_as_pillow_reads_it_or_left_to_it(changes, length):
    file = bytearray(pictures.good()["turned 6"])
    for at, value in changes.items():
        file[at] = value
    file = bytes(file[:length] + jpeg.END)
    if header := jpeg.plain_header(memoryview(file)):
        image = Image.open(io.BytesIO(file))
        assert image.size == (header.width, header.height) and image.mode == "RGB"


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from(["grey", "turned 6", "tiny", None]), max_size=5), min_size=1),
    st.sampled_from([0, 0.4]),
)
def test_rows_keep_their_own_files_among_chunks_and_bad_rows(chunks, share):
    files = [[pictures.good().get(name) for name in chunk] for chunk in chunks]
    column = pa.chunked_array([pa.array([b"before", *each], pa.binary())[1:] for each in files])
    seen = []
    for made in staged(column, to_gpu=True, share=share):
        if isinstance(made, DataError):
            seen.append(None)
            continue
        made = pickle.loads(pickle.dumps(made, 5))
        for row, (block, start) in enumerate(made.table[:, :2]):
            pixels = (
                made.pixels[start]
                if block == DECODED
                else pillow.decoded(SMALL, made.file(row).data)
            )
            seen.append(pixels.transpose(2, 0, 1).tobytes())
    assert seen == [file and pictures.by_pillow(file).tobytes() for each in files for file in each]


@pytest.mark.parametrize(("choice", "by_cores"), [("auto", 5), ("gpu", 0)])
def test_cores_take_their_share_of_jpegs(choice, by_cores):
    (made,) = staged([pictures.good()["grey"]] * 20, sgb.Images(crop=8, decoder=choice), True, 0.25)
    assert len(made.pixels) == by_cores


@given(st.lists(st.integers(1, jpeg.MOST_BYTES), min_size=1, max_size=30))
def test_what_is_decoded_at_once_stays_within_the_budget(pixels):
    chunks = codec._chunks(pixels)
    assert [row for start, end in chunks for row in range(start, end)] == [*range(len(pixels))]
    assert all(0 < sum(pixels[start:end]) <= jpeg.MOST_BYTES for start, end in chunks)


@pytest.mark.parametrize(("side", "rows"), [(224, 512), (1024, 32), (8192, 1)])
def test_a_default_batch_of_large_crops_has_fewer_rows(side, rows):
    assert ImagePreparation(sgb.Images(crop=side, std=1), 1).batch_rows(256) == rows


def test_decoding_runs_ahead_within_its_memory_and_a_wanted_batch_goes_first():
    (batch,) = staged([pictures.good()["grey"]], sgb.Images(crop=8000), True)  # of 192 MB
    decoded = []
    threads = decoder.Decoder(lambda: lambda _: decoded.append(0) or len(decoded))
    jobs = [threads.start(batch) for _ in range(5)]
    assert eventually(lambda: len(decoded) == 2)
    assert threads.collect(jobs[4:]) == [3]
    del jobs[:2]  # as when their task is cancelled
    assert eventually(lambda: len(decoded) == 5)


def test_the_cores_share_grows_only_while_the_decoder_has_no_rest():
    threads, shares = decoder.Decoder(lambda: None), []
    for busy, idle in [(0.8, 0.2), (1, 0), (0.8, 0.2)]:
        for _ in range(100):
            threads._adjust_share(busy, idle)
        shares.append(threads.share_for_cores)
    assert shares == [0, 0.95, 0]


def test_a_decoder_that_cannot_start_is_not_blamed_on_a_file():
    threads = decoder.Decoder(lambda: ctypes.CDLL("libabsent.so"))
    (batch,) = staged([pictures.good()["grey"]], to_gpu=True)
    with pytest.raises(ScoringError, match=r"JPEG decoder failed.*libabsent.*decoder='cpu'"):
        threads.collect([threads.start(batch)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Give Images a `crop`"),
        ({"resize": 256}, "Give Images a `crop`"),
        ({"resize": 200, "crop": 224}, "larger than resize"),
        ({"crop": (3, 224, 224)}, r"\(height, width\)"),
        ({"crop": 0}, "at least 1"),
        ({"crop": 10_000}, "at most 8192"),
        ({"crop": 8, "mean": [123.7, 116.3, 103.5]}, "divide it by 255"),
        ({"crop": 8, "mean": [0.5, 0.5]}, "three for R, G and B"),
        ({"crop": 8, "std": 0}, "divided by 0"),
        ({"crop": 8, "interpolation": "cubic"}, "bicubic"),
        ({"crop": 8, "max_pixels": 10**9}, "at most 178,000,000"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(SettingError, match=words):
        sgb.Images(**options)
