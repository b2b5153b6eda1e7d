import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_gpu_bind.devices.addresses import Resolver
from spark_gpu_bind.devices.gpu import Gpu, Inventory
from spark_gpu_bind.devices.masks import masked_gpus, usable_gpus
from spark_gpu_bind.errors import AddressError

CARDS = tuple(Gpu(n, f"GPU-{n}a{n}b-cdef", "card") for n in range(4))
HOST = Inventory(CARDS)
INSTANCES = tuple(Gpu(0, f"MIG-{n}f", "slice", mig_path=f"MIG-GPU-00/{n}/0") for n in (1, 2))
MIG_HOST = Inventory((Gpu(0, "GPU-00", "card", mig_enabled=True), *INSTANCES, CARDS[1]))
orders = st.lists(st.sampled_from(CARDS), unique=True)


@pytest.mark.parametrize(
    ("mask", "address", "index"),
    [
        (None, "2", 2),
        (None, " 02 ", 2),
        ("2,3", "0", 2),
        ("2,3", "3", 3),
        ("1", "1", 1),
        ("0, 1", "1", 1),
        (CARDS[3].uuid, "0", 3),
        ("2,3", CARDS[3].uuid.upper(), 3),
        (None, "gpu-1a", 1),
    ],
)
def test_addresses_that_resolve(mask, address, index):
    assert Resolver(HOST, mask).resolve(address) == CARDS[index]


@pytest.mark.parametrize(
    ("mask", "addresses", "message"),
    [
        ("1,2", ["1"], "ambiguous.*GPU 1 .*GPU 2 .*SPARK_GPU_BIND_ADDRESSES"),
        ("2,3", ["5"], "no such GPU"),
        ("2,3", [CARDS[0].uuid], "no such GPU"),
        ("", ["0"], "shows no GPU"),
        ("0,0", ["0"], "twice"),
        (None, [""], "is empty.*discovery script"),
        (None, ["-1"], "not an index"),
        (None, ["GPU-"], "no such GPU"),
        ("2,3", ["0", "2"], "both mean GPU 2"),
    ],
)
def test_addresses_that_are_refused(mask, addresses, message):
    with pytest.raises(AddressError, match=message):
        Resolver(HOST, mask).resolve_all(addresses)


@pytest.mark.parametrize("start", ["1c3e9a34", "01ce9a34", "330a9a34", "FC3E9A34"])
@pytest.mark.parametrize("before", ["", "0, ", f"{CARDS[0].uuid},"])
def test_a_uuid_without_its_prefix_in_a_mask_is_not_taken_for_another_gpu(start, before):
    bare = f"{start}-21af-4f4e-b6ed-a9b9e9548210"
    host = Inventory((*CARDS, Gpu(4, f"GPU-{bare.lower()}", "card")))
    with pytest.raises(AddressError, match=f"without its prefix.*Write GPU-{bare}"):
        Resolver(host, before + bare).resolve("0")
    assert Resolver(host, f"GPU-{bare}").resolve("0").index == 4


def test_mig_ids_resolve_one_to_a_process():
    resolver = Resolver(MIG_HOST, None)
    assert resolver.resolve("mig-2f") == resolver.resolve("MIG-GPU-00/2/0") == INSTANCES[1]
    assert resolver.addresses() == ["MIG-1f", "MIG-2f", CARDS[1].uuid]
    with pytest.raises(AddressError, match="must be a MIG id"):
        resolver.resolve("0")
    with pytest.raises(AddressError, match="only one MIG instance"):
        resolver.resolve_all(["MIG-1f", "MIG-2f"])


def test_an_integer_mask_on_mixed_cards_is_read_in_cudas_order():
    host = Inventory(CARDS, cuda_order=tuple(card.uuid for card in reversed(CARDS)))
    assert Resolver(host, "0").resolve("0") == Resolver(host, "0").resolve("3") == CARDS[3]
    assert Resolver(host, None).resolve("0") == CARDS[0]


@given(orders, st.booleans(), st.integers(0, 5))
def test_an_integer_takes_its_only_reading_or_is_refused(shown, by_uuid, number):
    mask = ",".join(card.uuid if by_uuid else str(card.index) for card in shown)
    readings = {card for card in shown if card.index == number} | set(shown[number : number + 1])
    if len(readings) == 1:
        assert Resolver(HOST, mask).resolve(str(number)) == readings.pop()
    else:
        with pytest.raises(AddressError):
            Resolver(HOST, mask).resolve(str(number))


@given(orders, st.sampled_from(["auto", "index", "position"]))
def test_what_discovery_prints_resolves_to_the_visible_gpus(shown, reading):
    resolver = Resolver(HOST, ",".join(str(card.index) for card in shown), reading)
    assert resolver.resolve_all(resolver.addresses()) == shown


noise = st.text("0123,- GPUMIgpu/abf\n²٣", max_size=12) | st.text(max_size=6)


@given(st.sampled_from([HOST, MIG_HOST]), st.none() | noise, noise)
def test_any_text_resolves_inside_the_mask_or_is_refused(host, mask, address):
    try:
        gpu = Resolver(host, mask).resolve(address)
    except AddressError:
        return
    assert gpu in usable_gpus(mask, host)
    assert gpu.index in [card.index for card in masked_gpus(mask, host)]
