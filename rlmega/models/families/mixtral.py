"""Mixtral: Mistral with experts in every layer."""

import re

from rlmega.models.blocks import Experts
from rlmega.models.families.base import Family

_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Mixtral(Family):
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

    def published_name(self, name: str) -> str:
        name = re.sub(r"(?<=\d\.)(gate|up|down)_proj", lambda match: _MATRICES[match[0]], name)
        return name.replace(".mlp.", ".block_sparse_moe.")
