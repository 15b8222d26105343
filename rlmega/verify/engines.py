"""Drives the job's engines. Each one gets the prompts that it is given, where a stream would deal them out."""

import abc
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from rlmega.batch.sample import Sample
from rlmega.data.prompts import Prompt
from rlmega.errors import RolloutError, RunError, SharedError
from rlmega.inference.engine import Sampling
from rlmega.megatron.model import Model
from rlmega.rollout.fleet import Fleet
from rlmega.rollout.request import RolloutRequest
from rlmega.trainer.handoff import Handoff, Inference
from rlmega.verify.audit import Audit, Contents


@dataclass
class Delivery:
    """What a sync has left in the engines."""

    error: str | None = None
    unwritten: dict[int, list[str]] = field(default_factory=dict)  # by engine, if the weights had been erased


class Engines(abc.ABC):
    """All training ranks must call the same methods together, and all get the same answers."""

    audited: bool  # whether their weights can be looked into

    def __init__(self, fleet: Fleet, handoff: Handoff, actor: Model) -> None:
        self.objection: str | None = None  # of the handoff's own check, which would stop a run at its start
        self.count = 0
        self.capacity = 0  # of each
        self._fleet = fleet
        self._handoff = handoff
        self._actor = actor
        self._world = actor.mesh.world
        self._numbers = itertools.count()

    def start(self) -> None:
        self._handoff.start()
        news = self._fleet.progress(wait=False, validation=False)
        self.count = len({each.engine for each in news})
        self.capacity = news[0].capacity

    def sync(self, afresh: bool) -> Delivery:
        """Gives them the actor's weights, if `afresh` onto erased ones. They are then awake, even after an error."""
        self._handoff.to_trainer()
        if afresh and self._failure():
            self._fleet.drain()
            self._handoff.restart_engines()
        delivery = self._deliver(afresh and self.audited)
        return replace(delivery, error=delivery.error or self._failure())

    def generate(
        self, prompts_of: Callable[[int], Sequence[Prompt]], samples: int, sampling: Sampling
    ) -> dict[int, list[Sample]]:
        """Each engine's samples, in groups that are numbered over all engines. Raises RolloutError."""
        requests: dict[int, dict[int, RolloutRequest]] = {engine: {} for engine in range(self.count)}
        for engine, own in requests.items():
            for prompt, number in zip(prompts_of(engine), self._numbers, strict=False):
                own[number] = RolloutRequest(prompt, samples, sampling, 1, number)
        numbers = list(itertools.chain(*requests.values()))
        self._fleet.submit(requests)
        self._finish(numbers)
        results = {n: result for own in self._world.gather(self._fleet.take(numbers)) for n, result in own.items()}
        drawn = {engine: [each for n in own for each in results[n].samples] for engine, own in requests.items()}
        for engine, group in drawn.items():
            for error in filter(None, (sample.error for sample in group)):
                raise RolloutError(f"engine {engine} failed: {error}")
        return {engine: [replace(each, reward=0.0) for each in own] for engine, own in drawn.items()}

    @abc.abstractmethod
    def contents(self) -> dict[int, Contents]:
        """Of those engines that show them."""

    @abc.abstractmethod
    def own_memory(self) -> int | None:
        """The most bytes in use during the latest generation, on GPUs that are not the trainer's."""

    @abc.abstractmethod
    def _deliver(self, erases: bool) -> Delivery: ...

    def _send(self) -> str | None:
        """Returns the error of a sync that has broken off."""
        try:
            self._handoff.to_engine()
        except SharedError as error:
            self.objection = self.objection or str(error)
        except RunError as error:
            return str(error)
        return None

    def _finish(self, numbers: Collection[int]) -> None:
        """Runs until those groups have finished, or an engine has failed."""
        self._fleet.open(validation=False)
        waiting = set(numbers)
        lost = None
        while waiting and not lost:
            news = self._fleet.progress(wait=True, validation=False)
            waiting.difference_update(*(each.finished for each in news))
            lost = next((each for each in news if each.failure), None)
        self._fleet.shut()
        if lost:
            self._fleet.drain()  # the other engines cannot sleep with requests in flight
            self._fleet.abandon(range(self.count))
            raise RolloutError(f"engine {lost.engine} failed: {lost.failure}")

    def _failure(self) -> str | None:
        return next(filter(None, (each.failure for each in self._fleet.progress(wait=False, validation=False))), None)


class SharedEngines(Engines):
    """On the trainer's GPUs."""

    def __init__(self, fleet: Fleet, handoff: Handoff, actor: Model, inference: Inference, audit: Audit | None) -> None:
        super().__init__(fleet, handoff, actor)
        self.audited = audit is not None
        self._engine = inference.engine
        self._audit = audit

    def contents(self) -> dict[int, Contents]:
        assert self._audit
        return {number: own for number, own in self._world.gather((self._engine.number, self._audit.contents())) if own}

    def own_memory(self) -> None:
        return None

    def _deliver(self, erases: bool) -> Delivery:
        audit = self._audit if erases else None
        if audit:
            self._handoff.offload(self._actor)  # the engine's weights wake only once the optimizer has left
            self._world.barrier()
            self._engine.wake_weights()
            audit.erase()
        delivery = Delivery(self._send())
        if delivery.error:
            self._handoff.offload(self._actor)
            self._engine.wake_cache()
        for number, names in self._world.gather((self._engine.number, audit.unwritten() if audit else [])):
            if names:
                delivery.unwritten.setdefault(number, []).extend(names)
        return delivery
