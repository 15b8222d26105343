"""A checkpoint's adapters as peft stores them.

transformers holds a layer's experts in two tensors, and peft gives each of those one pair. Our pairs for the gate and
for up become one of twice the rank.
"""

import re
from typing import Any

from torch import Tensor

from rlmega.models.checkpoint.adapted import SavedAdapters, as_one_pair, no_pair
from rlmega.models.families import Family
from rlmega.models.fused import module_form
from rlmega.models.pairs import DOWN, UP, is_routed


def peft_adapter(saved: SavedAdapters, family: Family) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The content of adapter_config.json, and of adapter_model.safetensors."""
    record = saved.record
    names = {family.module_name(projection): projection for projection in sorted(saved.projections)}
    pairs = {name: saved.pair(projection) for name, projection in names.items() if not is_routed(name)}
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if saved.is_critic else "CAUSAL_LM",
        "base_model_name_or_path": record.base_model,
        "revision": record.base_revision,
        "r": record.rank,
        "lora_alpha": record.alpha,
        "target_modules": sorted(pairs),  # in full, or peft would take in routed experts of the same name
        "modules_to_save": ["score"] if saved.is_critic else None,
    }
    ranks = {}
    for module in sorted({name.partition(".{}.")[0] for name in names if is_routed(name)}):
        own = {
            name.partition(".{}.")[2]: saved.pair(names[name]) for name in names if name.startswith(f"{module}.{{}}")
        }
        fused = _fused_pairs(own, module_form(family))
        for depth, (parameter, (down, up)) in enumerate(reversed(fused.items())):  # peft wraps the module for each
            pairs[module + ".base_layer" * depth] = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1).contiguous()
            ranks[f"{module}.{parameter}"] = down.shape[1]
    if ranks:
        settings["target_parameters"] = sorted(ranks)
        settings["rank_pattern"] = {re.escape(name): rank for name, rank in ranks.items()}
        settings["alpha_pattern"] = {re.escape(name): record.alpha * rank / record.rank for name, rank in ranks.items()}

    tensors = {name + end: matrix for name, pair in pairs.items() for end, matrix in zip((DOWN, UP), pair, strict=True)}
    tensors |= {name: saved.reader.read(key) for name, key in saved.head.items()}
    return settings, {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}


def _fused_pairs(pairs: dict[str, tuple[Tensor, Tensor]], form: str) -> dict[str, tuple[Tensor, Tensor]]:
    """By transformers' parameters, in their order."""
    fused = {}
    widening = pairs.get("gate_proj") or pairs.get("up_proj")
    if widening:
        absent = no_pair(widening[0], outputs=widening[1].shape[1])
        down, up = as_one_pair([pairs.get(name, absent) for name in ("gate_proj", "up_proj")])
        if form == "interleaved":
            up = up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        fused["gate_up_proj"] = down, up
    if "down_proj" in pairs:
        fused["down_proj"] = pairs["down_proj"]
    return fused
