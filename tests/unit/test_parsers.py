import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_gpu_bind import settings
from spark_gpu_bind.binding.mask_rule import MaskRule
from spark_gpu_bind.cli import check_properties
from spark_gpu_bind.data.regroup import regroup, step_sizes
from spark_gpu_bind.distributed.network import parse_ports
from spark_gpu_bind.errors import AddressError, SettingError

RULE = MaskRule(
    ["GPU-aa", "GPU-bb"], {"0": "GPU-aa", "1": "GPU-bb", "GPU-aa": "GPU-aa", "GPU-bb": "GPU-bb"}
)


def test_settings_take_what_people_type():
    typed = {"SPARK_GPU_BIND_MODE": " Select ", "spark_gpu_bind_numa": "OFF", "OTHER": "x"}
    loaded = settings.load(
        typed | {"SPARK_GPU_BIND_IDLE_SECONDS": "1.5", "SPARK_GPU_BIND_LEASE": ""}
    )
    assert loaded == settings.Settings(mode="select", numa=False, idle_seconds=1.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MODE", "isolated"),
        ("NUMA", "maybe"),
        ("CACHE_SIZE", "0"),
        ("IDLE_SECONDS", "nan"),
        ("X", "1"),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(SettingError, match=f"SPARK_GPU_BIND_{name} is"):
        settings.load({f"SPARK_GPU_BIND_{name}": value})


@given(st.text("012,-+ GPU-abgpu", max_size=12))
def test_no_written_mask_escapes_the_rule(value):
    try:
        words = [word.strip() for word in RULE.translate(value).split(",") if word.strip()]
    except AddressError:
        return
    shows_nothing = not words or not words[0].removeprefix("+").upper().startswith(("GPU-", *"012"))
    assert shows_nothing or set(words) <= set(RULE.entries)


def test_only_assignments_in_a_shell_command_are_translated():
    command = """export CUDA_VISIBLE_DEVICES='1'; echo "CUDA_VISIBLE_DEVICES=0" MY_CUDA_VISIBLE_DEVICES=0"""
    assert RULE.translate_shell(command) == command.replace("'1'", "GPU-bb")


@given(st.text("0123456789-, x", max_size=14))
def test_ports_are_valid_or_refused(text):
    try:
        ports = parse_ports(text)
    except SettingError:
        return
    assert ports and all(0 <= port < 65536 for port in ports)
    assert parse_ports(ports) == ports


@given(
    st.dictionaries(st.text("abc.", min_size=1), st.text("abc/ =:#").map(str.strip)),
    st.sampled_from(["=", " = ", ":", " \\\n  = "]),
    st.sampled_from(["\n", "\r\n", "\n# note \\\n\n"]),
)
def test_properties_survive_every_spelling(conf, separator, ending):
    written = "".join(f"  {key}{separator}{value}{ending}" for key, value in conf.items())
    assert check_properties.parse(written) == conf


@given(st.lists(st.integers(0, 9)), st.integers(1, 12), st.integers(0, 30))
def test_every_rank_serves_all_its_rows_in_the_same_number_of_steps(lengths, size, others_extra):
    rows = sum(lengths)
    steps = -(-(rows + others_extra) // size)
    sizes = step_sizes(rows, steps, size)
    assert len(sizes) == steps and sum(sizes) == rows and max(sizes, default=0) <= size

    numbers = iter(range(rows))
    batches = [
        pa.record_batch({"n": pa.array([next(numbers) for _ in range(n)], "int64")})
        for n in lengths
    ]
    tables = list(regroup(batches, filter(None, sizes)))
    assert [len(table) for table in tables] == list(filter(None, sizes))
    assert [n for table in tables for n in table["n"].to_pylist()] == list(range(rows))
