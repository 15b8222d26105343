"""Parquet, JSON and CSV files as a stream of rows, each with the place that an error should name."""

import contextlib
import csv
import itertools
import json
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

from rlmega.config.checks import require
from rlmega.data import sorting, sums
from rlmega.data.store import progress, store
from rlmega.disk import replacing
from rlmega.errors import InputError, first_line

T = TypeVar("T")
Rows = Iterator[tuple[str, dict[str, Any]]]

BUILTIN = {
    "builtin:sorting/train": sorting.train_rows,
    "builtin:sorting/test": sorting.test_rows,
    "builtin:sums/train": sums.train_rows,
    "builtin:sums/test": sums.test_rows,
}
ROW_LIMIT = 32 * 2**20  # characters of a text file, or bytes of parquet once decompressed
_PREPARED = {"gsm8k": "GSM8K", "geo3k": "Geometry3K"}
_CHUNK = 2**20
_EXCEL_CELL = 32_767  # characters
_SPACE = re.compile(r"\s*")
_LOCAL_NUMBER = re.compile(r"-?(\d[\d.]*,\d+|[1-9]\d{0,2}(\.\d{3})+)")


def load(files: Sequence[str], parse: Callable[[str, dict[str, Any]], T]) -> Sequence[T]:
    """What `parse` makes of every row's place and columns, kept on disk."""

    def parsed() -> Iterator[T]:
        for name in files:
            place = None
            for place, raw in read_rows(name):
                yield parse(place, raw)
            require(place is not None, f"The data file {name} has no rows.")

    return store(parsed())


def read_rows(name: str) -> Rows:
    if name in BUILTIN:
        return ((f"{name}, row {number}", row) for number, row in enumerate(BUILTIN[name](), 1))
    path = Path(name).expanduser()
    if not path.is_file():
        prepared = path.suffix == ".parquet" and _PREPARED.get(path.parent.name)
        hint = f" `rlmega data {path.parent.name}` writes {prepared}'s files." if prepared else ""
        problem = "is a folder; list the files in it" if path.is_dir() else "does not exist. Check the path"
        raise InputError(f"The data file {name} {problem}.{hint}")
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        return progress(_read_json(path), f"reading {path}")
    if path.suffix.lower() in (".csv", ".tsv"):
        return progress(_read_csv(path), f"reading {path}")
    raise InputError(f"Cannot tell the format of {name}. Data files end in .parquet, .jsonl, .json, .csv or .tsv.")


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


def _too_large(place: str, hint: str = "") -> InputError:
    return InputError(f"{place} is over {ROW_LIMIT // 2**20} MiB, the limit for one row. Shorten or remove it.{hint}")


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Line ends all become \\n, in a CSV's cells too, so Windows's copy of a file gives the same prompts."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        hint = ', which Excel calls "CSV UTF-8"' if path.suffix.lower() == ".csv" else ""
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8{hint}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise _too_large(f"{path}, line {number}", " If it holds many rows, write one a line.")
        yield line


def _read_json(path: Path) -> Rows:
    with _open_text(path) as file:
        start = file.read(_CHUNK).lstrip()
        if start.startswith("["):
            yield from _read_array(path, file, start)
            return
    for place, row in read_jsonl(path):
        if row and all(isinstance(column, dict) and "0" in column for column in row.values()):
            raise InputError(f"{place} holds a whole table, by columns. In pandas, use to_json(orient='records').")
        yield place, row


def read_jsonl(path: Path) -> Rows:
    with _open_text(path) as file:
        for number, line in enumerate(_lines(path, file), 1):
            if not line.strip():
                continue
            place = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{place} is not valid JSON ({reason}). Write one object a line.") from None
            if not isinstance(row, dict):
                raise InputError(f"{place} is a {type(row).__name__}, not an object. Write one object a line.")
            yield place, row


