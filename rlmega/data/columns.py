"""A row's columns by name."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from rlmega.data.cells import unpack
from rlmega.errors import InputError

NESTED = ("reward_model", "extra_info", "chat_template_kwargs")


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """`Data Source` and `DATA_SOURCE` both name data_source."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def nest(row: dict[str, Any]) -> dict[str, Any]:
    """Gathers flat columns such as `extra_info.level` into the objects that they stand for."""
    nested: dict[str, Any] = {}
    for name, value in row.items():
        outer, dot, inner = name.partition(".")
        if not dot or outer not in NESTED or outer in row:
            nested[name] = value
        elif value is not None:
            nested.setdefault(outer, {})[inner] = value
    return nested


class Columns:
    """A key is a column's name in any case, or `a.b` for a key inside the column `a`."""

    def __init__(self, place: str, values: dict[str, Any]) -> None:
        self.place = place
        self.values = values
        self._spellings: dict[str, list[str]] = {}
        for name in values:
            self._spellings.setdefault(fold(str(name)), []).append(name)

    def has(self, key: str) -> bool:
        """Whether the column is there, even if it is empty in this row."""
        return fold(key) in self._spellings or self.get(key) is not None

    def get(self, key: str) -> Any:
        """None if it is absent or empty."""
        names = [key] if key in self.values else self._spellings.get(fold(key), [])
        if len(names) > 1:
            raise InputError(f"{self.place} has both {names[0]!r:.80} and {names[1]!r:.80} for {key!r}. Rename one.")
        if names:  # a column's own name may hold a dot
            value = self.values[names[0]]
            return None if isinstance(value, float) and math.isnan(value) else value  # pandas marks a gap with NaN
        outer, dot, inner = key.partition(".")
        value = unpack(self.place, outer, self.get(outer)) if dot else None
        return Columns(self.place, value).get(inner) if isinstance(value, dict) else None

    def filled(self, key: str) -> Any:
        """None also for blank text, and for a list or object with nothing in it."""
        value = self.get(key)
        if isinstance(value, str):
            return value if value.strip() else None
        return None if isinstance(value, list | dict) and not value else value

    def missing(self, key: str, fix: str) -> InputError:
        found = ", ".join(_names(self.values))
        return InputError(f"{self.place} has no {key!r}. It has: {found:.400}. {fix}")


def _names(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _names(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}"
