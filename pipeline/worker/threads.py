"""The event loop owns the worker's state. Whatever blocks is a job: it goes to a thread, and its result comes back."""

import asyncio
import math
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_REST_SECONDS, _LONGEST_REST_SECONDS = 0.01, 0.25  # the first is for each other caller of the last second


def set_gil_switch_interval(*, short: bool) -> None:
    """Sets how soon a thread lets go of the GIL. Late is a tenth faster, but a spinning rule starves the rest."""
    sys.setswitchinterval(0.001 if short else 0.03)


class Clock:
    def now(self) -> float:
        return time.monotonic()

    async def wait(self, seconds: float, unless: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await unless.wait()


class Pool:
    """Runs `width` jobs at a time. One that outlasts `patience` gives up its place, and so holds up no other.

    By default it is a single thread, as for a client that only one may use.
    """

    def __init__(self, name: str, width: int = 1, patience: float = math.inf) -> None:
        # Jobs wait in the threads' own queue, so the next one begins without a turn of the event loop.
        self._new_threads = partial(ThreadPoolExecutor, width, name)
        self._threads = self._new_threads()
        self._patience = patience
        self._began: dict[object, float] = {}  # of the jobs that are running

    @property
    def busy_seconds(self) -> float:
        """How long its oldest job has lasted."""
        return (now := time.monotonic()) - min([now, *self._began.values()])

    async def run(self, job: Callable[[], Answer], on_slow: Callable[[], None] | None = None) -> Answer:
        ticket = object()
        while True:
            threads = self._threads
            running = asyncio.get_running_loop().run_in_executor(threads, self._timed, job, ticket)
            while not running.done() and (left := self._patience - self._lasted(ticket)) > 0:
                await asyncio.wait([running], timeout=left)
            if not running.cancelled():
                break
        if not running.done():
            if threads is self._threads:  # the jobs behind it are cancelled, and queue again for new threads
                self._threads = self._new_threads()
                threads.shutdown(wait=False, cancel_futures=True)
            if on_slow:
                on_slow()
        try:
            return await running
        finally:
            del running  # with its exception it would form a cycle, which keeps the job's rows alive

    def _timed(self, job: Callable[[], Answer], ticket: object) -> Answer:
        self._began[ticket] = time.monotonic()
        try:
            return job()
        finally:
            del self._began[ticket]

    def _lasted(self, ticket: object) -> float:
        return (now := time.monotonic()) - self._began.get(ticket, now)


class SharedJob(Generic[Item, Answer]):
    """A job that costs as much for one item as for a hundred, and so takes all that have come since its last run.

    The more callers it has had lately, the longer it waits for more items. A lone caller never waits.
    """

    def __init__(self, job: Callable[[Sequence[Item]], Sequence[Answer]], runner: Pool, clock: Clock) -> None:
        self._job = job
        self._runner = runner
        self._clock = clock
        self._waiting: list[tuple[Item, Callable[[], None]]] = []
        self._next: asyncio.Task[Sequence[Answer]] | None = None
        self._free = asyncio.Event()  # the last run has ended, or has turned out slow
        self._free.set()
        self._callers: dict[str, float] = {}  # when each came last

    async def run(self, caller: str, item: Item, on_slow: Callable[[], None]) -> Answer:
        self._callers[caller] = self._clock.now()
        self._next = self._next or asyncio.create_task(self._run_once())
        place = len(self._waiting)
        self._waiting.append((item, on_slow))
        return (await self._next)[place]

    async def _run_once(self) -> Sequence[Answer]:
        self._callers = {name: at for name, at in self._callers.items() if at > self._clock.now() - 1}
        if len(self._callers) > 1:
            rest = min(_REST_SECONDS * (len(self._callers) - 1), _LONGEST_REST_SECONDS)
            await self._clock.wait(rest, asyncio.Event())
        await self._free.wait()
        taken, free = self._waiting, asyncio.Event()
        self._waiting, self._next, self._free = [], None, free

        def note_slow() -> None:
            free.set()
            for _, on_slow in taken:
                on_slow()

        try:
            return await self._runner.run(partial(self._job, [item for item, _ in taken]), note_slow)
        finally:
            free.set()
