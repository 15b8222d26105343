"""Engines on GPUs of their own (rollout.gpus). The trainer asks, and their ranks look into them."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from rlmega.errors import RunError, SharedError
from rlmega.megatron.model import Model
from rlmega.rollout.fleet import Fleet
from rlmega.runs.metrics import peak_memory
from rlmega.trainer.handoff import Handoff, Inference
from rlmega.trainer.rollout_rank import Service
from rlmega.trainer.separate import Links
from rlmega.verify.audit import Contents, open_audited
from rlmega.verify.engines import Delivery, Engines
from rlmega.verify.report import log_ends


class SeparateEngines(Engines):
    def __init__(self, fleet: Fleet, handoff: Handoff, actor: Model, links: Links) -> None:
        super().__init__(fleet, handoff, actor)
        self._links = links

    def start(self) -> None:
        super().start()
        self.audited = all(self._links.call("is_audited").values())

    def contents(self) -> dict[int, Contents]:
        return {number: own for number, own in self._links.call("contents").items() if own}

    def own_memory(self) -> int:
        return max(self._links.call("memory").values())

    def _deliver(self, erases: bool) -> Delivery:
        self._links.call("expect", erases)
        self._handoff.version += 1  # as after an update
        delivery = Delivery(self._send())
        if delivery.error:  # the engines wait for the rest
            if self._links.channel:
                self._links.channel.end()
            self._links.finish()
        for number, (error, names) in self._links.call("delivered").items():
            delivery.error = delivery.error or error
            if names:
                delivery.unwritten[number] = names
        return delivery


def rollout_logs(links: Links) -> dict[str, str]:
    """The ends of those ranks' logs, unless one of them has gone."""
    with contextlib.suppress(SharedError):
        return {name: end for own in links.call("logs").values() for name, end in own.items()}
    return {}


class AuditedService(Service):
    """It takes a sync as in a run, but outlives one that is wrong."""

    OF_THE_ENGINE = (*Service.OF_THE_ENGINE, "expect", "delivered", "memory", "logs")

    def is_audited(self) -> bool:
        return self._audit is not None

    def expect(self, erases: bool) -> None:
        """Says whether the next sync goes onto erased weights."""
        self._erases = erases

    def delivered(self) -> tuple[str | None, list[str]]:
        """The latest sync's error, and the tensors that it did not write."""
        errors, names = zip(*self._team.gather((self._error, self._unwritten)), strict=True)
        return next(filter(None, errors), None), list(itertools.chain(*names))

    def contents(self) -> Contents:
        assert self._audit
        return self._audit.contents()

    def open(self, validation: bool) -> None:
        if self._world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        super().open(validation)

    def memory(self) -> int:
        return max(self._team.gather(peak_memory(self._world.device)))

    def logs(self) -> dict[str, str]:
        return log_ends(self._config.run_folder / "logs", self._team)

    def _open_inference(self, stack: contextlib.ExitStack) -> Inference:
        self._watchdog.can_save = True  # so a signal waits for the trainer, and the scratch folder goes
        inference, self._audit = open_audited(self._config, self._inputs, self._world, self._watchdog, stack)
        return inference

    def _take(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        audit = self._audit if self._erases else None
        if audit:
            audit.erase()
        self._error = None
        try:
            super()._take(tensors)
        except RunError as error:
            self._error = str(error)
            for _ in tensors:  # the trainer is still sending
                pass
        self._unwritten = audit.unwritten() if audit else []
