"""Data files as a stream of rows, each with the place that an error should name."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

from rlmega.config.checks import require
from rlmega.data import limits, sorting, sums
from rlmega.data.columns import Columns, nest
from rlmega.data.paths import find_files, format_of
from rlmega.data.spreadsheets import Expected, read_csv
from rlmega.data.store import progress, store
from rlmega.data.text import lines, open_text, refuse_markdown
from rlmega.errors import InputError
from rlmega.support.disk import replacing

T = TypeVar("T")
Rows = Iterator[tuple[str, dict[str, Any]]]

BUILTIN = {
    "builtin:sorting/train": sorting.train_rows,
    "builtin:sorting/test": sorting.test_rows,
    "builtin:sums/train": sums.train_rows,
    "builtin:sums/test": sums.test_rows,
}
_CHUNK = 2**20
_FILE_ALLOWANCE = 2**30  # bytes of rows; each rank keeps a copy on disk
_SPACE = re.compile(r"\s*")


def load(names: Sequence[str], parse: Callable[[Columns], T], expected: Expected) -> Sequence[T]:
    """What `parse` makes of every row, kept on disk."""

    def parsed() -> Iterator[T]:
        for name in names:
            place = None
            for place, raw in read_rows(name, expected):
                yield parse(Columns(place, nest(raw)))
            require(place is not None, f"The data file {name} has no rows.")

    return store(parsed())


def read_rows(name: str, expected: Expected | None = None) -> Rows:
    """Of a file, a glob or a folder. Refuses a missing one at once, and reads no row until it is iterated."""
    if name in BUILTIN:
        return ((f"{name}, row {number}", row) for number, row in enumerate(BUILTIN[name](), 1))
    files = find_files(name)
    return itertools.chain.from_iterable(_within_limits(path, _read(path, expected or Expected())) for path in files)


def _read(path: Path, expected: Expected) -> Rows:
    kind = format_of(path)
    if kind == "json":
        return progress(_read_json(path), f"reading {path}")
    if kind == "csv":
        return progress(read_csv(path, expected), f"reading {path}")
    from rlmega.data import tables  # it imports pyarrow, which a missing file should not wait for

    return tables.read_parquet(path) if kind == "parquet" else tables.read_arrow(path)


def _within_limits(path: Path, rows: Rows) -> Rows:
    size = 0
    for place, row in rows:
        size += sum(limits.measure(place, key, value) for key, value in row.items())
        limits.check_expansion(path, size, _FILE_ALLOWANCE)
        yield place, row


def download(source: str, name: str, offline: str) -> str:
    """One file of a data set on the hub. `offline` says what --local-dir would have to hold."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(source, name, repo_type="dataset")
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise InputError(
            f"The Hugging Face hub did not supply {source} ({type(error).__name__}). Check your connection, or pass "
            f"--local-dir with {offline}."
        ) from None


def write_splits(
    folder: Path, locate: Callable[[str], str], convert: Callable[[str, dict[str, Any], str, int], dict[str, Any]]
) -> dict[Path, int]:
    """Writes train.parquet and test.parquet, once both have been read. Returns the rows in each file.

    `locate` gives a split's source file. `convert` takes a row's place, its columns, its split and its index.
    """
    import pyarrow
    import pyarrow.parquet

    tables = {}
    for split in ("train", "test"):
        source = locate(split)
        rows = [convert(place, raw, split, index) for index, (place, raw) in enumerate(read_rows(source))]
        require(bool(rows), f"{source} has no rows.")
        tables[folder / f"{split}.parquet"] = pyarrow.Table.from_pylist(rows)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, table in tables.items():
            with replacing(path) as partial:
                pyarrow.parquet.write_table(table, partial)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}") from None
    return {path: len(table) for path, table in tables.items()}


def _read_json(path: Path) -> Rows:
    with open_text(path) as file:
        start = file.read(_CHUNK).lstrip()
        if start.startswith("["):
            yield from _read_array(path, file, start)
            return
    for place, row in read_jsonl(path):
        if row and all(isinstance(column, dict) and "0" in column for column in row.values()):
            raise InputError(f"{place} holds a whole table, by columns. In pandas, use to_json(orient='records').")
        yield place, row


def read_jsonl(path: Path) -> Rows:
    with open_text(path) as file:
        for number, line in enumerate(lines(path, file), 1):
            if not line.strip():
                continue
            place = f"{path}, line {number}"
            try:
                row = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their BOMs
            except RecursionError:
                raise limits.too_deep(place) from None
            except ValueError as error:
                refuse_markdown(place, line)
                reason = getattr(error, "msg", error)
                raise InputError(f"{place} is not valid JSON ({reason}). Write one object a line.") from None
            if not isinstance(row, dict):
                raise InputError(f"{place} is a {type(row).__name__}, not an object. Write one object a line.")
            yield place, row


def _read_array(path: Path, file: TextIO, text: str) -> Rows:
    """An item at a time. `text` is a window on the file, and starts at the opening bracket."""
    decode = json.JSONDecoder().raw_decode
    at = 1

    def peek() -> str:
        """Moves to the next character that is not white space. Empty at the end of the file."""
        nonlocal text, at
        while text:
            at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
            if at < len(text):
                break
            text = file.read(_CHUNK)
            at = 0
        return text[at : at + 1]

    for number in itertools.count(1):
        place = f"{path}, item {number}"
        if peek() == "]":
            break
        require(bool(peek()), f"{path} ends before its array does. It may have been cut short.")
        require(peek() == "{", f"{place} is not an object. The array must hold one object a row.")
        while True:
            try:
                row, at = decode(text, at)
                break
            except RecursionError:
                raise limits.too_deep(place) from None
            except ValueError as error:  # or the window ends within the item
                reason = getattr(error, "msg", str(error))
                cut = reason.startswith("Unterminated") or len(text) - getattr(error, "pos", 0) < 16
            text = text[at:]
            at = 0
            if cut and len(text) > limits.ROW_LIMIT:
                raise limits.too_large(place)
            more = file.read(min(max(len(text), _CHUNK), limits.ROW_LIMIT + 1 - len(text))) if cut else ""
            require(bool(more), f"{place} is not valid JSON ({reason}). Mend it, or see if the file was cut short.")
            text += more
        yield place, row
        require(peek() in ("", ",", "]"), f"{place} has no comma after it. Add one.")
        at += peek() == ","
    at += 1
    require(not peek(), f"{path} goes on after its array ends. Write one array, or one object a line.")
