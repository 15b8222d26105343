"""Takes a run's checkpoints."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rlmega.config import Config
from rlmega.data.prompts import read_template
from rlmega.errors import RunError
from rlmega.megatron.model import Engine
from rlmega.models.checkpoint.manifest import step_folders
from rlmega.models.export import run_files
from rlmega.runs.display import Display
from rlmega.runs.folder import run_folder
from rlmega.runs.metrics import Metrics
from rlmega.runs.resume import Start
from rlmega.runs.retention import SET_ASIDE, Retention
from rlmega.runs.writer import ModelSnapshot, Writer
from rlmega.trainer.learner import Learner, Models


class Saver:
    """All ranks must call the same methods together."""

    def __init__(
        self,
        config: Config,
        start: Start,
        models: Models,
        learner: Learner,
        park: Callable[[Engine], None],
        meter: Metrics,
        display: Display,
    ) -> None:
        self._config = config
        self._identity = start.identity
        self._folder = run_folder(config)
        self._learner = learner
        self._park = park
        self._meter = meter
        self._display = display
        self._engines = [engine for engine in (models.actor, models.critic) if engine]
        self._world = world = models.actor.mesh.world
        self._writer = Writer(self._folder, world.teams(world.size), self._prune, self._on_saved)
        self._retention = None
        if world.rank == 0:
            self._retention = Retention(self._folder, config.trainer, start.step, start.identity["validation"])
        self.step = start.step  # of the latest save, which may still be on its way to the disk
        template = read_template(config.data.chat_template) if config.data.chat_template else None
        # Read now, since the model's folder need not last as long as the run.
        self._files = {
            engine.kind: run_files(
                engine.source,
                engine.dtype,
                critic=engine.kind == "critic",
                lora=engine.role.lora.rank > 0,
                template=template,
            )
            for engine in self._engines
        }

    def save(self, step: int, metrics: dict[str, float]) -> None:
        """Returns once the state is copied to the host. The rollout engine must not hold the GPUs.

        `metrics` are the step's so far, for a resumed run to log if this one does not get to it.
        """
        if self._config.trainer.save_every is None or step == self.step:
            return
        with self._meter.phase("save_checkpoint"):
            self.wait()
            models: dict[str, ModelSnapshot] = {}
            for engine in self._engines:
                merge = self._config.trainer.save_hf and engine.kind == "actor"
                family = engine.source.family if merge else None
                models[engine.kind] = ModelSnapshot(engine.snapshot(), self._files[engine.kind], family)
                if len(self._engines) > 1:  # the two need not fit on a GPU together
                    self._park(engine)
            updates = {engine.kind: engine.updates for engine in self._engines}
            state = {"updates": updates, "kl_coef": self._learner.kl_coef, "metrics": metrics, "run": self._identity}
            self._writer.start(step, models, state)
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

    def _on_saved(self, checkpoint: Path) -> None:
        self._display.say(f"saved    {checkpoint}")
        self._prune()

    def _prune(self) -> None:
        if self._retention:
            self._retention.prune(self._display.say)
