"""A bad argument gets an error that names the cause, and nothing moves."""

import itertools
from collections.abc import Callable

import numpy as np
import pytest

import photon_rdma as photon
from support import HOST, Pair, is_resizable, lend

Access = Callable[..., None]
GOOD = (0, 0, 4)


@pytest.fixture(params=["endpoint", "job"])
def accesses(request: pytest.FixtureRequest) -> tuple[Access, Access, bytearray]:
    """A read and a write of the same 8 bytes, with those bytes."""
    remote = bytearray(b"abcdefgh")
    if request.param == "endpoint":
        pair = request.getfixturevalue("pair")
        window, client = lend(pair, remote, write=True), pair[1]
        return (
            lambda *args, **options: client.read(window, *args, **options),
            lambda *args, **options: client.write(window, *args, **options),
            remote,
        )
    job = request.getfixturevalue("job")
    region = job.register(remote)
    return (
        lambda *args, **options: job.get(region.descriptor, *args, **options),
        lambda *args, **options: job.put(region.descriptor, *args, **options),
        remote,
    )


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"pieces": [GOOD, (5, 0, 4)]}, photon.InvalidInputError, "byte 9 of the local"),
        ({"pieces": [GOOD, (0, 5, 4)]}, photon.InvalidInputError, "byte 9 of the remote"),
        ({"pieces": [GOOD, (2**64 - 1, 0, 2)]}, photon.InvalidInputError, "overflow|outside"),
        ({"pieces": [GOOD, (0, 0, 2**64)]}, photon.InvalidInputError, "does not fit an unsigned"),
        ({"pieces": [GOOD, (0, -1, 1)]}, photon.InvalidInputError, "-1 does not fit"),
        ({"pieces": np.array([GOOD, (0, -1, 1)])}, photon.InvalidInputError, "1 has a negative"),
        ({"pieces": np.zeros(4, np.int64)}, photon.InvalidInputError, "three integers"),
        ({"pieces": np.zeros((3, 2), np.int64)}, TypeError, "three integers"),
        ({"pieces": np.zeros((1, 3))}, TypeError, "integer"),
        ({"pieces": [GOOD, (0, 0)]}, TypeError, r"\(local, remote, size\)"),
        ({"pieces": np.ones((2**20 + 1, 3), np.int64)}, photon.InvalidInputError, "1048576"),
        ({"pieces": [GOOD], "offset": 1}, photon.InvalidInputError, "either pieces"),
        ({"offset": 1}, photon.InvalidInputError, "byte 9 of the remote|do not fit"),
        ({"offset": -1}, photon.InvalidInputError, "-1 does not fit"),
    ],
)
def test_a_bad_description(
    accesses: tuple[Access, Access, bytearray],
    arguments: dict[str, object],
    error: type[Exception],
    words: str,
) -> None:
    *calls, remote = accesses
    local = bytearray(b"........")
    for call in calls:
        with pytest.raises(error, match=words):
            call(local, **arguments)
    calls[0](bytearray(1))
    assert (local, remote) == (b"........", b"abcdefgh")
    assert is_resizable(local)


def test_a_bad_buffer(accesses: tuple[Access, Access, bytearray]) -> None:
    read, write, remote = accesses
    for call in read, write:
        for buffer, words in [
            (np.zeros(8, np.uint8)[::2], "not C-contiguous"),
            (np.zeros((2, 2), np.uint8).T, "not C-contiguous"),
            (np.array([None]), "Python objects"),
            (np.zeros(1, [("item", object)]), "Python objects"),
        ]:
            with pytest.raises(photon.InvalidInputError, match=words):
                call(buffer)
        with pytest.raises(TypeError, match="bytes-like"):
            call("text")
    for frozen in bytes(8), np.frombuffer(bytes(8)), memoryview(bytearray(8)).toreadonly():
        with pytest.raises(photon.InvalidInputError, match="read-only"):
            read(frozen)
        assert bytes(frozen) == bytes(8)
    assert remote == b"abcdefgh"


