"""Fused kernels, each with a Triton path and a torch path. They import only torch and Triton."""

from rlmega.kernels.logprobs import linear_logprobs, linear_loss_gradients

__all__ = ["linear_logprobs", "linear_loss_gradients"]
