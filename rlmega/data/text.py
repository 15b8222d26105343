"""Text files, plain or compressed, a bounded line at a time."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rlmega.data import limits
from rlmega.data.paths import CODECS, ending
from rlmega.errors import InputError, first_line


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends all become \\n, in a CSV's cells too, so Windows's copy of a file gives the same prompts."""
    import pyarrow

    try:
        with path.open("rb") as raw:
            stream = pyarrow.input_stream(raw, compression=CODECS.get(path.suffix.lower()))
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError:
        hint = ', which Excel calls "CSV UTF-8"' if ending(path) == ".csv" else ""
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8{hint}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None


def refuse_markdown(place: str, line: str) -> None:
    """For a line that can be no part of a cell, as text that was copied from a chat or a page has them."""
    if line.lstrip().startswith(("```", "~~~")):
        raise InputError(f"{place} is a Markdown code fence. Keep only the lines between the two fences.")
    if re.fullmatch(r"\|?( ?:?-{3,}:? ?\|)+( ?:?-{3,}:?)?", line.strip()):
        raise InputError(f"{place} is the rule of a Markdown table. Save the table as CSV.")


def lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_LIMIT + 1), ""), 1):
        if len(line) > limits.ROW_LIMIT:
            raise limits.too_large(f"{path}, line {number}", " If it holds many rows, write one a line.")
        if "\0" in line:  # how UTF-16 without a BOM reads
            raise InputError(f"{path}, line {number} holds a zero byte, so it is not UTF-8 text. Save it as UTF-8.")
        yield line
