"""Rotary position embeddings from each token's own position."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmega.models.families import Family


class Rotary:
    """The frequencies are transformers' own, so no scaling setting can be lost in translation."""

    def __init__(self, family: Family, device: torch.device) -> None:
        settings = family.hf.rope_parameters
        size = family.head_dim
        if settings["rope_type"] == "default":
            frequencies = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size)
            self.gain = 1.0
        else:
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](family.hf)
        self.frequencies: Tensor = frequencies.to(device)
        sections = family.tower.rope_sections if family.tower else ()
        self._axes = torch.tensor([axis for axis, count in enumerate(sections) for _ in range(count)], device=device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [tokens, head_dim / 2] in fp32. Every layer of a micro-batch uses the same.

        With [3, tokens] positions, each frequency follows one of the three axes.
        """
        angles = (positions[:, None] if positions.dim() == 1 else positions.T[:, self._axes]) * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain
