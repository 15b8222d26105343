"""The limits on what a data file may unpack to."""

from pathlib import Path
from typing import Any

from rlmega.errors import InputError

ROW_LIMIT = 32 * 2**20  # characters of a text file, or bytes of a table once unpacked
DEPTH_LIMIT = 64  # lists and objects within one another; copying and pickling a row recurse
VALUE_BYTES = 8  # what even the smallest value costs in memory
EXPANSION_LIMIT = 1000  # times a file's own size


def too_large(place: str, hint: str = "") -> InputError:
    return InputError(f"{place} is over {ROW_LIMIT // 2**20} MiB, the limit for one row. Shorten or remove it.{hint}")


def too_deep(what: str) -> InputError:
    return InputError(f"{what} is nested more than {DEPTH_LIMIT} deep, which is the limit. Flatten it.")


def measure(place: str, key: str, value: Any) -> int:
    """Roughly the bytes in a column's value. Refuses one that is nested too deeply."""
    size = 0
    level = [value]
    for _ in range(DEPTH_LIMIT + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list | tuple):
                below += item
        size += VALUE_BYTES * len(level)
        if not below:
            return size
        level = below
    raise too_deep(f"{place}: {key:.80}")


def check_expansion(path: Path, size: int, allowance: int) -> None:
    """Refuses a small file that unpacks to a huge `size`. Any file may unpack to `allowance`."""
    if size > allowance and size > EXPANSION_LIMIT * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {allowance // 2**20:,} MiB and over {EXPANSION_LIMIT:,} times its own size, "
            "which is the limit. Shorten or remove its huge or repeated cells, or save it as plain JSONL."
        )
