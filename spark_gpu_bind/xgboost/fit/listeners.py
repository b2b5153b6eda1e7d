"""Keep the ports of an XGBoost rank on one address. XGBoost would take every interface."""

import contextlib
import ctypes
import ipaddress
import socket
import sys
from collections.abc import Callable, Iterator

from spark_gpu_bind import patches
from spark_gpu_bind.xgboost.fit.native_calls import pointers_of

_LIBC = ctypes.CDLL(None, use_errno=True)
# The type of `bind` and of `connect`: a socket, an address, and that address's length.
_SocketCall = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True
)
_PORT = slice(2, 4)
_HOST = {socket.AF_INET.value: slice(4, 8), socket.AF_INET6.value: slice(8, 24)}


class Listeners:
    """A rank first connects to the tracker, which gives its peers the address that it came from.

    So that is the address to listen on, also on a host that has several.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._own = b""  # this, and every address here, is a struct sockaddr
        self._ports: set[bytes] = set()

    @contextlib.contextmanager
    def confined(self) -> Iterator[None]:
        """For joining the collective, and for leaving it."""
        bind, connect = _native(self._bind), _native(self._connect)  # alive for the whole block
        with pointers_of(self._library.XGCommunicatorInit) as pointers:
            patches.install("libxgboost.bind", pointers, bind)
            patches.install("libxgboost.connect", pointers, connect)
            yield

    def _bind(self, descriptor: int, address: bytes) -> int:
        if (host := _host(address)) is not None and host.is_unspecified:
            address = self._at_own_host(address)
        if (status := _LIBC.bind(descriptor, address, len(address))) == 0:
            self._ports.add(_name(descriptor)[_PORT])
        return int(status)

    def _connect(self, descriptor: int, address: bytes) -> int:
        # A rank that leaves wakes its own listener, which it expects on loopback.
        if (host := _host(address)) and host.is_loopback and address[_PORT] in self._ports:
            address = self._at_own_host(address)
        status, error = _LIBC.connect(descriptor, address, len(address)), ctypes.get_errno()
        if not self._ports:
            self._own = _name(descriptor)
        ctypes.set_errno(error)
        return int(status)

    def _at_own_host(self, address: bytes) -> bytes:
        if self._own[:2] != address[:2]:  # another family
            return address
        return self._own[:2] + address[_PORT] + self._own[4 : len(address)]


def _native(call: Callable[[int, bytes], int]) -> object:
    return _SocketCall(lambda descriptor, at, size: call(descriptor, ctypes.string_at(at, size)))


def _host(address: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    place = _HOST.get(int.from_bytes(address[:2], sys.byteorder))
    return ipaddress.ip_address(address[place]) if place else None


def _name(descriptor: int) -> bytes:
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
    _LIBC.getsockname(descriptor, address, ctypes.byref(size))
    return address.raw[: size.value]
