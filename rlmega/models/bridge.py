"""The one module in front of mbridge, which supplies weight names and the fused QKV and gate-up formats.

Its model building, loading and exporting are not used. They need Transformer Engine, drop RoPE scaling, map a tied
Llama's head wrongly, and spend several object collectives on every tensor.
"""

from typing import Any

from mbridge.core.bridge import _MODEL_REGISTRY
from mbridge.core.parallel_states import ParallelStates
from torch import Tensor

from rlmega.models.families import Family

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


class _NamesOnly:
    def _build_config(self) -> None:
        """The base class would build a TransformerConfig of its own."""

    def _adjust_mapping_for_shared_weights(self) -> None:
        """Qwen2's writes to a class attribute, so one tied model would corrupt the names of every later one."""


class Bridge:
    """Converts whole tensors. Megatron names count layers over the whole model."""

    def __init__(self, family: Family, critic: bool) -> None:
        base = _MODEL_REGISTRY[family.bridge]
        # With no dtype, it converts none.
        self._bridge: Any = type(base.__name__, (_NamesOnly, base), {})(family.hf, None, ParallelStates())
        self._own = {HEAD: "model.embed_tokens.weight" if family.hf.tie_word_embeddings else "lm_head.weight"}
        if critic:
            self._own = {HEAD: "score.weight", "output_layer.bias": "score.bias"}

    def hf_names(self, name: str) -> list[str]:
        return [self._own[name]] if name in self._own else self._bridge._weight_name_mapping_mcore_to_hf(name)

    def to_megatron(self, name: str, tensors: list[Tensor]) -> Tensor:
        return self._bridge._weight_to_mcore_format(name, tensors)

    def to_hf(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        if name in self._own:
            return [(self._own[name], tensor)]
        return list(zip(*self._bridge._weight_to_hf_format(name, tensor), strict=True))
