"""A model's passes over samples that every rank holds."""

from collections.abc import Sequence

from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.megatron.model import Model
from rlmega.trainer.batches import new_batch, plan_for
from rlmega.trainer.lockstep import Lockstep


def batch_of(model: Model, samples: Sequence[Sample]) -> Batch:
    """This replica's part, as a single update."""
    plan = plan_for(model, [sample.summary() for sample in samples], updates=1)
    return new_batch(samples, plan, model.mesh, Lockstep(model.mesh))


def places(batch: Batch, samples: Sequence[Sample]) -> list[int]:
    """Of the batch's samples, among all."""
    place = {id(sample): index for index, sample in enumerate(samples)}
    return [place[id(sample)] for sample in batch.samples]


def by_sample(model: Model, batch: Batch, samples: Sequence[Sample], column: Tensor) -> list[Tensor]:
    """Each sample's part of the replicas' columns, on the host of every rank."""
    parts = column.cpu().split(batch.lengths.tolist()) if batch.samples else ()
    own = {index: part.clone() for index, part in zip(places(batch, samples), parts, strict=True)}
    found = {index: part for of_rank in model.mesh.world.gather(own) for index, part in of_rank.items()}
    return [found[index] for index in range(len(samples))]


def forward(model: Model, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
    """Each sample's log-probs or values, under any sampling sets and routes that it has."""
    batch = batch_of(model, samples)
    return by_sample(model, batch, samples, model.forward(batch, temperature, as_drawn=True).main)
