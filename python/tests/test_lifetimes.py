"""Memory stays where it is for as long as the library may use it, and no longer."""

import gc
import mmap
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import photon_rdma as photon
from support import (
    DEADLINE,
    HOST,
    Pair,
    calling,
    is_resizable,
    lend,
    next_line,
    on_ranks,
    output_of,
    pattern,
    started,
    stop,
    stopped_lender,
)


@pytest.mark.parametrize("ending", ["revoke", "close"])
def test_lent_memory_cannot_be_resized_or_closed(pair: Pair, ending: str) -> None:
    server, growing, mapped = pair[0], bytearray(8), mmap.mmap(-1, 8)
    windows = [server.lend(growing), server.lend(mapped)]
    assert not is_resizable(growing)
    with pytest.raises(BufferError):
        mapped.close()
    for window in windows:
        window.revoke() if ending == "revoke" else server.close()
    assert is_resizable(growing)
    mapped.close()


def test_a_loan_outlasts_the_references_to_it_but_not_its_endpoint() -> None:
    with photon.listen(HOST, 0) as listener, photon.connect(HOST, listener.port) as client:
        server, lent, into = listener.accept(), np.full(1 << 20, 7), np.zeros(1 << 20, int)
        window, is_alive = lend((server, client), lent), weakref.ref(lent)
        del lent
        gc.collect()
        client.read(window, into)
        assert (into == 7).all()
        del server
        assert is_alive() is None
        client.wait_disconnect(DEADLINE)


def test_a_dropped_transfer_keeps_its_buffer_and_carries_on() -> None:
    with stopped_lender(32 << 20) as (lender, client, window):
        source, into = np.full(32 << 20, 7, np.uint8), bytearray(1)
        is_alive = weakref.ref(source)
        client.post_write(window, source)
        del source
        assert is_alive() is not None
        os.kill(lender.pid, signal.SIGCONT)
        client.read(window, into, offset=window.size - 1)
        client.post_read(window, bytearray())
        assert (into, is_alive()) == (b"\7", None)


def test_a_read_that_times_out_never_touches_its_buffer() -> None:
    with stopped_lender(8) as (lender, client, window):
        late = bytearray(8)
        with pytest.raises(photon.TimedOutError):
            client.read(window, late, timeout=0.01)
        assert is_resizable(late)
        os.kill(lender.pid, signal.SIGCONT)
        client.read(window, bytearray(8))
        assert late == bytes(8)


def test_each_registration_of_the_same_memory_ends_alone(job: photon.Job) -> None:
    memory = bytearray(8)
    for survivor in range(3):
        regions = [job.register(memory) for _ in range(3)]
        remotes = [region.descriptor for region in regions]
        kept = regions[survivor]
        del regions
        job.put(remotes[survivor], bytes([survivor]))
        job.put(remotes[survivor - 1], kept, offset=1, size=1, local_id=1)
        with pytest.raises(photon.RefusedError) as refusal:
            job.wait_event()
        assert (refusal.value.peer, refusal.value.id) == (0, 1)
        assert memory[:2] == bytes([survivor, 0])
        assert not is_resizable(memory)
    kept.release()
    assert is_resizable(memory)


def test_a_view_keeps_its_region_even_past_the_end_of_the_job() -> None:
    job = photon.init()
    region = job.allocate(8 << 20)
    view = np.frombuffer(region, np.uint8)
    with pytest.raises(BufferError, match="view"):
        region.release()
    job.put(region.descriptor, b"\5")
    job.finalize()
    del job, region
    gc.collect()
    view[-1] = 6
    assert view.sum() == 11


def use_an_array_after_its_region(is_allocated: bool) -> None:
    size = 1 << 20
    with photon.init() as job:
        with job.allocate(size) if is_allocated else job.register(mmap.mmap(-1, size)) as region:
            # Unlike frombuffer, this keeps the object and releases its view at once.
            array, stale = np.ndarray(size, np.uint8, buffer=region), region.descriptor
            again = job.register(array)
        del region
        later = job.allocate(size)
        array[:] = 1
        with pytest.raises(photon.RefusedError):
            job.put(stale, b"\7", offset=9, local_id=1)
        with pytest.raises(photon.RefusedError):
            job.wait_event()
        job.put(again.descriptor, b"\2")
        job.get(later.descriptor, array[-8:])
        assert bytes(later) == bytes(size)
    del job, later, again
    gc.collect()
    array[1] = 3
    assert array.sum() == size - 8 + 1 + 2


