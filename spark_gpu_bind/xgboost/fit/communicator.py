"""Join a gang's ranks in XGBoost's collective."""

import os

from spark_gpu_bind.gang import network
from spark_gpu_bind.gang.rank import interfaces
from spark_gpu_bind.gang.rank.context import RankContext
from spark_gpu_bind.spark import task_start
from spark_gpu_bind.xgboost import library
from spark_gpu_bind.xgboost.fit.listeners import Listeners
from spark_gpu_bind.xgboost.tracking import tracker


def start_tracker(context: RankContext, ports: network.Ports) -> dict[str, int | str] | None:
    """On rank 0 of several, the arguments for `join`.

    It runs beside rank 0, which the ranks can reach where the driver or a Connect client is not.
    """
    if context.rank or context.world_size == 1:
        return None
    host, timeout = context.peers[0].host, context.collective_timeout
    running = tracker(context.world_size, host, ports=ports, timeout=timeout)
    return context.on_success.enter_context(running).worker_args()


def join(context: RankContext, arguments: dict[str, int | str], ports: network.Ports) -> None:
    """Enter the collective, and leave it when the rank's work has succeeded."""
    xgb = library.xgboost()
    arguments = arguments | {"dmlc_task_id": f"{context.rank:08d}"}
    if nccl := library.nccl_wheel():  # before 3.1.2, XGBoost cannot find NCCL 2.28's wheel
        arguments["dmlc_nccl_path"] = nccl
    if ports is not None:
        library.require_version(xgb, (3, 3), "Fixed ports between XGBoost's ranks")
        host, allowed = context.peers[context.rank].host, network.parse_ports(ports)
        own_share = allowed[context.local_rank :: context.local_world_size] or allowed
        arguments["dmlc_worker_port"] = network.free_port(host, own_share)
    communicator = xgb.collective.CommunicatorContext(**arguments)
    listeners = Listeners(xgb.core._LIB)
    if context.device.is_gpu:
        _confine_nccl(context)
    with listeners.confined():
        communicator.__enter__()

    def leave() -> None:
        with listeners.confined():
            communicator.__exit__(None, None, None)

    # The tracker ends with rank 0, so all must have left it by then.
    context.on_success.callback(context.all_gather, None)
    context.on_success.callback(leave)


def _confine_nccl(context: RankContext) -> None:
    own = context.peers[context.rank]
    if interface := interfaces.variables(own.host).get(interfaces.NCCL):
        os.environ[interfaces.NCCL] = interface
        context.on_success.callback(os.environ.pop, interfaces.NCCL, None)
        if own.moved_to_loopback:  # NCCL keeps its choice, and the next fit may span hosts
            task_start.forbid_reuse()
