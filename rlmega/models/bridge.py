"""The one module in front of mbridge, which supplies weight names and the fused QKV and gate-up formats.

Its model building, loading and exporting are not used. They need Transformer Engine, drop RoPE scaling, map a tied
Llama's head wrongly, and spend several object collectives on every tensor.
"""

import re
from types import SimpleNamespace
from typing import Any

from mbridge.core.bridge import _MODEL_REGISTRY
from mbridge.core.parallel_states import ParallelStates
from torch import Tensor

from rlmega.models.families import Family

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
VALUE_BIAS = "output_layer.bias"
TOWER = "visual."  # its tensors have the same names and shapes on both sides
# A layer's experts as one [experts, out, in] tensor. A distributed checkpoint's key says "experts" twice.
_STACK = re.compile(r"(.*\.mlp\.experts\.)(?:experts\.)?(linear_fc\d\.weight)")


def is_expert_stack(name: str) -> bool:
    return _STACK.fullmatch(name) is not None


def expert_name(stack: str, expert: int) -> str:
    """The name of one expert's matrix, counted over all EP ranks."""
    return _STACK.sub(r"\1\2", stack) + str(expert)


class _NamesOnly:
    def _build_config(self) -> Any:
        """The base class would build a TransformerConfig of its own. DeepSeek's names read this of it."""
        return SimpleNamespace(mtp_num_layers=None)

    def _adjust_mapping_for_shared_weights(self) -> None:
        """Qwen2's writes to a class attribute, so one tied model would corrupt the names of every later one."""


class Bridge:
    """Converts whole tensors, with no process group. Megatron names count layers over the whole model."""

    def __init__(self, family: Family, critic: bool) -> None:
        hf = family.hf
        base = _MODEL_REGISTRY[family.bridge]
        # Its Qwen MoE tables lack the layers that have a plain MLP.
        plain = {k: v for k, v in _MODEL_REGISTRY["deepseek_v3"]._MLP_MAPPING.items() if k.startswith("mlp.linear_")}
        names = type(base.__name__, (_NamesOnly, base), {"_MLP_MAPPING": base._MLP_MAPPING | plain})
        shape = {key: getattr(hf, key) for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")}
        # With no dtype, it converts none.
        self._bridge: Any = names(SimpleNamespace(**shape, head_dim=family.head_dim), None, ParallelStates())
        self._own = {HEAD: "model.embed_tokens.weight" if hf.tie_word_embeddings else "lm_head.weight"}
        if critic:
            self._own = {HEAD: "score.weight", VALUE_BIAS: "score.bias"}

    def hf_names(self, name: str) -> list[str]:
        if name.startswith(TOWER):
            return [name]
        return [self._own[name]] if name in self._own else self._bridge._weight_name_mapping_mcore_to_hf(name)

    def to_megatron(self, name: str, tensors: list[Tensor]) -> Tensor:
        return tensors[0] if name.startswith(TOWER) else self._bridge._weight_to_mcore_format(name, tensors)

    def to_hf(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Takes a stack of all of a layer's experts too, and gives them one by one."""
        if name in self._own or name.startswith(TOWER):
            return [(self.hf_names(name)[0], tensor)]
        if is_expert_stack(name):
            return [
                pair for index, matrix in enumerate(tensor) for pair in self.to_hf(expert_name(name, index), matrix)
            ]
        return list(zip(*self._bridge._weight_to_hf_format(name, tensor), strict=True))
