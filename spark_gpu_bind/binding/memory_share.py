"""Hold PyTorch, CuPy, JAX and TensorFlow to a share of the GPU's memory, importing none of them."""

import os
import sys
from types import ModuleType

from spark_gpu_bind.devices import rapids_pool
from spark_gpu_bind.devices.gpu import Gpu
from spark_gpu_bind.import_watch import after_import

CONTEXT_BYTES = 640 << 20  # no library counts its context, which must fit in the share too
_SET_HERE = "_SPARK_GPU_BIND_MEMORY_LIMITS"


def of_card(gpu: Gpu, amount: float) -> float:
    """Tasks divide what spark-rapids' pool leaves."""
    pool = rapids_pool.planned()
    return amount * (1 - pool.share(gpu.memory)) if pool else amount


def limit(gpu: Gpu, ordinal: int, share: float) -> None:
    """For the life of this process. A limit that the user has set in a variable stays."""
    fraction = max(share - CONTEXT_BYTES / gpu.memory, share / 2) if gpu.memory else share
    wanted = {"CUPY_GPU_MEMORY_LIMIT": f"{fraction:.2%}"}
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both of its names
        wanted["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.4f}"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added | {_SET_HERE: " ".join(added)})

    def limit_torch(torch: ModuleType) -> None:
        # Queued until PyTorch starts CUDA, which the import alone must not do.
        torch.cuda._lazy_call(lambda: torch.cuda.set_per_process_memory_fraction(fraction, ordinal))

    def limit_tensorflow(tensorflow: ModuleType) -> None:
        # The public setting makes a virtual device, and then the usual set_memory_growth raises.
        context = sys.modules["tensorflow.python.eager.context"].context()
        context._config = context._config or tensorflow.compat.v1.ConfigProto()
        context._config.gpu_options.per_process_gpu_memory_fraction = fraction

    after_import("torch", limit_torch)
    after_import("tensorflow", limit_tensorflow)


def lift_inherited() -> None:
    """For a worker's child that serves all of the GPU's tasks."""
    for name in os.environ.pop(_SET_HERE, "").split():
        os.environ.pop(name, None)
