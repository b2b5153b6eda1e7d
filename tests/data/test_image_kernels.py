"""The GPU's two kernels, compiled for the host. There, one thread does each block's work."""

import ctypes
import io
import mmap
import subprocess
from importlib import resources

import numpy as np
import pictures
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import spark_gpu_bind as sgb
from spark_gpu_bind.data.images import jpeg
from spark_gpu_bind.data.images.spec import placed
from spark_gpu_bind.data.images.staging import Stager

AS_HOST_CODE = """
#include <math.h>
#define __device__
#define __global__
#define __shared__ static
#define __syncthreads()
#define __syncthreads_or(value) (value)
static struct { int x, y; } blockIdx, blockDim = {1}, threadIdx;
%s
void resize_all(Plan* plans, int count, int height, int width, int cubic, float* levels, void* batch) {
    for (blockIdx.y = 0; blockIdx.y < count; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < height * width + 7; blockIdx.x++)
            resize(plans, height, width, cubic, levels, batch);
    blockIdx.x = 0;
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder, library = resources.files(jpeg.__package__), tmp_path_factory.mktemp("cu") / "both.so"
    source = "".join((folder / name).read_text() for name in ("resize.cu", "complete.cu"))
    command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-lm"]
    subprocess.run(
        command, input=AS_HOST_CODE % source.replace('extern "C"', ""), text=True, check=True
    )
    return ctypes.CDLL(library)


@pytest.fixture(scope="module")
def is_complete(kernels):
    """Each file lies just before a page that cannot be read, so reading past it is a crash."""
    room = 4 << 20
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(memory[room:].ctypes, ctypes.c_size_t(mmap.PAGESIZE), 0)

    def check(file):
        (place := memory[room - len(file) : room])[:] = np.frombuffer(file, np.uint8)
        verdict = np.ones(1, bool)
        kernels.complete(np.array([place.ctypes.data, len(file)]).ctypes, verdict.ctypes)
        return verdict[0]

    return check


@pytest.mark.parametrize(
    "images",
    [
        sgb.Images(64, 56),
        sgb.Images(256, (200, 224), interpolation="bicubic"),
        sgb.Images((40, 90), std=1),
    ],
)
def test_the_resize_agrees_with_pillows(kernels, images):
    files = list(pictures.for_the_gpu().values())
    wanted, made = (
        next(Stager(placed(images, to_gpu, True), 2).runs(pa.chunked_array([files])))[1]
        for to_gpu in (False, True)
    )
    stored = [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
    made.table[:, :2] = [(each.ctypes.data, each.strides[0]) for each in stored]
    batch, cubic = np.zeros_like(wanted), images.interpolation == "bicubic"
    levels = None if images.levels is None else images.levels.ctypes
    kernels.resize_all(made.table.ctypes, len(files), *images.crop, cubic, levels, batch.ctypes)
    off = abs(batch.astype(float) - wanted) * (1 if levels is None else 255)
    assert off.max() < 2.01 and off.mean() < 0.02


def test_whole_files_are_complete(is_complete):
    for name, file in pictures.for_the_gpu().items():
        assert is_complete(file), name
    assert is_complete(pictures.saved(pictures.photograph().resize((2000, 1500)), quality=95))
    assert is_complete(pictures.good()["4:2:0"][:-2] + b"\0 a camera's padding" + jpeg.END)


@settings(max_examples=150)
@given(
    st.tuples(st.integers(64, 300), st.integers(64, 300)),
    st.sampled_from(["RGB", "L"]),
    st.fixed_dictionaries(
        {
            "quality": st.integers(1, 100),
            "optimize": st.booleans(),
            "restart_marker_blocks": st.sampled_from([0, 0, 1, 7, 5000]),
        }
    ),
    st.integers(0, 2),
    st.data(),
)
def test_a_file_is_complete_until_any_of_its_end_is_cut(
    is_complete, size, mode, options, sampling, data
):
    photo = pictures.photograph().resize(size).convert(mode)
    file = pictures.saved(photo, subsampling=sampling * (mode == "RGB"), **options)
    assert is_complete(file)
    lost = data.draw(st.integers(2, 9) | st.integers(2, len(file) - 4))
    assert not is_complete(file[: -2 - lost] + jpeg.END)


def test_restarts_must_all_be_there_and_in_order(is_complete):
    file = pictures.good()["restarts"]
    second, third = (file.index(marker) for marker in (b"\xff\xd1", b"\xff\xd2"))
    assert not is_complete(file[:second] + file[third:])
    assert not is_complete(file.replace(b"\xff\xd1", b"\xff\xd2", 1))
    assert not is_complete(file.replace(b"\xff\xd1", b"", 1))
    announced = b"\xff\xdd\0\4\0\7\xff\xda"  # after each 7 units, in a file that has none
    assert not is_complete(pictures.good()["grey"].replace(b"\xff\xda", announced, 1))


def test_pillow_finds_all_blocks_in_a_damaged_file_that_passes(is_complete):
    passed = 0
    for file in pictures.damaged(600):
        if is_complete(file) and jpeg.plain_header(memoryview(file)):
            pixels, passed = np.asarray(Image.open(io.BytesIO(file))), passed + 1
            assert (pixels[-8:, -8:] != 128).any()
    assert 100 < passed < 500
