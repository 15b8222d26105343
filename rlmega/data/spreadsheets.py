"""CSV and TSV files, as spreadsheets, pandas and people write them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlmega.data import limits
from rlmega.data.columns import NESTED, fold
from rlmega.data.paths import ending
from rlmega.data.text import lines, open_text, refuse_markdown
from rlmega.errors import InputError

_SEPARATORS = ",;\t|"  # Excel writes semicolons where the comma is the decimal mark
_PREAMBLE = 20  # lines in which the header is looked for
_EXCEL_CELL = 32_767  # characters
_DECLARED = re.compile(r'"?sep=(.)"?[,;]*', re.IGNORECASE)
_LOCAL_NUMBER = re.compile(r"-?(\d[\d.]*,\d+|[1-9]\d{0,2}(\.\d{3})+)")
_EXCEL_ERROR = re.compile(r"#(NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!)")


class Expected(NamedTuple):
    """What the reader of a file knows of its columns."""

    headings: Sequence[str] = ()  # the header has one of these
    answer: str = "reward_model.ground_truth"


def read_csv(path: Path, expected: Expected) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every cell is text, and an empty one is None. Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_LIMIT))
    with open_text(path) as file:
        rest = lines(path, file)
        first = list(itertools.islice(rest, _PREAMBLE))
        skipped, separator = _find_header(path, first, expected)
        for number, line in enumerate(first[: skipped + 2], 1):
            if number <= skipped + 1 or "|" in line:
                refuse_markdown(f"{path}, line {number}", line)
        spaced = f"{separator} " in "".join(first[skipped : skipped + 1])  # elsewhere a cell's first space is its own
        text = itertools.chain(first[skipped:], rest)
        table = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        names: list[str] = []
        number = skipped
        try:
            for number, cells in enumerate(table, skipped + 1):
                place = f"{path}, row {number}"
                bare = [cell.strip().removeprefix("\ufeff") for cell in cells]
                if not any(bare) or bare == header:  # files that were joined repeat their header
                    continue
                if header:
                    _check_width(place, header, cells, separator)
                    yield place, _row(place, names, cells, expected.answer if separator == ";" else None)
                else:
                    header = bare
                    names = _names(place, header)
        except csv.Error as error:
            place = f"{path}, row {number + 1}"
            if "field limit" in str(error):
                raise limits.too_large(place, " Or a quote there is never closed.") from None
            raise InputError(f"{place} is not valid CSV ({error}). Check its quotes.") from None


def _find_header(path: Path, first: list[str], expected: Expected) -> tuple[int, str]:
    """How many lines, such as a title, stand above the header, and what separates its cells."""
    wanted = {fold(name) for heading in expected.headings for name in (heading, heading.partition(".")[0])}
    usual = "\t" if ending(path) == ".tsv" else ","
    candidates = []
    for index, line in enumerate(first):
        declared = _DECLARED.fullmatch(line.strip("\n"))
        if declared:
            usual = declared[1]
        elif line.strip():
            separator = max(usual + _SEPARATORS, key=line.count)
            if any(fold(cell.strip().strip('"')) in wanted for cell in line.split(separator)):
                return index, separator
            candidates.append((index, separator))
    return candidates[0] if candidates else (len(first), usual)


def _names(place: str, header: list[str]) -> list[str]:
    names = []
    for name in header:
        outer, dot, inner = name.partition(".")
        recased = dot and fold(outer) in NESTED and outer not in NESTED  # then so is the part after the dot
        names.append(f"{fold(outer)}.{fold(inner)}" if recased else name)
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{place} names the column {name!r:.80} twice. Rename one.")
        seen.add(name)
    return names


def _check_width(place: str, header: list[str], cells: list[str], separator: str) -> None:
    if any(header[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(
            f"{place} has {len(cells)} cell(s), and the header, {separator.join(header)!r:.80}, has {len(header)}. "
            f"The header must name the columns, with no title above it or note below the rows, and a cell that holds "
            f"{separator!r} must be in quotes."
        )
    if sum(map(len, cells)) > limits.ROW_LIMIT:
        raise limits.too_large(place)


def _row(place: str, names: list[str], cells: list[str], local_answer: str | None) -> dict[str, Any]:
    """`local_answer` is the column whose numbers may have been written with a decimal comma."""
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if not name:  # pandas' index has none
            continue
        if len(cell) == _EXCEL_CELL:
            raise InputError(f"{place}: {name} has {_EXCEL_CELL} characters, where Excel cuts a cell off. Use JSONL.")
        if _EXCEL_ERROR.fullmatch(cell):
            raise InputError(f"{place}: {name} is {cell}, where a spreadsheet took text for a formula. Restore it.")
        if local_answer and fold(name) == fold(local_answer) and _LOCAL_NUMBER.fullmatch(cell.strip()):
            raise InputError(
                f"{place}: in a file with semicolons, {cell!r:.80} could be either of two numbers. "
                "Save the file with commas between cells and a point before decimals."
            )
        row[name] = cell or None
    return row
