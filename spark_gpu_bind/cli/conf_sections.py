"""The text that `conf` prints, as templates for `str.format`."""

HEADING = """\
# spark_gpu_bind on {platform}, {deploy_mode} mode.
# Add these settings to your site's. By itself, --properties-file replaces spark-defaults.conf.
#   Spark 4.0 and later: spark-submit --load-spark-defaults --properties-file THIS_FILE job.py
#   Any Spark: append this file to spark-defaults.conf, or to a copy of it, which is what
#   `spark-gpu-bind conf --with-defaults` prints.

# The hook: binds every Python task to its GPU.
spark.python.daemon.module spark_gpu_bind.daemon
# The same hook, for when spark.python.use.daemon is false.
spark.python.worker.module spark_gpu_bind.worker

# The driver guard: the driver's Python, and its children, see no GPU.
spark.pyspark.driver.python {guarded_python}
"""
PLATFORMS_PYTHON = """
# The executors' Python must have the package. Spark takes PYSPARK_PYTHON, or else python3.
# To overrule both, uncomment this line.
# spark.pyspark.python {python}
"""
PACKED_PYTHON = """
# The executors' Python comes from this archive, which YARN unpacks in each container.
spark.yarn.dist.archives {archive}#environment
spark.pyspark.python {python}
"""
PACKED_DRIVER = """\
# A packed environment's commands look for their Python on PATH. YARN cannot extend the old one.
spark.yarn.appMasterEnv.PATH {{{{PWD}}}}/environment/bin:/usr/local/bin:/usr/bin:/bin
"""
AMOUNTS = """
# GPUs for each executor, and for each task. A fraction such as 0.25 lets tasks share a GPU.
# An executor needs a core for each task that it should run at once.
spark.executor.resource.gpu.amount {gpus}
spark.task.resource.gpu.amount 1
"""
PLATFORMS = {
    "standalone": """
# Discovery is the workers' job. They read spark-defaults.conf, or the one file that they are
# given in its place, so add these two settings there. The amount is the GPUs that each offers.
spark.worker.resource.gpu.amount {gpus}
spark.worker.resource.gpu.discoveryScript {discovery}
""",
    "yarn": """
# Unless YARN isolates its yarn.io/gpu resource, executors on one host discover the same GPUs.
# So each executor's JVM is masked to GPUs that it leases. The driver's Python above sees to that,
# if no line below does.
spark.master yarn
spark.executor.cores {gpus}
""",
    "kubernetes": """
# The paths must be the image's, and the nodes need NVIDIA's device plugin.
# Pass --master k8s://... and spark.kubernetes.container.image.
spark.executor.cores {gpus}
spark.executor.resource.gpu.vendor nvidia.com
spark.executor.resource.gpu.discoveryScript {discovery}

# Ranks in different pods cannot use NVLink or shared memory, even on one node. One GPU for each
# pod suits scoring. To train on several, give a pod all of its node's GPUs (conf --gpus N).
# A pod's /dev/shm holds 64 MiB, too little for NCCL and PyTorch's loaders. This mounts memory
# there, which counts against the pod's limit: leave room in spark.executor.memoryOverhead.
# Remove both lines if your pod template mounts /dev/shm already.
spark.kubernetes.executor.volumes.emptyDir.shm.mount.path /dev/shm
spark.kubernetes.executor.volumes.emptyDir.shm.options.medium Memory
""",
    "local": """
# local[N] cannot schedule GPUs, and hangs if GPU amounts are set. It needs no discovery:
# each task leases the least loaded visible GPU.
spark.master local[*]
spark.executorEnv.SPARK_GPU_BIND_LEASE true
""",
}
INSTALLED_DISCOVERY = """\
# Every node must have the package at this path. If they do not, see `conf yarn --archive`.
spark.executor.resource.gpu.discoveryScript {discovery}
"""
SHIPPED_DISCOVERY = """\
# YARN copies the script into each container. A relative path starts from where you submit.
# If your site sets spark.yarn.dist.files too, join the two lists with a comma.
spark.yarn.dist.files {discovery}
spark.executor.resource.gpu.discoveryScript ./{script}
"""
CLUSTER_MODE = {
    "standalone": """
# The driver runs on a worker. Spark allows this for Scala and Java jobs only.
spark.submit.deployMode cluster
""",
    "yarn": """
# The driver runs in the application master. Hide the GPUs from its JVM too.
spark.submit.deployMode cluster
spark.yarn.appMasterEnv.CUDA_VISIBLE_DEVICES
""",
    "kubernetes": """
# The driver runs in a pod. Hide the GPUs from its JVM too.
spark.submit.deployMode cluster
spark.kubernetes.driverEnv.CUDA_VISIBLE_DEVICES -1
spark.kubernetes.driverEnv.NVIDIA_VISIBLE_DEVICES void
""",
}
LOCAL_JVM = """
# On local[N] the driver's JVM is the executor, and keeps the GPUs that it inherits.
spark.plugins.defaultList sparkgpubind.MaskPlugin
spark.driver.defaultJavaOptions {agent}
"""
EXECUTOR_JVMS = """
# Each executor's JVM sees only its own GPUs, which Spark then numbers from 0.
# Every host or image needs this package at the same path.
spark.plugins.defaultList sparkgpubind.MaskPlugin
spark.gpuBind.python {python}
"""
LAUNCHER = "spark.gpuBind.launcher {launcher}\n"
DRIVER_JVM = """
# The driver's JVM loads the plugin, and sees no GPU. Put other Java options after this.
spark.driver.defaultJavaOptions {agent}
"""
STANDALONE_DRIVER_JVM = "spark.driver.extraJavaOptions {agent}\n"
DRIVER_PLUGIN = """
# The driver's JVM loads the plugin. To hide the GPUs from it too, give `conf` the option --jvm.
spark.driver.defaultJavaOptions {agent}
"""
UNMASKED_JVMS = """
# The JVMs stay unmasked, even on YARN or with a JVM library that uses GPUs.
spark.gpuBind.jvm false
"""
RAPIDS = """
# spark-rapids' pool would take all of each card. These leave room for Python or xgboost4j, and tell
# the hook how much. To change the share, run `spark-gpu-bind conf` again with --rapids-share.
"""
