"""Keeps the job's engines full, and takes finished groups from them.

All ranks call it together. They gather their schedulers' news, and every rank makes the same choices from it.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from rlmega.config import Config
from rlmega.errors import RolloutError
from rlmega.rollout.fleet import Fleet
from rlmega.rollout.ledger import Ledger, place_groups
from rlmega.rollout.request import RolloutRequest, RolloutResult


class EngineHost(Protocol):
    """What the trainer does for the stream. All ranks call it together."""

    def generating(self, validation: bool) -> contextlib.AbstractContextManager[None]:
        """Inside, the engine has the GPUs."""

    def note_loss(self, failure: str) -> None:
        """Of an engine, which is being replaced."""

    def restart_engines(self) -> None:
        """Waits for the replacements."""

    def note_generation(self, tokens: int, reward_wait: float) -> None:
        """For training: the tokens of all engines, and the seconds of scoring that generation did not hide."""

    def show_progress(self, text: str) -> None: ...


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
    result: RolloutResult | None  # on the rank that looks after its engine


class _NoEngineLeft(Exception):
    """On every rank."""


class Stream:
    def __init__(self, fleet: Fleet, host: EngineHost, config: Config) -> None:
        self._fleet = fleet
        self._host = host
        self._restarts = config.rollout.sglang.restarts
        self._separate = bool(config.rollout_ranks)
        self._numbers = itertools.count()
        self._admitted: dict[int, RolloutRequest] = {}
        self._finished: set[int] = set()
        self._failed: set[int] = set()  # of those
        self._rooms: dict[int, int] = {}  # of the engines that work
        self._capacity = 0  # of each
        self._lost: set[int] = set()  # the others
        self._losses: Counter[int] = Counter()  # of each engine, while one batch is taken
        self._drawn = 0  # tokens for training that have not been reported

    def take(self, supply: Supply, step: int, count: int) -> list[Taken]:
        """That many finished groups, in the order of their admission.

        A lost engine starts again beside the others, which take over its groups. It is back with the next sync.
        """
        self._losses.clear()
        while True:
            with self._host.generating(supply.validation), contextlib.suppress(_NoEngineLeft):
                numbers = self._generate(supply, step, count)
                reward_wait = self._fleet.shut()
                drawn = self._fleet.take_drawn()
                break
            self._host.restart_engines()
        self._finished -= set(numbers)
        self._failed -= set(numbers)
        if not supply.validation:
            self._host.note_generation(self._drawn + drawn, reward_wait)
            self._drawn = 0
        if self._separate and not supply.validation:
            self._run_ahead(supply, step, count)
        if self._lost and not self._separate:  # a server can start only while the trainer is off its GPUs
            self._host.restart_engines()
        results = self._fleet.take(numbers)
        return [Taken(self._admitted.pop(number), results.get(number)) for number in numbers]

    def _generate(self, supply: Supply, step: int, count: int) -> list[int]:
        ledger = supply.ledger
        if supply.validation:  # it has the engines to itself
            self._fleet.drain()
            self._drawn += self._fleet.take_drawn()
        self._hear(wait=False, validation=supply.validation)
        numbers = ledger.take(step, count, self._finished, self._failed)
        if numbers is None:
            self._fleet.open(supply.validation)
        while numbers is None:
            self._admit(supply, step, ledger.admissible(step, count))
            ready = len(ledger.ready(self._finished))
            waits = ", waiting for older ones" if ready >= count else ""
            self._host.show_progress(f"{min(ready, count)} of {count} groups finished{waits}")
            self._hear(wait=True, validation=supply.validation)
            numbers = ledger.take(step, count, self._finished, self._failed)
        return numbers

    def _run_ahead(self, supply: Supply, step: int, taken: int) -> None:
        """Nothing is admitted while the trainer works, so the engines get their groups for that time now.

        Those that were taken are always replaced, or the engines would run dry while the trainer uses up finished ones.
        They get further ahead only while the next step lacks some, since that makes samples staler.
        """
        ledger = supply.ledger
        most = ledger.admissible(step, 0)[-1]
        lacking = ledger.per_step - len(ledger.ready(self._finished))
        least = min(max(taken, lacking), most)
        self._fleet.open(validation=False)
        self._admit(supply, step, range(least, (most if lacking > 0 else least) + 1))

    def _hear(self, wait: bool, validation: bool) -> None:
        """Takes note of the groups that have finished, of each engine's room, and of those that are lost."""
        news = self._fleet.progress(wait, validation)
        self._finished.update(number for each in news for number in each.finished)
        self._failed.update(number for each in news for number, failed in each.finished.items() if failed)
        for each in news:
            if each.final:
                raise RolloutError(each.failure)
        self._lost = {each.engine for each in news if each.failure}
        self._rooms = {
            each.engine: each.room for each in news if each.room is not None and each.engine not in self._lost
        }
        self._capacity = news[0].capacity
        losses = {each.engine: each.failure for each in reversed(news) if each.failure and not each.restarting}
        if losses:
            self._replace(losses)
        if not self._rooms:
            raise _NoEngineLeft

    def _replace(self, losses: dict[int, str]) -> None:
        """With no other engine, the groups stay, and keep the samples that are finished."""
        for engine, failure in losses.items():
            if self._losses[engine] == self._restarts:
                raise RolloutError(f"After {self._restarts} restart(s) (rollout.sglang.restarts): {failure}")
            self._losses[engine] += 1
            self._host.note_loss(failure)
        self._fleet.relaunch(losses)
        numbers = self._fleet.abandon(losses) if self._rooms else []
        if numbers:
            size = self._admitted[numbers[0]].responses
            self._submit(zip(numbers, self._place(size, range(len(numbers), len(numbers) + 1)), strict=True))

    def _admit(self, supply: Supply, step: int, admissible: range) -> None:
        placed = []
        for engine in self._place(supply.responses, admissible):
            number = next(self._numbers)
            self._admitted[number] = next(supply.requests)
            supply.ledger.admit(number, step)
            placed.append((number, engine))
        self._submit(placed)

    def _place(self, size: int, admissible: range) -> list[int]:
        engines = list(self._rooms)
        return [engines[place] for place in place_groups(list(self._rooms.values()), self._capacity, size, admissible)]

    def _submit(self, placed: Iterable[tuple[int, int]]) -> None:
        """Takes each group's number with its engine's."""
        requests: dict[int, dict[int, RolloutRequest]] = defaultdict(dict)
        for number, engine in placed:
            requests[engine][number] = self._admitted[number]
        self._fleet.submit(requests)
