"""A Hugging Face model's folder: the small files, and the weights in shards."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlmega.models.files import (
    CONFIG,
    GENERATION,
    NAMED_TEMPLATES,
    PROCESSOR_CONFIGS,
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    TOKENIZER_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    model_files,
    read_json,
)
from rlmega.models.source import ModelSource, overlooked_settings
from rlmega.models.tokenizer import corrected_settings
from rlmega.support.telltales import is_sure_name

SHARD_BYTES = 2 * 10**9
Files = dict[str, bytes]  # by their names within the folder


def small_files(source: ModelSource, dtype: torch.dtype | None, critic: bool) -> Files:
    """The model's own files but for its weights, with a config that fits the weights that rlmega writes."""
    files = {name: (source.folder / name).read_bytes() for name in model_files(source.folder)}
    for name in {CONFIG, GENERATION, TOKENIZER_CONFIG, *PROCESSOR_CONFIGS} & files.keys():
        _store(files, name, _without_credentials(read_json(source.folder / name)))
    config = _parsed(files, CONFIG)
    config |= overlooked_settings(config)
    config.pop("transformers_weights", None)
    if dtype:
        for part in filter(None, (config, config.get("text_config"), config.get("vision_config"))):
            for spelling in {"dtype", "torch_dtype"} & part.keys() or ({"dtype"} if part is config else ()):
                part[spelling] = str(dtype).removeprefix("torch.")
    if config.get("num_nextn_predict_layers"):  # multi-token prediction is not trained, and its layers are left out
        config["num_nextn_predict_layers"] = 0
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        if part.get("mtp_num_hidden_layers"):
            part["mtp_num_hidden_layers"] = 0
    family = type(source.hf).__name__.removesuffix("Config")
    if any("Classification" in name for name in config.get("architectures") or ()):  # whose head an actor lacks
        config["architectures"] = [f"{family}ForCausalLM"]
    if critic:
        config |= {"architectures": [f"{family}ForTokenClassification"], "classifier_dropout": 0.0}
        config |= {"id2label": {"0": "value"}, "label2id": {"value": 0}}
        config |= {"num_labels": 1} if "num_labels" in config else {}
    _store(files, CONFIG, config)
    return files


def _without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    """save_pretrained writes out the arguments that loading was given, the hub's token among them."""
    return {
        name: _without_credentials(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not (name == "proxies" or (isinstance(value, str) and is_sure_name(name)))
    }


def run_files(source: ModelSource, dtype: torch.dtype, *, critic: bool, lora: bool, template: str | None) -> Files:
    """The small files of a trained model. `template` is the run's own chat template, if it has one."""
    files = exported_files(source, torch.float32 if lora else dtype, critic)
    use_template(files, template)
    return files


def exported_files(source: ModelSource, dtype: torch.dtype | None, critic: bool) -> Files:
    """The small files, set so that transformers splits text and ends a response as rlmega does."""
    files = small_files(source, dtype, critic)
    _store(files, TOKENIZER_CONFIG, _parsed(files, TOKENIZER_CONFIG) | corrected_settings(source.folder))
    _add_stop_ids(files, source)
    return files


def use_template(files: Files, own: str | None) -> None:
    """Makes every loader find the run's chat template: `own`, or else the one that the tokenizer prefers."""
    if own is not None:
        for name in [name for name in files if name.startswith(f"{NAMED_TEMPLATES}/")]:
            del files[name]
        files[TEMPLATE] = own.encode()
    template = _preferred_template(files)
    if template is None:
        return
    for name in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE, *PROCESSOR_CONFIGS):
        settings = _parsed(files, name)
        if "chat_template" in settings:
            _store(files, name, settings | {"chat_template": template})
    if not _parsed(files, TOKENIZER_CONFIG).get("chat_template"):  # else a tokenizer would find none
        files.setdefault(TEMPLATE, template.encode())


def _preferred_template(files: Files) -> str | None:
    """None also for a list of named templates in tokenizer_config.json, which no other file could hold."""
    if TEMPLATE in files:
        return files[TEMPLATE].decode()
    template = _parsed(files, TOKENIZER_CONFIG).get("chat_template")
    template = template or _parsed(files, PROCESSOR_TEMPLATE).get("chat_template")
    return template if isinstance(template, str) else None


def _add_stop_ids(files: Files, source: ModelSource) -> None:
    """`generate` reads generation_config.json alone, and config.json only where there is no such file."""
    tokens = {name: getattr(source.family.hf, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = _parsed(files, GENERATION) if GENERATION in files else tokens
    named = generation.get("eos_token_id")
    ids = [named] if isinstance(named, int) else list(named or ())
    missing = [token for token in source.stop_ids() if token not in ids]
    if missing:
        _store(files, GENERATION, generation | {"eos_token_id": ids + missing})


def _parsed(files: Files, name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def _store(files: Files, name: str, content: dict[str, Any]) -> None:
    """A file whose meaning stays keeps its bytes."""
    if content != _parsed(files, name):
        files[name] = json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"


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
            shard = {}
            count = count + 1
            held = 0
        shard[name] = tensor.contiguous()
        numbers[name] = count
        held = held + tensor.nbytes
        total = total + tensor.nbytes
    save_file(shard, folder / f"{count}.partial", {"format": "pt"})

    names = [f"model-{n + 1:05}-of-{count + 1:05}.safetensors" if count else WEIGHTS for n in range(count + 1)]
    for number, name in enumerate(names):
        # safetensors leaves its files to their owner alone, whatever the umask.
        (folder / f"{number}.partial").rename(folder / name).chmod((folder / "config.json").stat().st_mode)
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": {name: names[n] for name, n in numbers.items()}}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
