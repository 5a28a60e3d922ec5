"""Every wait lets other threads run, and ends at Ctrl-C."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable

import pytest

import photon_rdma as photon
from support import HOST, calling, is_resizable, on_ranks, output_of, pattern, stop, stopped_lender


def press_ctrl_c_during(call: Callable[[], object]) -> None:
    """Another thread sends the signal, and can do so only if the call has released the GIL."""
    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))

    def call_until_interrupted() -> None:
        sender.start()
        call()

    try:
        with pytest.raises(KeyboardInterrupt):
            call_until_interrupted()
    finally:
        sender.cancel()


def test_the_waits_of_endpoints() -> None:
    with photon.listen(HOST, 0) as listener:
        press_ctrl_c_during(listener.accept)
    with socket.create_server((HOST, 0)) as silent:
        press_ctrl_c_during(lambda: photon.connect(HOST, silent.getsockname()[1]))
    with stopped_lender(8) as (lender, client, window):
        interrupted, resumed = bytearray(8), bytearray(8)
        press_ctrl_c_during(client.recv)
        press_ctrl_c_during(client.wait_disconnect)
        press_ctrl_c_during(lambda: client.read(window, interrupted))
        transfer = client.post_read(window, resumed)
        press_ctrl_c_during(transfer.wait)
        os.kill(lender.pid, signal.SIGCONT)
        transfer.wait()
        assert (interrupted, resumed) == (bytes(8), pattern(8))
        assert is_resizable(interrupted)

        stop(lender.pid)
        with contextlib.suppress(TimeoutError):
            while True:
                client.send(bytes(1 << 20), 0)
        press_ctrl_c_during(lambda: client.send(bytes(1 << 20)))
        lent = bytearray(8)
        client.lend(lent)
        press_ctrl_c_during(client.close)
        assert is_resizable(lent)


def interrupt_a_rank() -> None:
    with photon.init() as job:
        region, remotes = job.allocate_all(16)
        pid = int(job.allgather(b"%10d" % os.getpid())[1])
        job.barrier()
        if job.rank == 1:
            job.barrier()
            job.notify(0, 1)
            job.wait_event()
            return
        stop(pid)
        into = bytearray(8)
        press_ctrl_c_during(job.wait_event)
        press_ctrl_c_during(lambda: job.wait_until(region, 0, "!=", 0))
        press_ctrl_c_during(lambda: job.atomic_fetch(remotes[1], 0, "add", 5))
        press_ctrl_c_during(lambda: job.get(remotes[1], into))
        assert not is_resizable(into)
        job.get(remotes[1], region, size=8)
        press_ctrl_c_during(region.release)
        press_ctrl_c_during(job.flush)
        press_ctrl_c_during(job.barrier)
        os.kill(pid, signal.SIGCONT)

        # All that was started has carried on.
        assert job.wait_event().id == 1
        job.flush()
        assert is_resizable(into)
        assert job.atomic_fetch(remotes[1], 0, "or", 0) == into[0] == bytes(region)[0] == 5
        assert job.counters(1)["live"] == 0
        job.notify(1, 2)
        print("carried on")


def test_the_waits_of_jobs(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PHOTON_TRANSPORT", "tcp")
    assert "carried on" in on_ranks(2, interrupt_a_rank)


def interrupt_init() -> None:
    press_ctrl_c_during(photon.init)
    print("interrupted")


def test_an_init_that_waits_for_a_missing_rank(monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.create_server((HOST, 0)) as silent:
        monkeypatch.setenv("PHOTON_ROOT", f"{HOST}:{silent.getsockname()[1]}")
        for name, value in {"RANK": "1", "SIZE": "2", "TIMEOUT": "600", "SECRET": "s" * 16}.items():
            monkeypatch.setenv(f"PHOTON_{name}", value)
        assert "interrupted" in output_of(*calling(interrupt_init))


def test_a_handler_that_returns_may_use_or_finalize_the_job(job: photon.Job) -> None:
    def wait_while_handling(handle: Callable[[], None]) -> photon.Event:
        earlier = signal.signal(signal.SIGUSR1, lambda *_: handle())
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        try:
            return job.wait_event()
        finally:
            signal.signal(signal.SIGUSR1, earlier)

    assert wait_while_handling(lambda: job.notify(0, 4)).id == 4
    with pytest.raises(photon.DisconnectedError, match="finalized"):
        wait_while_handling(job.finalize)
