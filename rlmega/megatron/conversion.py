"""The converter and the merger. Both run in one process on a CPU, and hold a tensor or an output shard at a time."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError
from safetensors.torch import save

from rlmega.config.checks import require
from rlmega.errors import InputError, RunError, first_line
from rlmega.megatron.loading import carried_pieces
from rlmega.megatron.outline import outline
from rlmega.models.bridge import Bridge
from rlmega.models.checkpoint.adapted import AdaptedWeights, SavedAdapters
from rlmega.models.checkpoint.manifest import HF_FILES, MANIFEST, SHARDS, write_manifest
from rlmega.models.checkpoint.peft import peft_adapter
from rlmega.models.checkpoint.saved import SavedWeights, parameters_of
from rlmega.models.checkpoint.shards import Piece, Reader, write_index, write_shard
from rlmega.models.export import (
    SHARD_BYTES,
    Files,
    exported_files,
    small_files,
    use_template,
    write_files,
    write_weights,
)
from rlmega.models.families import CARRIED
from rlmega.models.files import ADAPTER_CONFIG, CONFIG, TEMPLATE, read_json
from rlmega.models.fused import published
from rlmega.models.source import ModelSource
from rlmega.support.disk import sync

T = TypeVar("T")


def convert(source: ModelSource, output: Path, test: bool = False) -> None:
    """Every tensor keeps its dtype, and a quantized one becomes bf16.

    With `test`, the output appears only if it reads back as the source.
    """
    require(not source.saved, f"{source.key}: {source.name} is a Megatron checkpoint already.")
    source.check_supported(longest=1)
    critic = "score.weight" in source.tensors
    bridge = Bridge(source.family, critic)
    expected = outline(source.family, critic)
    plan = [(piece, *found) for piece in expected for found in parameters_of(piece.key, piece.shape)]
    needed = {hf_name for _, name, _ in plan for hf_name in bridge.hf_names(name)}
    missing = sorted(needed - source.tensors.keys())
    if missing:
        raise InputError(f"{source.key}: the weights of {source.name} lack {missing[0]}. Fetch them again.")
    extra = sorted(source.policy_tensors() - needed)
    if extra:
        raise InputError(f"{source.key}: {source.name} holds {extra[0]}, for which its config.json has no place.")

    def pieces() -> Iterator[Piece]:
        for piece, name, index in _progress(plan, len(plan), "converting"):
            shape = (source.hf.vocab_size, *piece.shape[1:]) if piece.padded else piece.shape
            names = bridge.hf_names(name)
            tensor = None
            with contextlib.suppress(RuntimeError):
                tensor = bridge.to_megatron(name, [source.read(hf_name) for hf_name in names])
            if tensor is None or tensor.shape != shape[len(index) :]:
                raise InputError(
                    f"{source.key}: {names[0]} of {source.name} has the shape {list(source.read(names[0]).shape)}, "
                    "which does not fit its config.json. Use the config that was saved with these weights."
                )
            yield Piece.whole(piece.key, shape, index, tensor)
        yield from carried_pieces(source)

    with _new_folder(output) as folder:
        write_index(folder / SHARDS, write_shard(folder / SHARDS, 0, pieces()))
        write_files(folder / HF_FILES, small_files(source, None, critic))
        write_manifest(folder, **source.manifest_entries())
        if test:
            compare(SavedWeights(folder, source.family), source)


def open_saved(source: ModelSource) -> SavedWeights | AdaptedWeights:
    """Checks that the checkpoint holds all of the model that its config.json describes, and no more."""
    if not source.saved:
        raise InputError(f"{source.key}: {source.name} is a Hugging Face model already, not a Megatron checkpoint.")
    saved = source.saved_weights
    if isinstance(saved, AdaptedWeights):  # its base is, by its fingerprint, a model that a run has loaded
        if source.base and source.base.saved:
            open_saved(source.base)  # the fingerprint does not cover its index
        return saved
    expected = outline(source.family, saved.is_critic)
    for piece in expected:
        saved.reader.check_shape(piece.key, piece.shape, piece.padded)
    extra = sorted({key for key in saved.keys if not key.startswith(CARRIED)} - {piece.key for piece in expected})
    if extra:
        raise InputError(f"{source.key}: {saved.reader.index} lists {extra[0]}, for which config.json has no place.")
    return saved


def merge(source: ModelSource, target: Path, shard_bytes: int = SHARD_BYTES) -> None:
    saved = open_saved(source)
    with _new_folder(target) as folder:
        write_files(folder, _files(source, saved.reader, saved.dtype, saved.is_critic))
        tensors = _progress(saved.tensors(), len(saved.names()), "merging")
        write_weights(folder, published(tensors, source.family, source.expert_form), shard_bytes)


def export_adapter(source: ModelSource, target: Path) -> None:
    """Writes PEFT's two files and the tokenizer. The base model is not opened."""
    if not (source.saved and source.lora):
        raise InputError(f"{source.key}: {source.name} is not a checkpoint of a LoRA run. Drop --lora_adapter.")
    saved = SavedAdapters(source.saved, source.lora)
    settings, tensors = peft_adapter(saved, source.family)
    files = _files(source, saved.reader, None, critic=False)
    del files[CONFIG]  # with one, transformers takes the folder for a whole model
    files[ADAPTER_CONFIG] = json.dumps(settings, indent=2).encode() + b"\n"
    files["adapter_model.safetensors"] = save(tensors, {"format": "pt"})
    with _new_folder(target) as folder:
        write_files(folder, files)


