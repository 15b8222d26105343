"""Between Megatron's parameters and the published tensors. It is the one module in front of mbridge.

mbridge supplies weight names. Its model building, loading and exporting are not used. They need Transformer Engine,
drop RoPE scaling, map a tied Llama's head wrongly, and spend several object collectives on every tensor.
"""

import re
from types import SimpleNamespace
from typing import Any

import torch
from mbridge.core.bridge import _MODEL_REGISTRY
from mbridge.core.parallel_states import ParallelStates
from torch import Tensor

from rlmega.models.families import CARRIED, Family

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
VALUE_BIAS = "output_layer.bias"
TOWER = "visual."  # its tensors have the same names and shapes on both sides
# A layer's experts as one [experts, out, in] tensor. A distributed checkpoint's key says "experts" twice.
_STACK = re.compile(r"(.*\.mlp\.experts\.)(?:experts\.)?(linear_fc\d\.(?:weight|bias))")
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*?)(\d*)")  # an expert's number comes last
_UNKNOWN_TO_MBRIDGE = {"self_attention.linear_proj.bias": ("self_attn.o_proj.bias",)}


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
        self._bridge: Any = names(SimpleNamespace(), None, ParallelStates())
        self._in_layer = _UNKNOWN_TO_MBRIDGE | dict(family.names)
        self._weights = family.weights()
        self._own = {HEAD: "model.embed_tokens.weight" if hf.tie_word_embeddings else "lm_head.weight"}
        if critic:
            self._own = {HEAD: "score.weight", VALUE_BIAS: "score.bias"}

    def hf_names(self, name: str) -> list[str]:
        if name.startswith((TOWER, CARRIED)):
            return [name]
        if name in self._own:
            return [self._own[name]]
        match = _IN_LAYER.fullmatch(name)
        if match and match[2] in self._in_layer:
            return [f"model.layers.{match[1]}.{part.format(match[3])}" for part in self._in_layer[match[2]]]
        return self._bridge._weight_name_mapping_mcore_to_hf(name)

    def to_megatron(self, name: str, tensors: list[Tensor]) -> Tensor:
        """Raises RuntimeError if their shapes do not fit."""
        groups, sections = self._fusion(name)
        if not sections:
            return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        pieces = [piece for tensor, sizes in zip(tensors, sections, strict=True) for piece in tensor.split(sizes)]
        return torch.cat([piece.unflatten(0, (groups, -1)) for piece in pieces], dim=1).flatten(0, 1)

    def to_hf(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Takes a stack of all of a layer's experts too, and gives them one by one."""
        if is_expert_stack(name):
            return [
                pair for index, matrix in enumerate(tensor) for pair in self.to_hf(expert_name(name, index), matrix)
            ]
        names = self.hf_names(name)
        groups, sections = self._fusion(name)
        if not sections:
            return list(zip(names, tensor.chunk(len(names)) if len(names) > 1 else [tensor], strict=True))
        of_a_group = [size // groups for sizes in sections for size in sizes]
        pieces = (piece.flatten(0, 1) for piece in tensor.unflatten(0, (groups, -1)).split(of_a_group, dim=1))
        return [(own, torch.cat([next(pieces) for _ in sizes])) for own, sizes in zip(names, sections, strict=True)]

    def _fusion(self, name: str) -> tuple[int, list[list[int]]]:
        """The groups that a parameter's rows come in, and the sections of each of its published parts.

        No sections are given for one that has a single part, or an expert's gate above its up.
        """
        weights = [self._weights[part] for part in self.hf_names(name) if part in self._weights]
        if len(weights) < 2 and not any(weight.sections for weight in weights):
            return 1, []
        return weights[0].groups, [list(weight.sections or weight.shape[:1]) for weight in weights]
