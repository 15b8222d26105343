"""What the families share whose config holds a language model beside a vision tower."""

import re
from typing import Any

from rlmega.models.blocks import Tower
from rlmega.models.families.base import Family


class Multimodal(Family):
    """`whole` is the config of both. It comes first among a family's bases."""

    def __init__(self, hf: Any) -> None:
        super().__init__(hf.text_config)
        self.whole = hf
        # transformers keeps each of these at one level only. A published config.json may have one level.
        self.hf.tie_word_embeddings = hf.tie_word_embeddings
        if getattr(hf, "quantization_config", None):
            self.hf.quantization_config = hf.quantization_config
        hf.vocab_size = self.hf.vocab_size
        hf.pad_token_id = self.hf.pad_token_id

    def own_name(self, stored: str) -> str:
        return re.sub(r"^model\.language_model\.", "model.", re.sub(r"^model\.visual\.", "visual.", stored))

    def module_name(self, name: str) -> str:
        return re.sub(r"^visual\.", "model.visual.", re.sub(r"^model\.", "model.language_model.", name))

    def qwen_tower(self, kind: type[Tower], module: str, sections: tuple[int, ...] = (), **shape: Any) -> Tower:
        """`sections` are the model code's own, for a config without mrope_section."""
        whole = self.whole
        return kind(
            whole.vision_config,
            module,
            marks=(whole.vision_start_token_id, whole.image_token_id, whole.vision_end_token_id),
            video_token=whole.video_token_id,
            rope_sections=tuple(self.hf.rope_parameters.get("mrope_section", sections)),
            output=self.hf.hidden_size,
            **shape,
        )
