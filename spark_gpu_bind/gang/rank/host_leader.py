"""Tell trainers which ranks share a host, as they would know under torchrun.

They pick the rank for once-per-host work by LOCAL_RANK == 0, which holds for every rank that sees
one GPU. They also use LOCAL_RANK as a CUDA ordinal, so the number stays and only their questions
get other answers. A trainer that is not distributed has no peer to do its work, and keeps its own.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace

from spark_gpu_bind import patches
from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.import_watch import after_import

_Method = Callable[[object], object]


def tell_trainers(local_rank: int, machines: Sequence[str]) -> None:
    """`local_rank` is this rank's number among those on its host. `machines` has each rank's."""
    after_import("torch.distributed.fsdp._init_utils", functools.partial(_fsdp, machines))
    for module, tell in {
        "accelerate.state": _accelerate,
        "transformers.training_args": _training_arguments,
        "transformers.modeling_utils": _transformers_loading,
        "transformers.trainer": _transformers_trainer,
        "lightning.pytorch.trainer.connectors.data_connector": _lightning,
        "pytorch_lightning.trainer.connectors.data_connector": _lightning,
    }.items():
        after_import(module, functools.partial(_tell, tell, local_rank))


def _tell(tell: Callable[[int, ModuleType], None], local_rank: int, module: ModuleType) -> None:
    try:
        tell(local_rank, module)
    except AttributeError as error:  # which would otherwise fail the user's import
        warnings.warn(
            f"This version of {module.__name__} is not one that spark_gpu_bind knows ({error}), so "
            "its once-per-host work runs on every rank. Guard that with ctx.local_rank == 0.",
            stacklevel=1,
        )


class _OnItsHost:
    """A trainer's object with another local rank, for the library's own code to answer from."""

    def __init__(self, original: object, local_rank: int) -> None:
        self._original = original
        self.local_rank = self.local_process_index = local_rank

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)


def _answering(stock: property, local_rank: int, size: str) -> property:
    def answer(original: object) -> object:
        distributed = getattr(original, size) > 1
        return stock.__get__(_OnItsHost(original, local_rank) if distributed else original)

    return property(answer, doc=stock.__doc__)


def _asking(stock: _Method, local_rank: int, part: str) -> _Method:
    """For a method that reads nothing but `self.<part>`."""

    @functools.wraps(stock)
    def ask(owner: object) -> object:
        if (original := getattr(owner, part)).world_size == 1:
            return stock(owner)
        return stock(SimpleNamespace(**{part: _OnItsHost(original, local_rank)}))

    return ask


def _accelerate(local_rank: int, module: ModuleType) -> None:
    state = module.PartialState
    answer = _answering(state.is_local_main_process, local_rank, "num_processes")
    patches.install("accelerate.PartialState.is_local_main_process", state, answer)


def _training_arguments(local_rank: int, module: ModuleType) -> None:
    arguments = module.TrainingArguments
    for name in ("should_log", "should_save"):
        answer = _answering(getattr(arguments, name), local_rank, "world_size")
        patches.install(f"transformers.TrainingArguments.{name}", arguments, answer)


def _transformers_trainer(local_rank: int, module: ModuleType) -> None:
    ask = _asking(module.Trainer.is_local_process_zero, local_rank, "args")
    patches.install("transformers.Trainer.is_local_process_zero", module.Trainer, ask)


def _transformers_loading(local_rank: int, module: ModuleType) -> None:
    """With FSDP's RAM-efficient loading, the other ranks get their weights by a broadcast."""

    @functools.wraps(module.is_local_dist_rank_0)
    def leads_its_host() -> bool:
        return local_rank == 0 and sys.modules["torch.distributed"].is_initialized()

    patches.install("transformers.modeling_utils.is_local_dist_rank_0", module, leads_its_host)


def _fsdp(machines: Sequence[str], module: ModuleType) -> None:
    """HYBRID_SHARD would shard among the GPUs that a rank sees, which is one.

    It also takes a host's ranks to have consecutive numbers, and Spark's need not.
    """
    hosts = [[n for n, each in enumerate(machines) if each == m] for m in dict.fromkeys(machines)]

    def within_and_between_hosts(_group: object, _devices: int) -> tuple[object, object]:
        if len(set(sizes := [len(ranks) for ranks in hosts])) > 1:
            raise PreflightError(
                f"FSDP's hybrid sharding needs as many ranks on each host, and these have {sizes}. "
                "Give FSDP a device_mesh of two dimensions, or use FULL_SHARD."
            )
        own_among = sys.modules["torch.distributed"].new_subgroups_by_enumeration
        return own_among(hosts)[0], own_among(list(map(list, zip(*hosts, strict=True))))[0]

    patches.install(
        "torch.fsdp._init_intra_and_inter_node_groups", module, within_and_between_hosts
    )


def _lightning(local_rank: int, module: ModuleType) -> None:
    ask = _asking(module._DataConnector.prepare_data, local_rank, "trainer")
    patches.install("lightning._DataConnector.prepare_data", module._DataConnector, ask)
