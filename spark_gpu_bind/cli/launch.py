"""`exec`: become another program, masked to one GPU."""

import os
import signal
import sys

from spark_gpu_bind.binding.launcher import local_rank, mask_process
from spark_gpu_bind.errors import SettingError


def become(command: list[str]) -> int:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot run {command[0]!r}: {error.strerror}. Check its path.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def main(share: bool, command: list[str]) -> int:
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise SettingError("Give a program to run: spark-gpu-bind exec -- COMMAND.")
    _, lease = mask_process(share)
    os.environ["LOCAL_RANK"] = str(local_rank() or 0)
    if lease:
        os.set_inheritable(lease.descriptor, True)
    return become(command)