@pytest.mark.parametrize("is_allocated", [True, False])
def test_an_array_that_holds_no_view_outlasts_the_release(is_allocated: bool) -> None:
    output_of(*calling(use_an_array_after_its_region, is_allocated))


def test_the_memory_of_a_released_region_goes_with_its_last_array(job: photon.Job) -> None:
    memory = bytearray(8)
    with job.register(memory) as region:
        array = np.ndarray(8, np.uint8, buffer=region)
    del region
    assert not is_resizable(memory)
    del array
    assert is_resizable(memory)


def test_a_finalize_ends_the_waits_of_other_threads(job: photon.Job) -> None:
    memory = bytearray(8)
    region = job.register(memory)
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(job.wait_event), threads.submit(job.wait_until, region, 0, ">", 0)]
        with pytest.raises(TimeoutError):
            waits[1].result(0.05)
        job.finalize()
        for wait in waits:
            with pytest.raises(photon.DisconnectedError, match="finalized"):
                wait.result(DEADLINE)
    region.release()
    assert is_resizable(memory)


def drop_a_region_in_use() -> None:
    with photon.init() as job:
        target, remotes = job.allocate_all(32 << 20)
        pid = int(job.allgather(b"%10d" % os.getpid())[1])
        job.barrier()
        if job.rank == 0:
            source = np.full(32 << 20, 7, np.uint8)
            is_alive = weakref.ref(source)
            stop(pid)
            job.put(remotes[1], job.register(source))
            del source
            assert is_alive() is not None
            os.kill(pid, signal.SIGCONT)
            job.flush()
            assert is_alive() is None
        job.barrier()
        print(job.rank, "has", np.frombuffer(target, np.uint8).min())


def test_a_dropped_region_keeps_its_memory_without_waiting_for_a_stopped_peer(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("PHOTON_TRANSPORT", "tcp")
    assert "1 has 7" in on_ranks(2, drop_a_region_in_use)


def fork_with_everything_open() -> None:
    job, listener = photon.init(), photon.listen(HOST, 0)
    client = photon.connect(HOST, listener.port)
    server, (region, [remote]) = listener.accept(), job.allocate_all(8 << 20)
    view, window = np.frombuffer(region, np.uint8), lend((server, client), b"data")
    view[:] = 1
    threading.Thread(target=server.recv, daemon=True).start()
    if (child := os.fork()) == 0:
        for call in (job.barrier, listener.accept, lambda: client.read(window, bytearray(4))):
            with pytest.raises(photon.UnavailableError, match="fork"):
                call()
        assert not view.any()
        view[:] = 2
        with client, listener, job, photon.listen(HOST, 0) as own:
            photon.connect(HOST, own.port).send(b"own")
            assert own.accept().recv() == b"own"
        return
    assert os.waitpid(child, 0)[1] == 0
    client.read(window, into := bytearray(4))
    job.put(remote, into)
    print(bytes(view[:5]))
    client.send(b"")


def test_the_child_of_a_fork_neither_uses_nor_disturbs_the_objects_of_its_parent() -> None:
    assert output_of(*calling(fork_with_everything_open)).strip() == str(b"data\1")


def exit_in_the_midst_of_everything(port: int) -> None:
    job, server = photon.init(), photon.connect(HOST, port, receive_depth=1)
    window = photon.Window.from_bytes(server.recv())

    def keep_reading() -> None:
        while True:
            server.read(window, bytearray(window.size))

    for target in (job.wait_event, server.recv, keep_reading, keep_reading):
        threading.Thread(target=target, daemon=True).start()
    server.send(bytes(server.lend(bytearray(1 << 20), write=True)))
    server.post_read(window, bytearray(window.size))
    print("ready", flush=True)
    input()
    server.send(b"last words")


def test_the_interpreter_may_exit_with_threads_and_transfers_under_way(transport: str) -> None:
    with (
        photon.listen(HOST, 0) as listener,
        started(*calling(exit_in_the_midst_of_everything, listener.port)) as process,
        listener.accept(DEADLINE) as client,
    ):
        client.send(bytes(client.lend(pattern(1 << 20))))
        window = photon.Window.from_bytes(client.recv(DEADLINE))
        assert next_line(process) == "ready"
        for _ in range(50):
            client.post_write(window, bytes(1 << 20))
        process.communicate("\n", DEADLINE)
        assert process.returncode == 0
        assert client.recv(DEADLINE) == b"last words"
