"""Where each tensor of a checkpoint belongs in a transformers model, which keeps a layer's experts fused."""

import re

import torch
from torch import Tensor

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_PROJECTIONS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


def checkpoint_views(model: torch.nn.Module) -> dict[str, Tensor]:
    """Copying a tensor into the view under its name loads it. The views outlive a resize of their storage."""
    views = {}
    for name, parameter in model.named_parameters():
        fused = _FUSED.fullmatch(name)
        if fused:
            projections = _PROJECTIONS[fused[2]]
            for expert, matrix in enumerate(parameter.detach()):
                for projection, view in zip(projections, matrix.chunk(len(projections)), strict=True):
                    views[f"{fused[1]}.{expert}.{projection}.weight"] = view
        else:
            views[name] = parameter.detach()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()  # as from_pretrained keeps it: in bf16 it would choose other experts
            views[name] = buffer
    return views
