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
    found = ((segment, samples[segment.sample].routes) for segment in item.segments)
    pieces = [(segment.tokens.start, routes[segment.shared :]) for segment, routes in found if routes is not None]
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
