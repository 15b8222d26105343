"""The GPUs change hands between the trainer and the engine, in stages, so that both never peak together."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from rlmega.config.rl import RolloutConfig
from rlmega.inference.adapters import Served
from rlmega.inference.engine import Engine
from rlmega.inference.sync import WeightSync
from rlmega.megatron.model import Model
from rlmega.rollout.scheduler import Scheduler
from rlmega.runs.metrics import Metrics
from rlmega.trainer.agreement import check_agreement, trainer_logprobs
from rlmega.trainer.staying import Staying, card_memory


@dataclass
class Inference:
    """An engine, its scheduler, and the way of the actor's weights to it."""

    engine: Engine
    scheduler: Scheduler
    sync: WeightSync
    probe: list[int]  # text on which the two must agree after the first sync
    adapters: Served


class Handoff:
    """Who holds the card. Each model comes back by itself when it is next used.

    `staged` is false on CPUs, where there is nowhere for memory to go.
    """

    def __init__(
        self,
        models: Mapping[str, Model],
        inference: Inference | None,
        metrics: Metrics,
        config: RolloutConfig,
        staged: bool,
    ) -> None:
        self.generating = False  # whether the engine has the GPUs
        self.version = 0  # of the actor's weights
        self._actor = models["actor"]
        self._inference = inference
        self._metrics = metrics
        self._movable = list(models.values()) if staged else []
        self._config = config
        self._staying = Staying(config, self._actor.mesh.world, staged, bool(inference and inference.engine.can_pause))
        self._paused = False
        self._checked = False
        self._woke_at: float | None = None  # while the engine runs
        self._ran_for = 0.0  # seconds, before that
        self._guest: Model | None = None  # the model beside the actor that ran last
        self._updates_at_sync = self._actor.updates
        if inference:
            self._actor.match_engine(inference.adapters.projections)

    def start(self) -> None:
        """Waits for the engines, which have been starting while the models loaded."""
        if self._inference:
            self._vacate()
            self._inference.engine.sleep()

    def to_engine(self) -> None:
        """Sends the actor's weights to the engine, and gives it the GPUs."""
        if self.generating or not self._inference:
            return
        actor = self._actor
        engine = self._inference.engine
        probe = self._inference.probe
        self._dismiss_guest()
        self.generating = True
        if self._staying.leaves_after(self._metrics.values):
            self._offload_guests()
        expected = None if self._checked else trainer_logprobs(actor, probe)
        with self._metrics.phase("offload"):
            self._move("optimizer", actor.residency.offload_optimizer)
            self._release()
        with self._metrics.phase("update_weights"):
            if not self._paused:
                engine.wake_weights()
            self._inference.sync.send(
                actor.engine_weights(), actor.source.policy_tensors() | self._inference.adapters.tensors
            )
            engine.set_version(self.version)
        with self._metrics.phase("offload"):
            self.offload(actor)
            self._release()
        with self._metrics.phase("wake"):
            if self._paused:
                engine.resume()
            else:
                engine.wake_cache()
        self._paused = False
        self._woke_at = time.perf_counter()
        if actor.updates > self._updates_at_sync:  # else the metrics hold no update's peak, as after a validation
            self._staying.measure(self._metrics.values)
        self._updates_at_sync = actor.updates
        if expected:
            check_agreement(actor, self._config, expected, [(engine.number, engine.logprobs(probe))])
            self._checked = True

    def expect(self, tokens: int) -> None:
        """Takes the size of the step's fullest micro-batch, before the trainer has the GPUs."""
        if self._staying.leaves_for(tokens):
            self._offload_guests()

    def to_trainer(self) -> None:
        """Pauses the engine where the trainer fits beside it. Else it takes its requests back, and it sleeps."""
        if not self.generating or not self._inference:
            return
        engine = self._inference.engine
        staying = self._staying
        with self._metrics.phase("sleep"):
            if staying.pauses:
                engine.pause()
            else:
                self._inference.scheduler.drain()
                before, _ = card_memory(self._actor.mesh.device)
                engine.sleep()
                staying.engine_bytes = max(staying.engine_bytes, before - card_memory(self._actor.mesh.device)[0])
        self._paused = staying.pauses
        self._note_stop()

    def engine_clock(self) -> float:
        """Seconds, on a clock that stands still while the engine cannot run."""
        return self._ran_for + (time.perf_counter() - self._woke_at if self._woke_at else 0.0)

    def make_room_for(self, model: Model) -> None:
        """The actor stays for a whole step, and the others take turns beside it."""
        self.to_trainer()
        if model is not self._guest:
            self._dismiss_guest()
        self._guest = None if model is self._actor else model

    def restart_engines(self) -> None:
        """Waits for those that replace lost ones. They start as at first: with no weights, and to be checked."""
        assert self._inference
        with self._metrics.phase("restart"):
            self._inference.scheduler.drain()
            self._vacate()
            self._inference.engine.restart()
        self._note_stop()
        self._checked = False

    def offload(self, model: Model) -> None:
        """Takes a model off the GPU until it is next used."""
        self._move(model.name, model.residency.offload)

    def _note_stop(self) -> None:
        self.generating = False
        self._ran_for = self.engine_clock()
        self._woke_at = None

    def _dismiss_guest(self) -> None:
        if self._guest and self._staying.offloads:
            with self._metrics.phase("offload"):
                self.offload(self._guest)
        self._guest = None

    def _offload_guests(self) -> None:
        with self._metrics.phase("offload"):
            for model in self._movable:
                if model is not self._actor:
                    self.offload(model)

    def _vacate(self) -> None:
        """SGLang sizes its cache by the memory that is free when it starts."""
        for model in self._movable:
            model.residency.offload()
        self._release()

    def _move(self, name: str, offload: Callable[[], None]) -> None:
        if self._staying.offloads:
            before = torch.cuda.memory_allocated()  # 0 without a GPU
            offload()
            moved = self._staying.moved
            moved[name] = max(moved.get(name, 0), before - torch.cuda.memory_allocated())
            torch.cuda.empty_cache()  # or the next model would cut its activations out of these blocks

    def _release(self) -> None:
        """Returns what torch has cached to the driver, on every rank, since the engine is another process."""
        if self._actor.mesh.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.ipc_collect()
            if (
                self._staying.offloads
            ):  # cuBLAS's scratch may lie in a large block, which it would keep whole on the card
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self._actor.mesh.world.barrier()
