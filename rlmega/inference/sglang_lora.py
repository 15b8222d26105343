"""Gives an SGLang server one LoRA adapter, which the weight sync overwrites in place like any other tensor.

SGLang's own LoRA serves many adapters, and a request keeps the one that it began with, so a paused response could not
go on under new weights. This file runs in the server's processes, so it imports nothing of rlmega.
"""

import copy
import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PROJECTION = re.compile(r"layers\.(\d+)\.(?:self_attn\.|mlp\.)?(\w+_proj)(?:\.lora_([AB])\.weight)?$")

Key = tuple[str, str]  # a layer's number, and a projection's own name


class _Adapter:
    """Of one linear, which may fuse several projections: their As below each other, and their Bs along a diagonal."""

    def __init__(self, linear: Any, parts: tuple[str, ...], adapted: list[str], rank: int, scale: float) -> None:
        outputs = getattr(linear, "output_partition_sizes", [linear.output_size])
        inputs = getattr(linear, "input_size_per_partition", linear.input_size)
        options = {"dtype": linear.params_dtype, "device": linear.weight.device}
        self._down = torch.zeros(len(adapted) * rank, inputs, **options)
        self._up = torch.zeros(sum(outputs), len(adapted) * rank, **options)
        self._downs = dict(zip(adapted, self._down.split(rank), strict=True))
        self._ups = dict(zip(adapted, self._up.split(rank, dim=1), strict=True))
        self._parts = parts
        self._outputs = outputs
        self._scale = scale
        self._tp_rank = getattr(linear, "tp_rank", 0)
        self._kv_replicas = getattr(linear, "num_kv_head_replicas", 1)  # neighbours that hold the same KV head
        self._cuts_inputs = hasattr(linear, "input_size_per_partition")
        linear.adapter_matrices = {"lora_A": self._down, "lora_B": self._up}  # for `rlmega verify`
        self._product = linear.quant_method.apply
        linear.quant_method = copy.copy(linear.quant_method)
        linear.quant_method.apply = self._adapted_product

    def load(self, part: str, matrix: str, whole: Tensor) -> None:
        """Writes all that belongs to the part, since a sleep leaves garbage."""
        if matrix == "A":
            _fill(self._downs[part].zero_().T, whole.T, self._tp_rank if self._cuts_inputs else 0)
            return
        rows = self._ups[part].zero_().split(self._outputs)[self._parts.index(part)]
        shard = self._tp_rank // (self._kv_replicas if part in ("k_proj", "v_proj") else 1)
        _fill(rows, whole, 0 if self._cuts_inputs else shard)

    def _adapted_product(self, linear: Any, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        output: Tensor = self._product(linear, hidden, bias)
        narrow = F.linear(hidden, self._down).flatten(0, -2)
        output.view(-1, len(self._up)).addmm_(narrow, self._up.T, alpha=self._scale)
        return output


def _fill(rows: Tensor, whole: Tensor, shard: int) -> None:
    """On a CPU, SGLang pads an MLP's units, so the last shards may be short."""
    own = whole[shard * len(rows) :][: len(rows)]
    rows[: len(own)] = own


def patch_adapters(projections: list[str], rank: int, scale: float) -> None:
    runner = importlib.import_module("sglang.srt.model_executor.model_runner").ModelRunner
    load = runner.load_model

    def load_and_adapt(self: Any) -> None:
        load(self)
        with self.memory_saver_adapter.region("weights"):
            adapters = _attach(self.model, {_key(name) for name in projections}, rank, scale)
        load_weights = self.model.load_weights
        self.model.load_weights = lambda tensors: load_weights(list(_without_pairs(tensors, adapters)))

    runner.load_model = load_and_adapt


def _attach(model: torch.nn.Module, wanted: set[Key], rank: int, scale: float) -> dict[Key, _Adapter]:
    adapters: dict[Key, _Adapter] = {}
    for name, linear in model.named_modules():
        if not _PROJECTION.search(name) or "vision" in name or "visual" in name:
            continue
        layer, own = _key(name)
        parts = _FUSED.get(own, (own,))
        adapted = [part for part in parts if (layer, part) in wanted]
        if adapted:
            adapter = _Adapter(linear, parts, adapted, rank, scale)
            adapters |= {(layer, part): adapter for part in adapted}
    if wanted - set(adapters):
        raise RuntimeError(f"The model has no linear layer for LoRA's {min(wanted - set(adapters))}.")
    return adapters


def _without_pairs(
    tensors: Iterable[tuple[str, Tensor]], adapters: dict[Key, _Adapter]
) -> Iterator[tuple[str, Tensor]]:
    """Loads LoRA's, and passes the others on."""
    for name, tensor in tensors:
        found = _PROJECTION.search(name)
        if found and found[3]:
            adapters[found[1], found[2]].load(found[2], found[3], tensor)
        else:
            yield name, tensor


def _key(name: str) -> Key:
    found = _PROJECTION.search(name)
    assert found, name
    return found[1], found[2]
