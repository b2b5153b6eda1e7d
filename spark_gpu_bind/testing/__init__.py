"""Test multi-GPU jobs without GPUs: real Spark over a simulated CUDA driver."""

from typing import TYPE_CHECKING

from spark_gpu_bind.facade import lazy_attributes

if TYPE_CHECKING:
    from spark_gpu_bind.testing.cluster import SimulatedCluster, embedded_cluster, simulated_cluster
    from spark_gpu_bind.testing.machine import LedgerEntry, SimulatedMachine
    from spark_gpu_bind.testing.touch import (
        hold_gpu_memory,
        keep_gpu_busy,
        poison_context,
        touch_gpu,
        touch_gpu_in_native_thread,
    )

__all__ = [
    "LedgerEntry",
    "SimulatedCluster",
    "SimulatedMachine",
    "embedded_cluster",
    "hold_gpu_memory",
    "keep_gpu_busy",
    "poison_context",
    "simulated_cluster",
    "touch_gpu",
    "touch_gpu_in_native_thread",
]

__getattr__, __dir__ = lazy_attributes(
    globals(),
    {
        "cluster": ("SimulatedCluster", "embedded_cluster", "simulated_cluster"),
        "machine": ("LedgerEntry", "SimulatedMachine"),
        "touch": (
            "hold_gpu_memory",
            "keep_gpu_busy",
            "poison_context",
            "touch_gpu",
            "touch_gpu_in_native_thread",
        ),
    },
)
