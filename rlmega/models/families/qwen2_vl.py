"""Qwen2-VL and Qwen2.5-VL: Qwen2's decoder with RoPE on three axes, behind a vision tower."""

import importlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from rlmega.batch.balance import Flops
from rlmega.config.layout import Divisible
from rlmega.models.families.base import Tower
from rlmega.models.families.qwen2 import Qwen2


class Qwen2VL(Qwen2):
    tower_class: ClassVar[str] = "qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel"

    def __init__(self, hf: Any) -> None:
        super().__init__(hf.text_config)
        self.whole = hf
        # transformers keeps each of these at one level only. A published config.json has one level.
        self.hf.tie_word_embeddings = hf.tie_word_embeddings
        if getattr(hf, "quantization_config", None):
            self.hf.quantization_config = hf.quantization_config
        hf.vocab_size, hf.pad_token_id = self.hf.vocab_size, self.hf.pad_token_id

    @property
    def tower(self) -> Tower:
        whole, vision = self.whole, self.whole.vision_config
        width, block, norm = self._tower_sizes()
        merged = width * vision.spatial_merge_size**2
        patches = width * vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        return Tower(
            vision,
            self._build_tower,
            (whole.vision_start_token_id, whole.image_token_id, whole.vision_end_token_id),
            whole.video_token_id,
            tuple(self.hf.rope_parameters.get("mrope_section", ())),
            patch_parameters=patches + vision.depth * (block + 2 * norm) + norm,
            token_parameters=(merged + 1) * (merged + self.hf.hidden_size),
        )

    def published_name(self, name: str) -> str:
        return re.sub(r"^model\.language_model\.", "model.", re.sub(r"^model\.visual\.", "visual.", name))

    def module_name(self, name: str) -> str:
        return re.sub(r"^visual\.", "model.visual.", re.sub(r"^model\.", "model.language_model.", name))

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        if len(sections := self.tower.rope_sections) != 3 or 2 * sum(sections) != self.head_dim:
            yield f"mrope_section={list(sections)} (three numbers must add up to {self.head_dim // 2})"

    def divisible(self) -> Divisible:
        return replace(super().divisible(), tower=True)

    def flops(self) -> Flops:
        """Without the tower's attention, which depends on the sizes of the images."""
        tower = self.tower
        weights = tower.config.spatial_merge_size**2 * tower.patch_parameters + tower.token_parameters
        return replace(super().flops(), per_image_token=2 * weights)

    def _build_tower(self, config: Any, dtype: Any) -> Any:
        module, _, name = self.tower_class.rpartition(".")
        return getattr(importlib.import_module(f"transformers.models.{module}"), name)._from_config(config, dtype=dtype)

    def _tower_sizes(self) -> tuple[int, int, int]:
        """Its width, the parameters of a block's linears, and those of a norm."""
        vision = self.whole.vision_config
        width, units = vision.embed_dim, math.floor(vision.embed_dim * vision.mlp_ratio)
        return width, 4 * width * (width + 1) + 2 * width * units + units + width, 2 * width


class Qwen25VL(Qwen2VL):
    tower_class = "qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel"

    def _tower_sizes(self) -> tuple[int, int, int]:
        width, units = self.whole.vision_config.hidden_size, self.whole.vision_config.intermediate_size
        return width, 4 * width * (width + 1) + 3 * width * units + 2 * units + width, width
