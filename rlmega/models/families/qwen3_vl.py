"""Qwen3-VL: Qwen3's decoder behind a vision tower that also feeds its first layers."""

import functools
from collections.abc import Iterator

from rlmega.models.blocks import Block, Qwen3Tower, Tower
from rlmega.models.families.multimodal import Multimodal
from rlmega.models.families.qwen2_moe import dense_layers, qwen_feed_forward


class Qwen3VL(Multimodal):
    bridge = "qwen3"
    tower_module = "qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionModel"
    rope_sections = (24, 20, 20)

    def attention(self, layer: int) -> Block:
        return self.biased_attention(layer, qk_norms="head")

    @functools.cached_property
    def tower(self) -> Tower:
        vision = self.whole.vision_config
        shape = {"width": vision.hidden_size, "units": vision.intermediate_size, "gated": False}
        return self.qwen_tower(Qwen3Tower, self.tower_module, self.rope_sections, **shape)

    def published_name(self, name: str) -> str:
        return self.module_name(name)

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        tower = self.tower
        if len(tower.rope_sections) != 3:
            yield f"mrope_section={list(tower.rope_sections)} (it needs three numbers)"
        taps = list(getattr(tower.config, "deepstack_visual_indexes", ()))[: tower.feeds]
        if len(taps) > self.hf.num_hidden_layers or len(set(taps) & set(range(tower.config.depth))) < len(taps):
            yield f"deepstack_visual_indexes={taps} (each needs a layer of its own, in the tower and in the decoder)"


class Qwen3VLMoe(Qwen3VL):
    bridge = "qwen3_moe"
    tower_module = "qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeVisionModel"
    fused_experts = "transposed"

    def feed_forward(self, layer: int) -> Block:
        return qwen_feed_forward(self.hf, layer, normalize=True)

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        yield from super().wrong_in_sglang(longest, images)
        yield from dense_layers(self)
