"""The samples that a run keeps: a few of each step to be read, all of each validation, and the dumps."""

import contextlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmega.batch.sample import Sample
from rlmega.config import Config
from rlmega.data.rows import Row
from rlmega.errors import RunError
from rlmega.rollout.dumps import step_file, write_step
from rlmega.rollout.source import Scored
from rlmega.support.disk import replacing
from rlmega.support.secrets import hide
from rlmega.support.terminal import abridged

if TYPE_CHECKING:  # the report reads these files without torch
    from rlmega.distributed.world import World

KEPT = "samples"
VALIDATED = "val"
DUMPED = "rollouts"
_CHARACTERS = 16_000  # of a text that is kept to be read


class SampleKeeper:
    """The first rank writes. All ranks must call it together."""

    def __init__(self, config: Config, world: "World", tokenizer: Any, unscored: Container[str | None]) -> None:
        """`unscored` are the training data's sources that only a teacher teaches."""
        self._config = config
        self._folder = config.run_folder
        self._world = world
        self._tokenizer = tokenizer
        self._unscored = unscored

    def keep_step(self, step: int, scored: Scored) -> None:
        if self._config.rollout.dump:
            self._write_all(DUMPED, step, scored, ["ground_truth"], "Make room for it, or set rollout.dump=false.")
        count = self._config.trainer.keep_samples
        if count and scored.prompts:
            self._write_few(step, scored, count)

    def keep_validation(self, step: int, scored: Scored) -> None:
        self._write_all(VALIDATED, step, scored, ["prompt", "ground_truth"], "Make room for it.")

    def _write_all(self, name: str, step: int, scored: Scored, keys: list[str], remedy: str) -> None:
        samples = sorted(self._on_first_rank(scored.samples), key=lambda sample: sample.group)
        with self._writing(step_file(self._folder / name, step), remedy):
            if self._world.rank == 0:
                rows = {group: _about(prompt.row) for group, prompt in scored.prompts.items()}
                about = {group: {key: row[key] for key in keys} for group, row in rows.items()}
                hidden = (replace(each, response=each.response and hide(each.response)) for each in samples)
                write_step(self._folder / name, step, hidden, about)

    def _write_few(self, step: int, scored: Scored, count: int) -> None:
        samples = choose(self._on_first_rank(choose(scored.samples, count)), count)
        file = step_file(self._folder / KEPT, step)
        with self._writing(file, "Make room for it, or set trainer.keep_samples=0."):
            if self._world.rank == 0:
                rows = [self._readable(sample, scored.prompts[sample.group].row) for sample in samples]
                file.parent.mkdir(exist_ok=True)
                with replacing(file) as partial:
                    partial.write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def _readable(self, sample: Sample, row: Row) -> dict[str, Any]:
        """Only a conversation's ids hold what stood between the model's turns."""
        response = self._tokenizer.decode(sample.response_ids) if sample.loss_mask else sample.response
        return {
            "group": sample.group,
            "data_source": sample.data_source,
            "source": row.place,
            **_about(row),
            "response": abridged(hide(response or ""), _CHARACTERS),
            "tokens": sample.summary().response_tokens,
            "truncated": sample.truncated,
            "reward": None if sample.data_source in self._unscored else sample.reward,
            "extras": {name: value for name, value in sample.extras.items() if math.isfinite(value)},
            "notes": sample.notes,
            "error": sample.error,
        }

    def _on_first_rank(self, samples: list[Sample]) -> list[Sample]:
        return list(itertools.chain(*self._world.to_first(samples)))

    @contextlib.contextmanager
    def _writing(self, file: Path, remedy: str) -> Iterator[None]:
        with self._world.together("writing samples"):
            try:
                yield
            except OSError as error:
                raise RunError(f"{file} cannot be written: {error.strerror or error}. {remedy}") from None


def choose(samples: Iterable[Sample], count: int) -> list[Sample]:
    """The best and the worst by turns, from each data source in turn. A prompt comes twice only after all others."""
    by_source = defaultdict(list)
    for sample in sorted(samples, key=lambda each: (-math.inf if each.reward is None else each.reward, each.group)):
        by_source[sample.data_source or ""].append(sample)
    chosen: list[Sample] = []
    for end in itertools.cycle((-1, 0)):
        waiting = [ranked for _, ranked in sorted(by_source.items()) if ranked]
        if not waiting or len(chosen) >= count:
            break
        for ranked in waiting:
            shown = {sample.group for sample in chosen}
            order = range(len(ranked))[:: end or 1]
            chosen.append(ranked.pop(next((place for place in order if ranked[place].group not in shown), end)))
    return chosen[:count]


def read_kept(folder: Path, step: int) -> list[dict[str, Any]]:
    """The rows that a run's folder holds of that step, to be read."""
    file = step_file(folder / KEPT, step)
    return list(map(json.loads, file.read_bytes().splitlines())) if file.is_file() else []


def _about(row: Row) -> dict[str, Any]:
    """A ground truth that is long, or is not JSON, is kept as text."""
    prompt = row.prompt
    if not isinstance(prompt, str):
        labelled = [f"{message['role']}: {message.get('content') or ''}" for message in prompt]
        prompt = "\n".join(labelled) if len(prompt) > 1 else prompt[0].get("content") or ""
    truth = row.ground_truth
    try:
        fits = len(json.dumps(truth, allow_nan=False)) <= _CHARACTERS
    except (TypeError, ValueError):
        fits = False
    return {
        "prompt": abridged(prompt, _CHARACTERS),
        "ground_truth": truth if fits else abridged(str(truth), _CHARACTERS),
    }
