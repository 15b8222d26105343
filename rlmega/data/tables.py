"""Parquet and Arrow files. A row is measured before it is unpacked, since a repeated cell is stored only once."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from rlmega.data import limits
from rlmega.data.store import progress
from rlmega.errors import InputError, first_line

Rows = Iterator[tuple[str, dict[str, Any]]]

_BUFFER = 2**20
_BATCH_BYTES = 8 * 2**20
_BATCH_ROWS = 256
_GROUP_ALLOWANCE = 256 * 2**20  # a row group's pages may have to be in memory together
_OBJECT_BYTES = 64
_ERRORS = (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError, ValueError)


def read_parquet(path: Path) -> Rows:
    try:
        with _open_parquet(path) as file:
            yield from progress(_rows(path, _parquet_batches(path, file)), f"reading {path}", file.metadata.num_rows)
    except _ERRORS as error:
        raise _unreadable(path, "parquet", error) from None


def read_arrow(path: Path) -> Rows:
    """The stream format, which the datasets library writes, or the file format, which Feather is."""
    try:
        with pyarrow.memory_map(str(path)) as source:
            if source.read_at(6, 0) == b"ARROW1":
                file = pyarrow.ipc.open_file(source)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
            yield from progress(_rows(path, batches), f"reading {path}")
    except _ERRORS as error:
        raise _unreadable(path, "Arrow", error) from None


def _unreadable(path: Path, kind: str, error: Exception) -> InputError:
    if any(words in str(error).lower() for words in ("recursion", "too deeply nested", "nesting depth")):
        return limits.too_deep(f"{path}: a column")
    return InputError(f"Cannot read {path} as {kind}: {first_line(error)}")


def _open_parquet(path: Path, **options: Any) -> Any:
    # Unbuffered, Arrow reads a row group's whole columns at once, and pandas puts a million rows in one.
    return pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False, **options)


def _rows(path: Path, batches: Iterable[Any]) -> Rows:
    number = 0
    convert = None
    for batch in batches:
        if convert is None:
            for field in batch.schema:
                _check_depth(path, field)
            convert = {field.name: _converter(field.type) for field in batch.schema}
        sizes = sum(map(_sizes, batch.columns), np.zeros(len(batch), np.int64))
        _check_sizes(path, number, sizes)
        step = _batch_size(int(sizes.max(initial=1)))
        for start in range(0, len(batch), step):
            for row in batch.slice(start, step).to_pylist():
                number += 1
                yield f"{path}, row {number}", {name: convert[name](value) for name, value in row.items()}


def _batch_size(row_bytes: int) -> int:
    return min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, row_bytes))


def _check_sizes(path: Path, rows_before: int, sizes: np.ndarray) -> None:
    over = np.flatnonzero(sizes > limits.ROW_LIMIT)
    if len(over):
        raise limits.too_large(f"{path}, row {rows_before + over[0] + 1}")


def _check_depth(path: Path, field: Any) -> None:
    level = [field.type]
    for _ in range(limits.DEPTH_LIMIT + 1):
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if level:
        raise limits.too_deep(f"{path}: {field.name:.80}")


def _parquet_batches(path: Path, file: Any) -> Iterator[Any]:
    """Few enough rows at a time that the largest of their row group would fit."""
    rows_before = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        chunks = [group.column(column) for column in range(group.num_columns)]
        widths = [max(limits.VALUE_BYTES, file.schema.column(column).length) for column in range(group.num_columns)]
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        unpacked = max(stored, sum(chunk.num_values * width for chunk, width in zip(chunks, widths, strict=True)))
        mean = unpacked // max(1, group.num_rows)
        if mean > limits.ROW_LIMIT:  # known from the footer, with nothing decompressed
            rows = f"one of rows {rows_before + 1} to" if group.num_rows > 1 else "row"
            raise limits.too_large(f"{path}, {rows} {rows_before + group.num_rows}")
        limits.check_expansion(path, unpacked, _GROUP_ALLOWANCE)
        largest = mean
        for column, chunk in enumerate(chunks):
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # any value may repeat the one before it
                largest += chunk.total_uncompressed_size
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                largest += _largest_coded_row(path, file.metadata, index, column, rows_before)
        yield from file.iter_batches(_batch_size(largest), row_groups=[index], use_threads=False)
        rows_before += group.num_rows


def _largest_coded_row(path: Path, metadata: Any, group: int, column: int, rows_before: int) -> int:
    """The most bytes that one row takes from a column's dictionary, found without copying them."""
    largest = 0
    with _open_parquet(path, metadata=metadata, read_dictionary=[column]) as file:
        entries = None
        for batch in file.reader.iter_batches(_BATCH_ROWS, [group], column_indices=[column], use_threads=False):
            sizes = _sizes(batch.column(0))
            _check_sizes(path, rows_before, sizes)
            largest = max(largest, int(sizes.max(initial=0)))
            rows_before += len(batch)
            # Once a writer's dictionary is full it stores values plainly, and the reader adds each of those to it.
            found = _dictionary_entries(batch.column(0))
            if entries and found > entries:
                break
            entries = found
    return largest


