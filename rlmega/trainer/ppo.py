"""The RL loop. Every rank runs this same function."""

from typing import TYPE_CHECKING

from rlmega.config import Config
from rlmega.launch import Placement
from rlmega.trainer.display import open_display
from rlmega.trainer.folder import run_folder
from rlmega.trainer.preflight import Inputs, preflight

if TYPE_CHECKING:
    from rlmega.trainer.job import Job


def train(config: Config, placement: Placement | None = None) -> None:
    placement = placement or Placement.from_environment()
    inputs = preflight(config, placement)
    log = run_folder(config) / "logs" / f"rank_{placement.rank}.log"
    with open_display(log, placement.rank, inputs.steps) as display:
        from rlmega.trainer.job import open_job  # Megatron is slow and loud to import, so it waits until here

        with open_job(config, inputs, placement, display) as job:
            _loop(config, inputs, job)


def _loop(config: Config, inputs: Inputs, job: "Job") -> None:
    sampler, learner, handoff, meter = job.sampler, job.learner, job.handoff, job.meter
    handoff.to_rollout()
    meter.take()  # start-up belongs to no step
    if inputs.val:
        sampler.validate(0)
        job.log(0)

    for step in range(1, inputs.steps + 1):
        start = meter.clock()
        shard = sampler.generate(step)  # the engine has the GPUs
        handoff.to_trainer()
        if shard.updates:  # else every token is masked
            learner.learn(shard, step)
        handoff.to_rollout()  # with the new weights
        seconds = meter.clock() - start
        throughput = meter.metrics["perf/total_num_tokens"] / seconds / job.models.actor.mesh.world.size
        meter.add({"timing_s/step": seconds, "perf/throughput": throughput})

        every = config.trainer.validate_every
        if inputs.val and (step == inputs.steps or (every and step % every == 0)):
            sampler.validate(step)
        job.log(step)