def _read_array(path: Path, file: TextIO, text: str) -> Rows:
    """An item at a time. `text` is a window on the file, and starts at the opening bracket."""
    decode, at = json.JSONDecoder().raw_decode, 1

    def peek() -> str:
        """Moves to the next character that is not white space. Empty at the end of the file."""
        nonlocal text, at
        while text and (at := _SPACE.match(text, at).end()) == len(text):  # type: ignore[union-attr]
            text, at = file.read(_CHUNK), 0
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
            except (ValueError, RecursionError) as error:  # or the window ends within the item
                reason = getattr(error, "msg", str(error))
                cut = reason.startswith("Unterminated") or len(text) - getattr(error, "pos", 0) < 16
            text, at = text[at:], 0
            if cut and len(text) > ROW_LIMIT:
                raise _too_large(place)
            more = file.read(min(max(len(text), _CHUNK), ROW_LIMIT + 1 - len(text))) if cut else ""
            require(bool(more), f"{place} is not valid JSON ({reason}). Mend it, or see if the file was cut short.")
            text += more
        yield place, row
        require(peek() in ("", ",", "]"), f"{place} has no comma after it. Add one.")
        at += peek() == ","
    at += 1
    require(not peek(), f"{path} goes on after its array ends. Write one array, or one object a line.")


def _read_csv(path: Path) -> Rows:
    """Every cell is text, and an empty one is absent. Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    with _open_text(path) as file:
        header = next((line for line in _lines(path, file) if line.strip()), "")
        separator = max(",;\t", key=header.count)  # Excel writes semicolons where the comma is the decimal mark
        file.seek(0)
        spaced = f"{separator} " in header  # typed by hand; elsewhere a cell's first space is its own
        table = csv.reader(_lines(path, file), delimiter=separator, skipinitialspace=spaced, strict=True)
        names: list[str] = []
        number = 0
        try:
            for number, cells in enumerate(table, 1):
                place = f"{path}, row {number}"
                if not any(cell.strip() for cell in cells):
                    continue
                if names:
                    yield place, _csv_row(place, names, cells, separator)
                    continue
                names = [cell.strip() for cell in cells]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{place} names the column {twice[0]!r} twice. Rename one.")
        except csv.Error as error:
            place = f"{path}, row {number + 1}"
            if "field limit" in str(error):
                raise _too_large(place, " Or a quote there is never closed.") from None
            raise InputError(f"{place} is not valid CSV ({error}). Check its quotes.") from None


def _csv_row(place: str, names: list[str], cells: list[str], separator: str) -> dict[str, Any]:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise InputError(
            f"{place} has {len(cells)} cell(s), and the header, {separator.join(names)!r:.80}, has {len(names)}. "
            f"The first row must name the columns, and a cell that holds {separator!r} must be in quotes."
        )
    if sum(map(len, cells)) > ROW_LIMIT:
        raise _too_large(place)
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if not name or not cell:  # pandas' index has no name
            continue
        if len(cell) == _EXCEL_CELL:
            raise InputError(f"{place}: {name} has {_EXCEL_CELL} characters, where Excel cuts a cell off. Use JSONL.")
        if separator == ";" and name == "reward_model.ground_truth" and _LOCAL_NUMBER.fullmatch(cell.strip()):
            raise InputError(
                f"{place}: in a file with semicolons, {cell!r:.80} could be either of two numbers. "
                "Save the file with commas between cells and a point before decimals."
            )
        outer, dot, inner = name.partition(".")
        if dot and outer in ("reward_model", "extra_info") and outer not in names:
            row.setdefault(outer, {})[inner] = cell
        else:
            row[name] = cell
    return row


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        # Unbuffered, Arrow reads a row group's whole columns at once, and pandas puts a million rows in one.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_CHUNK, pre_buffer=False) as file:
            yield from progress(_parquet_rows(path, file), f"reading {path}", file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as parquet: {first_line(error)}") from None


def _parquet_rows(path: Path, file: Any) -> Rows:
    number = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        mean = group.total_byte_size // max(1, group.num_rows)
        if mean > ROW_LIMIT:  # known from the footer, with nothing decompressed
            rows = f"one of rows {number + 1} to" if group.num_rows > 1 else "row"
            raise _too_large(f"{path}, {rows} {number + group.num_rows}")
        size = min(256, 1 + 8 * _CHUNK // max(1, mean))
        for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
            suspect = batch.nbytes > ROW_LIMIT
            for row in batch.to_pylist():
                number += 1
                if suspect and len(pickle.dumps(row)) > ROW_LIMIT:
                    raise _too_large(f"{path}, row {number}")
                yield f"{path}, row {number}", row
