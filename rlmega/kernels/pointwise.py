"""RoPE, RMSNorm and gated activations. On a GPU, RoPE, RMSNorm and SwiGLU take one pass each way, in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads: [tokens, heads, size], whose two halves pair up. cos and sin: [tokens, size / 2].

    With fewer frequencies than that, only the start of each head turns. The heads may also come as [tokens, groups,
    heads, size], as they lie in a fused projection, and the result then has one axis for both.
    """
    turning = 2 * cos.shape[-1]
    if turning < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :turning], cos, sin), heads[..., turning:].flatten(1, -2)], dim=-1)
    if heads.is_cuda:
        from rlmega.kernels.pointwise_triton import Rotate

        return Rotate.apply(heads, cos, sin)
    first, second = heads.flatten(1, -2).chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def scaled_rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    """If `zero_centred`, the gain is 1 + weight. That sum is never rounded, which would lose the weight's last bits."""
    if hidden.is_cuda:
        from rlmega.kernels.norm_triton import RMSNorm

        return RMSNorm.apply(hidden, weight, eps, zero_centred)
    if zero_centred:
        normed = F.rms_norm(hidden, weight.shape, None, eps)
        return torch.addcmul(normed, normed, weight)
    return F.rms_norm(hidden, weight.shape, weight, eps)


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
