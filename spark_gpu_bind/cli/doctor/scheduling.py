"""The doctor's checks of GPU amounts and discovery."""

import math
import os
import posixpath
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from spark_gpu_bind.cli.doctor.findings import ERROR, WARNING, Finding, in_file
from spark_gpu_bind.cli.doctor.reading import Conf, amount, items, whole_number
from spark_gpu_bind.driver.session_settings import executor_settings, is_in_process
from spark_gpu_bind.spark.version import spark_version


def examine(conf: Conf, resource: str) -> Iterator[Finding]:
    """Findings about the amounts of `resource`. Raises SettingError for one that Spark refuses."""
    keys = [
        f"spark.{o}.resource.{resource}.amount" for o in ("task", "executor", "worker", "driver")
    ]
    task = amount(conf, keys[0])
    executor, worker, driver = (whole_number(conf, key) for key in keys[1:])
    if driver:
        yield in_file(WARNING, "The driver reserves a GPU.", f"Remove {keys[3]}.")
    if is_in_process(conf.get("spark.master", "")):
        if task or executor:
            remedy = "Remove them; `spark-gpu-bind conf local` prints settings that lease GPUs."
            yield in_file(ERROR, "local[N] hangs when GPU amounts are set.", remedy)
        elif not executor_settings(conf).lease:
            remedy = "Set spark.executorEnv.SPARK_GPU_BIND_LEASE true"
            yield in_file(WARNING, "Tasks on local[N] will see no GPU.", remedy)
        return
    if not task:
        yield in_file(WARNING, "Tasks ask for no GPU, and see none.", f"Set {keys[0]}.")
    if task > executor or (worker and executor > worker):
        message = f"No task can start: GPU amounts are {task:g} a task, {executor} an executor"
        message += f", {worker} a worker." if worker else "."
        yield in_file(ERROR, message, "Make each amount at least as large as the one before it.")
    elif task:
        yield from _waste(conf, task, executor)
    yield from _discovery(conf, resource)


def _waste(conf: Conf, task: float, executor: int) -> Iterator[Finding]:
    if task > (1 if spark_version() >= (4, 0) else 0.5) and not task.is_integer():
        remedy = "Use a whole number, or a fraction of at most 0.5."
        yield in_file(ERROR, f"A task's GPU amount of {task:g} cannot be scheduled.", remedy)
        return
    cores = whole_number(conf, "spark.executor.cores")
    cpus = (amount if spark_version() >= (4, 3) else whole_number)(conf, "spark.task.cpus") or 1
    if not cores and conf.get("spark.master", "").startswith(("yarn", "k8s")):
        cores = 1  # their default; standalone's is every core
    slots = min(cores // cpus if cores else math.inf, executor // task if task >= 1 else math.inf)
    if (idle := executor - min(slots * max(task, 1), executor)) > 0:
        yield in_file(
            ERROR if idle == executor else WARNING,
            f"{idle:g} of each executor's GPUs would stay idle.",
            "Raise spark.executor.cores, or make the executor's amount a multiple of the task's.",
        )


def _discovery(conf: Conf, resource: str) -> Iterator[Finding]:
    master = conf.get("spark.master", "")
    vendor = f"spark.executor.resource.{resource}.vendor"
    on_yarn = master.startswith("yarn")
    in_pods = master.startswith("k8s") or (not master and vendor in conf)
    for role in ("worker", "executor"):
        script = conf.get(f"spark.{role}.resource.{resource}.discoveryScript")
        if script and on_yarn and role == "executor" and not os.path.isabs(script):
            yield from _shipped(conf, script)
        elif script and not in_pods and not (os.path.isfile(script) and os.access(script, os.X_OK)):
            remedy = "It must exist and be executable at that path on every GPU host."
            yield in_file(WARNING, f"The discovery script {script} cannot run here.", remedy)
    # Where the cluster manager starts executors itself, they discover; elsewhere the workers do.
    owner = "executor" if on_yarn or in_pods else "worker"
    key = f"spark.{owner}.resource.{resource}"
    if not whole_number(conf, f"{key}.amount"):
        return
    otherwise = {"spark.resources.discoveryPlugin", f"spark.{owner}.resourcesFile"} & conf.keys()
    if not conf.get(f"{key}.discoveryScript") and not otherwise:
        remedy = f"Set {key}.discoveryScript; `spark-gpu-bind conf` prints one."
        yield in_file(ERROR, "There is no discovery script.", remedy)
    if in_pods and not conf.get(vendor):
        yield in_file(ERROR, "Kubernetes needs the GPUs' vendor.", f"Set {vendor} nvidia.com")


def _shipped(conf: Conf, script: str) -> Iterator[Finding]:
    """A relative path on YARN is in the container's folder, which has only what Spark sends."""
    files = _by_name_in_container(items(conf, "spark.files", "spark.yarn.dist.files"))
    archives = _by_name_in_container(items(conf, "spark.archives", "spark.yarn.dist.archives"))
    name, _, inside = posixpath.normpath(script).partition("/")
    if not (source := (archives if inside else files).get(name)):
        remedy = (
            "Add it to spark.yarn.dist.files, and name it ./FILE_NAME; or give an absolute path "
            "that every node has."
        )
        yield in_file(ERROR, f"Nothing ships the discovery script {script} to executors.", remedy)
    elif "/" not in script:
        yield in_file(ERROR, f"Spark looks for {script} on PATH.", f"Write ./{script}")
    elif (url := urlsplit(source)).scheme in ("", "file") and not os.path.isfile(unquote(url.path)):
        remedy = "Submit from the folder that has it, or give its absolute path."
        yield in_file(WARNING, f"{source}, with the discovery script, is not here.", remedy)


def _by_name_in_container(sources: list[str]) -> dict[str, str]:
    parts = (source.partition("#") for source in sources)
    return {alias or posixpath.basename(path): path for path, _, alias in parts}
