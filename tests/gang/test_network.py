from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_gpu_bind.errors import SettingError
from spark_gpu_bind.gang.channel import Server, connect
from spark_gpu_bind.gang.messages import Hello
from spark_gpu_bind.gang.network import parse_ports
from spark_gpu_bind.gang.placement import Peer, on_loopback_if_together


@given(st.text("0123456789-, x", max_size=14))
def test_ports_are_valid_or_refused(text):
    try:
        ports = parse_ports(text)
    except SettingError:
        return
    assert ports and all(0 <= port < 65536 for port in ports)
    assert parse_ports(ports) == ports


@pytest.mark.parametrize("other", [{"host": "10.77.0.2"}, {"machine": "b"}, {"namespace": "2"}])
def test_ranks_meet_on_loopback_only_if_they_share_it(other):
    first = Peer("10.77.0.1", "a", "", False, 0, {}, 0, namespace="1")
    assert [peer.host for peer in on_loopback_if_together([first, first])] == ["127.0.0.1"] * 2
    apart = [first, replace(first, **other)]
    assert on_loopback_if_together(apart) == apart


def test_ranks_stay_connected_once_the_drivers_port_is_closed():
    server = Server("127.0.0.1", "127.0.0.1", None)
    link = connect(server.endpoint)
    server.stop_listening()
    assert connect(server.endpoint) is None
    link.send(hello := Hello(0, "a", 1))
    assert server.inbox.get(timeout=60) == (0, hello)
    link.close()
    server.close()
