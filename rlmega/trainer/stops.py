"""When a run saves and when it stops. Every stop between updates saves, unless the weights may be ruined."""

import contextlib
import copy
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from rlmega.distributed import signals
from rlmega.distributed.watchdog import RankFailure, Terminated
from rlmega.errors import RlmegaError, RolloutError, RunError, SharedError, first_line
from rlmega.runs.saver import Saver
from rlmega.trainer.parts import Parts


def due(step: int, last: int, every: int | None) -> bool:
    return step in (0, last) or bool(every and step % every == 0)


class Stops:
    """All ranks must call the same methods together."""

    def __init__(self, parts: Parts, saver: Saver, state: Mapping[str, Any]) -> None:
        self._settings = parts.config.trainer
        self._last = parts.last_step
        self._health = parts.health
        self._saver = saver
        self._handoff = parts.handoff
        self._metrics = parts.metrics
        self._watchdog = parts.watchdog
        self._display = parts.display
        self._world = parts.mesh.world
        self._optimizers = [model.optimizer for model in parts.trained_models if model.optimizer]
        self._state = copy.deepcopy(state)  # the loop's, at the end of the step below
        self._position: Mapping[str, Any] | None = None  # in the data, likewise
        self.trained = saver.step  # the step whose update the models hold
        self.failed_together = False
        self._optimizer_steps = self._count_optimizer_steps()  # at the end of that step
        self._proved = False  # whether that step began with healthy weights
        self._failure_is_named = False
        self._save_is_due = False
        self._saved_at = time.monotonic()

    def steps(self) -> Iterator[int]:
        for step in range(self.trained + 1, self._last + 1):
            self._stop_if_failing(final=False)
            self._stop_if_asked()
            self._watchdog.step = step
            yield step
        self._stop_if_failing(final=True)
        if self._proved:  # no later update will speak for the last weights, and nothing speaks against them
            self._saver.vouch(self.trained)

    @property
    def weights_have_moved(self) -> bool:
        """Since the end of the last step."""
        return self._count_optimizer_steps() != self._optimizer_steps

    def updated(self, step: int, state: Mapping[str, Any], position: Mapping[str, Any] | None) -> None:
        """Call it after a step's last update."""
        self._state = copy.deepcopy(state)
        self._position = position
        self.trained = step
        self._optimizer_steps = self._count_optimizer_steps()
        self._proved = self._health.end_step()
        if self._proved:
            self._saver.vouch(step - 1)
        self._save_is_due |= due(step, self._last, self._settings.save_every) or self._time_to_save()
        if self._save_is_due and not self._health.suspect:  # else it waits until they have recovered
            self._save()
        self.safe_point()

    def finish(self) -> None:
        """For a loop that has ended, perhaps before its last step."""
        self._stop_if_failing(final=True)
        if self._saver.step != self.trained:
            self._save()

    def safe_point(self) -> None:
        """No update is under way. Stops here after a signal or a failed write."""
        self._saver.check()
        self._stop_if_asked()

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """A checkpoint needs every rank, so of several ranks only a SharedError can be followed by one."""
        try:
            yield
        except Exception as error:
            if self._world.size > 1 and not isinstance(error, SharedError):
                raise
            if isinstance(error, RolloutError):  # also how a signal ends generation
                self._stop_if_asked()
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        if not isinstance(error, RlmegaError):
            traceback.print_exception(error)
            traceback.clear_frames(error.__traceback__)  # they may hold the GPU memory that the save needs
            error = RankFailure(self._watchdog.explain(error))
        try:
            outcome = self._save_for_exit()
        except RunError as second:
            outcome = "" if str(second) == str(error) else str(second)
        except Exception as second:
            if self._world.size > 1:
                raise
            traceback.print_exc()
            outcome = f"Saving failed too: {first_line(second)}"
        separator = "\n" if "\n" in str(error) else " "
        error.args = (f"{error}{separator}{outcome}".rstrip(),)
        self.failed_together = True
        raise error

    def _stop_if_failing(self, final: bool) -> None:
        failure = self._health.failure(final)
        if failure:
            self._failure_is_named = True
            raise SharedError(failure)

    def _stop_if_asked(self) -> None:
        number = next(filter(None, self._world.gather(self._watchdog.request.signal)), None)
        if number:
            self._display.say(f"Stopped by {signals.cause(number)}. {self._save_for_exit()}")
            raise Terminated(signals.exit_code(number))

    def _save_for_exit(self) -> str:
        """Returns what the user can do next."""
        if self._health.suspect:
            return self._retreat()
        if self._settings.save_every is None:
            return "Nothing was saved, since trainer.save_every is null." if self.trained else "No step had finished."
        if not self.weights_have_moved and self._saver.step != self.trained:
            self._save()
        self._saver.wait()
        saved = f"Step {self._saver.step} is saved, and the same command resumes from it."
        if self._saver.step != self.trained:
            why = f"Step {self._watchdog.step} was partly trained, so its weights cannot be saved."
            return f"{why} {saved}" if self._saver.step else why
        return saved if self.trained else "No step had finished."

    def _retreat(self) -> str:
        failure = self._health.failure(final=True)
        sentences = [failure] if failure and not self._failure_is_named else []
        step = self._saver.retreat()
        if step:
            sentences.append(f"Step {step} is the last healthy checkpoint, and the same command resumes from it.")
        else:
            sentences.append("There is no healthy checkpoint.")
        if self._settings.save_every is not None:
            sentences.append("To go on with a lower learning rate, add trainer.accept_changes=true.")
        return " ".join(sentences)

    def _save(self) -> None:
        if self._settings.save_every is not None:
            self._handoff.to_trainer()
        metrics = dict(self._metrics.values) if self._watchdog.step == self.trained else {}
        self._saver.save(self.trained, metrics, self._state, self._position, self._health.usual_nll)
        self._save_is_due = False
        self._saved_at = time.monotonic()

    def _time_to_save(self) -> bool:
        minutes = self._settings.save_every_minutes
        return minutes > 0 and any(self._world.gather(time.monotonic() - self._saved_at >= 60 * minutes))

    def _count_optimizer_steps(self) -> int:
        return sum(optimizer.steps_begun for optimizer in self._optimizers)
