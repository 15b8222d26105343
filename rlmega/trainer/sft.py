"""The loop of supervised fine-tuning. Every rank runs this same function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.config import Config
from rlmega.data.prompts import PromptStream
from rlmega.data.transcripts import Example
from rlmega.distributed.launch import Placement
from rlmega.trainer.run import due, run
from rlmega.trainer.sft_preflight import SFTInputs, preflight

if TYPE_CHECKING:
    from rlmega.megatron.model import Engine
    from rlmega.trainer.job import Job


def train(config: Config, placement: Placement | None = None) -> None:
    placement = placement or Placement.from_environment()
    run(config, preflight(config, placement), placement, _loop)


def _loop(config: Config, inputs: SFTInputs, job: "Job") -> None:
    actor = job.models.actor
    meter = job.meter
    stream = PromptStream(inputs.examples, config.data, config.trainer.seed)

    def finish(step: int) -> None:
        if inputs.val_examples and due(step, inputs.steps, config.trainer.validate_every):
            with meter.phase("testing"):
                meter.add({"val/loss": _mean_loss(actor, inputs.val_examples, config.data.prompts_per_step)})
        job.log(step)

    if job.begin():  # the step that the run starts from has yet to be validated and logged
        finish(job.start.step)

    for step in job.stops.steps():
        start = meter.clock()
        examples = stream.batch(step)
        shard = _shard(actor, examples)
        job.learner.imitate(shard, step)
        tokens = sum(len(passage.ids) for example in examples for passage in example)
        meter.add({"perf/total_num_tokens": tokens, "train/loss_tokens": shard.plan[0].loss_tokens})
        job.stops.updated(step)
        job.timed(start)
        finish(step)


def _shard(actor: "Engine", examples: Sequence[Example]) -> Batch:
    """Every rank has all the data, so no tokens travel."""
    passages = [passage for example in examples for passage in example]
    samples = [passage.sample(group) for group, passage in enumerate(passages)]
    summaries = [sample.summary() for sample in samples]
    mesh = actor.mesh
    shard = Batch(samples, plan_updates(summaries, 1, mesh.replicas, actor.source.family.flops(), False), mesh.replica)
    with mesh.world.together("loading images"):
        for sample in shard.samples:  # only this replica's
            sample.images = passages[sample.group].images()
    return shard


def _mean_loss(actor: "Engine", examples: Sequence[Example], size: int) -> float:
    """Over all tokens that carry loss. `size` rows run at a time, so this needs no more memory than a step."""
    total = 0.0
    tokens = 0
    for start in range(0, len(examples), size):
        shard = _shard(actor, examples[start : start + size])
        total -= float(actor.mesh.total(actor.forward(shard)[0].double().sum()))
        tokens += shard.plan[0].loss_tokens
    return total / tokens
