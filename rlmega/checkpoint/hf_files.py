"""A Hugging Face model's folder: the small files, and the weights in shards."""

import copy
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlmega.models.source import SMALL_FILES, ModelSource, overlooked_settings

SHARD_BYTES = 2 * 10**9
_INDEX = "model.safetensors.index.json"


def small_files(source: ModelSource, dtype: torch.dtype | None, critic: bool) -> dict[str, bytes]:
    """The config, tokenizer, processor, chat templates and generation config, by their names within the folder."""
    folder = source.folder
    paths = [path for pattern in (*SMALL_FILES, "additional_chat_templates/*") for path in folder.glob(pattern)]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}
    files = {name: content for name, content in files.items() if not name.endswith(".index.json")}
    original = json.loads(files["config.json"])
    config = copy.deepcopy(original) | overlooked_settings(original)
    if dtype:
        for part in filter(None, (config, config.get("text_config"), config.get("vision_config"))):
            for spelling in {"dtype", "torch_dtype"} & part.keys() or ({"dtype"} if part is config else ()):
                part[spelling] = str(dtype).removeprefix("torch.")
    if config.get("num_nextn_predict_layers"):  # multi-token prediction is not trained, and its layers are left out
        config["num_nextn_predict_layers"] = 0
    if critic:
        architecture = f"{type(source.hf).__name__.removesuffix('Config')}ForTokenClassification"
        config |= {"architectures": [architecture], "classifier_dropout": 0.0}
        config |= {"id2label": {"0": "value"}, "label2id": {"value": 0}}
    if config != original:
        files["config.json"] = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
    return files


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES) -> None:
    """Holds one shard at a time. A tensor larger than `shard_bytes` gets a shard to itself."""
    shard: dict[str, Tensor] = {}
    numbers: dict[str, int] = {}
    count = held = total = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > shard_bytes:
            save_file(shard, folder / f"{count}.partial", {"format": "pt"})
            shard, count, held = {}, count + 1, 0
        shard[name], numbers[name] = tensor.contiguous(), count
        held, total = held + tensor.nbytes, total + tensor.nbytes
    save_file(shard, folder / f"{count}.partial", {"format": "pt"})

    names = [
        f"model-{n + 1:05}-of-{count + 1:05}.safetensors" if count else "model.safetensors" for n in range(count + 1)
    ]
    for number, name in enumerate(names):
        # safetensors leaves its files to their owner alone, whatever the umask.
        (folder / f"{number}.partial").rename(folder / name).chmod((folder / "config.json").stat().st_mode)
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": {name: names[n] for name, n in numbers.items()}}
        (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
