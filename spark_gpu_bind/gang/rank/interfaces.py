"""Keep what PyTorch, Gloo and NCCL listen on to the address at which the ranks meet."""

import contextlib
import fcntl
import ipaddress
import os
import re
import socket
import struct
from pathlib import Path
from types import ModuleType
from typing import Any

from spark_gpu_bind import patches
from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang import network
from spark_gpu_bind.import_watch import after_import

NCCL, GLOO = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def variables(host: str) -> dict[str, str]:
    """Those that name the interface with this address, less any that the user has chosen."""
    if network.is_loopback(host):
        chosen = {GLOO: "lo", NCCL: "lo"}
    elif name := _interface_with(host):
        # Without the sign, NCCL takes every name that begins so.
        chosen = {GLOO: name} | ({} if _in_nccl_files() else {NCCL: f"={name}"})
    else:
        chosen = {}
    return {name: value for name, value in chosen.items() if name not in os.environ}


def confine_torch_store(host: str, port: int) -> None:
    """For code that calls init_process_group itself, whose store would take every interface."""

    def confine(rendezvous: ModuleType) -> None:
        original = rendezvous.TCPStore

        def store(*arguments: object, **options: Any) -> object:
            given = dict(zip(("host_name", "port", "_", "is_master"), arguments, strict=False))
            given |= options
            if (given.get("host_name"), given.get("port"), given.get("is_master")) == (
                host,
                port,
                True,
            ):
                with contextlib.suppress(SettingError):  # an earlier store has it, and is shared
                    options["master_listen_fd"] = network.listen(host, port).detach()
            return original(*arguments, **options)

        patches.install("torch.distributed.rendezvous.TCPStore", rendezvous, store)

    after_import("torch.distributed.rendezvous", confine)


def _interface_with(host: str) -> str | None:
    address = ipaddress.ip_address(host)
    if address.version == 6:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == address.packed.hex()), None)
    with socket.socket(type=socket.SOCK_DGRAM) as kernel:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(kernel, _GET_ADDRESS, struct.pack("40s", name.encode()))
                if answer[20:24] == address.packed:
                    return name
    return None


def _in_nccl_files() -> bool:
    """A variable would override what the site has chosen there."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in own, "/etc/nccl.conf":
        with contextlib.suppress(OSError):
            if re.search(f"^{NCCL}=", Path(file).read_text(errors="replace"), re.MULTILINE):
                return True
    return False
