"""The RL loop. Every rank runs this same function."""

from typing import TYPE_CHECKING

from rlmega.config import Config
from rlmega.launch import Placement
from rlmega.trainer.display import open_display
from rlmega.trainer.folder import claim_folder, run_folder
from rlmega.trainer.preflight import Inputs, preflight
from rlmega.trainer.resume import find_start
from rlmega.trainer.watch import Watch

if TYPE_CHECKING:
    from rlmega.trainer.job import Job


def train(config: Config, placement: Placement | None = None) -> None:
    placement = placement or Placement.from_environment()
    inputs, logs = preflight(config, placement), run_folder(config) / "logs"
    with claim_folder(config, placement):
        start = find_start(config, inputs)
        with Watch(logs, placement) as watch, open_display(logs, placement.rank, inputs.steps, start.step) as display:
            if start.step > inputs.steps or (start.step == inputs.steps and start.logged):
                return display.say(f"This run has finished: see {start.checkpoint}. To go on, raise trainer.steps.")
            from rlmega.trainer.job import open_job  # Megatron is slow and loud to import, so it waits until here

            with open_job(config, inputs, start, placement, display, watch) as job:
                _loop(config, inputs, job)


def _loop(config: Config, inputs: Inputs, job: "Job") -> None:
    sampler, learner, handoff, meter = job.sampler, job.learner, job.handoff, job.meter

    def due(step: int, every: int | None) -> bool:
        return step in (0, inputs.steps) or bool(every and step % every == 0)

    def finish(step: int) -> None:
        if inputs.val and due(step, config.trainer.validate_every):
            sampler.validate(step)
        job.log(step)

    handoff.to_rollout()
    if job.begin():  # the step that the run starts from has yet to be validated and logged
        finish(job.trained)

    for step in job.steps(inputs.steps):
        start = meter.clock()
        shard = sampler.generate(step)  # the engine has the GPUs
        handoff.to_trainer()
        job.safe_point()
        if shard.updates:  # else every token is masked
            learner.learn(shard, step)
        job.updated(step, save=due(step, config.trainer.save_every))  # the write goes on in the background
        handoff.to_rollout()  # with the new weights
        seconds = meter.clock() - start
        throughput = meter.metrics["perf/total_num_tokens"] / seconds / job.models.actor.mesh.world.size
        meter.add({"timing_s/step": seconds, "perf/throughput": throughput})
        finish(step)
