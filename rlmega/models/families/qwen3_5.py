"""Qwen3.5: gated delta nets beside gated attention, as a text model or behind Qwen3-VL's tower."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.models.blocks import MLP, Block, DeltaNet, Experts
from rlmega.models.families.base import Family, Names
from rlmega.models.families.qwen2_moe import gated_shared_expert
from rlmega.models.families.qwen3_vl import Qwen3VL


class Qwen35Text(Family):
    bridge = "qwen3"
    names: ClassVar[Names] = {
        "self_attention.in_proj.layer_norm_weight": ("input_layernorm.weight",),
        "self_attention.in_proj.weight": tuple(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")),
        "self_attention.conv_weight": ("linear_attn.conv1d.weight",),
        "self_attention.A_log": ("linear_attn.A_log",),
        "self_attention.dt_bias": ("linear_attn.dt_bias",),
        "self_attention.out_norm_weight": ("linear_attn.norm.weight",),
        "self_attention.out_proj.weight": ("linear_attn.out_proj.weight",),
    }
    partial_rope = True
    centred_norms = True

    def attention(self, layer: int) -> Block:
        hf = self.hf
        if hf.layer_types[layer] == "full_attention":
            return self.biased_attention(layer, qk_norms="head", gated=True)
        return DeltaNet(
            hf.hidden_size,
            key_heads=hf.linear_num_key_heads,
            value_heads=hf.linear_num_value_heads,
            key_dim=hf.linear_key_head_dim,
            value_dim=hf.linear_value_head_dim,
            kernel=hf.linear_conv_kernel_dim,
        )

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.hf.hidden_size, self.hf.intermediate_size)

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        hf = self.hf
        if not getattr(hf, "attn_output_gate", True):  # SGLang heeds it, and transformers does not
            yield "attn_output_gate=false"
        if getattr(hf, "output_gate_type", None) not in (None, "silu", "swish"):  # likewise
            yield f"output_gate_type={hf.output_gate_type}"
        if hf.linear_num_value_heads % hf.linear_num_key_heads:
            yield f"linear_num_value_heads={hf.linear_num_value_heads} (no multiple of linear_num_key_heads)"

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        if not self.tower:
            yield f"model_type={self.hf.model_type} (it loads Qwen3.5 only with its tower)"
        if images:
            yield "the positions of images"
        if self.hf.layer_types != self._in_intervals():
            yield "layer_types in which full attention does not come at even intervals"

    def own_name(self, stored: str) -> str:
        """A text model that was loaded from a whole one is saved under that one's names."""
        return re.sub(r"^model\.language_model\.", "model.", super().own_name(stored))

    def _layer_types(self) -> tuple[str, ...]:
        return "full_attention", "linear_attention"

    @property
    def _interval(self) -> int:
        return [*self.hf.layer_types, "full_attention"].index("full_attention") + 1

    def _in_intervals(self) -> list[str]:
        numbers = range(1, self.hf.num_hidden_layers + 1)
        return ["linear_attention" if number % self._interval else "full_attention" for number in numbers]


class Qwen35MoeText(Qwen35Text):
    bridge = "qwen2_moe"

    def feed_forward(self, layer: int) -> Experts:
        hf = self.hf
        return Experts(
            hf.hidden_size,
            hf.num_experts,
            hf.num_experts_per_tok,
            hf.moe_intermediate_size,
            normalize=True,
            **gated_shared_expert(hf),
        )


class Qwen35(Qwen35Text, Qwen3VL):
    tower_module = "qwen3_5.modeling_qwen3_5.Qwen3_5VisionModel"
    rope_sections = (11, 11, 10)

    def sglang_config(self) -> dict[str, Any]:
        """It reads the layers' types from this key alone."""
        return {"text_config": {"full_attention_interval": self._interval}}


class Qwen35Moe(Qwen35MoeText, Qwen35):
    tower_module = "qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeVisionModel"
