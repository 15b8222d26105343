"""Runs rollout functions and tools, so that whatever one of them does costs only its own sample.

All conversations share one event loop, so that they may share clients and locks. The user's code between two `await`s
is called a step here. Each step runs on a helper thread while the loop waits for it, so there is still one at a time.
If a step does not come back, the loop leaves that thread behind, and goes on with a new one.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any

from rlmega.support.plugins import ending_forks
from rlmega.support.terminal import printable
from rlmega.support.threads import ThreadPerCall

_PATIENCE_AFTER_A_HANG_S = 10  # or an outage that hangs every conversation would cost the whole limit for each
_PATIENCE_WHEN_STOPPING_S = 2  # for all steps together
_POLL_S = 0.1


class OutOfTime(Exception):
    """The user's code has met its time limit. The message says how."""


class Escaped(Exception):
    """Stands for its `__cause__`, an exception such as SystemExit that would end the loop or the caller."""


def unwrapped(error: BaseException) -> BaseException:
    """The exception as the user's code raised it, and of a group of tasks the first."""
    if isinstance(error, BaseExceptionGroup):
        return unwrapped(error.exceptions[0])
    return error.__cause__ if isinstance(error, Escaped) and error.__cause__ else error


class Limit:
    """The time that one call of the user's may take. It does not count while another call blocks the loop."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.blocked = 0.0  # seconds for which its own steps have held the loop
        self.step_began: float | None = None  # while one of them does
        self._lifts = 0
        self._guard = _guard()
        self._start: float | None = self._guard.clock()

    def left(self) -> float:
        if self._start is None:
            return self.seconds
        return self.seconds - self.blocked - (self._guard.clock() - self._start)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Nothing counts inside, and the time starts again after the last of several."""
        self._start = None
        self._lifts += 1
        try:
            yield
        finally:
            self._lifts -= 1
            self._start = None if self._lifts else self._guard.clock()
            self.blocked = 0.0


_LIMIT: contextvars.ContextVar[Limit] = contextvars.ContextVar("limit")  # marks the tasks of the user's code


async def run_guarded(coroutine: Coroutine[Any, Any, Any], limit: Limit) -> Any:
    """The coroutine's result. Raises OutOfTime, Escaped, or the Exception that it raised."""
    context = contextvars.copy_context()
    context.run(_LIMIT.set, limit)
    task = asyncio.create_task(coroutine, context=context)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # an error after the limit is no news
    try:
        while not task.done():
            if limit.left() <= 0:
                raise OutOfTime(f"no answer in {limit.seconds:g} s")
            await asyncio.wait([task], timeout=limit.left())
    finally:
        task.cancel()  # and not awaited, since it may refuse to end
    try:
        return task.result()
    except asyncio.CancelledError as error:
        raise Escaped from error


class Guard:
    """The loop's task factory, so that tasks which the user's code starts are guarded too."""

    def __init__(self, loop: asyncio.AbstractEventLoop, stopping: Callable[[], bool]) -> None:
        self.hung = False  # whether a step has been left behind; the owner resets it
        self._stopping = stopping
        self._stop_at = float("inf")
        self._blocked = 0.0
        self._helper: _Helper | None = None
        loop.set_task_factory(self)
        loop.set_default_executor(ThreadPerCall())
        loop.set_exception_handler(_log_stray_error)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        context = options.get("context")
        limit = _LIMIT.get(None) if context is None else context.get(_LIMIT)
        return asyncio.Task(self._guarded(coroutine, limit) if limit else coroutine, loop=loop, **options)

    def clock(self) -> float:
        """Seconds, without those in which steps held the loop."""
        return time.monotonic() - self._blocked

    async def _guarded(self, coroutine: Coroutine[Any, Any, Any], limit: Limit) -> Any:
        return await self._steps(coroutine, limit)

    @types.coroutine
    def _steps(self, coroutine: Coroutine[Any, Any, Any], limit: Limit) -> Generator[Any, None, Any]:
        """What `await coroutine` does, with each step on the helper thread."""
        context = contextvars.copy_context()
        step = functools.partial(context.run, coroutine.send, None)
        while True:
            outcome = self._run(step, limit)
            if isinstance(outcome, StopIteration):
                return outcome.value
            if isinstance(outcome, Exception | asyncio.CancelledError):
                raise outcome
            if isinstance(outcome, BaseException):
                raise Escaped from outcome
            try:
                yield outcome
                step = functools.partial(context.run, coroutine.send, None)
            except GeneratorExit:
                raise
            except BaseException as error:  # from what it awaits, as SystemExit from a thread
                step = functools.partial(context.run, coroutine.throw, error)

    def _run(self, step: Callable[[], Any], limit: Limit) -> Any:
        """What the step yields or raises."""
        start = time.monotonic()
        if start > self._stop_at:
            raise OutOfTime("the job is stopping")
        patience = min(limit.seconds, _PATIENCE_AFTER_A_HANG_S) if self.hung else limit.seconds
        helper = self._helper or _Helper()
        self._helper = helper
        limit.step_began = start
        helper.steps.put(step)
        try:
            while time.monotonic() < min(start + patience, self._stop_at):
                if self._stopping():
                    self._stop_at = min(self._stop_at, time.monotonic() + _PATIENCE_WHEN_STOPPING_S)
                with contextlib.suppress(queue.Empty):
                    return helper.outcomes.get(timeout=_POLL_S)
        finally:
            limit.step_began = None
            elapsed = time.monotonic() - start
            self._blocked += elapsed
            limit.blocked += elapsed
        helper.abandon()
        self._helper = None
        self.hung = True
        raise OutOfTime(f"no answer in {patience:g} s, from a call that blocks")


def _log_stray_error(_loop: asyncio.AbstractEventLoop, report: dict[str, Any]) -> None:
    """Logs the error of a task that nobody waits for, without secrets."""
    lines = traceback.format_exception(report["exception"]) if report.get("exception") else []
    print(printable("".join([report["message"], "\n", *lines])), end="", file=sys.stderr, flush=True)


def _guard() -> Guard:
    guard = asyncio.get_running_loop().get_task_factory()
    assert isinstance(guard, Guard)
    return guard


class _Helper:
    """A thread that runs steps as if it were the loop's own."""

    def __init__(self) -> None:
        self.steps: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = (asyncio.get_running_loop(), sys.get_asyncgen_hooks())
        self._thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
        self._thread.start()

    def abandon(self) -> None:
        """Raises SystemExit in the step, which ends a busy loop now, and a blocking call's caller once it returns."""
        assert self._thread.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit))
        self.steps.put(None)

    def _serve(self, loop: asyncio.AbstractEventLoop, hooks: Any) -> None:
        asyncio._set_running_loop(loop)
        asyncio.set_event_loop(loop)
        sys.set_asyncgen_hooks(*hooks)
        for step in iter(self.steps.get, None):
            with ending_forks():
                try:
                    outcome = step()
                except BaseException as error:
                    outcome = error
            self.outcomes.put(outcome)
