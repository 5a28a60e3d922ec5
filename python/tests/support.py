"""Starting the processes that tests need, and making sure that they end."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import photon_rdma as photon

ROOT = Path(__file__).resolve().parents[2]
PHOTON_RUN = os.environ.get("PYTEST_PHOTON_RUN", str(ROOT / "build/bin/photon-run"))
TRANSPORTS = os.environ.get("PYTEST_TRANSPORTS", "shm,tcp,fabric").split(",")
HOST = "127.0.0.1"

# How long anything that should happen may take.
DEADLINE = 60.0

Pair = tuple[photon.Endpoint, photon.Endpoint]
Process = subprocess.Popen[str]


@contextlib.contextmanager
def started(*command: str | Path) -> Iterator[Process]:
    """Runs a command with pipes to and from it, and kills whatever is left of it afterwards."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTHONDEVMODE": "1"}
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def calling(function: Callable[..., object], *arguments: object) -> list[str]:
    """The command that makes this call in a new interpreter."""
    module = function.__module__
    return [sys.executable, "-c", f"import {module}; {module}.{function.__name__}(*{arguments!r})"]


def output_of(*command: str | Path) -> str:
    with started(*command) as process:
        output, _ = process.communicate(timeout=DEADLINE)
        assert process.returncode == 0, output
        return output


def on_ranks(ranks: int, function: Callable[..., object], *arguments: object) -> str:
    return output_of(PHOTON_RUN, "-n", str(ranks), *calling(function, *arguments))


def next_line(process: Process) -> str:
    assert process.stdout is not None
    line = process.stdout.readline()
    assert line, "the process has ended"
    return line.strip()


def stop(pid: int) -> None:
    """Stops a process, and waits until all of its threads have heeded that."""
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    while any(") T " not in stat.read_text() for stat in threads.glob("*/stat")):
        os.sched_yield()


def pattern(size: int) -> bytes:
    """Bytes in which no two nearby blocks are alike."""
    return (bytes(range(1, 252)) * (size // 251 + 1))[:size]


def is_resizable(buffer: bytearray) -> bool:
    try:
        buffer.append(0)
    except BufferError:
        return False
    buffer.pop()
    return True


def lend(pair: Pair, buffer: object, **options: object) -> photon.Window:
    """Has the server lend a buffer, and gives the client's window."""
    server, client = pair
    server.send(bytes(server.lend(buffer, **options)))
    return photon.Window.from_bytes(client.recv(DEADLINE))


def lend_pattern(size: int) -> None:
    """A process that lends a pattern to one client, and receives nothing."""
    with photon.listen(HOST, 0) as listener:
        print(listener.port, flush=True)
        client = listener.accept(DEADLINE)
    client.send(bytes(client.lend(bytearray(pattern(size)), write=True)))
    client.wait_disconnect(DEADLINE)


@contextlib.contextmanager
def stopped_lender(size: int) -> Iterator[tuple[Process, photon.Endpoint, photon.Window]]:
    """A connection to a process that has lent a pattern and been stopped, so no access ends."""
    with started(*calling(lend_pattern, size)) as lender:
        client = photon.connect(HOST, int(next_line(lender)))
        window = photon.Window.from_bytes(client.recv(DEADLINE))
        stop(lender.pid)
        yield lender, client, window
    client.close()
