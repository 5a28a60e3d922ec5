"""Messages, windows and transfers, by the calls that block."""

import array
import contextlib
import ctypes
import mmap
import os
import select
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import photon_rdma as photon
from support import DEADLINE, HOST, Pair, is_resizable, lend, pattern, stopped_lender


def test_messages_keep_their_bounds_and_outlast_their_sender(every_pair: Pair) -> None:
    server, client = every_pair
    messages = [b"", b"one", pattern(100_000)]
    for message in messages:
        client.send(message)
    client.close()
    server.wait_disconnect(DEADLINE)
    assert [server.recv() for _ in messages] == messages
    with pytest.raises(photon.DisconnectedError, match="the peer has closed it"):
        server.recv()


def test_reads_and_writes_move_whole_buffers_and_pieces(every_pair: Pair) -> None:
    _, client = every_pair
    lent = bytearray(pattern(1 << 20))
    window = lend(every_pair, lent, write=True)
    into = bytearray(window.size)
    client.read(window, into)
    assert into == lent

    client.write(window, b"abcdef", offset=10)
    client.write(window, b"uvwxyz", [(4, 11, 2), (0, 14, 1)])
    assert lent[10:16] == b"ayzduf"
    into = bytearray(b"......")
    client.read(window, into, [(0, 15, 1), (3, 10, 2), (5, 0, 0)])
    assert into == b"f..ay."


def test_the_owner_refuses_what_it_has_not_lent(every_pair: Pair) -> None:
    server, client = every_pair
    lent = bytearray(b"kept")
    window = server.lend(lent)
    with pytest.raises(photon.RefusedError):
        client.write(window, b"lost")
    assert lent == b"kept"


def test_a_revoked_window_is_refused(pair: Pair) -> None:
    server, client = pair
    with server.lend(b"data") as window:
        client.read(window, bytearray(4))
    window.revoke()
    with pytest.raises(photon.RefusedError, match="revoked"):
        client.read(window, bytearray(4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(8),
        lambda: memoryview(bytearray(20))[3:11],
        lambda: array.array("i", [0, 0]),
        lambda: mmap.mmap(-1, 8),
        lambda: (ctypes.c_uint16 * 4)(),
        lambda: ctypes.c_double(),
        lambda: np.zeros((2, 2), np.float16),
        lambda: np.zeros((), np.int64),
        lambda: np.zeros(1, [("Offset", "i4"), ("Other", "f4")]),
    ],
)
def test_any_buffer_serves_at_either_end(pair: Pair, make: Callable[[], object]) -> None:
    server, client = pair
    lent, into = make(), make()
    window = lend(pair, lent, write=True)
    client.write(window, b"12345678")
    client.read(window, into)
    client.send(into)
    assert bytes(memoryview(lent)) == server.recv(DEADLINE) == b"12345678"


ROWS = [(0, 4, 2), (2, 0, 1)]


@pytest.mark.parametrize(
    "pieces",
    [
        [list(row) for row in ROWS],
        iter(ROWS),
        np.array(ROWS, np.int64),
        np.array(ROWS, np.uint64),
        np.array(ROWS, np.int32),
        np.array(ROWS, ">i8"),
        np.asfortranarray(ROWS),
        array.array("Q", sum(ROWS, ())),
    ],
)
def test_pieces_may_come_in_any_form(pair: Pair, pieces: object) -> None:
    into = bytearray(b"....")
    pair[1].read(lend(pair, b"abcdef"), into, pieces)
    assert into == b"efa."


def test_no_pieces_move_nothing_and_of_overlapping_ones_the_later_wins(pair: Pair) -> None:
    window, into = lend(pair, b"abcdef"), bytearray(b"....")
    pair[1].read(window, into, [])
    assert into == b"...."
    pair[1].read(window, into, [(0, 0, 3), (1, 5, 1)])
    assert into == b"afc."


