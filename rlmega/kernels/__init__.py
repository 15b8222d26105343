"""Fused kernels, each with a Triton path and a torch path. They import only torch and Triton."""

from rlmega.kernels.logprobs import linear_logprobs

__all__ = ["linear_logprobs"]
