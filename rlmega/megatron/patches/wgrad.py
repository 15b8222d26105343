"""Lets Megatron's linears add their weight gradients straight into the fp32 buffer, without apex.

Otherwise each gradient is rounded to bf16, written out, and added in a pass of its own. Megatron asks an extension of
apex for the fused product, which torch can do by itself.
"""

from types import SimpleNamespace

from megatron.core.tensor_parallel import layers
from torch import Tensor

from rlmega.kernels.logprobs import add_product


def install() -> None:
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
        layers._grad_accum_fusion_available = True


def _accumulate(inputs: Tensor, upstream: Tensor, total: Tensor) -> None:
    add_product(total, upstream.flatten(0, -2).T, inputs.flatten(0, -2))