def compare(saved: SavedWeights | AdaptedWeights, reference: ModelSource) -> int:
    """Returns the number of tensors. They must be equal once ours are cast to the reference's dtype."""
    require(not reference.saved, f"{reference.key}: {reference.name} is not a Hugging Face model.")
    names = set(saved.names())
    problems = []
    problems += [f"the checkpoint lacks {name}" for name in sorted(reference.exported_tensors() - names)]
    for name, ours in _progress(saved.tensors(), len(names), "comparing"):
        if name not in reference.tensors:
            problems.append(f"{reference.name} lacks {name}")
            continue
        theirs = reference.read(name)
        if theirs.shape != ours.shape:
            problems.append(f"{name} has the shape {list(ours.shape)}, not {list(theirs.shape)}")
        elif not torch.equal(ours.to(theirs.dtype), theirs):
            problems.append(f"{name} differs by up to {(ours.float() - theirs.float()).abs().max():.3g}")
    if problems:
        raise RunError(
            f"The checkpoint and {reference.name} differ in {len(problems)} tensor(s): {'; '.join(problems[:5])}."
        )
    return len(names)


def _files(source: ModelSource, reader: Reader, dtype: torch.dtype | None, critic: bool) -> Files:
    """The small files of an export. A model that was only converted has no run, and keeps its templates."""
    assert source.saved
    files = exported_files(source, dtype, critic)
    if any(key.startswith("optimizer.") for key in reader.shapes):
        settings = read_json(source.saved.parent / MANIFEST).get("run", {}).get("config", {})
        has_own = settings.get("data.chat_template") and TEMPLATE in files and not critic
        use_template(files, files[TEMPLATE].decode() if has_own else None)
    return files


def _progress(items: Iterable[T], total: int, activity: str) -> Iterable[T]:
    return track(items, activity, total, console=Console(stderr=True))


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose content appears at `path` only when it is whole."""
    path = path.expanduser().resolve()
    # An empty folder that exists may be a mount point, which cannot be replaced.
    partial = (path if path.is_dir() else path.parent) / f"{path.name}.{os.getpid()}.partial"
    try:
        require(
            not (path.name == HF_FILES and (path.parent / SHARDS).is_dir()),
            f"{path} is part of a checkpoint, which keeps its config and tokenizer there. Choose a folder outside it.",
        )
        require(
            not path.exists() or (path.is_dir() and not any(path.iterdir())),
            f"{path} exists and is not an empty folder. Choose another, or delete it.",
        )
        partial.mkdir(parents=True)
        yield partial
        for file in partial.rglob("*"):
            sync(file)
        if partial.parent == path:
            for entry in sorted(partial.iterdir(), key=lambda entry: entry.name in ("config.json", MANIFEST)):
                entry.rename(path / entry.name)
        else:
            partial.rename(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {first_line(error)}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
