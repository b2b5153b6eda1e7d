"""Start an executor's JVM with only its own GPUs visible, at addresses 0 to n-1."""

import contextlib
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from spark_gpu_bind import logs, processes, settings
from spark_gpu_bind.devices.masks import HIDDEN_MASK, JVM_MASK, MASK
from spark_gpu_bind.errors import GpuBindError
from spark_gpu_bind.jvm.executor_command import ExecutorCommand
from spark_gpu_bind.jvm.executor_gpus import executor_gpus

log = logs.logger(__name__)
LAUNCHER = Path(__file__).absolute().parent / "home"
JAR = LAUNCHER / "plugin.jar"
# Shared with plugin/MaskPlugin.java.
REFUSAL, USERS_JAVA_HOME = "_SPARK_GPU_BIND_REFUSAL", "_SPARK_GPU_BIND_JAVA_HOME"


def main() -> NoReturn:
    """Become the real java, with this process's arguments. Only an executor's are changed."""
    java, arguments = _real_java(), sys.argv[1:]
    os.environ["JAVA_HOME"] = str(java.parent.parent)
    if command := ExecutorCommand.recognise(arguments):
        arguments = [f"-javaagent:{JAR}=classes-only", *_masked(command)]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(java, [str(java), *arguments])


def _masked(command: ExecutorCommand) -> list[str]:
    """Set the mask, and return arguments whose addresses are positions in it."""
    try:
        options = settings.load()
        resource = options.resource_among(command.resource_names())
        gpus = executor_gpus(command, resource, options)
        log.debug("The executor's JVM gets %s", ", ".join(map(str, gpus)) or "no GPU")
        mask = ",".join(gpu.uuid for gpu in gpus)
        arguments = command.numbered({resource: len(gpus)})
    except Exception as error:
        # Spark would only start this executor again. It starts without GPUs instead, so that the
        # plugin can tell the driver why, and end it before any task.
        reason = error if isinstance(error, GpuBindError) else repr(error)
        os.environ[REFUSAL] = f"On {socket.gethostname()}: {reason}"
        mask, arguments = "", command.numbered(command.amounts())
    os.environ.pop(HIDDEN_MASK, None)
    os.environ.update({MASK: mask, JVM_MASK: mask})
    return arguments


def _real_java() -> Path:
    """The user's choice, or the Java of the worker or node manager, or the one on PATH."""
    if home := os.environ.get(USERS_JAVA_HOME):
        folders = [os.path.join(home, "bin")]
    else:
        programs = filter(None, map(_program, processes.lineage(os.getppid())))
        folders = [str(program.parent) for program in programs if program.name == "java"]
        folders += os.get_exec_path()
    for folder in folders:
        found = shutil.which(os.path.join(folder, "java"))
        if found and not (java := Path(found).resolve()).parent.with_name(JAR.name).exists():
            return java
    print("spark_gpu_bind: Java was not found. Set spark.executorEnv.JAVA_HOME.", file=sys.stderr)
    raise SystemExit(127)


def _program(pid: int) -> Path | None:
    with contextlib.suppress(OSError):
        return Path(os.readlink(f"/proc/{pid}/exe"))
    first = "".join(processes.command_line(pid)[:1])  # all that another user's process shows
    return Path(first) if os.path.isabs(first) else None
