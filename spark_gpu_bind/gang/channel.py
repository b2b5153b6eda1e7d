"""The link from each rank to the driver, which exists only once both have proved a secret."""

import contextlib
import hmac
import queue
import secrets
import socket
import threading
from dataclasses import dataclass

from spark_gpu_bind import logs
from spark_gpu_bind.gang import messages
from spark_gpu_bind.gang.messages import Closed, Hello, Message
from spark_gpu_bind.gang.network import Ports, listen
from spark_gpu_bind.links import Codec, Link

log = logs.logger(__name__)
HANDSHAKE_SECONDS = 10.0
RankLink = Link[Message, Message]
_JSON = Codec(messages.encode, messages.decode, most_bytes=1 << 30)
_NONCE_BYTES = 32


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: bytes


def _handshake(connection: socket.socket, secret: bytes, role: bytes, peer_role: bytes) -> RankLink:
    connection.settimeout(HANDSHAKE_SECONDS)
    with connection.makefile("rb", buffering=0) as stream:

        def receive() -> bytes:
            data = b""
            while len(data) < _NONCE_BYTES and (more := stream.read(_NONCE_BYTES - len(data))):
                data += more
            return data

        connection.sendall(challenge := secrets.token_bytes(_NONCE_BYTES))
        connection.sendall(hmac.digest(secret, role + receive(), "sha256"))
        if not hmac.compare_digest(receive(), hmac.digest(secret, peer_role + challenge, "sha256")):
            raise ConnectionRefusedError("the peer does not know this job's secret")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Link(connection, codec=_JSON)


def connect(endpoint: Endpoint) -> RankLink | None:
    """None if the driver cannot be reached, as a Spark Connect client often cannot."""
    address = endpoint.host, endpoint.port
    with contextlib.ExitStack() as unproven:
        try:
            end = socket.create_connection(address, HANDSHAKE_SECONDS)
            link = _handshake(unproven.enter_context(end), endpoint.secret, b"rank", b"driver")
        except OSError as error:
            log.debug("No connection to the driver at %s:%d: %s", *address, error)
            return None
        unproven.pop_all()
        return link


class Server:
    """Puts (rank, message) on `inbox`, ending each rank's with `Closed`."""

    def __init__(self, host: str, bind_host: str, ports: Ports) -> None:
        self._listener = listen(bind_host, ports)
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._open = {self._listener}
        self._ranks: dict[int, RankLink] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def send(self, rank: int, message: Message) -> None:
        def deliver() -> None:
            with contextlib.suppress(EOFError, OSError):
                self._ranks[rank].send(message)

        threading.Thread(target=deliver, daemon=True).start()  # a frozen rank does not read

    def close(self) -> None:
        """Ranks that are still running take this as the order to stop."""
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def stop_listening(self) -> None:
        """Close the port. The ranks that have connected stay so."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._open.add(connection)
                threading.Thread(target=self._read, args=[connection], daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        rank = None
        with contextlib.suppress(EOFError, OSError), connection:
            link = _handshake(connection, self.endpoint.secret, b"driver", b"rank")
            while link.is_ready():
                # A crashing rank's fault handler writes text, and a message begins with a zero.
                ahead = connection.recv(messages.MOST_CRASH_BYTES, socket.MSG_PEEK)
                text = ahead.partition(b"\0")[0]
                message = messages.decode(connection.recv(len(text))) if text else link.receive()
                if isinstance(message, Hello):
                    rank = message.rank
                    self._ranks[rank] = link
                if rank is not None:
                    self.inbox.put((rank, message))
        self._open.discard(connection)
        if rank is not None:
            self.inbox.put((rank, Closed()))
