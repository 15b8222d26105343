"""From a name in the config to the files that it stands for: one file, a glob or a folder."""

import glob
import json
import os
import re
from pathlib import Path

from rlmega.config.checks import require
from rlmega.errors import InputError

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}  # by pyarrow's names
_TEXT = {".jsonl": "json", ".json": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_FORMATS = _TEXT | {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_METADATA = {"state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # of the datasets library
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_CHOOSE = "Name the files that you mean, or a folder or glob that holds only those."
_PREPARED = {"gsm8k": "GSM8K", "geo3k": "Geometry3K"}


def find_files(name: str) -> list[Path]:
    """In the order in which they are read. Each has a known format."""
    path = Path(name).expanduser()
    if path.exists():
        found = [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        found = sorted((match for match in matches if match.name not in _METADATA), key=_natural_order)
    if not found:
        raise _missing(name, path)
    if "**" in name:  # which matches the files in those folders as well
        found = [match for match in found if match.is_file()]
    files = [file for match in found for file in (_files_in(match) if match.is_dir() else [match])]
    require(bool(files), f"No data file matches {name}. Check the path.")
    for file in files:
        format_of(file)
    _check_one_split(f"The glob {name}", files)
    return files


def ending(path: Path) -> str:
    """The suffix that names the format, which may stand before a codec's."""
    suffix = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    return inner if suffix in CODECS and inner in _TEXT else suffix


def format_of(path: Path) -> str:
    if ending(path) not in _FORMATS:
        raise InputError(
            f"Cannot tell the format of {path}. Data files end in one of {', '.join(_FORMATS)}. "
            f"JSON and CSV may have one of {', '.join(CODECS)} after that."
        )
    return _FORMATS[ending(path)]


def _missing(name: str, path: Path) -> InputError:
    if re.search(r"[*?]", name):
        return InputError(f"No data file matches {name}. Check the path.")
    prepared = path.suffix == ".parquet" and _PREPARED.get(path.parent.name)
    hint = f" `rlmega data {path.parent.name}` writes {prepared}'s files." if prepared else ""
    return InputError(f"The data file {name} does not exist. Check the path.{hint}")


def _files_in(folder: Path) -> list[Path]:
    """The shards of one split. A folder with more than that is refused, or a test set would be trained on."""
    if (folder / "state.json").is_file():
        return _saved_shards(folder)
    shards = sorted((file for file in folder.rglob("*") if _is_shard(file, folder)), key=_natural_order)
    require(bool(shards), f"The folder {folder} holds no data files. They end in one of {', '.join(_FORMATS)}.")
    _check_one_split(f"The folder {folder}", shards)
    formats = sorted({format_of(file) for file in shards})
    require(len(formats) == 1, f"The folder {folder} holds several formats ({', '.join(formats)}). {_CHOOSE}")
    for file in shards:
        require(
            "=" not in str(file.parent.relative_to(folder)),
            f"The folder {folder} is partitioned, as in {file.parent.name}, so its files lack that column. "
            "Save it without partitions, or name the files with a glob if the column is not needed.",
        )
    return shards


def _check_one_split(what: str, files: list[Path]) -> None:
    """Files that are named for a held-out split may not be read with any that are not."""
    shared = os.path.commonpath([file.absolute().parent for file in files])
    names = (str(file.absolute()).removeprefix(shared).lower() for file in files)
    kinds = {frozenset(re.findall("[a-z]+", name)) & _SPLITS for name in names}
    splits = sorted({split for kind in kinds for split in kind or ["unnamed"]})
    is_mixed = len(kinds) > 1 and not set(splits) <= {"train", "training", "unnamed"}
    require(not is_mixed, f"{what} holds several splits ({', '.join(splits)}). {_CHOOSE}")


def _is_shard(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    named_as_data = any(suffix.lower() in _FORMATS for suffix in file.suffixes)
    return named_as_data and not hidden and file.name not in _METADATA and file.is_file()


def _saved_shards(folder: Path) -> list[Path]:
    """Of a folder from `Dataset.save_to_disk`. Its other Arrow files are caches."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        shards = [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{folder / 'state.json'} does not list the folder's files, as save_to_disk does. Name them with a glob."
        ) from None
    for shard in shards:
        require(shard.is_file(), f"{folder} lacks {shard.name}, which its state.json lists. Copy or save it again.")
    return shards


def _natural_order(path: Path) -> list[str]:
    """Puts part-2 before part-10."""
    return [re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path)), str(path)]
