"""What the RL and SFT loops have around them: the folder, the display, the watch and the job."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from rlmega.config import Config
from rlmega.distributed.launch import Placement
from rlmega.distributed.watchdog import Watchdog
from rlmega.plan.launch import gpu_memory, launch_warnings, settle_budgets
from rlmega.plan.scenario import Cluster, Scenario, Work
from rlmega.runs.display import open_display
from rlmega.runs.folder import claim_folder, run_folder
from rlmega.runs.resume import find_start
from rlmega.support.scratch import sweep
from rlmega.trainer.preflight import Inputs

if TYPE_CHECKING:
    from rlmega.trainer.job import Job

_Inputs = TypeVar("_Inputs", bound=Inputs)


def run(config: Config, inputs: _Inputs, placement: Placement, loop: Callable[[Config, _Inputs, "Job"], None]) -> None:
    logs = run_folder(config) / "logs"
    config = copy.deepcopy(config)  # its budgets will be settled in place
    sweep()
    with claim_folder(config, placement):
        start = find_start(config, inputs)
        with (
            Watchdog(logs, placement) as watch,
            open_display(logs, placement.rank, inputs.steps, start.step, watch.request) as display,
        ):
            watch.say = display.say
            if start.step > inputs.steps or (start.step == inputs.steps and start.logged):
                for change in start.changes:
                    display.say(f"changed  {change}")
                return display.say(f"This run has finished: see {start.checkpoint}. To go on, raise trainer.steps.")
            scenario = _scenario(config, inputs, placement)
            for warning in (*inputs.warnings, *launch_warnings(scenario)):
                display.say(warning)
            from rlmega.trainer.job import open_job  # Megatron is slow and loud to import, so it waits until here

            with open_job(config, inputs, start, placement, display, watch) as job:
                for choice in settle_budgets(scenario, job.models.actor.mesh.world.gather):
                    display.say(choice)
                loop(config, inputs, job)


def _scenario(config: Config, inputs: Inputs, placement: Placement) -> Scenario:
    cluster = Cluster(placement.ranks, placement.local_ranks, gpu_memory(placement.local_rank))
    work = inputs.replayed if config.replays else Work.of(config, inputs.trainer, inputs.policy.hf.vocab_size)
    critic = inputs.critic.family if inputs.critic else None
    reward = inputs.reward_model.source.family if inputs.reward_model else None
    backend = inputs.backend if inputs.trainer == "ppo" else None
    return Scenario(config, cluster, work, backend, inputs.policy.family, critic, reward)


def due(step: int, last: int, every: int | None) -> bool:
    return step in (0, last) or bool(every and step % every == 0)
