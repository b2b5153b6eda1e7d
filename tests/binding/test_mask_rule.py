import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_gpu_bind.binding.mask.rule import MaskRule
from spark_gpu_bind.binding.mask.writes import STARTUP_FOLDER, WriteFilter
from spark_gpu_bind.devices.masks import MASK
from spark_gpu_bind.errors import AddressError

RULE = MaskRule(
    ["GPU-aa", "GPU-bb"], {"0": "GPU-aa", "1": "GPU-bb", "GPU-aa": "GPU-aa", "GPU-bb": "GPU-bb"}
)


@given(st.text("012,-+ GPU-abgpu", max_size=12))
def test_no_written_mask_escapes_the_rule(value):
    try:
        words = [word.strip() for word in RULE.translate(value).split(",") if word.strip()]
    except AddressError:
        return
    shows_nothing = not words or not words[0].removeprefix("+").upper().startswith(("GPU-", *"012"))
    assert shows_nothing or set(words) <= set(RULE.entries)


@pytest.mark.parametrize("start", ["1c3e9a34", "fc3e9a34"])
@pytest.mark.parametrize("prefix", ["GPU-", "MIG-"])
def test_a_uuid_without_its_prefix_means_its_gpu(start, prefix):
    bare = f"{start}-21af-4f4e-b6ed-a9b9e9548210"
    assert MaskRule(["3"], {"0": "3", prefix + bare: "3"}).translate(bare.upper()) == "3"
    with pytest.raises(AddressError, match="was not assigned"):
        RULE.translate(bare)


# SET stands where a variable is set, and DATA where the same text is only data.
SCRIPTS = [
    "SET ./train DATA",
    "A='x y' SET nice ./train; export B=1 SET && echo export DATA | cat",
    "echo DATA; printf '%s' \"; DATA\" ' DATA ' \\; DATA # ; DATA",
    "if true; then SET ./train; else ! SET ./train; fi",
    "for x in DATA; do (SET ./train) & done",
    "case $x in a) SET ./train;; esac",
    'echo $(SET ./train DATA) DATA "`SET ./train` DATA" $((1 << 2)) DATA\nSET ./train',
    "echo ${x:-a; DATA } DATA; words=( DATA ); >log 2>&1 SET ./train > DATA",
    "cat >job.sh <<'END'\nDATA ./train\nexport DATA\nEND\nSET ./train",
    "bash <<END\nSET ./train DATA\nEND",
    "sh -c \"SET ./train DATA\" DATA; bash -o pipefail -ec 'cd /; SET ./train'",
    "grep -c 'DATA ' log; python -c 'DATA '; sh job.sh DATA",
    "timeout 5 env -u DISPLAY SET ./train DATA; timeout 5 echo env DATA",
    "ssh other env DATA ./train; docker run -e DATA image",
    "eval 'SET ./train'; ./train \\\n DATA",
]
ARGUMENT_LISTS = [
    ["env", "-i", "SET", "./train", "DATA"],
    ["/usr/bin/env", "-S", "SET ./train DATA"],
    ["./train", "--prefix", "/opt/env", "DATA"],
    ["echo", "sh", "-c", "DATA ./train"],
    ["nohup", "taskset", "-c", "0-3", "/bin/sh", "-c", "SET ./train", "sh", "DATA"],
    ["nice", "./train", "env", "DATA"],
]
TRANSLATIONS = [
    ("CUDA_VISIBLE_DEVICES=1,0", "CUDA_VISIBLE_DEVICES=GPU-bb,GPU-aa"),
    ("PYTHONPATH=/app", f"PYTHONPATH={STARTUP_FOLDER}:/app"),
]


@pytest.mark.parametrize(("typed", "translated"), TRANSLATIONS, ids=["mask", "path"])
@pytest.mark.parametrize("command", SCRIPTS + ARGUMENT_LISTS, ids=str)
def test_assignments_are_translated_and_data_stays_as_typed(command, typed, translated):
    def filled(assignment):
        words = [command] if shell else command
        words = [word.replace("SET", assignment).replace("DATA", typed) for word in words]
        return words[0] if shell else words

    shell = isinstance(command, str)
    assert WriteFilter(RULE).child_arguments(filled(typed), shell) == filled(translated)


@pytest.mark.parametrize("value", ["1", "'1'", '"1"', "''1"])
@pytest.mark.parametrize("encode", [str, str.encode])
def test_a_real_shell_sets_the_translated_value_and_echoes_the_typed_one(value, encode):
    script = f"export {MASK}={value}; echo export {MASK}={value}; printenv {MASK}"
    command = WriteFilter(RULE).child_arguments(encode(script), shell=True)
    output = subprocess.check_output(command, shell=True, text=True)
    assert output.splitlines() == [f"export {MASK}=1", "GPU-bb"]


def test_the_arguments_of_a_shell_script_are_data():
    command = ["echo $0", f"{MASK}=1"]
    assert WriteFilter(RULE).child_arguments(command, shell=True) == command


pieces = [*" \n\t;&|()<>'\"`\\#$={}", "$(", "<<", "sh -c ", "env ", "eval ", "x", f"{MASK}=1 "]


@given(st.lists(st.sampled_from(pieces), max_size=25).map("".join))
def test_any_script_changes_only_in_its_masks(script):
    rewritten = WriteFilter(RULE).child_arguments(script, shell=True)
    assert rewritten.replace("GPU-bb", "1").replace(" ", "") == script.replace(" ", "")


@given(st.lists(st.sampled_from(pieces), max_size=12).map("".join))
def test_quoted_data_never_changes(data):
    script = f"echo {shlex.quote(data)}"
    assert WriteFilter(RULE).child_arguments(script, shell=True) == script
