"""Start and stop torch.distributed for a gang."""

import datetime
import sys
from collections.abc import Sequence

from spark_gpu_bind import settings
from spark_gpu_bind.binding.assignment import Device
from spark_gpu_bind.data.formats import TorchFormat, import_library
from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.gang import network, placement
from spark_gpu_bind.gang.placement import Peer
from spark_gpu_bind.gang.rank.reporter import Reporter

_PEER_WAIT_SECONDS = 5.0


def start(
    backend: str | None, rank: int, peers: Sequence[Peer], device: Device, timeout: float
) -> None:
    default = "nccl" if device.is_gpu else "gloo"
    backend = settings.choice("backend", backend or default, ("nccl", "gloo"))
    if backend == "nccl":
        placement.require_supported_hosts(peers)
    torch = import_library("torch", "Install it on the executors.")
    distributed, options = torch.distributed, {}
    if backend == "nccl":
        if not (device.is_gpu and distributed.is_nccl_available()):
            raise PreflightError(
                f"NCCL is missing: PyTorch {torch.__version__} on {device} cannot use it. Install "
                "a CUDA build of PyTorch and use device='cuda', or pass backend='gloo'."
            )
        TorchFormat(device)
        torch.cuda.set_device(device.ordinal)
        if torch.__version__ >= "2.7.1":  # 2.2 lacks the argument, and with it 2.7.0 can hang
            options["device_id"] = torch.device(str(device))

    host, port = peers[0].host, peers[0].port
    limit = datetime.timedelta(seconds=timeout)
    # Given no socket, the store would listen on every interface.
    listener = network.listen(host, port).detach() if rank == 0 else None
    server = {"use_libuv": False} if torch.__version__ < "2.8" else {}  # libuv took no socket then
    store = distributed.TCPStore(
        host, port, len(peers), rank == 0, limit, master_listen_fd=listener, **server
    )
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=len(peers), timeout=limit, **options
    )


def stop(reporter: Reporter) -> None:
    """Close the default group, whoever started it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        # A peer may still be reading from this rank, or from the store that rank 0 holds. The
        # wait is short, so that a peer in a collective which this rank skipped fails soon.
        reporter.let_peers_finish(_PEER_WAIT_SECONDS)
        distributed.destroy_process_group()
