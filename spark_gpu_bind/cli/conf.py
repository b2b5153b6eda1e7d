"""Commented Spark settings for each platform. conf/ holds the same text with portable paths."""

import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from spark_gpu_bind import settings
from spark_gpu_bind.errors import SettingError


@dataclass(frozen=True)
class Paths:
    python: str
    guarded_python: str
    discovery: str


PORTABLE = Paths("python3", "spark-gpu-bind-python", "conf/discover-gpus.sh")
_HOOK = """
# The hook: binds every Python task to its GPU. The package must be installed for this Python.
spark.python.daemon.module spark_gpu_bind.daemon
spark.pyspark.python {paths.python}
# The same hook, for when spark.python.use.daemon is false.
spark.python.worker.module spark_gpu_bind.worker

# The driver guard: the driver's Python, and its children, see no GPU.
spark.pyspark.driver.python {paths.guarded_python}
"""
_AMOUNTS = """
# GPUs for each executor, and for each task. A fraction such as 0.25 lets tasks share a GPU.
# An executor needs a core for each task that it should run at once.
spark.executor.resource.gpu.amount {gpus}
spark.task.resource.gpu.amount 1
# Training starts all ranks together, which Spark refuses under dynamic allocation.
spark.dynamicAllocation.enabled false
"""
_PLATFORMS = {
    "standalone": """
# Discovery is the workers' job. Start each with this file:
#   $SPARK_HOME/sbin/start-worker.sh spark://MASTER:7077 --properties-file THIS_FILE
# The amount is how many of its GPUs the worker offers.
spark.worker.resource.gpu.amount {gpus}
spark.worker.resource.gpu.discoveryScript {paths.discovery}
""",
    "yarn": """
# Not run on a real YARN cluster. YARN needs its yarn.io/gpu resource, with isolation; without
# isolation, run one executor for each host, or all will discover the same GPUs.
spark.master yarn
spark.executor.cores {gpus}
spark.executor.resource.gpu.discoveryScript {paths.discovery}
""",
    "kubernetes": """
# Not run on a real Kubernetes cluster. The paths must be the image's, and the nodes need
# NVIDIA's device plugin. Pass --master k8s://... and spark.kubernetes.container.image.
spark.executor.cores {gpus}
spark.executor.resource.gpu.vendor nvidia.com
spark.executor.resource.gpu.discoveryScript {paths.discovery}
""",
    "local": """
# local[N] cannot schedule GPUs, and hangs if GPU amounts are set. It needs no discovery:
# each task leases the least loaded visible GPU.
spark.master local[*]
spark.executorEnv.SPARK_GPU_BIND_LEASE true
""",
}
_CLUSTER_MODE = {
    "yarn": """
# The driver runs in the application master. Hide the GPUs from its JVM too.
spark.submit.deployMode cluster
spark.yarn.appMasterEnv.CUDA_VISIBLE_DEVICES
spark.yarn.appMasterEnv.PYSPARK_DRIVER_PYTHON {paths.guarded_python}
""",
    "kubernetes": """
# The driver runs in a pod. Hide the GPUs from its JVM too.
spark.submit.deployMode cluster
spark.kubernetes.driverEnv.CUDA_VISIBLE_DEVICES -1
spark.kubernetes.driverEnv.NVIDIA_VISIBLE_DEVICES void
""",
}


def render(platform: str, deploy_mode: str, gpus: int, paths: Paths) -> str:
    if deploy_mode == "cluster" and platform not in _CLUSTER_MODE:
        raise SettingError(f"Spark runs Python on {platform} in client mode only. Use that.")
    parts = [
        f"# spark_gpu_bind on {platform}, {deploy_mode} mode.\n"
        "#   spark-submit --properties-file THIS_FILE job.py\n",
        _HOOK,
        "" if platform == "local" else _AMOUNTS,
        _PLATFORMS[platform],
        _CLUSTER_MODE[platform] if deploy_mode == "cluster" else "",
    ]
    return "".join(parts).format(paths=paths, gpus=settings.count("--gpus", gpus))


def installed_command(name: str) -> str:
    beside = [Path(sysconfig.get_path("scripts"), name), Path(sys.argv[0]).parent / name]
    return next((str(p.absolute()) for p in beside if p.exists()), shutil.which(name) or name)


def main(platform: str, deploy_mode: str, gpus: int) -> int:
    commands = map(installed_command, ("spark-gpu-bind-python", "spark-gpu-bind-discover"))
    print(render(platform, deploy_mode, gpus, Paths(sys.executable, *commands)), end="")
    return 0
