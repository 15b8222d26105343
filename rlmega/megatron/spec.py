"""From a family's blocks to Megatron's settings and layers. A new kind of block adds a case to each function here.

Linears and norms are torch's or Transformer Engine's. Attention, delta nets and experts are always ours.
"""

import functools
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)

from rlmega.config.schema import ParallelConfig
from rlmega.errors import InputError
from rlmega.megatron.attention import GroupedSelfAttention
from rlmega.megatron.delta import GatedDeltaNet
from rlmega.megatron.experts import GroupedExperts, Router
from rlmega.megatron.latent import LatentSelfAttention
from rlmega.megatron.layers import FusedMLP, FusedSharedExpert, Modules
from rlmega.megatron.tower import FedLayer
from rlmega.models.blocks import MLP, Attention, Block, DeltaNet, Experts, LatentAttention
from rlmega.models.families import Family, Layer


def transformer_impl(layers: str) -> str:
    """Megatron's word for what `actor.layers` comes to on this device."""
    usable = (
        te.HAVE_TE and torch.device(torch.cuda.current_device()).type == "cuda"
    )  # megatron/patches/cpu.py makes it the CPU
    if layers == "te" and not usable:
        raise InputError("layers=te needs a GPU and a Transformer Engine that imports. Set actor.layers=torch.")
    return "transformer_engine" if usable and layers != "torch" else "local"


def architecture(family: Family, parallel: ParallelConfig) -> dict[str, Any]:
    """The model's shape, as arguments of Megatron's TransformerConfig."""
    hf = family.hf
    settings = {"num_layers": len(family.layers), "hidden_size": hf.hidden_size, "layernorm_epsilon": hf.rms_norm_eps}
    settings |= {"layernorm_zero_centered_gamma": family.centred_norms}
    settings |= {"num_attention_heads": parallel.tp}  # for a model without attention, since Megatron wants some
    for block in family.kinds:
        settings |= _settings(block, family, parallel)
    return settings


def block_spec(config: TransformerConfig, family: Family, vp_stage: int | None) -> TransformerBlockSubmodules:
    """The layers of one chunk."""
    modules = Modules.of(config)
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    layers = family.layers[first : first + get_num_layers_to_build(config, vp_stage=vp_stage)]
    kind = FedLayer if family.tower and family.tower.feeds else TransformerLayer
    specs = [ModuleSpec(kind, submodules=_submodules(layer, modules)) for layer in layers]
    return TransformerBlockSubmodules(specs, layer_norm=modules.norm)


def _settings(block: Block, family: Family, parallel: ParallelConfig) -> dict[str, Any]:
    match block:
        case Attention():
            return {
                "num_attention_heads": block.heads,
                "num_query_groups": block.kv_heads,
                "kv_channels": block.head_dim,
                "add_qkv_bias": block.qkv_bias,
                "qk_layernorm": block.qk_norms == "head",  # with it, Megatron sums their gradients over TP
            }
        case DeltaNet():
            return {"hetereogenous_dist_checkpoint": True}  # or a checkpoint stacks the layers. Megatron spells it so.
        case LatentAttention():
            return {"num_attention_heads": block.heads, "num_query_groups": block.heads, "kv_channels": block.rope_dim}
        case MLP():
            return {"ffn_hidden_size": block.width}
        case Experts():  # how tokens are routed is our router's affair
            return {
                "num_moe_experts": block.count,
                "moe_router_topk": block.per_token,
                "moe_router_pre_softmax": True,  # unread, but Megatron insists on it with one expert a token
                "moe_ffn_hidden_size": block.width,
                "moe_layer_freq": [int(block in layer) for layer in family.layers],
                "moe_shared_expert_intermediate_size": block.shared_width or None,
                "moe_shared_expert_gate": block.shared_gate,
                "expert_model_parallel_size": parallel.ep,
                "expert_tensor_parallel_size": parallel.etp,
            }
    raise NotImplementedError(f"Megatron has no settings for {type(block).__name__}")


def _submodules(blocks: Layer, modules: Modules) -> TransformerLayerSubmodules:
    layer = TransformerLayerSubmodules(self_attn_bda=get_bias_dropout_add, mlp_bda=get_bias_dropout_add)
    for block in blocks:
        _add(layer, block, modules)
    return layer


def _add(layer: TransformerLayerSubmodules, block: Block, modules: Modules) -> None:
    """A norm lives inside the linear that follows it, unless several linears read it."""
    match block:
        case Attention():
            layer.self_attention = ModuleSpec(GroupedSelfAttention, params={"block": block, "modules": modules})
        case DeltaNet():
            layer.self_attention = ModuleSpec(GatedDeltaNet, params={"block": block, "modules": modules})
        case LatentAttention():
            layer.input_layernorm = modules.norm
            layer.self_attention = ModuleSpec(LatentSelfAttention, params={"latent": block, "modules": modules})
        case MLP():
            # In a ModuleSpec, Megatron would warn in every layer that it does not know the class.
            layer.mlp = _given(FusedMLP, block)
        case Experts():
            linears = MLPSubmodules(linear_fc1=modules.column, linear_fc2=modules.row)
            shared = ModuleSpec(FusedSharedExpert, submodules=linears)
            mixture = MoESubmodules(_given(GroupedExperts, block), shared, functools.partial(Router, block))
            layer.pre_mlp_layernorm = modules.norm
            layer.mlp = ModuleSpec(MoELayer, submodules=mixture)
        case _:
            raise NotImplementedError(f"Megatron has no layer for {type(block).__name__}")


def _given(kind: type, block: Block) -> type:
    """The class, with `block` as its first argument. Megatron builds a class, and takes any other callable as built."""
    return type(kind.__name__, (kind,), {"__init__": functools.partialmethod(kind.__init__, block)})  # type: ignore[misc]
