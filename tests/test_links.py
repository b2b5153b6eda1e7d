"""The connection between the package's processes, and the helpers that use it."""

import functools
import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spark_gpu_bind import helpers, links
from spark_gpu_bind.helpers import Helper, HelperError
from spark_gpu_bind.inference.parcels import Parcel
from spark_gpu_bind.links import Codec, Link

SMALL = Codec(lambda message: json.dumps(message).encode(), json.loads, most_bytes=20)


def test_each_message_arrives_whole_in_order_and_with_its_own_descriptors(tmp_path):
    chance = random.Random(1)
    sizes = [chance.choice([0, 1, 9, 5000, 1 << 20]) for _ in range(60)]
    sent = [(chance.randbytes(size), chance.choices("abc", k=size % 4)) for size in sizes]
    files = {name: os.open(tmp_path / name, os.O_CREAT) for name in "abc"}
    ours, theirs = map(Link, socket.socketpair())
    with ThreadPoolExecutor(1) as sender:
        for data, names in sent:
            sender.submit(theirs.send, data, [files[name] for name in names])
        sender.submit(theirs.close)
        for data, names in sent:
            message, descriptors = ours.receive_with_descriptors(30)
            paths = [os.readlink(f"/proc/self/fd/{each}") for each in descriptors]
            assert (message, paths) == (data, [str(tmp_path / name) for name in names])
            assert not any(map(os.get_inheritable, descriptors))
            list(map(os.close, descriptors))
    list(map(os.close, files.values()))
    with pytest.raises(EOFError):
        ours.receive(30)
    with pytest.raises(EOFError):
        ours.send("too late")


def test_a_large_message_survives_a_reader_that_starts_late():
    ours, theirs = map(Link, socket.socketpair())
    data = random.Random(2).randbytes(4 << 20)
    with ThreadPoolExecutor(1) as sender:
        sender.submit(theirs.send, data, [0])
        time.sleep(1.2)  # the kernel gives the sender back a part of it after a second
        message, [descriptor] = ours.receive_with_descriptors(30)
    os.close(descriptor)
    assert message == data


def test_the_time_limit_holds_inside_a_message():
    ours, theirs = map(Link, socket.socketpair())
    with pytest.raises(TimeoutError):
        theirs.send(bytes(4 << 20), seconds=1)
    with pytest.raises(TimeoutError):
        ours.receive(1)


def test_both_ends_hold_the_size_limit():
    one, other = socket.socketpair()
    ours, theirs = Link(one, codec=SMALL), Link(other, codec=SMALL._replace(most_bytes=100))
    with pytest.raises(ValueError, match="52 bytes"):
        ours.send("x" * 50)
    theirs.send("x" * 50)
    with pytest.raises(EOFError, match="52 bytes"):
        ours.receive(30)


def test_a_network_socket_cannot_carry_pickles():
    with socket.socket() as end, pytest.raises(ValueError, match="codec"):
        Link(end)


def test_a_socket_may_lie_deeper_than_an_address_can_say(tmp_path):
    (folder := tmp_path / ("x" * 150)).mkdir()
    assert links.connect(f"{folder}/socket") is None
    with links.listen(f"{folder}/socket") as listener:
        assert links.accept(listener, 0) is None
        links.connect(f"{folder}/socket").send("hello")
        assert links.accept(listener, 30).receive(30) == "hello"
    assert links.connect(f"{folder}/socket") is None


def test_a_parcel_passes_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda builds it
    ours, theirs = map(Link, socket.socketpair())
    parcel = Parcel.of({"rows": 3})
    theirs.send(None, [parcel.descriptor])
    assert not os.get_inheritable(parcel.descriptor)
    assert Parcel(*ours.receive_with_descriptors(30)[1]).open() == {"rows": 3}


def divide(number):
    for divisor, _ in helpers.requests(int):
        yield number / divisor


def die_and_leave_a_child():
    if not (child := os.fork()):
        time.sleep(60)
    yield child
    os._exit(3)


def test_a_helper_answers_requests_until_one_raises():
    with Helper(functools.partial(divide, 6)) as helper:
        assert [helper.ask(2), helper.ask(3)] == [3, 2]
        with pytest.raises(HelperError, match="division by zero"):
            helper.ask(0)
        with pytest.raises(HelperError, match="ended with status 1"):
            helper.ask(1)


def test_a_helper_s_death_is_seen_though_its_child_holds_the_link():
    with Helper(die_and_leave_a_child) as helper:
        child = helper.answer(60)
        try:
            with pytest.raises(HelperError, match="ended with status 3"):
                helper.answer(30)
        finally:
            os.kill(child, signal.SIGKILL)
