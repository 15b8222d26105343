"""Mixtral: Mistral with experts in every layer."""

import re
from collections.abc import Iterator

from rlmega.models.blocks import Experts
from rlmega.models.families.mistral import Mistral

_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Mixtral(Mistral):
    bridge = "mixtral"

    def feed_forward(self, layer: int) -> Experts:
        hf = self.hf
        return Experts(
            hf.hidden_size,
            hf.num_local_experts,
            hf.num_experts_per_tok,
            hf.intermediate_size,
            normalize=True,
            module="block_sparse_moe",
            matrices=("w1", "w3", "w2"),
        )

    def own_name(self, stored: str) -> str:
        name = re.sub(r"(?<=\d\.)(gate|up|down)_proj", lambda match: _MATRICES[match[0]], stored)
        return name.replace(".mlp.", ".block_sparse_moe.")

    def module_name(self, name: str) -> str:
        for projection, matrix in _MATRICES.items():
            name = name.replace(f"{{}}.{matrix}", f"{{}}.{projection}")
        return name.replace(".block_sparse_moe.", ".mlp.")

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        yield from super().wrong_in_sglang(longest, images)
        if self.hf.rope_parameters["rope_type"] != "default":
            yield f"rope_type={self.hf.rope_parameters['rope_type']}"
