"""The files that `rollout.dump` writes and replay reads: step_N.jsonl, one sample a line.

A row without "format" is format 1, so files written by hand or by other tools need no such key.
"""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlmega.batch.sample import Sample
from rlmega.data.files import read_jsonl
from rlmega.errors import InputError

FORMAT = 1


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step_{step}.jsonl"


def count_steps(folder: Path) -> int:
    """Steps 1 to N must all be there."""
    if not folder.is_dir():
        raise InputError(f"rollout.replay_dir: {folder} is not a folder. Give the rollouts/ folder of a dumped run.")
    steps = {
        int(match[1]) for path in folder.iterdir() if (match := re.fullmatch(r"step_([1-9]\d*)\.jsonl", path.name))
    }
    if missing := set(range(1, len(steps) + 1) or [1]) - steps:
        raise InputError(
            f"rollout.replay_dir: {step_file(folder, min(missing))} does not exist. "
            "The folder must hold step_1.jsonl, step_2.jsonl and so on, as rollout.dump=true writes them."
        )
    return len(steps)


def write_step(folder: Path, step: int, samples: Iterable[Sample]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = step_file(folder, step).with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as file:
        for sample in samples:
            row = {key: value for key, value in asdict(sample).items() if key == "reward" or value not in (None, {})}
            file.write(json.dumps(row) + "\n")
    partial.replace(step_file(folder, step))


def read_step(folder: Path, step: int, vocab_size: int) -> list[Sample]:
    samples = [_parse(place, row, vocab_size) for place, row in read_jsonl(step_file(folder, step))]
    if not samples:
        raise InputError(f"{step_file(folder, step)} has no rows.")
    return samples


def _parse(place: str, row: dict[str, Any], vocab_size: int) -> Sample:
    def check(key: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = f"{row[key]!r:.60}" if key in row else "missing"
            raise InputError(f"{place}: {key} must be {wanted}, and is {found}.")

    def is_number(value: Any) -> bool:
        return type(value) in (int, float) and math.isfinite(value)

    check("format", row.get("format", FORMAT) == FORMAT, f"{FORMAT} (a later format needs a later rlmega)")
    check("group", type(row.get("group")) is int and abs(row["group"]) < 2**63, "an integer")
    for key in ("prompt_ids", "response_ids"):
        ids = row.get(key)
        may_be_empty = key == "response_ids" and row.get("reward") is None  # a rollout function that failed at once
        valid = (
            isinstance(ids, list)
            and bool(ids or may_be_empty)
            and all(type(i) is int and 0 <= i < vocab_size for i in ids)
        )
        check(key, valid, f"a list of one or more token ids below the model's {vocab_size}")
    check("reward", "reward" in row and (row["reward"] is None or is_number(row["reward"])), "a number, or null")
    check("baseline", row.get("baseline") is None or is_number(row["baseline"]), "a number")
    length = len(row["response_ids"])
    for key, accepts, wanted in (("loss_mask", (0, 1).__contains__, "0s and 1s"), ("logprobs", is_number, "numbers")):
        values = row.get(key)
        valid = values is None or (isinstance(values, list) and len(values) == length and all(map(accepts, values)))
        check(key, valid, f"{length} {wanted}, one for each response token")
    extras = row.get("extras") or {}
    check("extras", isinstance(extras, dict) and all(map(is_number, extras.values())), "an object of numbers")
    return Sample(
        row["group"],
        row["prompt_ids"],
        row["response_ids"],
        row["reward"],
        loss_mask=row.get("loss_mask") and [int(flag) for flag in row["loss_mask"]],
        logprobs=row.get("logprobs"),
        truncated=bool(row.get("truncated")),
        response=row.get("response"),
        extras=extras,
        error=row.get("error") or (f"the reward is null ({place})" if row["reward"] is None else None),
        baseline=row.get("baseline"),
    )
