"""A chunk's layers, from torch's or Transformer Engine's linears and norms. Attention and experts are always ours."""

import functools

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)

from rlmega.errors import InputError
from rlmega.models.experts import GroupedExperts, Router
from rlmega.models.families import Family
from rlmega.models.latent import LatentAttention
from rlmega.models.layers import FusedMLP, FusedSharedExpert, PackedAttention, Parts


def transformer_impl(layers: str) -> str:
    """Megatron's word for what `actor.layers` comes to on this device."""
    usable = te.HAVE_TE and torch.device(torch.cuda.current_device()).type == "cuda"  # compat/cpu.py makes it the CPU
    if layers == "te" and not usable:
        raise InputError("layers=te needs a GPU and a Transformer Engine that imports. Set actor.layers=torch.")
    return "transformer_engine" if usable and layers != "torch" else "local"


def block_spec(config: TransformerConfig, family: Family, vp_stage: int | None) -> TransformerBlockSubmodules:
    parts = Parts.of(config)
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    numbers = range(first, first + get_num_layers_to_build(config, vp_stage=vp_stage))
    return TransformerBlockSubmodules([_layer(config, family, parts, n) for n in numbers], layer_norm=parts.norm)


def _layer(config: TransformerConfig, family: Family, parts: Parts, number: int) -> ModuleSpec:
    """A norm lives inside the linear that follows it, unless several linears read it."""
    layer = TransformerLayerSubmodules(self_attn_bda=get_bias_dropout_add, mlp_bda=get_bias_dropout_add)
    if family.latent:
        layer.input_layernorm = parts.norm
        layer.self_attention = ModuleSpec(LatentAttention, params={"latent": family.latent, "parts": parts})
    else:
        head_norm = parts.norm if config.qk_layernorm else None
        attention = SelfAttentionSubmodules(
            linear_qkv=parts.normed_column,
            core_attention=PackedAttention,
            linear_proj=parts.row,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        layer.self_attention = ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention)
    if (experts := family.experts) and number in experts.layers:
        shared = ModuleSpec(FusedSharedExpert, submodules=MLPSubmodules(linear_fc1=parts.column, linear_fc2=parts.row))
        mixture = MoESubmodules(GroupedExperts, shared, functools.partial(Router, experts))
        layer.pre_mlp_layernorm, layer.mlp = parts.norm, ModuleSpec(MoELayer, submodules=mixture)
    else:
        layer.mlp = FusedMLP  # in a ModuleSpec, Megatron would warn in every layer that it does not know the class
    return ModuleSpec(TransformerLayer, submodules=layer)
