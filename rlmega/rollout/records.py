"""Reads a sample's sampling sets and routes from nested lists, as a dump has them. Each function raises InputError."""

from typing import Any

import numpy as np

from rlmega.batch.sample import Sample
from rlmega.batch.sets import SamplingSets
from rlmega.config.checks import require
from rlmega.errors import InputError
from rlmega.models.blocks import Routing


def parse_sets(place: str, sets: Any, sample: Sample, vocab_size: int) -> SamplingSets | None:
    """A token that was not drawn, or was drawn from the whole vocabulary, has [] or null."""
    if sets is None:
        return None
    length = len(sample.response_ids)
    require(
        isinstance(sets, list) and len(sets) == length,
        f"{place}: sampling_sets must be {length} lists of token ids, one for each response token.",
    )
    for number, (token, ids) in enumerate(zip(sample.response_ids, sets, strict=True), 1):
        if ids not in (None, []) and not _is_set_with(token, ids, vocab_size):
            raise InputError(
                f"{place}: sampling set {number} must be different token ids below the model's {vocab_size}, with the "
                f"drawn {token} among them, and is {ids!r:.60}."
            )
    return SamplingSets.of([ids or () for ids in sets])


def parse_routes(place: str, routes: Any, sample: Sample, routing: Routing) -> np.ndarray:
    require(
        routes is not None,
        f"{place} has no routes, which actor.replay_routing needs. Dump a run that has it on, or turn it off.",
    )
    tokens = len(sample.prompt_ids) + len(sample.response_ids) - 1
    try:
        array = np.sort(routes)
    except (ValueError, TypeError):  # ragged, or not numbers
        array = np.empty(0)
    require(
        array.dtype.kind in "iu" and len(array) == tokens and routing.allows(array),
        f"{place}: routes must be nested lists of {tokens} tokens (all but the last) x {len(routing.layers)} layers "
        f"with experts x {routing.per_token} different experts below {routing.experts}.",
    )
    return array.astype(routing.dtype)


def _is_set_with(token: int, ids: Any, vocab_size: int) -> bool:
    if not isinstance(ids, list) or set(map(type, ids)) != {int}:
        return False
    return token in ids and len(set(ids)) == len(ids) and min(ids) >= 0 and max(ids) < vocab_size
