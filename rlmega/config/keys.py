"""A config key: its default, its legal values and its line in docs/keys.md."""

import copy
from dataclasses import field
from typing import Any


def key(default: Any, doc: str, **rules: Any) -> Any:
    """`rules` are `choices`, and the bounds `least`, `most`, `above` and `below`."""
    return field(default_factory=lambda: copy.copy(default), metadata={"doc": doc, **rules})
