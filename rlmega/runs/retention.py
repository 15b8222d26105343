"""Which of a run's checkpoints stay: the latest, the best, and the last that has proved healthy."""

import contextlib
import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rlmega.config.paths import map_texts, plugin_file
from rlmega.config.schema import TrainerConfig
from rlmega.errors import InputError
from rlmega.models.checkpoint.manifest import read_manifest, step_folders
from rlmega.runs.folder import LATEST, read_metrics, remove
from rlmega.support.disk import write_whole
from rlmega.support.secrets import comparable

SET_ASIDE = "set_aside"
BEST = "best_checkpointed_iteration.txt"
_HEALTHY = "last_healthy_step.txt"
_SCORERS = ("reward.function", "reward.group_function", "reward.by_source", "rollout.function")

Scores = dict[str, float]  # by validation metric; higher is better


class Retention:
    """Only the first rank has one. It reads the folder's history once, and is told the rest."""

    def __init__(self, folder: Path, settings: TrainerConfig, start: int, validation: str) -> None:
        """`start` is the step that the run resumes from, and `validation` is its `yardstick`."""
        self._folder = folder
        self._settings = settings
        self._start = start
        self._validation = validation
        self._recorded = _read_healthy(folder)
        self.healthy = min(self._recorded, start)  # later steps will be taken again
        self.best: int | None = None  # among the checkpoints that stay, on today's validation set
        rows = read_metrics(folder)
        earlier = step_folders(folder)
        self._scores = {step: _scores(rows.get(step, {})) for step in earlier}
        self._validations = {step: _validation_of(path) for step, path in earlier.items()}

    def note(self, step: int, metrics: Mapping[str, Any]) -> None:
        scores = _scores(metrics)
        if scores:
            self._scores[step] = scores
            self._validations.pop(step, None)

    def prune(self, warn: Callable[[str], None]) -> None:
        self._record_health()
        checkpoints = step_folders(self._folder)
        steps = list(checkpoints)
        keep = steps[-self._settings.keep_checkpoints :]
        keep += [step for step in steps if step <= self.healthy][-1:] or steps[:1]
        keep += self.best_by_set(steps).values() if self._settings.keep_best else []
        self._name_best(keep)
        for step in checkpoints.keys() - keep:
            try:
                remove(checkpoints[step])
            except OSError as error:
                warn(f"warning: could not delete {checkpoints[step]}: {error}")

    def retreat(self) -> list[int]:
        """Sets aside, and lists, the checkpoints that came after the last healthy step."""
        self._record_health()
        checkpoints = step_folders(self._folder)
        # Without any record, those before the one that this start read have not been seen to be bad.
        first = self.healthy + 1 if self.healthy else self._start
        ruined = [step for step in checkpoints if step >= first]
        if not ruined:
            return []
        shutil.rmtree(self._folder / SET_ASIDE, ignore_errors=True)
        (self._folder / SET_ASIDE).mkdir(exist_ok=True)
        for step in reversed(ruined):
            checkpoints.pop(step).rename(self._folder / SET_ASIDE / f"global_step_{step}")
        self._name_best(list(checkpoints))
        (self._folder / LATEST).unlink(missing_ok=True)
        if checkpoints:
            write_whole(self._folder / LATEST, str(max(checkpoints)))
        return ruined

    def best_by_set(self, steps: Iterable[int]) -> dict[str, int]:
        """One for each yardstick that the run has had, since their scores cannot be compared."""
        by_set: dict[str, dict[int, Scores]] = defaultdict(dict)
        for step in steps:
            if self._scores.get(step):
                by_set[self._validations.get(step) or self._validation][step] = self._scores[step]
        return {validation: best_step(scores) for validation, scores in by_set.items()}

    def _name_best(self, steps: Iterable[int]) -> None:
        self.best = self.best_by_set(steps).get(self._validation)
        with contextlib.suppress(OSError):  # a full disk, on which pruning must go on
            if self.best:
                write_whole(self._folder / BEST, str(self.best))
            else:
                (self._folder / BEST).unlink(missing_ok=True)

    def _record_health(self) -> None:
        if self.healthy != self._recorded:
            with contextlib.suppress(OSError):  # a full disk, on which pruning must go on
                write_whole(self._folder / _HEALTHY, str(self.healthy))
                self._recorded = self.healthy


def best_checkpoint(folder: Path) -> Path | None:
    """Of a run's, on the validation set of its latest. None if none of them was validated on that."""
    checkpoints = step_folders(folder)
    if not checkpoints:
        return None
    validation = _validation_of(checkpoints[max(checkpoints)]) or ""
    step = Retention(folder, TrainerConfig(), 0, validation).best_by_set(checkpoints).get(validation)
    return checkpoints[step] if step else None


def yardstick(identity: Mapping[str, Any]) -> str | None:
    """Validation scores can be compared while this stays the same: the rows, their sampling, and what scores them."""
    if "validation" not in identity:
        return None
    settings = identity.get("config", {})
    code = identity.get("plugins", {})

    def by_content(reference: str) -> str:
        return f"{code.get(plugin_file(reference))}:{reference.rpartition(':')[2]}"

    scorers = [map_texts(settings.get(key) or None, by_content) for key in _SCORERS]
    models = [identity.get(name) or None for name in ("reward_sha256", "teachers_sha256")]
    direction = settings.get("algorithm.distill_loss") == "forward_kl"
    kwargs = comparable(settings.get("reward.kwargs") or {})
    scales = [comparable(settings.get(key) or None) for key in _scale_keys(identity)]
    return json.dumps([identity["validation"], scorers, models, direction, kwargs, scales], sort_keys=True)


def _scale_keys(identity: Mapping[str, Any]) -> Iterator[str]:
    """The further settings on which this run's validation scores depend."""
    if identity["trainer"] == "rows":
        yield "custom"
    if identity["trainer"] == "ppo":
        yield "rollout.max_response_tokens"
        if identity.get("reward_sha256"):
            yield "reward.model.weight"
        if identity.get("teachers_sha256"):
            yield "rollout.temperature"


def best_step(scores: Mapping[int, Scores]) -> int:
    """By the mean over the same sources at every step. One that a step lacks counts as a failure does: 0, or that
    source's lowest score if that is less. The later step wins a tie."""
    floors: Scores = {}
    for of_step in scores.values():
        for name, value in of_step.items():
            floors[name] = min(floors.get(name, 0.0), value)
    return max(scores, key=lambda step: (fmean((floors | scores[step]).values()), step))


def _scores(metrics: Mapping[str, Any]) -> Scores:
    finite = {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}
    if "val/loss" in finite:
        return {"val/loss": -finite["val/loss"]}
    rewards = {name: value for name, value in finite.items() if re.fullmatch(r"val-core/(?!.*/pass@\d+$).*", name)}
    return rewards or {name: -value for name, value in finite.items() if name == "val/distill_loss"}


def _read_healthy(folder: Path) -> int:
    try:
        return int((folder / _HEALTHY).read_text())
    except (OSError, ValueError):
        return 0


def _validation_of(checkpoint: Path) -> str | None:
    try:
        return yardstick(read_manifest(checkpoint).get("run", {}))
    except InputError:
        return None
