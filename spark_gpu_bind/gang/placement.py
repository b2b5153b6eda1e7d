"""Where the ranks landed, and the placements on which NCCL would hang or fail obscurely."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spark_gpu_bind import settings
from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.gang import network

_OVERRIDE = "To try it anyway, set spark.executorEnv.SPARK_GPU_BIND_NCCL_CHECK=false."
MISSING_NCCL = (
    "Install the nvidia-nccl wheel for your CUDA version on every executor (nvidia-nccl-cu12 or "
    "nvidia-nccl-cu13), or use one worker."
)


@dataclass(frozen=True)
class Peer:
    """What each rank tells the others before the work starts."""

    host: str  # the address that other ranks reach it at
    machine: str
    uuid: str
    wsl: bool
    rows: int
    shapes: dict[str, list[int]]  # of the first row that is not null, in each array column
    port: int  # rank 0 keeps it free for torch.distributed
    validation_rows: int = 0
    namespace: str = ""  # of its network. Containers on one host can each have their own loopback
    moved_to_loopback: bool = False


def on_loopback_if_together(peers: Sequence[Peer]) -> Sequence[Peer]:
    """Ranks that share a host need no port that another host could reach."""
    places = {(peer.host, peer.machine, peer.namespace) for peer in peers}
    if len(places) > 1 or network.is_loopback(peers[0].host):
        return peers
    host = network.loopback_like(peers[0].host)
    return [replace(peer, host=host, moved_to_loopback=True) for peer in peers]


def require_distinct_gpus(peers: Sequence[Peer]) -> None:
    first_holder: dict[str, int] = {}
    for rank, peer in enumerate(peers):
        if peer.uuid and (other := first_holder.setdefault(peer.uuid, rank)) != rank:
            raise PreflightError(
                f"Ranks {other} and {rank} were both given {peer.uuid} on {peer.machine}. Either "
                "two executors on that host discovered the same GPUs (run one executor for each "
                "host, or give each its own mask), or there are more workers than GPUs, "
                "or tasks hold fractions on Spark 3.5, which cannot give one stage whole GPUs "
                "(set the task's GPU amount to 1)."
            )


def require_supported_hosts(peers: Sequence[Peer]) -> None:
    if len(peers) < 2 or not settings.load().nccl_check:
        return
    if any(peer.uuid.startswith("MIG-") for peer in peers):
        raise PreflightError(
            "These ranks are on MIG instances, where NCCL works only from version 2.31, "
            f"experimentally. Use whole GPUs, one worker, or backend='gloo'. {_OVERRIDE}"
        )
    if any(peer.wsl for peer in peers):
        raise PreflightError(
            "These ranks are on WSL2, where NCCL needs version 2.12 and often fails between "
            f"GPUs. Use one worker, backend='gloo', or native Linux. {_OVERRIDE}"
        )
