"""A cache of 4 KiB blocks, such as the pages of a language model's keys and values.

    python examples/kv_cache.py serve localhost 7000
    python examples/kv_cache.py use localhost 7000

Start them in either order, and restart the server at any time. The server lends its whole cache to
each client for reading. A client asks where some keys' blocks are, and reads them all with one
await. To store blocks it lends its own pages, and the server reads those. A stored block never
changes or moves, so a read needs no lock, and a full cache takes no more.
"""

import argparse
import asyncio
import contextlib
import itertools
import mmap
import random
import struct
from array import array
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import photon_rdma as photon

T = TypeVar("T")

BLOCK = 4096

# A request is this header, and then 64-bit numbers: keys for LOOK_UP, (key, page) pairs for STORE.
HEADER = struct.Struct("c16s")
LOOK_UP, STORE = b"L", b"S"
MISSING = -1


class Server:
    def __init__(self, capacity: int) -> None:
        self.memory = mmap.mmap(-1, capacity * BLOCK)
        self.cache = photon.SharedBuffer(self.memory)
        self.slots: dict[int, int] = {}
        self.free = list(range(capacity))

    async def serve(self, listener: photon.Listener) -> None:
        async with asyncio.TaskGroup() as clients:
            while True:
                clients.create_task(self.serve_client(await listener.aaccept()))

    async def serve_client(self, client: photon.Endpoint) -> None:
        # A client that dies or sends nonsense loses its own connection, and nothing else.
        with contextlib.suppress(photon.Error, struct.error, ValueError):
            async with client:
                await client.asend(bytes(client.lend(self.cache, read=True)))
                while True:
                    await client.asend(await self.answer(client, await client.arecv()))

    async def answer(self, client: photon.Endpoint, request: bytes) -> bytes:
        kind, window = HEADER.unpack_from(request)
        numbers = array("q", request[HEADER.size :])
        if kind == LOOK_UP:
            return array("q", [self.slots.get(key, MISSING) for key in numbers]).tobytes()
        offered = zip(numbers[::2], numbers[1::2], strict=True)
        pages = {key: page for key, page in offered if key not in self.slots}
        slots = {key: self.free.pop() for key in itertools.islice(pages, len(self.free))}
        try:
            pieces = [(slot * BLOCK, pages[key] * BLOCK, BLOCK) for key, slot in slots.items()]
            await client.aread(photon.Window.from_bytes(window), self.memory, pieces)
            for key, slot in slots.items():
                self.slots.setdefault(key, slot)
        finally:
            # The read may have failed, or another client may have stored the key meanwhile.
            self.free += [slot for key, slot in slots.items() if self.slots.get(key) != slot]
        return b""


class Client:
    """Moves blocks between a server and the pages of ``memory``, for one task at a time."""

    def __init__(self, host: str, port: int, memory: bytearray) -> None:
        self.host, self.port, self.memory = host, port, memory
        self.connection: tuple[photon.Endpoint, photon.Window] | None = None

    async def fetch(self, pages: Mapping[int, int]) -> list[int]:
        """Fills the page of each key that the server has, and gives the other keys."""

        async def attempt(server: photon.Endpoint, cache: photon.Window) -> list[int]:
            await server.asend(HEADER.pack(LOOK_UP, b"") + array("q", pages).tobytes())
            slots = dict(zip(pages, array("q", await server.arecv()), strict=True))
            found = [(pages[key], slot) for key, slot in slots.items() if slot != MISSING]
            pieces = [(page * BLOCK, slot * BLOCK, BLOCK) for page, slot in found]
            await server.aread(cache, self.memory, pieces)
            return [key for key, slot in slots.items() if slot == MISSING]

        return await self.persist(attempt)

    async def store(self, pages: Mapping[int, int]) -> None:
        """Offers the server the block in each key's page."""

        async def attempt(server: photon.Endpoint, _: photon.Window) -> None:
            pairs = array("q", itertools.chain.from_iterable(pages.items()))
            with server.lend(self.memory, read=True) as window:
                await server.asend(HEADER.pack(STORE, bytes(window)) + pairs.tobytes())
                await server.arecv()

        await self.persist(attempt)

    async def persist(self, attempt: Callable[[photon.Endpoint, photon.Window], Awaitable[T]]) -> T:
        """Repeats an attempt until a server has seen it through, connecting whenever need be."""
        while True:
            try:
                if self.connection is None:
                    server = await photon.aconnect(self.host, self.port)
                    self.connection = server, photon.Window.from_bytes(await server.arecv())
                    print(f"connected over {server.transport}", flush=True)
                return await attempt(*self.connection)
            except (ConnectionError, TimeoutError) as error:
                print(f"trying again: {error}", flush=True)
                self.connection = None
                await asyncio.sleep(0.2)


def compute(key: int) -> bytes:
    """Stands in for the work that the cache saves."""
    return struct.pack("q", key) * (BLOCK // 8)


async def serve(host: str, port: int, blocks: int) -> None:
    with photon.listen(host, port) as listener:
        print(f"listening on port {listener.port}", flush=True)
        await Server(blocks).serve(listener)


async def use(host: str, port: int, blocks: int) -> None:
    """Fetches the same keys into other pages again and again, and computes the missing ones."""
    client = Client(host, port, bytearray(blocks * BLOCK))
    memory = memoryview(client.memory)
    views = [memory[page * BLOCK : (page + 1) * BLOCK] for page in range(blocks)]
    while True:
        pages = dict(enumerate(random.sample(range(blocks), blocks)))
        missing = await client.fetch(pages)
        for key in missing:
            views[pages[key]][:] = compute(key)
        await client.store({key: pages[key] for key in missing})
        if any(bytes(views[page]) != compute(key) for key, page in pages.items()):
            raise SystemExit("a block is wrong")
        print(f"{blocks - len(missing)} hits, {len(missing)} misses, all right", flush=True)
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="A cache of 4 KiB blocks. Ctrl-C ends either role."
    )
    parser.add_argument("role", choices=["serve", "use"])
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    parser.add_argument("--blocks", type=int, default=10_000, help="to hold, or to fetch at a time")
    arguments = parser.parse_args()
    role = serve if arguments.role == "serve" else use
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(role(arguments.host, arguments.port, arguments.blocks))
