"""Takes a run's checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlmega.config import Config
from rlmega.data.prompts import read_template
from rlmega.distributed.world import World
from rlmega.errors import RunError
from rlmega.megatron.host_optimizer import HostOptimizer
from rlmega.megatron.model import Model
from rlmega.models.checkpoint.manifest import step_folders
from rlmega.models.export import run_files
from rlmega.runs.display import Display
from rlmega.runs.metrics import Metrics
from rlmega.runs.resume import Start
from rlmega.runs.retention import SET_ASIDE, Retention, yardstick
from rlmega.runs.writer import ModelSnapshot, Writer


class Saver:
    """All ranks must call the same methods together."""

    def __init__(
        self,
        config: Config,
        start: Start,
        world: World,
        models: Sequence[Model],
        offload: Callable[[Model], None],
        metrics: Metrics,
        display: Display,
    ) -> None:
        """`models` are those that train."""
        self._config = config
        self._identity = start.identity
        self._earlier_mixes = [each._asdict() for each in start.earlier_mixes]
        self._folder = config.run_folder
        self._models = models
        self._offload = offload
        self._metrics = metrics
        self._display = display
        self._world = world
        self._writer = Writer(self._folder, self._world.teams(self._world.size), self._prune, self._on_saved)
        for model in models:
            if isinstance(model.optimizer, HostOptimizer):
                model.optimizer.wait_for_readers = self._writer.wait
        self._retention = None
        if self._world.rank == 0:
            self._retention = Retention(self._folder, config.trainer, start.step, str(yardstick(start.identity)))
        self.step = start.step  # of the latest save, which may still be on its way to the disk
        template = read_template(config.data.chat_template) if config.data.chat_template else None
        # Read now, since the model's folder need not last as long as the run.
        self._files = {
            model.name: run_files(
                model.source,
                model.dtype,
                critic=model.head == "values",
                lora=model.role.lora.rank > 0,
                template=template,
            )
            for model in models
        }

    def save(
        self,
        step: int,
        metrics: dict[str, float],
        state: Mapping[str, Any],
        position: Mapping[str, Any] | None,
        usual_nll: float | None,
    ) -> None:
        """Returns once the models are copied to the host. The engine must not hold the GPUs.

        `metrics` are the step's so far, for a resumed run to log if this one does not get to it. `state` is the loop's,
        `position` the run's in its data, and `usual_nll` what its health is judged against.
        """
        if self._config.trainer.save_every is None or step == self.step:
            return
        with self._metrics.phase("save_checkpoint"):
            self.wait()
            snapshots: dict[str, ModelSnapshot] = {}
            for model in self._models:
                merges = self._config.trainer.save_hf and model.name == "actor"
                family = model.source.family if merges else None
                snapshots[model.name] = ModelSnapshot(model.snapshot(), self._files[model.name], family)
                if len(self._models) > 1:  # they need not fit on a GPU together
                    self._offload(model)
            manifest = {
                "updates": {model.name: model.updates for model in self._models},
                "kl_coef": state.get("kl_coef"),  # format 1 has a place for this one
                "state": {name: value for name, value in state.items() if name != "kl_coef"},
                "position": position,
                "earlier_mixes": self._earlier_mixes,
                "usual_nll": usual_nll,
                "metrics": metrics,
                "run": self._identity,
            }
            self._writer.start(step, snapshots, manifest)
            self.step = step

    def note(self, step: int, metrics: Mapping[str, float]) -> None:
        """Takes a step's metrics, whose validation scores choose the best checkpoint."""
        if self._retention:
            self._retention.note(step, metrics)

    def vouch(self, step: int) -> None:
        """The weights after `step` have proved healthy, so the newest checkpoint up to it is never deleted."""
        if self._retention:
            self._retention.healthy = max(self._retention.healthy, step)

    def retreat(self) -> int:
        """For a ruined run: sets aside the checkpoints that nothing vouches for, and returns the step from which the
        same command resumes. 0 is the beginning."""
        self._writer.wait()
        if self._retention:
            for step in self._retention.retreat():
                self._display.say(f"moved    {self._folder / SET_ASIDE}/global_step_{step}: it did not prove healthy")
        self.step = self._world.gather(max(step_folders(self._folder), default=0))[0]
        return self.step

    def check(self) -> None:
        """Raises on every rank if a write has failed."""
        failure = next(filter(None, self._world.gather(self._writer.failure)), None)
        if failure:
            raise RunError(f"{failure} Earlier checkpoints are whole. Fix that, then run the same command again.")

    def wait(self) -> None:
        self._writer.wait()
        self.check()

    def drain(self) -> None:
        """For a rank that has failed: lets the write in progress finish, and needs no other rank's main thread."""
        self._writer.wait()

    def finish(self) -> None:
        """The last checkpoint's validation came after it was written, and may have made it the best."""
        self.wait()
        self._prune()

    def name_the_best(self) -> None:
        if self._retention and self._retention.best:
            self._display.say(f"best     {self._folder}/global_step_{self._retention.best}, by its validation")

    def _on_saved(self, checkpoint: Path) -> None:
        self._display.say(f"saved    {checkpoint}")
        self._prune()

    def _prune(self) -> None:
        if self._retention:
            self._retention.prune(self._display.say)
