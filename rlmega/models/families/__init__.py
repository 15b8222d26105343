"""One small file a model family. None imports Megatron, so that a model is refused before that slow import."""

from rlmega.models.families.base import Family
from rlmega.models.families.llama import Llama
from rlmega.models.families.qwen2 import Qwen2

FAMILIES: dict[str, type[Family]] = {"llama": Llama, "qwen2": Qwen2}  # by the model_type in config.json

__all__ = ["FAMILIES", "Family"]
