"""Attention for verl's packed rows without FlashAttention 3: the fastest of torch's kernels and flash-attn-4."""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

_HAS_FLASH = importlib.util.find_spec("flash_attn") is not None
_last: dict[str, Any] = {}  # every layer of a micro-batch gets the same positions, so they are read once


def attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, position_ids: Tensor, scaling: float, **_: Any
) -> tuple[Any, None]:
    if _last.get("positions") is not position_ids:
        edges = torch.cat([torch.where(position_ids[0] == 0)[0], position_ids.new_tensor([query.shape[2]])])
        _last.update(positions=position_ids, edges=edges.int(), lengths=edges.diff().tolist())
    edges = _last["edges"]
    lengths = _last["lengths"]
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    most = max(lengths)
    if min(lengths) < most and _HAS_FLASH:
        flash = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
        sizes = {"cu_seqlens_q": edges, "cu_seqlens_k": edges, "max_seqlen_q": most, "max_seqlen_k": most}
        return flash(q, k, v, **sizes, softmax_scale=scaling, causal=True)[0], None
    if min(lengths) < most:
        return varlen_attn(q, k, v, edges, edges, most, most, scale=scaling, window_size=(-1, 0)), None
    # Equal lengths make a plain batch, for which torch has cuDNN's faster kernel.
    q, k, v = (tensor.unflatten(0, (len(lengths), most)).transpose(1, 2) for tensor in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


AttentionInterface.register("torch_packed", attend)
