"""A run's folder, as the report sees it. The run may still be writing."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmega.config.paths import RUN_FILE
from rlmega.errors import InputError
from rlmega.runs.folder import read_metrics

_METRICS = "metrics.jsonl"
_LARGEST = 1e300  # sums and differences of smaller numbers stay finite


@dataclass
class RunRecord:
    name: str
    folder: Path
    steps: list[int]  # those that trained, so not 0
    series: dict[str, dict[int, float]]  # by metric, then by step in order; NaN for what was not finite
    settings: dict[str, Any]  # by dotted key; empty without run.json

    def finite(self, metric: str) -> list[float]:
        return [value for value in self.series.get(metric, {}).values() if not math.isnan(value)]


def read_runs(paths: Sequence[Path]) -> list[RunRecord]:
    folders = list(dict.fromkeys(map(_folder, paths)))
    return [_read(_name(folder, folders), folder) for folder in folders]


def _folder(path: Path) -> Path:
    path = path.expanduser()
    folder = path.parent if path.name == _METRICS else path
    if not folder.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's folder, which is its trainer.output_dir.")
    if not (folder / _METRICS).is_file():
        inside = min(folder.glob(f"*/{_METRICS}"), default=None)
        example = f"such as {inside.parent}" if inside else "which is its trainer.output_dir"
        raise InputError(f"{folder} has no {_METRICS}. Give a run's folder, {example}.")
    return folder.resolve()


def _name(folder: Path, folders: Sequence[Path]) -> str:
    """The shortest end of its path that no other run has."""
    size = 1
    while any(other != folder and other.parts[-size:] == folder.parts[-size:] for other in folders):
        size += 1
    return str(Path(*folder.parts[-size:]))


def _read(name: str, folder: Path) -> RunRecord:
    try:
        rows = read_metrics(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder / _METRICS}: {error.strerror}.") from None
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for step in sorted(rows):
        for metric, value in rows[step].items():
            if metric != "step" and isinstance(value, int | float | None):
                series[metric][step] = float(value) if value is not None and abs(value) < _LARGEST else math.nan
    if not series and (any(rows) or (not rows and b"\n" in (folder / _METRICS).read_bytes().lstrip())):
        raise InputError(f'{folder / _METRICS} is not rlmega\'s, whose lines are like {{"step": 1, "actor/lr": 1e-6}}.')
    settings = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the curves need none of it
        settings = dict(json.loads((folder / RUN_FILE).read_bytes())["config"])
    return RunRecord(name, folder, sorted(step for step in rows if step > 0), dict(series), settings)
