"""The coroutines: their order, their cancellation, and what else can end them."""

import asyncio
import functools
import os
import signal
import time
from collections.abc import Callable, Coroutine

import numpy as np
import pytest

import photon_rdma as photon
from support import DEADLINE, HOST, Pair, is_resizable, lend, pattern, stopped_lender


def in_loop(test: Callable[..., Coroutine[None, None, None]]) -> Callable[..., None]:
    @functools.wraps(test)
    def run(**fixtures: object) -> None:
        asyncio.run(asyncio.wait_for(test(**fixtures), DEADLINE))

    return run


async def waiting(*calls: object) -> list[asyncio.Future[object]]:
    """Tasks that have got as far as they can without their peer."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    done, _ = await asyncio.wait(tasks, timeout=0.02)
    assert not done
    return tasks


@in_loop
async def test_one_loop_runs_both_ends(transport: str) -> None:
    cache = np.arange(4096 * 128).reshape(-1, 512)
    slots = np.random.default_rng(1).permutation(len(cache))
    pieces = np.column_stack((np.arange(len(cache)), slots, np.ones_like(slots))) * 4096
    into = np.zeros_like(cache)
    with photon.listen(HOST, 0) as listener:
        ends = await asyncio.gather(listener.aaccept(), photon.aconnect(HOST, listener.port))
    async with ends[0] as server, ends[1] as client:
        assert client.transport == transport
        [received] = await waiting(client.arecv())
        await server.asend(bytes(server.lend(cache, write=True)))
        window = photon.Window.from_bytes(await received)
        await client.aread(window, into, pieces)
        assert np.array_equal(into, cache[slots])
        await client.awrite(window, np.int64(-1), offset=8)
        assert cache[0, :3].tolist() == [0, -1, 2]
    with pytest.raises(photon.DisconnectedError, match="has been closed"):
        await client.arecv()


@in_loop
async def test_tasks_that_must_wait_are_served_in_order(pair: Pair) -> None:
    server, client = pair
    messages = [b"%d" % number for number in range(300)]
    descriptors = len(os.listdir("/proc/self/fd"))
    [sends] = await waiting(asyncio.gather(*map(client.asend, messages)))
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    assert await asyncio.gather(*(server.arecv() for _ in messages)) == messages
    await sends


@in_loop
async def test_many_transfers_are_awaited_at_once(every_pair: Pair) -> None:
    client, lent = every_pair[1], pattern(200 * 1000)
    window, buffers = lend(every_pair, lent), [bytearray(1000) for _ in range(200)]
    await asyncio.gather(
        *(client.aread(window, into, offset=1000 * n) for n, into in enumerate(buffers))
    )
    assert b"".join(buffers) == lent
    assert all(map(is_resizable, buffers))


@in_loop
async def test_a_cancelled_receive_loses_no_message(pair: Pair) -> None:
    server, client = pair
    for turns in range(5):
        [receive] = await waiting(server.arecv())
        client.send(b"kept")
        for _ in range(turns):
            await asyncio.sleep(0)
        assert await (server.arecv() if receive.cancel() else receive) == b"kept"


@in_loop
async def test_a_cancelled_read_lets_go_of_its_buffer_and_never_touches_it() -> None:
    with stopped_lender(1 << 20) as (lender, client, window):
        cancelled, later = bytearray(1 << 20), bytearray(1 << 20)
        [read] = await waiting(client.aread(window, cancelled))
        assert not is_resizable(cancelled)
        read.cancel()
        await asyncio.wait([read])
        assert is_resizable(cancelled)
        os.kill(lender.pid, signal.SIGCONT)
        await client.aread(window, later)
        assert (cancelled, later) == (bytes(1 << 20), pattern(1 << 20))


@in_loop
async def test_the_loop_sleeps_while_a_transfer_is_stalled_and_wakes_at_its_end() -> None:
    with stopped_lender(1 << 20) as (lender, client, window):
        into = bytearray(1 << 20)
        [read] = await waiting(client.aread(window, into))
        spent = time.thread_time()
        await asyncio.sleep(0.5)
        assert time.thread_time() - spent < 0.2
        os.kill(lender.pid, signal.SIGCONT)
        await read
        assert into == pattern(1 << 20)


@in_loop
async def test_a_task_wakes_when_another_thread_ends_its_transfer() -> None:
    with stopped_lender(8) as (_, client, window):
        transfer = client.post_read(window, bytearray(8))
        [task] = await waiting(transfer)
        await asyncio.to_thread(transfer.cancel)
        with pytest.raises(photon.TransferCancelledError):
            await task


@pytest.mark.parametrize("ending", ["close", "death"])
@in_loop
async def test_the_end_of_a_connection_wakes_every_task(ending: str) -> None:
    with stopped_lender(8) as (lender, client, window):
        tasks = await waiting(client.arecv(), client.arecv(), client.aread(window, bytearray(8)))
        if ending == "close":
            await client.aclose()
        else:
            lender.kill()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [photon.DisconnectedError] * 3


@in_loop
async def test_closing_a_listener_wakes_its_task() -> None:
    with photon.listen(HOST, 0) as listener:
        [accept] = await waiting(listener.aaccept())
    with pytest.raises(photon.DisconnectedError):
        await accept


@in_loop
async def test_an_event_wakes_one_task_and_a_finalize_the_other(job: photon.Job) -> None:
    first, second = await waiting(job.await_event(), job.await_event())
    job.notify(0, 7)
    assert (await first).id == 7
    await asyncio.sleep(0.01)
    job.finalize()
    with pytest.raises(photon.DisconnectedError, match="finalized"):
        await second
