"""The coroutines behind the methods whose names start with ``a``.

Each tries its call without waiting, and sleeps on one of the library's descriptors until that is
worth trying again. Only connecting and closing need a thread.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from .errors import TimedOutError

if TYPE_CHECKING:
    from ._native import Endpoint, Event, Job, Listener, Transfer, Window, _Buffer, _Pieces

T = TypeVar("T")

# No descriptor tells of the last other rank's end, so a wait for an event looks for that so often.
_SECONDS_BETWEEN_CHECKS = 1.0

# A task polls for a transfer until nothing has moved for so long, as a blocking call does.
_SECONDS_OF_POLLING = 0.0005


class _Watcher:
    """One descriptor in one event loop, which watches it for as long as any task needs that."""

    def __init__(self, duplicate_fd: Callable[[], int]) -> None:
        self.turn = asyncio.Lock()
        self._duplicate_fd = duplicate_fd
        self._fd = -1
        self._users = 0

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Calls ``callback`` while the descriptor is readable. Tasks that overlap share one."""
        loop = asyncio.get_running_loop()
        if self._users == 0:
            self._fd = self._duplicate_fd()
        self._users += 1
        try:
            if self._users == 1:
                loop.add_reader(self._fd, callback)
            yield
        finally:
            self._users -= 1
            if self._users == 0:
                loop.remove_reader(self._fd)
                os.close(self._fd)

    async def readable(self) -> None:
        """Waits until the descriptor is readable. The caller must have the turn."""
        future = asyncio.get_running_loop().create_future()
        with self.calling(partial(_resolve, future)):
            await future


# A watcher's tasks keep its loop and its owner alive, so their ids are not reused meanwhile.
_watchers: weakref.WeakValueDictionary[tuple[object, ...], _Watcher] = weakref.WeakValueDictionary()


def _watcher(owner: Endpoint | Job | Listener, *interest: str) -> _Watcher:
    key = (id(asyncio.get_running_loop()), id(owner), *interest)
    watcher = _watchers.get(key)
    if watcher is None:
        watcher = _watchers[key] = _Watcher(partial(owner._duplicate_fd, *interest))
    return watcher


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _resolve_from_any_thread(future: asyncio.Future[None], loop_thread: int) -> None:
    # The loop may have been closed with the task still in it.
    with contextlib.suppress(RuntimeError):
        if threading.get_ident() == loop_thread:
            _resolve(future)
        else:
            future.get_loop().call_soon_threadsafe(_resolve, future)


async def _retry(watcher: _Watcher, attempt: Callable[[float], T]) -> T:
    """Repeats a call with a timeout of 0 until it has no need to wait.

    Tasks take turns, so they are served in order. The call is made by the task and not by a
    callback, so a task that is cancelled has neither taken nor sent anything.
    """
    async with watcher.turn:
        while True:
            with contextlib.suppress(TimedOutError):
                return attempt(0)
            await watcher.readable()


async def _on_thread(call: Callable[[], T]) -> T:
    """Like ``asyncio.to_thread``, but the loop's end does not wait for a call that was given up."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="photon-call", daemon=True).start()
    return await asyncio.wrap_future(future)


async def aconnect(
    host: str, port: int, seconds: float | None, options: dict[str, Any] | None
) -> Endpoint:
    return await _on_thread(partial(_native.connect, host, port, seconds, **(options or {})))


async def aaccept(listener: Listener) -> Endpoint:
    return await _retry(_watcher(listener), listener.accept)


async def aenter(endpoint: Endpoint) -> Endpoint:
    return endpoint


async def aclose(endpoint: Endpoint) -> None:
    await _on_thread(endpoint.close)


async def asend(endpoint: Endpoint, message: _Buffer) -> None:
    await _retry(_watcher(endpoint, "send"), partial(endpoint.send, message))


async def arecv(endpoint: Endpoint) -> bytes:
    return await _retry(_watcher(endpoint, "recv"), endpoint.recv)


async def aread(
    endpoint: Endpoint, window: Window, into: _Buffer, pieces: _Pieces | None, offset: int
) -> None:
    await finish(endpoint.post_read(window, into, pieces, offset=offset))


async def awrite(
    endpoint: Endpoint, window: Window, source: _Buffer, pieces: _Pieces | None, offset: int
) -> None:
    await finish(endpoint.post_write(window, source, pieces, offset=offset))


async def _poll_between_turns(transfer: Transfer, endpoint: Endpoint) -> None:
    """Does the endpoint's work in the loop, until the transfer ends or stalls or the loop is busy.

    The loop has a processor already. The library's thread would have to be woken, and is often
    given the very processor on which a peer of this host is working.
    """
    moved_at = time.monotonic()
    try:
        while time.monotonic() - moved_at < _SECONDS_OF_POLLING:
            has_moved = endpoint._progress()
            if transfer.test():
                return
            moved_at = time.monotonic() if has_moved else moved_at
            await asyncio.sleep(0)
    finally:
        endpoint._hand_over()


async def finish(transfer: Transfer) -> None:
    """Waits for a transfer's end, and cancels it if the wait ends in any other way."""
    try:
        endpoint = transfer._endpoint
        watcher = _watcher(endpoint, "transfer")
        if not (watcher.turn.locked() or transfer.test()):
            async with watcher.turn:
                await _poll_between_turns(transfer, endpoint)
        if not transfer.test():
            ended = asyncio.get_running_loop().create_future()
            transfer._call_at_end(partial(_resolve_from_any_thread, ended, threading.get_ident()))
            with watcher.calling(endpoint._poll_transfers):
                await ended
            transfer.test()
    finally:
        transfer.cancel()


async def await_event(job: Job) -> Event:
    watcher = _watcher(job)
    async with watcher.turn:
        while (event := job.probe()) is None:
            try:
                async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS):
                    await watcher.readable()
            except TimeoutError:
                if (event := job._probe_or_fail_if_alone()) is not None:
                    break
        return event
