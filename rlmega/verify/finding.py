"""The outcome of one check."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

_NAMED = 3  # tensors in one line


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "FAILED", "skipped"]
    check: str
    text: str
    cause: str | None = None  # the likely one, of a failure
    numbers: dict[str, float] = field(default_factory=dict)

    @property
    def line(self) -> str:
        cause = f" Likely cause: {self.cause}." if self.cause else ""
        return " ".join(f"{self.status:8} {self.check:16} {self.text.rstrip('.')}.{cause}".splitlines())


def judged(check: str, text: str, cause: str | None, **numbers: float) -> Finding:
    """It has failed if there is a cause."""
    return Finding("FAILED" if cause else "ok", check, text, cause, numbers)


def some(names: Iterable[str]) -> str:
    """The first few, and the number of the rest."""
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _NAMED
    return ", ".join(distinct[:_NAMED]) + (f" and {rest} more" if rest > 0 else "")
