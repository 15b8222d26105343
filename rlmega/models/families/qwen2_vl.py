"""Qwen2-VL and Qwen2.5-VL: Qwen2's decoder with RoPE on three axes, behind a vision tower."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

from rlmega.models.blocks import Tower
from rlmega.models.families.qwen2 import Qwen2


class Qwen2VL(Qwen2):
    def __init__(self, hf: Any) -> None:
        super().__init__(hf.text_config)
        self.whole = hf
        # transformers keeps each of these at one level only. A published config.json has one level.
        self.hf.tie_word_embeddings = hf.tie_word_embeddings
        if getattr(hf, "quantization_config", None):
            self.hf.quantization_config = hf.quantization_config
        hf.vocab_size = self.hf.vocab_size
        hf.pad_token_id = self.hf.pad_token_id

    @functools.cached_property
    def tower(self) -> Tower:
        vision = self.whole.vision_config
        module = "qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"
        return self._tower(module, vision.embed_dim, math.floor(vision.embed_dim * vision.mlp_ratio), gated=False)

    def published_name(self, name: str) -> str:
        return re.sub(r"^model\.language_model\.", "model.", re.sub(r"^model\.visual\.", "visual.", name))

    def module_name(self, name: str) -> str:
        return re.sub(r"^visual\.", "model.visual.", re.sub(r"^model\.", "model.language_model.", name))

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        sections = self.tower.rope_sections
        if len(sections) != 3 or 2 * sum(sections) != self.head_dim:
            yield f"mrope_section={list(sections)} (three numbers must add up to {self.head_dim // 2})"

    def sglang_config(self) -> dict[str, Any]:
        """SGLang does not look for the tie in text_config, where late releases of transformers 4 saved it."""
        return {"tie_word_embeddings": True} if self.hf.tie_word_embeddings else {}

    def _tower(self, module: str, width: int, units: int, gated: bool) -> Tower:
        whole = self.whole
        return Tower(
            whole.vision_config,
            module,
            marks=(whole.vision_start_token_id, whole.image_token_id, whole.vision_end_token_id),
            video_token=whole.video_token_id,
            rope_sections=tuple(self.hf.rope_parameters.get("mrope_section", ())),
            width=width,
            units=units,
            gated=gated,
            output=self.hf.hidden_size,
        )


class Qwen25VL(Qwen2VL):
    @functools.cached_property
    def tower(self) -> Tower:
        vision = self.whole.vision_config
        module = "qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"
        return self._tower(module, vision.hidden_size, vision.intermediate_size, gated=True)
