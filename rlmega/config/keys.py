"""A config key: its default, its legal values and its line in docs/keys.md."""

import copy
from dataclasses import field
from typing import Any


def key(default: Any, doc: str, **rules: Any) -> Any:
    """`rules` are `choices`; the bounds `least`, `most`, `above` and `below`; `shown`, the default as users write it,
    where loading chooses the value; and `binds`, if the key decides what is learned, so a change makes another run.
    """
    return field(default_factory=lambda: copy.copy(default), metadata={"doc": doc, **rules})
