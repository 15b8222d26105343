"""Where a run is in its data, as a checkpoint keeps it."""

from collections.abc import Iterator, Mapping
from typing import Any


class Cursor:
    """Hands out places in the endless passes over the data. A place is open until it is trained or replaced.

    A resumed run first hands out again those that were open.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._next: int = state["cursor"]
        self._open: set[int] = set(state["open"])

    def places(self) -> Iterator[int]:
        """Call it once."""
        yield from sorted(self._open)
        while True:
            self._open.add(self._next)
            self._next += 1
            yield self._next - 1

    def close(self, place: int) -> None:
        self._open.remove(place)

    def state(self) -> dict[str, Any]:
        return {"cursor": self._next, "open": sorted(self._open)}
