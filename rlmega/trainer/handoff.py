"""The GPUs change hands between the trainer and the rollout engine, in stages, so that both never peak together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config.budget import STAYS_BELOW
from rlmega.data.prompts import Prompt
from rlmega.errors import RunError, SharedError
from rlmega.megatron.model import Engine
from rlmega.rollout.request import Rollout
from rlmega.runs.metrics import Metrics
from rlmega.trainer.learner import Models

# The mean log-prob gap that rounding can explain. Wrong weights give whole nats.
_GAP_LIMIT = {torch.float32: 2e-3, torch.bfloat16: 0.15}


def probe_ids(prompts: Sequence[Prompt], length: int) -> list[int]:
    """Real text to compare the trainer and the engine on, without the tokens that stand for images."""
    text = (token for prompt in prompts[:length] for token in prompt.ids if token not in prompt.reserved)
    return list(itertools.islice(itertools.cycle(text), length))


def fits_unmoved(moved: Mapping[str, int], metrics: Mapping[str, float], used: int, total: int) -> bool:
    """Whether every phase would leave room to spare if the `moved` bytes stayed. `used` is with the engine awake."""

    def peak(*phases: str) -> float:
        return max(metrics.get(f"memory/{phase}_gib", 0) for phase in phases) * 2**30

    everything = sum(moved.values())
    beside_actor = everything - moved.get("actor", 0) - moved.get("optimizer", 0)
    needs = (
        max(used, peak("gen")) + everything,  # the embedded engine's cache exists only while it generates
        peak("update_actor") + beside_actor,
        peak("update_critic") + everything - moved.get("critic", 0),
        peak("ref", "old_log_prob", "values", "reward_model") + everything,
    )
    return max(needs) < STAYS_BELOW * total


class Handoff:
    """`offload` is rollout.offload, or "never" on CPUs, where there is nowhere for memory to go."""

    def __init__(self, models: Models, rollout: Rollout, meter: Metrics, probe: list[int], offload: str) -> None:
        actor = models.actor
        self.actor = actor
        self._rollout = rollout
        self._meter = meter
        self._movable = [] if offload == "never" else [each for each in vars(models).values() if each]
        self._staged = offload != "never"
        self._may_stay = offload == "auto"
        self._probe = probe
        self._checked = False
        self._moved: dict[str, int] = {}  # bytes that left the GPU, by what they were
        self._updates_at_start = actor.updates
        self.generating = False  # whether the engine has the GPUs

    def start(self) -> None:
        """Waits for the engines, which have been starting while the models loaded."""
        if self._rollout.needs_weights:
            self._vacate()
        self._rollout.sleep()

    def to_rollout(self) -> None:
        """The critic and the reference have been parked already."""
        actor = self.actor
        rollout = self._rollout
        self.generating = True
        if not rollout.needs_weights:
            return
        expected = None if self._checked else self._trainer_logprobs(self._probe)
        with self._meter.phase("offload"):
            self._move("optimizer", actor.offload_optimizer)
            self._release()
        with self._meter.phase("update_weights"):
            rollout.wake_weights()
            rollout.load_weights(_complete(actor.hf_weights(), actor.source.policy_tensors()))
        with self._meter.phase("offload"):
            self.park(actor)
            self._release()
        with self._meter.phase("wake"):
            rollout.wake_cache()
        if self._may_stay and self.actor.updates > self._updates_at_start:
            self._may_stay = False
            self._staged = not self._has_room()
        if expected:
            self._check(expected, rollout.logprobs(self._probe))
            self._checked = True

    def recover(self) -> None:
        """Replaces the engines that have failed. They start as at first: with no weights, and to be checked."""
        with self._meter.phase("restart"):
            self._vacate()
            self._rollout.restart()
        self._checked = False
        self.to_rollout()

    def to_trainer(self) -> None:
        """Each model comes back when it is next used."""
        with self._meter.phase("sleep"):
            self._rollout.sleep()
        self.generating = False

    def park(self, engine: Engine) -> None:
        """Takes a model off the GPU until it is next used."""
        self._move(engine.kind, engine.offload)

    def _vacate(self) -> None:
        """SGLang sizes its cache by the memory that is free when it starts."""
        for engine in self._movable:
            engine.offload()
        self._release()

    def _move(self, name: str, offload: Callable[[], None]) -> None:
        if self._staged:
            before = torch.cuda.memory_allocated()  # 0 without a GPU
            offload()
            self._moved[name] = max(self._moved.get(name, 0), before - torch.cuda.memory_allocated())
            torch.cuda.empty_cache()  # or the next model would cut its activations out of these blocks

    def _has_room(self) -> bool:
        """Asked with the engine awake and the trainer away, after a step in which every model has run."""
        if self.actor.mesh.device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info()
        return fits_unmoved(self._moved, self._meter.metrics, total - free, total)

    def _release(self) -> None:
        """Returns what torch has cached to the driver, on every rank, since the engine is another process."""
        if self.actor.mesh.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.ipc_collect()
            if self._staged:  # cuBLAS's scratch may lie in a large block, which it would keep whole on the card
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self.actor.mesh.world.barrier()

    def _trainer_logprobs(self, ids: list[int]) -> list[float]:
        sample = Sample(0, ids[:1], ids[1:], reward=0.0)
        plan = plan_updates([sample.summary()], 1, 1, self.actor.source.family.flops(), share_prompts=False)
        return self.actor.forward(Batch([sample], plan, replica=0))[0].tolist()

    def _check(self, expected: list[float], found: list[float] | None) -> None:
        gap = 0.0
        if found is not None:  # a server writes null for a log-prob that is not finite
            theirs = torch.tensor([torch.nan if value is None else value for value in found])
            gap = (torch.tensor(expected) - theirs).abs().mean().item()
        limit = _GAP_LIMIT[self.actor.chunks[0].config.params_dtype]
        for rank, rank_gap in enumerate(self.actor.mesh.world.gather(gap)):
            if not rank_gap <= limit:
                raise SharedError(
                    f"After the first weight sync, the engine on rank {rank} disagrees with the trainer: their "
                    f"log-probs differ by {rank_gap:.3g} on average, and rounding explains at most {limit}. "
                    "Training on its samples would be wrong. Check rollout.sglang.args and the SGLang version."
                )


def _complete(tensors: Iterable[tuple[str, Tensor]], expected: set[str]) -> Iterator[tuple[str, Tensor]]:
    """SGLang reports success for a name that it does not know, and generates from whatever was never sent."""
    missing = set(expected)
    for name, tensor in tensors:
        if name not in missing:
            raise RunError(f"The weight sync sent {name}, which the model's checkpoint lacks or which was sent before.")
        missing.remove(name)
        yield name, tensor
    if missing:
        raise RunError(
            f"The weight sync left out {len(missing)} tensor(s) of the model: {', '.join(sorted(missing)[:5])}."
        )
