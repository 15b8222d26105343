"""The Triton kernels for RoPE, RMSNorm, SwiGLU and repeated rows against transformers' and torch's own, in float64."""

from unittest import mock

import pytest
import torch
from exact import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlmega.kernels import norm_triton
from rlmega.kernels.pointwise_triton import Rotate, SwiGLU, add_rows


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


@pytest.mark.parametrize("zero_centred", [False, True])
@settings(max_examples=12)
@given(st.sampled_from([0, 1, 7, 70]), st.sampled_from([1, 96, 128, 1536, 5000]), st.sampled_from([2, 1024]))
def test_rms_norm_of_a_slice(zero_centred, tokens, size, programs):
    torch.manual_seed(0)
    fused = torch.randn(tokens + 1, 2 * size, device=DEVICE, requires_grad=True)
    hidden = fused[1:, None, size:]
    weight = fused[0, :size]
    gain = weight.double() + zero_centred
    expected = hidden.double() * (hidden.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain
    with mock.patch.object(norm_triton, "_PROGRAMS", programs):
        assert_same(norm_triton.RMSNorm.apply(hidden, weight, 0.1, zero_centred), expected, fused)


@settings(max_examples=8)
@given(st.integers(0, 5), st.integers(1, 3), st.integers(1, 7), st.sampled_from([2, 128]))
def test_rotate_heads_that_lie_in_groups(tokens, groups, of_a_group, size):
    torch.manual_seed(0)
    fused = torch.randn(tokens, groups, of_a_group + 2, size, device=DEVICE, requires_grad=True)
    heads = fused[:, :, :of_a_group]
    angles = torch.randn(tokens, size // 2, device=DEVICE)
    cos, sin = (each.repeat(1, 2).double() for each in (angles.cos(), angles.sin()))
    plain = heads.flatten(1, 2).double()
    expected = apply_rotary_pos_emb(plain, plain, cos, sin, unsqueeze_dim=1)[0]
    assert_same(Rotate.apply(heads, angles.cos(), angles.sin()), expected, fused)


@settings(max_examples=8)
@given(st.integers(0, 40), st.sampled_from([(1,), (2, 128), (3, 500)]))
def test_add_rows_whose_indices_repeat(count, shape):
    torch.manual_seed(0)
    total = torch.randn(5, *shape, device=DEVICE)
    index = torch.randint(5, (count,), device=DEVICE)
    rows = torch.randn(count, 2, *shape, device=DEVICE).half()[:, 0]
    expected = total.double().index_add(0, index, rows.double())
    add_rows(total, index, rows)
    torch.testing.assert_close(total, expected.float())
