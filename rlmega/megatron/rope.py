"""Rotary position embeddings from each token's own position."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmega.models.families import Family


class Angles(NamedTuple):
    """[tokens, frequencies] in fp32."""

    cos: Tensor
    sin: Tensor


class Rotary:
    """One table. The frequencies are transformers' own, so no scaling setting can be lost in translation."""

    def __init__(self, family: Family, table: str, device: torch.device) -> None:
        settings = family.rope_tables[table]
        size = int(family.head_dim * settings.get("partial_rotary_factor", 1))
        if settings["rope_type"] == "default":
            frequencies = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size)
            self.gain = 1.0
        else:
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](family.with_rope(table))
        self.frequencies: Tensor = frequencies.to(device)
        self._axes = torch.tensor(family.tower.rope_axes(len(frequencies)) if family.tower else [], device=device)

    def __call__(self, positions: Tensor) -> Angles:
        """With [3, tokens] positions, each frequency follows one of the three axes."""
        angles = (positions[:, None] if positions.dim() == 1 else positions.T[:, self._axes]) * self.frequencies
        return Angles(angles.cos() * self.gain, angles.sin() * self.gain)
