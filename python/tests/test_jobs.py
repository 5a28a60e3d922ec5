"""Jobs of several ranks. Each rank runs every case in turn, mostly round a ring."""

import asyncio
import os
import select
from collections.abc import Callable

import numpy as np
import pytest

import photon_rdma as photon
from support import DEADLINE, is_resizable, on_ranks, pattern

CASES: list[Callable[[photon.Job, int, int], None]] = []
case = CASES.append


@case
def collectives(job: photon.Job, following: int, previous: int) -> None:
    assert job.transport(following) == os.environ["PHOTON_TRANSPORT"]
    assert job.allgather(bytes([job.rank, 9])) == [bytes([rank, 9]) for rank in range(job.size)]
    assert job.allgather(b"") == [b""] * job.size
    region = job.allocate(10 + job.rank)
    remotes = job.exchange(region)
    assert [(it.rank, it.size) for it in remotes] == [(rank, 10 + rank) for rank in range(job.size)]
    assert photon.RemoteRegion.from_bytes(bytes(remotes[job.rank])) == region.descriptor


@case
def puts_between_regions_give_events(job: photon.Job, following: int, previous: int) -> None:
    arrived = np.zeros(1 << 17)
    target, source = job.register(arrived), job.register(np.full(1 << 17, float(job.rank)))
    remote = job.exchange(target)[following]
    job.put(remote, source, offset=8, local_offset=8, local_id=1, remote_id=2)
    events = {(it.peer, it.id, it.is_local) for it in (job.wait_event(), job.wait_event())}
    assert events == {(following, 1, True), (previous, 2, False)}
    assert arrived[0] == 0
    assert (arrived[1:] == previous).all()
    assert job.counters(following)["sent"] >= arrived.nbytes - 8


@case
def plain_buffers_are_done_with_on_return(job: photon.Job, following: int, previous: int) -> None:
    _region, remotes = job.allocate_all(1 << 20)
    job.put(remotes[following], pattern(1 << 20))
    into = bytearray(1 << 20)
    job.get(remotes[following], into)
    assert into == pattern(1 << 20)
    assert is_resizable(into)
    job.barrier()


@case
def pieces_and_strides(job: photon.Job, following: int, previous: int) -> None:
    region, remotes = job.allocate_all(8 * 16)
    grid, remote = np.frombuffer(region, np.int64).reshape(4, 4), remotes[following]
    column = np.arange(4) + 10 * job.rank
    job.put_strided(remote, column, 8, [(4, 8, 32)], offset=8)
    job.put(remote, column, [(24, 0, 8), (0, 120, 8)], remote_id=5)
    assert job.wait_event().id == 5
    assert (grid[:, 1] - 10 * previous).tolist() == [0, 1, 2, 3]
    assert (grid[0, 0], grid[3, 3]) == (10 * previous + 3, 10 * previous)
    back = np.zeros(4, np.int64)
    job.get_strided(remote, back, 8, [(4, -8, 32)], offset=8, local_offset=24)
    assert back.tolist() == column[::-1].tolist()
    job.get(remote, back, [(0, 120, 8)])
    assert back[0] == column[0]
    job.barrier()


@case
def atomics(job: photon.Job, following: int, previous: int) -> None:
    region, remotes = job.allocate_all(24)
    remote = remotes[following]
    for dtype in ("int32", "uint32", "int64", "uint64"):
        top = int(np.iinfo(dtype).max)
        job.atomic_update(remote, 0, "swap", 12, dtype=dtype)
        steps = [("add", 3, 12), ("min", 14, 15), ("and", 7, 14), ("or", 3, 6), ("xor", 5, 7)]
        for update, operand, before in [*steps, ("max", top, 2), ("swap", 1, top)]:
            assert job.atomic_fetch(remote, 0, update, operand, dtype=dtype) == before
        assert job.atomic_compare_swap(remote, 0, 2, 9, dtype=dtype) == 1
        job.atomic_compare_update(remote, 0, 1, 4, dtype=dtype)
        assert job.atomic_compare_swap(remote, 0, 4, 0, dtype=dtype) == 4
    for remote in remotes:
        job.atomic_update(remote, 8, "add", -1)
    assert job.wait_until(region, 8, "<=", -job.size) == -job.size
    with pytest.raises(photon.TimedOutError):
        job.wait_until(region, 16, "!=", 0, timeout=0.01)
    job.barrier()


@case
def a_released_region_is_refused(job: photon.Job, following: int, previous: int) -> None:
    memory = bytearray(1 << 16)
    with job.register(memory) as region:
        remote = job.exchange(region)[following]
    job.barrier()

    def put_and_wait() -> None:
        job.put(remote, job.register(pattern(1 << 16)), local_id=3)
        job.wait_event()

    with pytest.raises(photon.RefusedError, match="registration was released"):
        put_and_wait()
    job.barrier()
    assert memory == bytes(1 << 16)


@case
def event_loops(job: photon.Job, following: int, previous: int) -> None:
    assert job.probe() is None
    assert not select.select([job], [], [], 0)[0]
    job.barrier()

    async def pass_on(lap: int) -> None:
        if job.rank == 0:
            job.notify(following, lap)
        assert (await job.await_event()).id == lap
        if job.rank != 0:
            job.notify(following, lap)

    for lap in range(10):
        asyncio.run(pass_on(lap))
    job.barrier()
    job.notify(following, 99)
    assert select.select([job], [], [], DEADLINE)[0]
    assert job.wait_event().id == 99


def run_every_case() -> None:
    with photon.init() as job:
        for run in CASES:
            run(job, (job.rank + 1) % job.size, (job.rank - 1) % job.size)
            job.barrier()
        print(len(CASES), "cases passed")


def test_three_ranks(transport: str) -> None:
    assert on_ranks(3, run_every_case).count(f"{len(CASES)} cases passed") == 3


def outlive_the_other_rank() -> None:
    with photon.init() as job:
        job.barrier()
        if job.rank == 0:
            with pytest.raises(photon.DisconnectedError, match="every other rank"):
                asyncio.run(job.await_event())
            print("alone")


def test_a_task_does_not_wait_for_an_event_that_cannot_come() -> None:
    assert "alone" in on_ranks(2, outlive_the_other_rank)
