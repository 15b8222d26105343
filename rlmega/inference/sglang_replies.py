"""Reads the sampling sets and the routes in a reply of SGLang's."""

import base64

import numpy as np

from rlmega.batch.sets import SamplingSets
from rlmega.models.families import Family

_HEX_DIGITS = 8  # of an id


def read_sets(texts: list[str]) -> SamplingSets:
    ids = np.frombuffer(bytearray.fromhex("".join(texts)), np.int32)
    return SamplingSets(ids, np.fromiter(map(len, texts), np.int32) // _HEX_DIGITS)


def read_routes(text: str, tokens: int, family: Family) -> np.ndarray | None:
    """None unless it names different experts of the model for each of the `tokens`, in each layer that has any."""
    routing = family.routing
    assert routing
    flat = np.frombuffer(base64.b64decode(text), routing.dtype)
    if len(flat) != tokens * len(family.layers) * routing.per_token:
        return None
    routes = np.sort(flat.reshape(tokens, -1, routing.per_token)[:, routing.layers])
    return routes if routing.allows(routes) else None
