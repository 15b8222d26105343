"""From a step's samples to each replica's batch."""

from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from rlmega.batch.balance import Update, plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample, Summary
from rlmega.config import Config
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Model
from rlmega.trainer.lockstep import Lockstep


def plan_for(
    model: Model, summaries: Sequence[Summary], updates: int, busy: Container[int] | None = None
) -> list[Update]:
    """Balanced by that model's FLOPs."""
    flops = model.source.family.flops()
    return plan_updates(summaries, updates, model.mesh.replicas, flops, model.role.share_prompts, busy)


def all_to_all(samples: Iterable[Sample], plan: Sequence[Update], mesh: Mesh) -> list[Sample]:
    """Takes this rank's samples to the replicas that run them, and returns this replica's."""
    home = {group: replica for update in plan for replica, groups in enumerate(update.groups) for group in groups}
    parcels: list[list[Sample]] = [[] for _ in range(mesh.replicas)]
    for sample in samples:
        if sample.group in home:
            parcels[home[sample.group]].append(sample)
    received = mesh.world.all_to_all([parcels[replica] for replica in mesh.replica_of_rank])
    return [sample for parcel in received for sample in parcel]


def new_batch(samples: Iterable[Sample], plan: Sequence[Update], mesh: Mesh, lockstep: Lockstep) -> Batch:
    """With the columns that the samples themselves give."""
    batch = Batch(samples, plan, mesh.replica, lockstep)
    batch.name = f"batch {next(lockstep.batch_numbers)}"
    drawn = [value for sample in batch.sequences for value in sample.loss_logprobs()]
    batch.columns["rollout_logprobs"] = torch.tensor(drawn, dtype=torch.float32, device=mesh.device)
    batch.columns["rewards"] = _rewards(batch)
    return batch


def add_staleness(batch: Batch, step: int, config: Config) -> None:
    """Also `old_logprobs`, where the ratio is to be against the engine's."""
    staleness = [each for sample in batch.sequences for each in sample.staleness(step)]
    batch.columns["staleness"] = torch.tensor(staleness, dtype=torch.float32, device=batch.device)
    if config.old_logprobs == "rollout":
        batch.columns["old_logprobs"] = batch["rollout_logprobs"]


def _rewards(batch: Batch) -> Tensor:
    """Each turn's on its last token, and the rest of an episode's score at its end."""
    if all(sample.turn_rewards is None for sample in batch.sequences):
        return batch.at_ends(batch.scores)
    by_turn = batch.scores.new_tensor([value for sample in batch.sequences for value in sample.loss_rewards()])
    return by_turn + batch.at_ends(batch.scores - batch.per_sample(by_turn))
