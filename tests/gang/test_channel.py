import dataclasses
import os

import pytest

from spark_gpu_bind.errors import PreflightError
from spark_gpu_bind.gang import channel, messages, placement


def test_only_a_peer_with_the_secret_is_heard():
    hello = messages.Hello(3, "host", 7)
    server = channel.Server("127.0.0.1", "127.0.0.1", None)
    try:
        assert channel.connect(dataclasses.replace(server.endpoint, secret=b"guess")) is None
        with channel.connect(server.endpoint) as connection:
            connection.send(hello)
            os.write(connection.fileno(), b"[1] Fatal\n")
            connection.send(messages.Done())
        heard = [server.inbox.get(timeout=30) for _ in range(4)]
    finally:
        server.close()
    assert heard == [(3, hello), (3, messages.Crash("[1] Fatal\n")), (3, ()), (3, ())]
    assert [type(message).__name__ for _, message in heard] == ["Hello", "Crash", "Done", "Closed"]


@pytest.mark.parametrize(("uuid", "wsl", "word"), [("MIG-", False, "MIG"), ("GPU-", True, "WSL2")])
def test_nccl_is_refused_under_mig_and_wsl2_unless_overridden(monkeypatch, uuid, wsl, word):
    peers = [placement.Peer("127.0.0.1", "host", f"{uuid}{n}", wsl, 0, {}, 0) for n in range(2)]
    with pytest.raises(PreflightError, match=f"{word}.*SPARK_GPU_BIND_NCCL_CHECK"):
        placement.require_supported_hosts(peers)
    monkeypatch.setenv("SPARK_GPU_BIND_NCCL_CHECK", "false")
    placement.require_supported_hosts(peers)
