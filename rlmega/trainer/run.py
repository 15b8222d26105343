"""What the RL and SFT loops have around them: the folder, the display, the watch and the job."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from rlmega.config import Config
from rlmega.launch import Placement
from rlmega.trainer.display import open_display
from rlmega.trainer.folder import claim_folder, run_folder
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.resume import find_start
from rlmega.trainer.watch import Watch

if TYPE_CHECKING:
    from rlmega.trainer.job import Job

_Inputs = TypeVar("_Inputs", bound=Inputs)


def run(config: Config, inputs: _Inputs, placement: Placement, loop: Callable[[Config, _Inputs, "Job"], None]) -> None:
    logs = run_folder(config) / "logs"
    with claim_folder(config, placement):
        start = find_start(config, inputs)
        with Watch(logs, placement) as watch, open_display(logs, placement.rank, inputs.steps, start.step) as display:
            if start.step > inputs.steps or (start.step == inputs.steps and start.logged):
                return display.say(f"This run has finished: see {start.checkpoint}. To go on, raise trainer.steps.")
            from rlmega.trainer.job import open_job  # Megatron is slow and loud to import, so it waits until here

            with open_job(config, inputs, start, placement, display, watch) as job:
                loop(config, inputs, job)


def due(step: int, last: int, every: int | None) -> bool:
    return step in (0, last) or bool(every and step % every == 0)
