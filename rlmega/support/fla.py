"""Which fla-core the delta nets can use. kernels/delta_fla.py calls its inner stages, which move between releases."""

import functools
import importlib.metadata

FLA_VERSION = "0.6.2"


@functools.cache
def has_fla() -> bool:
    return any(found.version == FLA_VERSION for found in importlib.metadata.distributions(name="fla-core"))
