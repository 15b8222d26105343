"""The RL loop. Every rank runs this same function."""

from typing import TYPE_CHECKING

from rlmega.config import Config
from rlmega.distributed.launch import Placement
from rlmega.trainer.preflight import Inputs, preflight
from rlmega.trainer.run import due, run

if TYPE_CHECKING:
    from rlmega.trainer.job import Job


def train(config: Config, placement: Placement | None = None) -> None:
    placement = placement or Placement.from_environment()
    run(config, preflight(config, placement), placement, _loop)


def _loop(config: Config, inputs: Inputs, job: "Job") -> None:
    sampler = job.sampler
    learner = job.learner
    handoff = job.handoff
    meter = job.meter
    assert sampler and handoff

    def finish(step: int) -> None:
        if inputs.val and due(step, inputs.steps, config.trainer.validate_every):
            sampler.validate(step)
        job.log(step)

    handoff.to_rollout()
    if job.begin():  # the step that the run starts from has yet to be validated and logged
        finish(job.start.step)

    for step in job.stops.steps():
        start = meter.clock()
        shard = sampler.generate(step)  # the engine has the GPUs
        handoff.to_trainer()
        job.stops.safe_point()
        if shard.updates:  # else every token is masked
            learner.learn(shard, step)
        job.stops.updated(step)  # a checkpoint is written in the background
        handoff.to_rollout()  # with the new weights
        job.timed(start)
        finish(step)
