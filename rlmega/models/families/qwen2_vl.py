"""Qwen2-VL and Qwen2.5-VL: Qwen2's decoder with RoPE on three axes, behind a vision tower."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from rlmega.models.blocks import Tower
from rlmega.models.families.multimodal import Multimodal
from rlmega.models.families.qwen2 import Qwen2


class Qwen2VL(Multimodal, Qwen2):
    @functools.cached_property
    def tower(self) -> Tower:
        vision = self.whole.vision_config
        module = "qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"
        units = math.floor(vision.embed_dim * vision.mlp_ratio)
        return self.qwen_tower(Tower, module, width=vision.embed_dim, units=units, gated=False)

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        sections = self.tower.rope_sections
        if len(sections) != 3 or 2 * sum(sections) != self.head_dim:
            yield f"mrope_section={list(sections)} (three numbers must add up to {self.head_dim // 2})"

    def sglang_config(self) -> dict[str, Any]:
        """SGLang does not look for the tie in text_config, where late releases of transformers 4 saved it."""
        return {"tie_word_embeddings": True} if self.hf.tie_word_embeddings else {}


class Qwen25VL(Qwen2VL):
    @functools.cached_property
    def tower(self) -> Tower:
        vision = self.whole.vision_config
        module = "qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"
        return self.qwen_tower(Tower, module, width=vision.hidden_size, units=vision.intermediate_size, gated=True)
