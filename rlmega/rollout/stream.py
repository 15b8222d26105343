"""Keeps the job's engines full, and takes finished groups from them.

All ranks call it together. They gather their schedulers' news, and every rank makes the same choices from it.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from rlmega.distributed.world import World
from rlmega.errors import RolloutError
from rlmega.rollout.ledger import Ledger, place_groups
from rlmega.rollout.request import Progress, RolloutRequest, RolloutResult
from rlmega.rollout.scheduler import Scheduler


class EngineHost(Protocol):
    """What the trainer does for the stream. All ranks call it together."""

    def generating(self, validation: bool) -> contextlib.AbstractContextManager[None]:
        """Inside, the engine has the GPUs."""

    def restart_engines(self) -> None: ...

    def note_generation(self, tokens: int, reward_wait: float) -> None:
        """For training: the tokens of all engines, and the seconds of scoring that generation did not hide."""

    def show_progress(self, text: str) -> None: ...

    def say(self, text: str) -> None: ...


@dataclass
class Supply:
    """Groups of one size that are still to be admitted, and the ledger of those that were."""

    requests: Iterator[RolloutRequest]
    responses: int  # to each
    ledger: Ledger
    validation: bool = False


@dataclass
class Taken:
    request: RolloutRequest
    result: RolloutResult | None  # on the rank whose engine made it


class _EngineLost(Exception):
    """On every rank."""


class Stream:
    def __init__(self, scheduler: Scheduler, world: World, host: EngineHost, restarts: int) -> None:
        self._scheduler = scheduler
        self._world = world
        self._host = host
        self._restarts = restarts
        self._numbers = itertools.count()
        self._admitted: dict[int, RolloutRequest] = {}
        self._finished: set[int] = set()
        self._failed: set[int] = set()  # of those

    def take(self, supply: Supply, step: int, count: int) -> list[Taken]:
        """That many finished groups, in the order of their admission. Engines that fail are started again."""
        restarts = 0
        while True:
            with self._host.generating(supply.validation):
                try:
                    numbers = self._generate(supply, step, count)
                    reward_wait = self._scheduler.shut()
                    tokens = sum(self._world.gather(self._scheduler.engine.take_drawn()))
                    break
                except _EngineLost as lost:
                    failure = str(lost)
            if restarts == self._restarts:
                raise RolloutError(f"After {restarts} restart(s) (rollout.sglang.restarts): {failure}")
            restarts += 1
            self._host.say(f"warning: starting the engine again. {failure}")
            self._host.restart_engines()

        if not supply.validation:
            self._host.note_generation(tokens, reward_wait)
        self._finished -= set(numbers)
        self._failed -= set(numbers)
        results = self._scheduler.take(numbers)
        return [Taken(self._admitted.pop(number), results.get(number)) for number in numbers]

    def _generate(self, supply: Supply, step: int, count: int) -> list[int]:
        ledger = supply.ledger
        if supply.validation:  # it has the engines to itself
            with self._world.together():
                self._scheduler.drain()
        rooms = self._hear(wait=False, validation=supply.validation)
        numbers = ledger.take(step, count, self._finished, self._failed)
        if numbers is None:
            self._scheduler.open(supply.validation)
        while numbers is None:
            self._admit(supply, step, count, rooms)
            ready = len(ledger.ready(self._finished))
            waits = ", waiting for older ones" if ready >= count else ""
            self._host.show_progress(f"{min(ready, count)} of {count} groups finished{waits}")
            rooms = self._hear(wait=True, validation=supply.validation)
            numbers = ledger.take(step, count, self._finished, self._failed)
        return numbers

    def _hear(self, wait: bool, validation: bool) -> list[int]:
        """Takes note of the groups that have finished, and returns each engine's room."""
        with self._world.together():
            own = self._scheduler.progress(wait, validation)
        news: list[Progress] = self._world.gather(own)
        self._finished.update(number for each in news for number in each.finished)
        self._failed.update(number for each in news for number, failed in each.finished.items() if failed)
        for each in news:
            if each.final:
                raise RolloutError(each.failure)
        for each in news:
            if each.failure:
                raise _EngineLost(each.failure)
        return [each.room for each in news if each.room is not None]

    def _admit(self, supply: Supply, step: int, count: int, rooms: list[int]) -> None:
        engine = self._scheduler.engine
        own = {}
        for place in place_groups(rooms, engine.capacity, supply.responses, supply.ledger.admissible(step, count)):
            number = next(self._numbers)
            self._admitted[number] = next(supply.requests)
            supply.ledger.admit(number, step)
            if place == engine.index:
                own[number] = self._admitted[number]
        if own:
            self._scheduler.submit(own)
