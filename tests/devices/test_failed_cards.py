"""CUDA leaves out a card that is lost or fenced off, and renumbers the rest. NVML does not."""

import json

import pytest
from harness import COMMAND, PRINT_GPU, python, run

from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.inventory import cuda_numbers, read_inventory
from spark_gpu_bind.errors import AddressError
from spark_gpu_bind.testing import SimulatedMachine

BIND = f"import spark_gpu_bind as sgb; print(sgb.bind_process().device.address); {PRINT_GPU}"


@pytest.fixture
def host(tmp_path, monkeypatch):
    def create(gpus=5, **options):
        machine = SimulatedMachine(tmp_path, gpus, **options)
        for name, value in machine.environment().items():
            monkeypatch.setenv(name, value)
        return machine

    return create


def resolved(addresses, mask=None, reading="auto"):
    return [g.uuid for g in Resolver(read_inventory(mask), mask, reading).resolve_all(addresses)]


@pytest.mark.parametrize("fault", ["lost", "lost_after_opening", "lost_after_naming", "fenced"])
def test_the_other_cards_keep_their_indices(host, fault):
    machine = host(faults={1: fault})
    assert resolved(["2", "3"]) == machine.uuids[2:4]
    with pytest.raises(AddressError, match=r"address '1'.*GPU 1 cannot be opened"):
        resolved(["1"])
    discovered = json.loads(run([*COMMAND, "discover"], machine).stdout)
    assert discovered["addresses"] == ["0", "2", "3", "4"]


def test_numbers_that_a_lost_card_has_shifted_are_refused(host):
    machine = host(faults={1: "lost"})
    assert resolved(["0"], "0") == machine.uuids[:1]
    assert resolved(["0", "1"], ",".join(machine.uuids[2:4])) == machine.uuids[2:4]
    for mask, reading in [("2,3", "auto"), ("0,1", "index"), (None, "position")]:
        with pytest.raises(AddressError, match=r"cannot be trusted\. GPU 1 cannot be opened"):
            resolved(["1"], mask, reading)
    for command in (["discover"], ["exec", "true"]):
        done = run([*COMMAND, *command], machine, check=False, CUDA_VISIBLE_DEVICES="2,3")
        assert done.returncode == 1 and "cannot be trusted" in done.stderr


def test_a_mask_inside_a_cgroup_counts_the_cards_that_are_left(host):
    machine = host(faults={0: "fenced", 1: "fenced"})
    assert resolved(["0", "1"], "0,1") == machine.uuids[2:4]


def test_only_uuids_are_trusted_when_a_failure_breaks_nvml_itself(host):
    machine = host(nvml="lost", faults={1: "lost"})
    with pytest.raises(AddressError, match=r"address 2 cannot be trusted\. NVML fails"):
        resolved(["2"])
    discovered = Resolver(read_inventory(), None).addresses()
    assert resolved(discovered) == discovered == [machine.uuids[0], *machine.uuids[2:]]


@pytest.mark.parametrize("fault", ["lost", "fenced"])
@pytest.mark.parametrize("style", ["uuid", "index"])
@pytest.mark.parametrize("chosen_by", [{}, {"LOCAL_RANK": "0"}], ids=["lease", "rank"])
def test_a_bound_process_is_on_the_card_that_it_names(host, fault, style, chosen_by):
    machine = host(faults={0: fault})
    done = python(BIND, machine, SPARK_GPU_BIND_MASK_STYLE=style, **chosen_by)
    assert done.stdout.split() == ["1", machine.uuids[1]]


def test_an_index_mask_is_refused_if_a_card_failed_after_the_listing(host):
    machine = host()
    card = read_inventory().cards[2]
    machine.fail(1)
    with pytest.raises(AddressError, match=r"CUDA does not count GPU 2 .* as 2"):
        cuda_numbers([card])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ecc", "uncorrectable ECC"),
        ("remap_pending", "awaits a reset"),
        ("reset_required", "awaits a reset"),
    ],
)
@pytest.mark.lowest
def test_an_unhealthy_card_is_left_out_and_named(host, fault, cause):
    machine = host(3, faults={0: fault})
    done = run([*COMMAND, "discover"], machine)
    assert json.loads(done.stdout)["addresses"] == ["1", "2"]
    assert machine.uuids[0] in done.stderr and cause in done.stderr
    assert python(BIND, machine).stdout.split() == ["1", machine.uuids[1]]
    assert resolved(["2"], "1,2", "index") == machine.uuids[2:]  # CUDA still counts it


def test_doctor_names_an_unhealthy_card_and_the_check_can_be_turned_off(host):
    machine = host(1, faults={0: "ecc"})
    doctor = run([*COMMAND, "doctor"], machine, check=False)
    assert doctor.returncode == 1 and f"{machine.uuids[0]}) is left out" in doctor.stdout
    assert "no healthy GPU" in run([*COMMAND, "discover"], machine, check=False).stderr
    done = run([*COMMAND, "discover"], machine, SPARK_GPU_BIND_HEALTH_CHECK="false")
    assert json.loads(done.stdout)["addresses"] == ["0"]
