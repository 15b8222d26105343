"""One small file a model family. None imports Megatron, so that a model is refused before that slow import."""

from rlmega.models.families.base import CARRIED, Family, Layer
from rlmega.models.families.deepseek_v3 import DeepseekV3
from rlmega.models.families.gemma3 import Gemma3, Gemma3Text
from rlmega.models.families.glm4_moe import Glm4Moe, Glm4MoeLite
from rlmega.models.families.gpt_oss import GptOss
from rlmega.models.families.llama import Llama
from rlmega.models.families.mistral import Mistral
from rlmega.models.families.mixtral import Mixtral
from rlmega.models.families.olmo3 import Olmo3
from rlmega.models.families.qwen2 import Qwen2
from rlmega.models.families.qwen2_moe import Qwen2Moe
from rlmega.models.families.qwen2_vl import Qwen2VL, Qwen25VL
from rlmega.models.families.qwen3 import Qwen3
from rlmega.models.families.qwen3_5 import Qwen35, Qwen35Moe, Qwen35MoeText, Qwen35Text
from rlmega.models.families.qwen3_moe import Qwen3Moe
from rlmega.models.families.qwen3_vl import Qwen3VL, Qwen3VLMoe
from rlmega.models.families.smollm3 import SmolLM3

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
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt_oss": GptOss,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "olmo3": Olmo3,
    "smollm3": SmolLM3,
}

__all__ = ["CARRIED", "FAMILIES", "Family", "Layer"]
