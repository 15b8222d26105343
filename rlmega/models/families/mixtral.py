"""Mixtral: Mistral with experts in every layer."""

from rlmega.models.families.base import Experts, Family


class Mixtral(Family):
    bridge = "mixtral"

    @property
    def experts(self) -> Experts:
        hf, layers = self.hf, tuple(range(self.hf.num_hidden_layers))
        return Experts(hf.num_local_experts, hf.num_experts_per_tok, hf.intermediate_size, layers, normalize=True)
