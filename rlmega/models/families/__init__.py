"""One small file a model family. None imports Megatron, so that a model is refused before that slow import."""

from rlmega.models.families.base import Family, Layer
from rlmega.models.families.deepseek_v3 import DeepseekV3
from rlmega.models.families.llama import Llama
from rlmega.models.families.mistral import Mistral
from rlmega.models.families.mixtral import Mixtral
from rlmega.models.families.qwen2 import Qwen2
from rlmega.models.families.qwen2_moe import Qwen2Moe
from rlmega.models.families.qwen2_vl import Qwen2VL, Qwen25VL
from rlmega.models.families.qwen3 import Qwen3
from rlmega.models.families.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Family]] = {  # by the model_type in config.json
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen2_moe": Qwen2Moe,
    "qwen3_moe": Qwen3Moe,
    "mixtral": Mixtral,
    "deepseek_v3": DeepseekV3,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
}

__all__ = ["FAMILIES", "Family", "Layer"]
