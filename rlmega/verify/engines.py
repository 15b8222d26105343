"""Drives the job's engines. Each one gets the prompts that it is given, where a stream would deal them out."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from rlmega.batch.sample import Sample
from rlmega.data.prompts import Prompt
from rlmega.errors import RolloutError, RunError, SharedError
from rlmega.inference.engine import Sampling
from rlmega.megatron.model import Model
from rlmega.rollout.request import RolloutRequest
from rlmega.trainer.handoff import Handoff, Inference
from rlmega.verify.audit import Audit


class Engines:
    """All ranks must call the same methods together, and all get the same answers."""

    def __init__(self, inference: Inference, handoff: Handoff, actor: Model, audit: Audit | None) -> None:
        self.audit = audit
        self.objection: str | None = None  # of the handoff's own check, which would stop a run at its start
        self._engine = inference.engine
        self._scheduler = inference.scheduler
        self._handoff = handoff
        self._actor = actor
        self._world = actor.mesh.world
        self._numbers = itertools.count()
        self.index = self._engine.index
        self.capacity = self._engine.capacity
        self.count = sum(index is not None for index in self._world.gather(self.index))

    def sync(self) -> str | None:
        """Gives them the actor's weights and the GPUs. Returns the sync's error, after which they are awake too."""
        self._handoff.to_trainer()
        try:
            self._handoff.to_engine()
        except SharedError as error:
            self.objection = self.objection or str(error)
        except RunError as error:
            self._handoff.offload(self._actor)
            self._engine.wake_cache()
            return str(error)
        return self._failure()

    def sync_afresh(self) -> tuple[str | None, dict[int, list[str]]]:
        """Onto erased weights. Also returns, for each engine that has any, the tensors that were not written."""
        self._handoff.to_trainer()
        if self._failure():
            self._handoff.restart_engines()
        if not self.audit:
            return self.sync(), {}
        self._handoff.offload(self._actor)  # the engine's weights wake only once the optimizer has left
        self._world.barrier()
        self._engine.wake_weights()
        self.audit.erase()
        error = self.sync()
        unwritten = self.of_each(self.audit.unwritten())
        return error or self._failure(), unwritten

    def of_each(self, names: list[str]) -> dict[int, list[str]]:
        """From the names that each rank has found in its engine."""
        return {index: found for index, found in self._world.gather((self.index or 0, names)) if found}

    def generate(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling) -> dict[int, list[Sample]]:
        """Each engine's samples, in groups that are numbered over all engines. Raises RolloutError."""
        drawn: list[Sample] = []
        failure = None
        if self.index is not None:
            numbered = {next(self._numbers): prompt for prompt in prompts}
            first = self.index * 2**20  # sets this engine's random numbers apart
            requests = {n: RolloutRequest(prompt, samples, sampling, 1, first + n) for n, prompt in numbered.items()}
            failure = self._run(requests)
            drawn = [sample for result in self._scheduler.take(requests).values() for sample in result.samples]
        failure = failure or next((sample.error for sample in drawn if sample.error), None)
        outcomes = self._world.gather((self.index, drawn, failure))
        for index, _, failure in outcomes:
            if failure:
                raise RolloutError(f"engine {index} failed: {failure}")
        return {index: [replace(each, reward=0.0) for each in own] for index, own, _ in outcomes if index is not None}

    def _run(self, requests: dict[int, RolloutRequest]) -> str | None:
        """Until all have finished, or the engine has failed."""
        self._scheduler.submit(requests)
        self._scheduler.open(validation=False)
        waiting = set(requests)
        failure = None
        while waiting and not failure:
            progress = self._scheduler.progress(wait=True, validation=False)
            waiting -= progress.finished.keys()
            failure = progress.failure
        self._scheduler.shut()
        return failure

    def _failure(self) -> str | None:
        return next(filter(None, self._world.gather(self._engine.failure)), None)
