"""Parquet and JSONL files as rows, each with the place that an error should name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlmega.data import sums
from rlmega.errors import InputError, first_line

BUILTIN = {"builtin:sums/train": sums.train_rows, "builtin:sums/test": sums.test_rows}


def read_rows(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if name in BUILTIN:
        return ((f"{name}, row {number}", row) for number, row in enumerate(BUILTIN[name](), 1))
    path = Path(name).expanduser()
    if not path.is_file():
        hint = " `rlmega data gsm8k` writes GSM8K's files." if path.match("gsm8k/*.parquet") else ""
        problem = "is a folder; list the files in it" if path.is_dir() else "does not exist. Check the path"
        raise InputError(f"The data file {name} {problem}.{hint}")
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        return read_jsonl(path)
    raise InputError(f"Cannot tell the format of {name}. Data files end in .parquet or .jsonl.")


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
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
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _read_parquet(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as parquet: {first_line(error)}") from None
