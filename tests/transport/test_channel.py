"""Messages arrive whole, in order and with their descriptors, however the bytes are cut up."""

import contextlib
import itertools
import os
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient_loader.compat import linux
from resilient_loader.transport.channel import Channel, Deframer, EarlyWrite, frame, socket_pair

SEEDED = settings(derandomize=True, database=None, deadline=None)
small = st.recursive(
    st.none() | st.integers() | st.binary(max_size=40), lambda parts: st.tuples(parts, parts), max_leaves=4
)
large = st.builds(lambda piece, times: piece * times, st.binary(min_size=3, max_size=7), st.integers(0, 100_000))


@contextlib.contextmanager
def connected(*, sender_blocks):
    ours, theirs = socket_pair()
    with (
        contextlib.closing(Channel(ours, blocking=sender_blocks)) as sender,
        contextlib.closing(Channel(theirs, blocking=False)) as receiver,
    ):
        yield sender, receiver


@pytest.mark.slow
@SEEDED
@given(st.lists(small, max_size=6), st.lists(st.integers(0, 40), max_size=30))
def test_a_message_comes_out_exactly_when_its_last_byte_has_come_in(messages, sizes):
    frames = list(map(frame, messages))
    wire, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    deframer, received = Deframer(), []
    for start, stop in itertools.pairwise(itertools.accumulate([0, *sizes, len(wire)])):
        received += deframer.feed(wire[start:stop])
        assert received == [message for message, end in zip(messages, ends, strict=True) if end <= stop]


@SEEDED
@given(st.lists(small | large, max_size=5), st.sampled_from([4096, 1 << 17]))
def test_posting_never_blocks_and_loses_nothing(messages, room):
    with connected(sender_blocks=False) as (sender, receiver):
        sender.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
        received = []
        for message in messages:
            sender.post(message)
            sender.flush()
        while not sender.flush():
            received += receiver.poll()
        while (more := receiver.poll()) is not None:
            received += more
        assert received == messages


@SEEDED
@given(st.lists(small, max_size=4), small, st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_death_in_mid_message_delivers_the_whole_ones_and_then_the_end(messages, last, share, with_unread_task):
    with connected(sender_blocks=True) as (worker, supervisor):
        if with_unread_task:  # the kernel then reports a reset, and not an end
            supervisor.send("task")
        for message in messages:
            worker.send(message)
        worker.socket.sendall(frame(last)[: int(share * len(frame(last)))])
        worker.close()
        received = []
        with pytest.raises(EOFError):
            while True:
                received += supervisor.poll()
        assert received == messages
        supervisor.post("another task")
        assert supervisor.flush()


@pytest.mark.skipif(not linux.AVAILABLE, reason="descriptors travel only on Linux")
@SEEDED
@given(st.lists(st.integers(0, 3), max_size=8))
def test_descriptors_come_in_order_and_no_later_than_their_message(counts):
    with connected(sender_blocks=True) as (sender, receiver):
        sizes = itertools.count(1)
        messages = [list(itertools.islice(sizes, count)) for count in counts]
        for message in messages:
            files = list(map(linux.anonymous_file, message))
            sender.send(message, files)
            for fd in files:
                os.close(fd)
        for message in messages:
            assert receiver.receive() == message
            for size in message:
                with open(receiver.descriptors.popleft(), "rb") as file:
                    assert os.fstat(file.fileno()).st_size == size and not os.get_inheritable(file.fileno())
        assert not receiver.descriptors


@pytest.mark.parametrize("attempted", [True, False])
@pytest.mark.parametrize("size", [10, 4 << 20])
def test_an_early_write_arrives_once_however_far_it_got(size, attempted):
    ours, theirs = socket_pair()
    with ours, theirs:
        sender, receiver = Channel(ours, blocking=False), Channel(theirs, blocking=False)
        early = EarlyWrite(sender, ["first", bytes(size)])
        if attempted:
            assert early.attempt() == (size == 10)
        early.post_rest()
        sender.post("last")
        arrived = []
        while "last" not in arrived:
            sender.flush()
            arrived += receiver.poll() or []
    assert arrived == ["first", bytes(size), "last"]
