"""The Triton kernels for RoPE and SwiGLU against transformers' and torch's own, in float64."""

import torch
from exact import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlmega.kernels.pointwise_triton import Rotate, SwiGLU


def assert_same(found, expected, source):
    upstream = torch.randn(expected.shape[::-1], device=DEVICE).permute(*reversed(range(expected.dim())))
    torch.testing.assert_close(found, expected.float())
    gradients = (torch.autograd.grad(output, source, upstream.to(output))[0] for output in (found, expected))
    torch.testing.assert_close(*gradients)


@settings(max_examples=8)
@given(st.integers(0, 5), st.integers(1, 20), st.sampled_from([2, 24, 128]))
def test_rotate_a_slice_of_a_fused_projection(tokens, count, size):
    torch.manual_seed(0)
    fused = torch.randn(tokens, count, 3 * size, device=DEVICE, requires_grad=True)
    heads = fused[..., size : 2 * size]
    angles = torch.randn(tokens, size // 2, device=DEVICE)
    cos, sin = (each.repeat(1, 2).double() for each in (angles.cos(), angles.sin()))
    expected = apply_rotary_pos_emb(heads.double(), heads.double(), cos, sin, unsqueeze_dim=1)[0]
    assert_same(Rotate.apply(heads, angles.cos(), angles.sin()), expected, fused)


@settings(max_examples=8)
@given(st.integers(0, 5), st.sampled_from([1, 96, 1500]))
def test_swiglu(tokens, width):
    torch.manual_seed(0)
    both = (3 * torch.randn(tokens, 1, 2 * width, device=DEVICE)).requires_grad_()
    gate, value = both.double().chunk(2, -1)
    assert_same(SwiGLU.apply(both), torch.nn.functional.silu(gate) * value, both)
