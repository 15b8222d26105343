"""A run's data once it is checked and tokenised, kept in its folder for the other ranks and for a resume.

It is only a cache. Whatever is missing, damaged or made from other inputs is made again.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
import pickle
import types
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlmega.config import Config
from rlmega.config.write import comparable_settings
from rlmega.data.files import BUILTIN
from rlmega.data.paths import find_files
from rlmega.data.prompts import read_template
from rlmega.data.store import store_records
from rlmega.models.files import model_files
from rlmega.runs.inputs import Inputs
from rlmega.support.release import VERSION
from rlmega.support.secrets import revealed

FOLDER = ".prepared"
# The settings that the rows, their checks and their hashes depend on, by prefix, and those among them that they do not.
_KEYS = (
    *("data.", "sft.", "reward.", "rollout.function", "rollout.tools.", "rollout.val.", "model.trust_remote_code"),
    *("teacher.", "algorithm.loss"),
)
_OTHERS = ("data.prompts_per_step", "data.epochs", "data.shuffle", "reward.workers", "reward.concurrency")
_FACTS = ("lengths", "data_warnings", "has_images", "census", "hashes")  # of Inputs
# A run's folder may come from someone else, so the records may name nothing that runs code.
_PLAIN = {
    "rlmega.data.images": ("ImageSpan",),
    "rlmega.data.lengths": ("Lengths",),
    "rlmega.data.mixing": ("Census",),
    "rlmega.data.prompts": ("Prompt",),
    "rlmega.data.rows": ("Row",),
    "rlmega.data.transcripts": ("Passage", "Transcript"),
    "array": ("array", "_array_reconstructor"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "numpy": ("dtype",),
    "numpy.core.numeric": ("_frombuffer",),
    "numpy._core.numeric": ("_frombuffer",),
}


def prepared_file(config: Config, tools: Any = None) -> Path:
    """Its name comes from the data's content and settings. `tools` are their schemas, if the template shows any."""
    every = comparable_settings(config)
    settings = {name: value for name, value in every.items() if name.startswith(_KEYS) and name not in _OTHERS}
    names = [name for name in (*config.data.train_files, *config.data.val_files) if name not in BUILTIN]
    files = [(str(path), _file_hash(path)) for name in names for path in find_files(name)]
    template = read_template(config.data.chat_template) if config.data.chat_template else None
    versions = VERSION, importlib.metadata.version("transformers"), importlib.metadata.version("tokenizers")
    variables = revealed(config.data.chat_template_kwargs)  # even a secret one is in the prompts
    parts = [config.loop.data, config.has_teacher, settings, variables, files, template, tools, versions]
    key = json.dumps(parts, default=str)
    return config.run_folder / FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()}.zip"


def load_prepared(inputs: Inputs) -> bool:
    """Fills `inputs` from their file, if that was made with the same models' files and the same images."""
    assert inputs.prepared
    try:
        with zipfile.ZipFile(inputs.prepared) as archive:
            models, images, found = _loads(archive.read("facts"))
            if models != _model_hashes(inputs) or images != {path: _stamp(path) for path in images}:
                return False
            for name in inputs.sequences:
                with archive.open(name) as member:
                    found[name] = store_records(_records(member), _loads)
    except (OSError, EOFError, KeyError, zipfile.BadZipFile, pickle.UnpicklingError):
        return False
    for name in (*_FACTS, *inputs.sequences):
        setattr(inputs, name, found[name])
    inputs.prepared = None
    return True


def keep_prepared(inputs: Inputs, tidy: bool) -> None:
    """Writes what was made anew. With `tidy`, what was made from earlier data goes."""
    file = inputs.prepared
    if not file:
        return
    partial = file.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError, pickle.PicklingError):
        file.parent.mkdir(exist_ok=True)
        for earlier in file.parent.iterdir() if tidy else ():
            earlier.unlink()
        try:
            _write(inputs, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _write(inputs: Inputs, path: Path) -> None:
    images = {image: _stamp(image) for image in inputs.image_paths()}
    with zipfile.ZipFile(path, "w") as archive:
        facts = {name: getattr(inputs, name) for name in _FACTS}
        archive.writestr("facts", _dumps((_model_hashes(inputs), images, facts)))
        for name in inputs.sequences:
            with archive.open(name, "w", force_zip64=True) as member:
                for record in map(_dumps, getattr(inputs, name)):
                    member.write(len(record).to_bytes(8) + record)


def _records(member: IO[bytes]) -> Iterator[bytes]:
    for size in iter(lambda: member.read(8), b""):
        yield member.read(int.from_bytes(size))


def _model_hashes(inputs: Inputs) -> list[list[str]]:
    """Of all but the weights."""
    sources = [*inputs.sources, *([inputs.reward_model.source] if inputs.reward_model else [])]
    folders = dict.fromkeys(source.folder for source in sources)
    return [[_file_hash(folder / name) for name in model_files(folder)] for folder in folders]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: str) -> tuple[int, int, int]:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_named and value.__qualname__ not in _PLAIN.get(value.__module__, ()):
            raise pickle.PicklingError(value.__qualname__)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in prepared data")
        return super().find_class(module, name)


def _dumps(item: Any) -> bytes:
    record = io.BytesIO()
    _Writer(record, protocol=5).dump(item)
    return record.getvalue()


def _loads(record: bytes) -> Any:
    return _Reader(io.BytesIO(record)).load()
