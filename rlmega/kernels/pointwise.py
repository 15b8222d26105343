"""RoPE and SwiGLU: one Triton kernel each way on a GPU, plain torch elsewhere. Both compute in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [tokens, heads, size], whose two halves pair up. cos and sin: [tokens, size / 2]."""
    if heads.is_cuda:
        from rlmega.kernels.pointwise_triton import Rotate

        return Rotate.apply(heads, cos, sin)
    first, second = heads.chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def swiglu(both: Tensor) -> Tensor:
    """both: [..., 2 x width], the gate and then the value."""
    if both.is_cuda:
        from rlmega.kernels.pointwise_triton import SwiGLU

        return SwiGLU.apply(both)
    gate, value = both.float().chunk(2, dim=-1)
    return (F.silu(gate) * value).to(both.dtype)
