"""Takes each turn of the model through an engine that comes and goes.

Invariants:
- A request reaches the engine only while its gate is open. Training has one gate, and validation another.
- A turn that is cut goes on from its tokens so far, within what is left of its budget. They keep their routes.
- An engine's failure loses only the tokens that it had not yet returned.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rlmega.batch.sample import Image
from rlmega.inference.engine import MOST_REQUESTS, Completion, Generator, Sampling

T = TypeVar("T")
_ABORT_AGAIN_S = 0.2  # for a request that was still on its way
_STRETCH = (32, 256)  # the fewest and the most tokens that are drawn before a look for stop strings


@dataclass(frozen=True)
class TurnRequest:
    ids: list[int]
    sampling: Sampling
    seed: tuple[int, ...]
    validation: bool
    images: tuple[Image, ...] = ()
    reserved: tuple[int, ...] = ()  # ids that an engine would take for further images
    stop: Callable[[list[int]], int | None] | None = None  # of the drawn tokens, those up to a stop string's end


class Dispatcher:
    """It lives on the scheduler's event loop."""

    def __init__(self, engine: Generator) -> None:
        self.error: BaseException | None = None  # the engine's first, which has shut the gates
        self._engine = engine
        self._gates = {False: asyncio.Event(), True: asyncio.Event()}
        self._places = asyncio.Semaphore(MOST_REQUESTS)
        self._calls: set[asyncio.Task[Any]] = set()
        self._server: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return any(gate.is_set() for gate in self._gates.values())

    async def generate(self, turn: TurnRequest) -> Completion:
        whole = Completion()
        gate = self._gates[turn.validation]
        while not whole.ended(turn.sampling):
            whole = _before_reserved(whole, turn.reserved)
            drawn = len(whole.ids)
            left = turn.sampling.max_tokens - drawn
            stretch = min(max(drawn, _STRETCH[0]), _STRETCH[1]) if turn.stop else left
            sampling = replace(turn.sampling, max_tokens=min(left, stretch))
            if whole.routes is not None:
                sampling = replace(sampling, routes_from=len(turn.ids) + drawn - 1)
            seed = (*turn.seed, 0, 0, drawn) if drawn else turn.seed
            await gate.wait()
            async with self._places:
                if not gate.is_set():
                    continue
                call = self._start(self._engine.generate(turn.ids + whole.ids, sampling, seed, turn.images))
                await asyncio.wait([call])
            if not call.cancelled() and not call.exception():
                whole.extend(call.result())
                stopped_at = turn.stop(whole.ids) if turn.stop else None
                if stopped_at:  # what came after is as if it had never been drawn
                    return whole.first(stopped_at)
        return whole

    def open(self, validation: bool) -> None:
        """The engine must be awake."""
        if self.error:
            return
        if not self._server:
            self._server = self._start(self._engine.serve())
        self._gates[validation].set()

    def shut(self) -> None:
        """Requests in flight go on."""
        for gate in self._gates.values():
            gate.clear()

    async def drain(self) -> None:
        """Brings back every request in flight, so that the engine is idle."""
        self.shut()
        while self._server and self._calls - {self._server}:
            await asyncio.wait([self._start(self._engine.abort())])
            if self._server and self._calls - {self._server}:
                await asyncio.wait(self._calls - {self._server}, timeout=_ABORT_AGAIN_S)
        await self.cancel()

    async def cancel(self) -> None:
        """Gives up on them, for an engine that is lost or that is about to end."""
        self._cancel()
        if self._calls:
            await asyncio.wait(self._calls)

    def _cancel(self) -> None:
        self.shut()
        self._server = None
        for call in self._calls:
            call.cancel()

    def _start(self, call: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(call, context=contextvars.Context())
        self._calls.add(task)
        task.add_done_callback(self._on_return)
        return task

    def _on_return(self, task: asyncio.Task[Any]) -> None:
        self._calls.remove(task)
        if not task.cancelled() and task.exception() and not self.error:
            self.error = task.exception()
            self._cancel()


def _before_reserved(cut: Completion, reserved: tuple[int, ...]) -> Completion:
    """Such a token cannot be part of a prompt, so a cut response goes on from before it."""
    return next((cut.first(place) for place, token in enumerate(cut.ids) if token in reserved), cut)
