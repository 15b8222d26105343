"""When a run saves, what it saves, and which checkpoints it keeps."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from rlmega.checkpoint.hf_files import small_files
from rlmega.checkpoint.writer import ModelSnapshot, Writer, remove
from rlmega.config import Config
from rlmega.data.prompts import read_template
from rlmega.engine.engine import Engine
from rlmega.errors import RunError
from rlmega.models.manifest import step_folders
from rlmega.trainer.display import Display
from rlmega.trainer.folder import read_metrics, run_folder
from rlmega.trainer.learner import Learner, Models
from rlmega.trainer.meter import Meter
from rlmega.trainer.resume import Start


class Saver:
    """All ranks must call the same methods together."""

    def __init__(
        self,
        config: Config,
        start: Start,
        models: Models,
        learner: Learner,
        park: Callable[[Engine], None],
        meter: Meter,
        display: Display,
    ) -> None:
        self._config, self._identity, self._folder = config, start.identity, run_folder(config)
        self._learner, self._park, self._meter, self._display = learner, park, meter, display
        self._engines = [engine for engine in (models.actor, models.critic) if engine]
        self._world = world = models.actor.mesh.world
        self._writer = Writer(self._folder, world.teams(world.size), self._on_saved)
        self.step = start.step  # of the latest save, which may still be on its way to the disk
        # Read now, since the model's folder need not last as long as the run.
        self._files = {
            engine.kind: small_files(engine.source, engine.dtype, engine.kind == "critic") for engine in self._engines
        }
        if template := config.data.chat_template:
            self._files["actor"]["chat_template.jinja"] = read_template(template).encode()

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

    def check(self) -> None:
        """Raises on every rank if a write has failed."""
        if failure := next(filter(None, self._world.gather(self._writer.failure)), None):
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
        if self._world.rank == 0:
            self._prune()

    def _on_saved(self, checkpoint: Path) -> None:
        self._display.say(f"saved    {checkpoint}")
        self._prune()

    def _prune(self) -> None:
        settings, checkpoints = self._config.trainer, step_folders(self._folder)
        keep = list(checkpoints)[-settings.keep_checkpoints :]
        scores = {}
        for step, row in read_metrics(self._folder).items():
            rewards = [value for name, value in row.items() if name.startswith("val-core/") and value is not None]
            rewards += [] if row.get("val/loss") is None else [-row["val/loss"]]
            if step in checkpoints and rewards:
                scores[step] = fmean(rewards)
        if settings.keep_best and scores:
            keep.append(max(scores, key=lambda step: (scores[step], step)))
        for engine in self._engines:  # a resumed run reads its reference from there again
            keep += [
                step for step, path in checkpoints.items() if path.resolve() in engine.source.folder.resolve().parents
            ]
        for step in checkpoints.keys() - keep:
            try:
                remove(checkpoints[step])
            except OSError as error:
                self._display.say(f"warning: could not delete {checkpoints[step]}: {error}")
