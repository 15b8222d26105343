"""The experts that the engine chose, in a micro-batch's order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlmega.batch.pack import Pack
from rlmega.batch.sample import Sample


class PackedRoutes(NamedTuple):
    experts: np.ndarray  # [rows, layers, experts a token]
    given: np.ndarray  # [rows]; false for padding, and for a sample without routes


def packed_routes(item: Pack, samples: Sequence[Sample], layers: Sequence[int], rows: range) -> PackedRoutes | None:
    """At `rows` of all CP ranks' rows, concatenated. `layers` count the layers that have experts."""
    pieces = []  # in the order of the flat run
    start = 0
    for bundle in item.bundles:
        for index in bundle.samples:
            sample = samples[index]
            shared = 0 if index == bundle.samples[0] else len(sample.prompt_ids)
            if sample.routes is not None:
                pieces.append((start, sample.routes[shared:]))
            start += len(sample.prompt_ids) + len(sample.response_ids) - 1 - shared
    if not pieces or not layers:
        return None

    some = pieces[0][1]
    experts = np.zeros((len(rows), len(layers), some.shape[2]), some.dtype)
    given = np.zeros(len(rows), bool)
    for start, routes in pieces:
        places = item.home[start : start + len(routes)] - rows.start
        here = (places >= 0) & (places < len(rows))
        experts[places[here]] = routes[here][:, layers]
        given[places[here]] = True
    return PackedRoutes(experts, given)
