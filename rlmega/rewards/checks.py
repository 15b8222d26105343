"""Finds rows that a built-in scorer could never score, or that the user's would misread, before training starts."""

import inspect
import re
import sys
from collections.abc import Iterable

from rlmega.config.rl import RewardConfig
from rlmega.data.rows import Row
from rlmega.errors import InputError, did_you_mean
from rlmega.launch import Placement
from rlmega.rewards import scorers

_DECIMAL_COMMA = re.compile(r"-?(0,\d+|[\d.]+,(\d{1,2}|\d{4,}))")


def check_scorable(rows: Iterable[Row], config: RewardConfig) -> None:
    if config.model.alone:
        return
    if config.function:
        if Placement.from_environment().rank == 0 and (doubt := _doubt(rows)):
            print(f"warning: {doubt}", file=sys.stderr, flush=True)
        return
    used = set()
    for row in rows:
        scorer = scorers.SCORERS.get(row.data_source)
        if scorer is None:
            cause = f": no built-in scorer has the data_source {row.data_source!r}."
            cause = " has no data_source, which picks the built-in scorer." if row.data_source == "unknown" else cause
            raise InputError(
                f"{row.place}{cause}{did_you_mean(row.data_source, scorers.SCORERS)} "
                f"Set reward.function=file.py:name, or use one of: {', '.join(scorers.SCORERS)}."
            )
        if row.ground_truth in (None, "") or row.ground_truth != row.ground_truth:  # pandas marks a gap with NaN
            raise InputError(
                f"{row.place} has no reward_model.ground_truth, which its scorer needs. Add it: in CSV as a column of "
                'that name, elsewhere as "reward_model": {"ground_truth": ...}.'
            )
        if isinstance(row.ground_truth, list | dict):
            raise InputError(
                f"{row.place}: the ground truth {row.ground_truth!r:.80} is a {type(row.ground_truth).__name__}. "
                "Give the one answer, or set reward.function."
            )
        if scorer not in (scorers.math, scorers.geo3k):
            if isinstance(row.ground_truth, str) and _DECIMAL_COMMA.fullmatch(row.ground_truth.strip()):
                raise InputError(
                    f"{row.place}: the ground truth {row.ground_truth!r:.80} has a comma that does not mark thousands. "
                    "Give one number, with a point before decimals."
                )
            try:
                scorers.number(row.ground_truth)
            except ValueError as error:
                raise InputError(f"{row.place}: the ground truth {error}. Give the final number alone.") from None
        used.add(scorer)
    for name in config.kwargs:
        if not any(name in inspect.signature(scorer).parameters for scorer in used):
            raise InputError(f"reward.kwargs.{name} is read by none of this data's scorers. Remove it.")
    if scorers.gsm8k in used:
        try:
            scorers.gsm8k("", 0, **{name: value for name, value in config.kwargs.items() if name == "method"})
        except (ValueError, TypeError) as error:
            raise InputError(f"reward.kwargs: {error}.") from None


def _doubt(rows: Iterable[Row]) -> str | None:
    """Neither is an error, since the function may expect it. If it does not, every response scores 0 in silence."""
    bare = True
    for row in rows:
        if type(truth := row.ground_truth) in (int, float):
            return (
                f"{row.place}: the ground truth {truth!r:.80} is a number, and reward.function gets it as one. "
                "If that compares it with text, no response will match: convert it there, or save it as text."
            )
        bare = bare and truth is None and not row.extra_info
    if bare:
        return (
            "no row has reward_model.ground_truth or extra_info, and reward.function gets no other column. "
            "If it needs an answer, put it in one of those."
        )
    return None