def test_endless_pieces_and_strides(pair: Pair, job: photon.Job) -> None:
    with pytest.raises(photon.InvalidInputError, match="at most 1048576"):
        pair[1].read(lend(pair, b"data"), bytearray(4), itertools.repeat(GOOD))
    region, [remote] = job.allocate_all(8)
    with pytest.raises(photon.InvalidInputError, match="dimensions"):
        job.put_strided(remote, region, 1, itertools.repeat((1, 0, 0)))


def test_bad_calls_on_endpoints(pair: Pair) -> None:
    server, _ = pair
    for call, words in [
        (lambda: server.lend(b"frozen", write=True), "read-only"),
        (lambda: server.lend(b"data", read=False), "read=True, write=True or both"),
        (lambda: server.lend(b"data", offset=2, size=3), "do not fit"),
        (lambda: server.recv(-1), "0 or more"),
        (lambda: server.recv(float("nan")), "0 or more"),
        (lambda: photon.Window.from_bytes(b"short"), "16 bytes, not 5"),
        (lambda: photon.Window.from_bytes(bytes(16)).revoke(), "that lend gave"),
        (lambda: photon.listen(HOST, 65536), "16 bits"),
        (lambda: photon.listen(HOST, 0, send_depth=0), "send_depth must not be 0"),
        (lambda: photon.listen(HOST, 0, secret=b""), "secret must not be empty"),
    ]:
        with pytest.raises(photon.InvalidInputError, match=words):
            call()
    with pytest.raises(TypeError, match="no option"):
        photon.listen(HOST, 0, secert=b"sesame")


def test_bad_calls_on_jobs(job: photon.Job) -> None:
    region, [remote] = job.allocate_all(16)
    frozen = job.register(b"frozen")
    with photon.init() as other:
        foreign = other.allocate(8)
    for call, words in [
        (lambda: job.notify(1, 0), "no rank 1"),
        (lambda: job.allocate(-1), "-1 does not fit"),
        (lambda: job.put(remote, b"data", local_offset=5), "do not fit"),
        (lambda: job.put(remote, b"data", local_offset=1, size=2**64 - 1), "do not fit"),
        (lambda: job.put(remote, foreign), "another job"),
        (lambda: job.get(remote, frozen), "read-only"),
        (lambda: job.exchange(frozen), "read-only"),
        (lambda: job.put_strided(remote, b"data", 1, [(2, 1, -1)]), "outside|before|overflow"),
        (lambda: job.put_strided(remote, b"data", 1, [(2**63, 0, 0)] * 2), "counts of the strides"),
        (lambda: job.atomic_update(remote, 4, "add", 1), "align"),
        (lambda: job.atomic_update(remote, 16, "add", 1), "do not fit"),
        (lambda: job.atomic_update(remote, 0, "nand", 1), "not one of: add, min"),
        (lambda: job.atomic_update(remote, 0, "add", 2**31, dtype="int32"), "signed.* 32 bits"),
        (lambda: job.wait_until(region, 0, "=", 0), "not one of: =="),
    ]:
        with pytest.raises(photon.InvalidInputError, match=words):
            call()
    with pytest.raises(MemoryError):
        job.allocate(1 << 60)
    job.flush()
    assert bytes(region) == bytes(16)


def test_closed_handles(pair: Pair, job: photon.Job) -> None:
    client, window = pair[1], lend(pair, b"data")
    listener, (region, [remote]) = photon.listen(HOST, 0), job.allocate_all(8)
    for close in (client.close, listener.close, region.release, job.finalize) * 2:
        close()
    for call, words in [
        (client.recv, "endpoint has been closed"),
        (client.fileno, "endpoint has been closed"),
        (lambda: client.send(b""), "endpoint has been closed"),
        (lambda: client.lend(b""), "endpoint has been closed"),
        (lambda: client.read(window, bytearray(4)), "endpoint has been closed"),
        (listener.accept, "listener has been closed"),
        (job.barrier, "job has been finalized"),
        (lambda: job.put(remote, b"data"), "job has been finalized"),
        (lambda: memoryview(region), "region has been released"),
    ]:
        with pytest.raises(photon.Error, match=words):
            call()
