"""Where each of the trainer's tensors belongs in a transformers model, which keeps a layer's experts fused."""

import torch
from torch import Tensor

from rlmega.models import fused
from rlmega.models.families import Family


def checkpoint_views(model: torch.nn.Module, family: Family) -> dict[str, Tensor]:
    """Copying a tensor into the view under its name loads it. The views outlive a resize of their storage."""
    views: dict[str, Tensor] = {}
    form = fused.module_form(family)
    for name, parameter in model.named_parameters():
        whole = parameter.detach()
        if fused.is_fused(name):
            views |= {own: member.view(whole[member.expert], form) for own, member in fused.members(name, len(whole))}
        else:
            views[name] = whole
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()  # as from_pretrained keeps it: in bf16 it would choose other experts
            views[name] = buffer
    return {family.own_name(name): view for name, view in views.items()}