def test_a_shared_buffer_is_lent_in_parts(every_pair: Pair) -> None:
    server, client = every_pair
    memory, into = bytearray(b"abcdef"), bytearray(2)
    with photon.SharedBuffer(memory) as shared:
        window = server.lend(shared, offset=2, size=2)
    client.read(window, into)
    assert (into, window.size) == (b"cd", 2)
    with pytest.raises(photon.InvalidInputError, match="has been released"):
        server.lend(shared)
    assert not is_resizable(memory)
    window.revoke()
    assert is_resizable(memory)


def test_a_window_may_have_more_than_4_gib(pair: Pair) -> None:
    lent = mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    window = lend(pair, lent, write=True)
    pair[1].write(window, b"end", offset=len(lent) - 3)
    assert (window.size, lent[-4:]) == (None, b"\0end")


def test_a_posted_transfer_is_tested_waited_for_and_cancelled() -> None:
    with stopped_lender(100) as (lender, client, window):
        kept, cancelled = bytearray(100), bytearray(100)
        second, first = client.post_read(window, cancelled), client.post_read(window, kept)
        assert not first.test()
        with pytest.raises(TimeoutError):
            first.wait(0.01)
        second.cancel()
        os.kill(lender.pid, signal.SIGCONT)
        first.wait(DEADLINE)
        assert first.test()
        assert (kept, cancelled) == (pattern(100), bytes(100))
        with pytest.raises(photon.TransferCancelledError):
            second.wait()


def test_the_counters_follow_the_traffic(pair: Pair) -> None:
    server, client = pair
    client.read(lend(pair, pattern(5000)), bytearray(5000))
    counters = client.counters()
    assert (counters["posted"], counters["taken"], counters["live"]) == (1, 1, 0)
    assert counters["received"] >= 5000 > server.counters()["received"]


def test_reads_that_meet_a_close_are_not_refused(every_pair: Pair) -> None:
    server, client = every_pair
    window, into = lend(every_pair, bytes(8 << 20)), bytearray(8 << 20)
    reads = [client.post_read(window, into) for _ in range(64)]
    server.close()
    for read in reads:
        with contextlib.suppress(photon.DisconnectedError):
            read.wait(DEADLINE)
    with pytest.raises(photon.DisconnectedError):
        client.read(window, into)


def test_options_reach_the_connection() -> None:
    with photon.listen(HOST, 0, secret=b"sesame", max_message_size=10) as listener:
        with pytest.raises(photon.SetupError, match="secret"):
            photon.connect(HOST, listener.port, secret=b"other")
        with photon.connect(HOST, listener.port, secret=b"sesame") as client:
            assert client.max_message_size == 10
            with pytest.raises(ValueError, match="11 bytes exceeds the limit of 10"):
                client.send(bytes(11))
    with pytest.raises(ConnectionError, match="refused"):
        photon.connect(HOST, listener.port)


def test_timeouts_run_out_and_descriptors_tell_when_to_try_again() -> None:
    with photon.listen(HOST, 0) as listener:
        with pytest.raises(photon.TimedOutError, match="time ran out"):
            listener.accept(0.12)
        assert not select.select([listener], [], [], 0)[0]
        with photon.connect(HOST, listener.port) as client:
            assert select.select([listener], [], [], DEADLINE)[0]
            with listener.accept(0) as server:
                assert not select.select([server], [], [], 0)[0]
                client.send(b"now")
                assert select.select([server], [], [], DEADLINE)[0]
                assert server.recv(0) == b"now"


def test_threads_share_an_endpoint_and_a_close_wakes_them(pair: Pair) -> None:
    server, client = pair

    def receive_all() -> list[bytes]:
        received = []
        try:
            while True:
                received.append(server.recv())
                server.send(b"")
        except photon.DisconnectedError:
            return received

    messages = [b"%03d" % number for number in range(200)]
    with ThreadPoolExecutor() as threads:
        receivers = [threads.submit(receive_all) for _ in range(4)]
        for message in messages:
            client.send(message)
            client.recv(DEADLINE)
        server.close()
        assert sorted(m for receiver in receivers for m in receiver.result(DEADLINE)) == messages
