"""A model's weights, counted from its config as models/ builds them."""

import copy
import functools
from fnmatch import fnmatchcase
from typing import NamedTuple

from rlmega.config.lora import LoraConfig, chosen_projections
from rlmega.models.families import Family


class Projection(NamedTuple):
    name: str  # Hugging Face's, within the layer
    outputs: int
    inputs: int
    split: bool = True  # over TP


class Count(NamedTuple):
    """A layer's parameters, by how the ranks share them."""

    split: int  # over TP
    whole: int  # on every rank
    routed: int  # over EP and expert TP


def has_experts(family: Family, layer: int) -> bool:
    return layer in _expert_layers(family)


@functools.cache
def _expert_layers(family: Family) -> frozenset[int]:
    return frozenset(family.experts.layers if family.experts else ())


def projections(family: Family, layer: int) -> list[Projection]:
    """All of a layer's matrices but the router and its experts."""
    hf, latent, experts = family.hf, family.latent, family.experts
    hidden, heads = hf.hidden_size, hf.num_attention_heads
    if latent:
        queries, rank = heads * (latent.plain_dim + latent.rope_dim), latent.query_rank
        found = [Projection("q_proj", queries, hidden)]
        if rank:
            found = [Projection("q_a_proj", rank, hidden, split=False), Projection("q_b_proj", queries, rank)]
        found += [
            Projection("kv_a_proj_with_mqa", latent.kv_rank + latent.rope_dim, hidden, split=False),
            Projection("kv_b_proj", heads * (latent.plain_dim + latent.value_dim), latent.kv_rank),
            Projection("o_proj", hidden, heads * latent.value_dim),
        ]
    else:
        queries, keys = heads * family.head_dim, hf.num_key_value_heads * family.head_dim
        found = [Projection(f"{name}_proj", size, hidden) for name, size in (("q", queries), ("k", keys), ("v", keys))]
        found.append(Projection("o_proj", hidden, queries))
    found = [item._replace(name=f"self_attn.{item.name}") for item in found]
    mlp, width = "mlp", hf.intermediate_size
    if experts and has_experts(family, layer):
        mlp, width = "mlp.shared_expert" if experts.shared_gate else "mlp.shared_experts", experts.shared_width
    if width:
        found += [Projection(f"{mlp}.{name}_proj", width, hidden) for name in ("gate", "up")]
        found.append(Projection(f"{mlp}.down_proj", hidden, width))
    return found


@functools.cache
def count(family: Family, layer: int) -> Count:
    hidden, latent, experts, options = family.hf.hidden_size, family.latent, family.experts, family.architecture()
    matrices = projections(family, layer)
    split = sum(item.outputs * item.inputs for item in matrices if item.split)
    whole = sum(item.outputs * item.inputs for item in matrices if not item.split) + 2 * hidden  # and two norms
    if options.get("add_qkv_bias"):
        split += sum(item.outputs for item in matrices[:3])
    if options.get("qk_layernorm"):
        whole += 2 * family.head_dim
    if latent:
        whole += (latent.query_rank or 0) + latent.kv_rank
    if not (experts and has_experts(family, layer)):
        return Count(split, whole, 0)
    whole += (experts.count + experts.shared_gate) * hidden
    return Count(split, whole, 3 * experts.count * experts.width * hidden)


def total(family: Family, tp: int = 1) -> int:
    """The whole policy, or a rank's share of it under TP alone."""
    hf = family.hf
    layers = [count(family, layer) for layer in range(hf.num_hidden_layers)]
    vocabulary = hf.vocab_size * hf.hidden_size * (1 if hf.tie_word_embeddings else 2)
    split = vocabulary + sum(layer.split + layer.routed for layer in layers)
    tower = family.tower.parameters if family.tower else 0
    return split // tp + sum(layer.whole for layer in layers) + hf.hidden_size + tower


@functools.cache
def tower_projections(family: Family) -> list[Projection]:
    """The tower is transformers' own, so it is built without memory and asked."""
    if not (tower := family.tower):
        return []
    import torch

    with torch.device("meta"):
        modules = tower.build(copy.deepcopy(tower.config), torch.float32).named_modules(prefix="visual")
    return [
        Projection(name, each.out_features, each.in_features, split=False)
        for name, each in modules
        if type(each) is torch.nn.Linear
    ]


def adapted(family: Family, role: str, lora: LoraConfig) -> list[list[Projection]]:
    """The projections that LoRA adapts: each layer's, and last the vision tower's."""
    return _adapted(family, role, tuple(lora.targets), tuple(lora.exclude))


@functools.cache
def _adapted(family: Family, role: str, targets: tuple[str, ...], exclude: tuple[str, ...]) -> list[list[Projection]]:
    parts = [
        {f"model.layers.{layer}.{item.name}": item for item in projections(family, layer)}
        for layer in range(family.hf.num_hidden_layers)
    ]
    parts.append({item.name: item for item in tower_projections(family)})
    tensors = [f"{name}.weight" for part in parts for name in part]
    chosen = chosen_projections(role, LoraConfig(targets=list(targets)), tensors)
    # An exclusion may also name what LoRA never adapts. Only the weights list those, so a launch checks them.
    chosen = {name for name in chosen if not any(fnmatchcase(f".{name}", f"*.{pattern}") for pattern in exclude)}
    return [[item for name, item in part.items() if name in chosen] for part in parts]
