"""Hosts and ports for the connections between the driver, the ranks and the tracker."""

import contextlib
import errno
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyspark.sql import SparkSession

from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.spark import driver_internals

Ports = int | str | Iterable[int] | None


def parse_ports(ports: Ports) -> Sequence[int]:
    """A port, "29500-29510", "29500, 29600" or an iterable. None gives 0: any free port."""
    if ports is None:
        return (0,)
    parsed: list[int] = []
    if isinstance(ports, str):
        for item in ports.split(","):
            found = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", item)
            parsed += (found and range(int(found[1]), int(found[2] or found[1]) + 1)) or [-1]
    else:
        parsed = list(ports) if isinstance(ports, Iterable) else [ports]
    if not parsed or not all(type(port) is int and 0 <= port < 65536 for port in parsed):
        raise SettingError(f"ports is {ports!r}; use a port, or a range such as '29500-29510'.")
    return tuple(parsed)


@dataclass(frozen=True)
class Network:
    """The addresses and ports on which the driver, the ranks and XGBoost's tracker meet.

    Args:
        host: The driver's address as ranks reach it. By default spark.driver.host, or loopback
            in local mode and under Spark Connect.
        bind_host: The address that the driver listens on. By default spark.driver.bindAddress,
            or else `host`.
        ports: The ports that the driver, the rendezvous, the tracker and XGBoost's ranks may use:
            a number, text such as "29500-29510, 29600", or an iterable. By default any free ones.
            NCCL and Gloo open more of their own.

    Raises:
        SettingError: `ports` is not a list of ports.
    """

    host: str | None = None
    bind_host: str | None = None
    ports: Ports = None

    def __post_init__(self) -> None:
        if self.ports is not None:
            object.__setattr__(self, "ports", parse_ports(self.ports))

    def driver_hosts(self, spark: SparkSession | None) -> tuple[str, str]:
        """Fill in the defaults of the two hosts.

        Args:
            spark: The session whose settings give them. Where it does not say, loopback is used.

        Returns:
            The address to advertise, and the address to listen on.
        """
        host, bind_host = self.host, self.bind_host
        if not host and spark is not None and not driver_internals.is_connect(spark):
            conf = spark.sparkContext.getConf()
            host = conf.get("spark.driver.host")
            bind_host = bind_host or conf.get("spark.driver.bindAddress")
        host = host or bind_host or "127.0.0.1"
        return bare(host), bare(bind_host or host)


def bare(host: str) -> str:
    return host.strip().removeprefix("[").removesuffix("]")


def ip_address(host: str) -> str:
    """Looks the name up, preferring IPv4 as Spark does. Connects to nothing."""
    try:
        found = socket.getaddrinfo(bare(host), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise SettingError(f"The host {host!r} is unknown ({error}). Give an IP address.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(ip_address(host)).is_loopback


def loopback_like(address: str) -> str:
    return "::1" if ":" in address else "127.0.0.1"


def listen(host: str, ports: Ports) -> socket.socket:
    address, candidates = ip_address(host), parse_ports(ports)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in candidates:
        try:
            return socket.create_server((address, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SettingError(
                    f"Cannot listen on {host}, port {port} ({error.strerror}). Give bind_host an "
                    "address of this machine, and ports above 1023."
                ) from None
    raise SettingError(
        f"Ports {min(candidates)} to {max(candidates)} on {host} are all in use. Widen `ports`: "
        "the driver, the rendezvous and each XGBoost rank need one each."
    )


def free_port(host: str, ports: Ports) -> int:
    """If possible, one that no connection still uses. XGBoost's tracker cannot take any other."""
    address = ip_address(host)
    for port in parse_ports(ports):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, port))
            return int(probe.getsockname()[1])
    with listen(host, ports) as listener:
        return int(listener.getsockname()[1])


def free_port_with_loopback(address: str, ports: Ports) -> int:
    """For ranks that do not know yet at which of the two they will meet."""
    with contextlib.ExitStack() as tried:  # held, so that each turn finds another
        while True:
            port = int(tried.enter_context(listen(address, ports)).getsockname()[1])
            with contextlib.suppress(SettingError):
                return port if is_loopback(address) else free_port(loopback_like(address), port)
