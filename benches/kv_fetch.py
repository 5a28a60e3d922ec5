"""Fetches 10,000 scattered blocks of 4 KiB from another process: by one await, and by a socket.

Every way starts from the same two arrays, of the blocks' slots at the server and of their pages at
the client, and ends with the blocks in those pages. The ways take turns, with new random slots for
each fetch, and every fetch is checked. A socket sends one request for all the blocks, and is tried
with two kinds of server, of which the quicker counts.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import numpy as np
import numpy.typing as npt

import photon_rdma as photon

BLOCK = 4096
WORDS = BLOCK // 8
SLOTS_PER_BLOCK = 4
# So many blocks stay in the processor's cache between being gathered and being sent.
BATCH = 64
MOST_BUFFERS = os.sysconf("SC_IOV_MAX")
WARM_UP = 3

Numbers = npt.NDArray[np.int64]
Fetch = Callable[[Numbers, Numbers], Awaitable[None]]


def block_views(blocks: Numbers) -> list[memoryview]:
    return [block.data for block in blocks]


def batches(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def answer_requests(connection: socket.socket, cache: Numbers, count: int) -> None:
    """A client's first byte says whether to gather the blocks, or to send them in place."""
    views, gathered = block_views(cache), np.empty((BATCH, WORDS), np.int64)
    slots, gathers = np.empty(count, np.int64), connection.recv(1) == b"g"
    while connection.recv_into(slots.data, 0, socket.MSG_WAITALL):
        for batch in batches(count, BATCH if gathers else MOST_BUFFERS):
            part = slots[batch]
            if gathers:
                connection.sendall(cache.take(part, 0, gathered[: len(part)], "clip").data)
            else:
                connection.sendmsg([views[slot] for slot in part.tolist()])


def accept_sockets(listener: socket.socket, cache: Numbers, count: int) -> None:
    while True:
        connection = without_delay(listener.accept()[0])
        threading.Thread(
            target=answer_requests, args=(connection, cache, count), daemon=True
        ).start()


def accept_endpoints(listener: photon.Listener, cache: Numbers) -> None:
    clients = []
    while True:
        clients.append(client := listener.accept())
        client.send(bytes(client.lend(cache)))


def without_delay(connection: socket.socket) -> socket.socket:
    if connection.family == socket.AF_INET:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def serve(count: int) -> None:
    """Prints its addresses, and serves until its input ends. Each word holds its own index."""
    cache = np.arange(SLOTS_PER_BLOCK * count * WORDS, dtype=np.int64).reshape(-1, WORDS)
    listener = photon.listen("127.0.0.1", 0)
    tcp, unix = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
    unix.bind("")
    unix.listen()
    threading.Thread(target=accept_endpoints, args=(listener, cache), daemon=True).start()
    for sockets in (tcp, unix):
        threading.Thread(target=accept_sockets, args=(sockets, cache, count), daemon=True).start()
    print(
        json.dumps([listener.port, tcp.getsockname()[1], unix.getsockname().decode()]), flush=True
    )
    sys.stdin.read()


def by_photon(transport: str, port: int, memory: Numbers) -> Fetch:
    os.environ["PHOTON_TRANSPORT"] = transport
    server = photon.connect("127.0.0.1", port)
    if server.transport != transport:
        raise SystemExit(f"the connection is over {server.transport}, not {transport}")
    window = photon.Window.from_bytes(server.recv())

    async def fetch(pages: Numbers, slots: Numbers) -> None:
        pieces = np.column_stack((pages, slots, np.ones_like(slots))) * BLOCK
        await server.aread(window, memory, pieces)

    return fetch


def by_socket(address: str | tuple[str, int], kind: bytes, memory: Numbers) -> Fetch:
    """It blocks, which spares it the event loop's cost. It receives straight into the pages."""
    server = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    without_delay(server).connect(address)
    server.sendall(kind)
    views = block_views(memory)

    async def fetch(pages: Numbers, slots: Numbers) -> None:
        server.sendall(slots.data)
        for batch in batches(len(pages), MOST_BUFFERS):
            server.recvmsg_into(
                [views[page] for page in pages[batch].tolist()], 0, socket.MSG_WAITALL
            )

    return fetch


async def race(ways: dict[str, Fetch], memory: Numbers, rounds: int) -> dict[str, float]:
    """Gives each way's median time, in seconds."""
    random, count = np.random.default_rng(1), len(memory)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(WARM_UP + rounds):
        for name, fetch in ways.items():
            pages = random.permutation(count)
            slots = random.choice(SLOTS_PER_BLOCK * count, count, replace=False)
            started = time.perf_counter()
            await fetch(pages, slots)
            times[name].append(time.perf_counter() - started)
            if not np.array_equal(memory[pages], slots[:, None] * WORDS + np.arange(WORDS)):
                raise SystemExit(f"{name} fetched a wrong block")
    return {name: statistics.median(all_times[WARM_UP:]) for name, all_times in times.items()}


def measure(addresses: str, count: int, rounds: int) -> None:
    port, tcp_port, unix_name = json.loads(addresses)
    memory = np.zeros((count, WORDS), np.int64)
    ways = {f"photon over {name}": by_photon(name, port, memory) for name in ("shm", "tcp")}
    for family, address in ("TCP", ("127.0.0.1", tcp_port)), ("Unix", unix_name):
        ways[f"{family} socket, sent in place"] = by_socket(address, b"p", memory)
        ways[f"{family} socket, gathered"] = by_socket(address, b"g", memory)
    times = asyncio.run(race(ways, memory, rounds))

    print(f"{count} scattered blocks of {BLOCK} bytes, median of {rounds} fetches")
    for name, seconds in times.items():
        print(f"  {name:28}{seconds * 1e3:8.2f} ms{count * BLOCK / seconds / 1e9:7.2f} GB/s")
    for transport, family in ("shm", "TCP"), ("shm", "Unix"), ("tcp", "TCP"):
        rival = min(seconds for name, seconds in times.items() if name.startswith(family))
        ratio = rival / times[f"photon over {transport}"]
        print(
            f"photon over {transport} has {ratio:.2f} times the speed of the best {family} socket"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.pop("PHOTON_TRANSPORT", None)
    if arguments.serve:
        return serve(arguments.blocks)
    command = [sys.executable, __file__, "--serve", f"--blocks={arguments.blocks}"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout is not None
        measure(server.stdout.readline(), arguments.blocks, arguments.rounds)


if __name__ == "__main__":
    main()