def _dictionary_entries(array: Any) -> int:
    """Of an array with one leaf."""
    if types.is_dictionary(array.type):
        return len(array.dictionary)
    if types.is_struct(array.type):
        return _dictionary_entries(array.field(0))
    return _dictionary_entries(array.values) if _is_list(array.type) else 0


def _is_list(kind: Any) -> bool:
    return bool(
        types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or types.is_map(kind)
    )


def _sizes(array: Any) -> np.ndarray:
    """Roughly the bytes that each element takes once it is unpacked."""
    kind = array.type
    if isinstance(array, pyarrow.ExtensionArray):
        return _sizes(array.storage)
    if types.is_dictionary(kind):
        entries = np.append(_sizes(array.dictionary), limits.VALUE_BYTES)  # the last is for null
        return entries[array.indices.cast(pyarrow.int64()).fill_null(-1).to_numpy()]
    if types.is_struct(kind):
        fields = (array.field(index) for index in range(kind.num_fields))
        return sum(map(_sizes, fields), np.full(len(array), _OBJECT_BYTES))
    if _is_list(kind):
        if types.is_fixed_size_list(kind):
            offsets = (array.offset + np.arange(len(array) + 1)) * kind.list_size
        else:
            offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
        return limits.VALUE_BYTES + np.diff(_running_size(array.values, offsets))
    if types.is_string_view(kind) or types.is_binary_view(kind):  # each view is four words, its length first
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return limits.VALUE_BYTES + lengths.astype(np.int64)
    if kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary()):
        return limits.VALUE_BYTES + pyarrow.compute.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(array), max(limits.VALUE_BYTES, array.nbytes // max(1, len(array))))


def _running_size(values: Any, offsets: np.ndarray) -> np.ndarray:
    """The size of the values up to each offset, summed in pieces so that measuring takes little memory itself."""
    totals = np.zeros(len(offsets), np.int64)
    for start in range(int(offsets[0]), int(offsets[-1]), _BUFFER):
        sums = np.append(0, np.cumsum(_sizes(values.slice(start, min(_BUFFER, int(offsets[-1]) - start)))))
        totals += sums[np.clip(offsets.astype(np.int64) - start, 0, len(sums) - 1)]
    return totals


def _converter(kind: Any) -> Callable[[Any], Any]:
    """From a value of this type, as pyarrow gives it, to what the same row gives from JSON."""
    if types.is_struct(kind):
        convert = _struct_converter(kind)
    elif types.is_map(kind):
        item = _converter(kind.item_type)

        def convert(value: Any) -> Any:
            return {key: item(entry) for key, entry in value}

    elif _is_list(kind) and types.is_nested(kind.value_type):
        item = _converter(kind.value_type)

        def convert(value: Any) -> Any:
            return list(map(item, value))

    else:
        return lambda value: value
    return lambda value: None if value is None else convert(value)


def _struct_converter(kind: Any) -> Callable[[Any], Any]:
    """A struct has the keys of all rows, with null for those that a row lacks, and these are taken out again.

    A key that is null in every row was written so by someone. It stays in the rows that lack no other key.
    """
    fields = {field.name: _converter(field.type) for field in kind}
    always_null = sum(types.is_null(field.type) for field in kind)

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        whole = sum(item is None for item in value.values()) == always_null < len(value)
        return {name: fields[name](item) for name, item in value.items() if whole or item is not None}

    return convert
