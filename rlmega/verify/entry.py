"""The way into the checks, on every rank. Nothing here imports Megatron until the inputs have passed."""

import copy
from pathlib import Path

from rlmega.config import Config
from rlmega.distributed.launch import Placement
from rlmega.distributed.watchdog import RankFailure
from rlmega.errors import SharedError
from rlmega.plan.launch import launch_warnings
from rlmega.runs.display import open_display
from rlmega.support.scratch import Scratch, sweep
from rlmega.trainer.arrival import arrive
from rlmega.trainer.entry import scenario_of
from rlmega.trainer.needs import for_loop
from rlmega.verify.request import Request

_QUOTED = 30  # lines of a log


def verify(request: Request) -> None:
    """Raises SharedError on every training rank if a check has failed."""
    sweep()
    with Scratch("verify") as folder:
        placement = Placement.from_environment()
        try:
            failed = _failed_checks(request, _in_scratch(request.config, folder))
        except RankFailure as error:  # the log is about to go
            log = folder / f"logs/rank_{placement.rank}.log"
            end = log.read_text(errors="replace").splitlines()[-_QUOTED:]
            raise RankFailure("\n  ".join([f"{error} Its log ends:", *end])) from None
    if failed:
        raise SharedError(f"{len(failed)} check(s) FAILED: {', '.join(failed)}. {request.report} has the details.")


def _failed_checks(request: Request, config: Config) -> list[str]:
    with arrive(config) as arrival:
        placement = arrival.meeting.placement
        with open_display(config.run_folder / "logs", placement.rank, 1, 0, arrival.watchdog.request) as display:
            arrival.watchdog.say = display.say
            if placement.rank >= placement.ranks - config.rollout_ranks:
                from rlmega.trainer.rollout_rank import serve_rollouts
                from rlmega.verify.separate import AuditedService

                if code := serve_rollouts(config, arrival, AuditedService):
                    raise SystemExit(code)
                return []
            scenario = scenario_of(config, arrival.inputs, placement)
            for warning in (*arrival.inputs.warnings, *arrival.inputs.data_warnings, *launch_warnings(scenario)):
                display.say(warning)
            from rlmega.verify.job import Verification

            return Verification(request, scenario, arrival, display).failed_checks()


def _in_scratch(job: Config, folder: Path) -> Config:
    """With that folder as the run's. The GPUs change hands in full, as they do in a run's first step."""
    config = copy.deepcopy(job)
    config.trainer.output_dir = str(folder)
    config.trainer.save_every = None
    config.trainer.branch_from = None
    config.rollout.offload = "always"
    others = {"critic": config.has_critic, "reference": config.has_reference, "teacher": config.has_teacher}
    return for_loop(config, ["actor", *(name for name, needed in others.items() if needed)], config.loop.data)
