"""RoPE and gated activations. RoPE and SwiGLU are one Triton kernel each way on a GPU, and compute in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [tokens, heads, size], whose two halves pair up. cos and sin: [tokens, size / 2].

    With fewer frequencies than that, only the start of each head turns.
    """
    turning = 2 * cos.shape[-1]
    if turning < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :turning], cos, sin), heads[..., turning:]], dim=-1)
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


def geglu(both: Tensor) -> Tensor:
    gate, value = both.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * value


def clamped_swiglu(both: Tensor, limit: float) -> Tensor:
    """gpt-oss's. With a slope of 1.702, its gate is close to GELU."""
    gate, value = both.chunk(2, dim=-1)
    return F.silu(1.702 * gate.clamp(max=limit)) * ((value.clamp(-limit, limit) + 1) / 1.702)
