"""The GPUs change hands between the trainer and the engine, in stages, so that both never peak together."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config.budget import STAYS_BELOW
from rlmega.config.rl import RolloutConfig
from rlmega.data.prompts import Prompt
from rlmega.errors import SharedError
from rlmega.inference.adapters import Served
from rlmega.inference.engine import Engine
from rlmega.inference.sync import WeightSync
from rlmega.megatron.model import Model
from rlmega.rollout.scheduler import Scheduler
from rlmega.runs.metrics import Metrics

# The mean log-prob gap that rounding can explain. Wrong weights give whole nats.
_GAP_LIMIT = {torch.float32: 2e-3, torch.bfloat16: 0.15}
_GAP_LIMIT_FP8 = 0.5
_ENGINE_PHASES = ("gen", "testing", "offload", "update_weights", "wake", "sleep", "restart", "save_checkpoint")


@dataclass
class Inference:
    """An engine, its scheduler, and the way of the actor's weights to it."""

    engine: Engine
    scheduler: Scheduler
    sync: WeightSync
    probe: list[int]  # text on which the two must agree after the first sync
    adapters: Served


def probe_ids(prompts: Sequence[Prompt], length: int) -> list[int]:
    """Real text to compare the trainer and the engine on, without the tokens that stand for images."""
    text = (token for prompt in prompts[:length] for token in prompt.ids if token not in prompt.reserved)
    return list(itertools.islice(itertools.cycle(text), length))


def fits_unmoved(
    moved: Mapping[str, int], metrics: Mapping[str, float], used: int, total: int, engine: int = 0
) -> bool:
    """Whether every phase would leave room to spare if the `moved` bytes stayed, and `engine` bytes of the engine's.

    `used` is with the engine awake.
    """
    peaks = {name[7:-4]: gib * 2**30 for name, gib in metrics.items() if name.startswith("memory/")}
    everything = sum(moved.values())
    needs = [max(used, peaks.get("gen", 0)) + everything]  # the embedded engine's cache exists only while it generates
    for phase, peak in peaks.items():
        if phase not in _ENGINE_PHASES:
            updated = phase.removeprefix("update_") if phase.startswith("update_") else ""
            counted = moved.get(updated, 0) + moved.get("optimizer", 0) * (updated == "actor")
            needs.append(peak + everything - counted + engine)
    return max(needs) < STAYS_BELOW * total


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
        self._staged = staged
        self._may_stay = staged and config.offload == "auto"
        self._may_pause = bool(inference and inference.engine.can_pause and config.max_staleness)
        self._pauses = self._may_pause and not staged and config.offload == "auto"  # in place of sleeping
        self._paused = False
        self._engine_bytes = 0  # that its sleep frees
        self._gap_limit = _GAP_LIMIT_FP8 if config.quantization else _GAP_LIMIT[self._actor.dtype]
        self._checked = False
        self._guest: Model | None = None  # the model beside the actor that ran last
        self._moved: dict[str, int] = {}  # bytes that left the GPU, by what they were
        self._updates_at_start = self._actor.updates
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
        expected = None if self._checked else self._trainer_logprobs(probe)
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
        if self._may_stay and actor.updates > self._updates_at_start:
            self._may_stay = False
            self._staged = not self._has_room()
            self._pauses = self._may_pause and self._has_room(self._engine_bytes)
        if expected:
            self._check(expected, engine.logprobs(probe))
            self._checked = True

    def to_trainer(self) -> None:
        """Pauses the engine where the trainer fits beside it. Else it takes its requests back, and it sleeps."""
        if not self.generating or not self._inference:
            return
        engine = self._inference.engine
        with self._metrics.phase("sleep"):
            if self._pauses:
                engine.pause()
            else:
                self._inference.scheduler.drain()
                before = self._free_memory()
                engine.sleep()
                self._engine_bytes = max(self._engine_bytes, self._free_memory() - before)
        self._paused = self._pauses
        self.generating = False

    def make_room_for(self, model: Model) -> None:
        """The actor stays for a whole step, and the others take turns beside it."""
        self.to_trainer()
        if model is not self._guest:
            self._dismiss_guest()
        self._guest = None if model is self._actor else model

    def restart_engines(self) -> None:
        """Replaces the engines that have failed. They start as at first: with no weights, and to be checked."""
        assert self._inference
        with self._metrics.phase("restart"):
            self._inference.scheduler.drain()
            self._vacate()
            self._inference.engine.restart()
        self.generating = False
        self._checked = False

    def offload(self, model: Model) -> None:
        """Takes a model off the GPU until it is next used."""
        self._move(model.name, model.residency.offload)

    def _dismiss_guest(self) -> None:
        if self._guest and self._staged:
            with self._metrics.phase("offload"):
                self.offload(self._guest)
        self._guest = None

    def _vacate(self) -> None:
        """SGLang sizes its cache by the memory that is free when it starts."""
        for model in self._movable:
            model.residency.offload()
        self._release()

    def _move(self, name: str, offload: Callable[[], None]) -> None:
        if self._staged:
            before = torch.cuda.memory_allocated()  # 0 without a GPU
            offload()
            self._moved[name] = max(self._moved.get(name, 0), before - torch.cuda.memory_allocated())
            torch.cuda.empty_cache()  # or the next model would cut its activations out of these blocks

    def _free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._actor.mesh.device.type == "cuda" else 0

    def _has_room(self, engine: int = 0) -> bool:
        """Asked with the engine awake and the trainer away, after a step in which every model has run."""
        if self._actor.mesh.device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info()
        fits = fits_unmoved(self._moved, self._metrics.values, total - free, total, engine)
        return all(self._actor.mesh.world.gather(fits))

    def _release(self) -> None:
        """Returns what torch has cached to the driver, on every rank, since the engine is another process."""
        if self._actor.mesh.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.ipc_collect()
            if self._staged:  # cuBLAS's scratch may lie in a large block, which it would keep whole on the card
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self._actor.mesh.world.barrier()

    def _trainer_logprobs(self, ids: list[int]) -> list[float]:
        sample = Sample(0, ids[:1], ids[1:], reward=0.0)
        plan = plan_updates([sample.summary()], 1, 1, self._actor.source.family.flops(), share_prompts=False)
        return self._actor.forward(Batch([sample], plan, replica=0)).logprobs.tolist()

    def _check(self, expected: list[float], found: list[float] | None) -> None:
        gap = 0.0
        if found is not None:  # a server writes null for a log-prob that is not finite
            theirs = torch.tensor([torch.nan if value is None else value for value in found])
            gap = (torch.tensor(expected) - theirs).abs().mean().item()
        limit = self._gap_limit
        for rank, rank_gap in enumerate(self._actor.mesh.world.gather(gap)):
            if not rank_gap <= limit:
                raise SharedError(
                    f"After the first weight sync, the engine on rank {rank} disagrees with the trainer: their "
                    f"log-probs differ by {rank_gap:.3g} on average, and rounding explains at most {limit}. "
                    "Training on its samples would be wrong. Check rollout.sglang.args and the SGLang version."
                )
