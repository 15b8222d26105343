"""Weights that correct for the gap between the engine, which sampled, and the trainer, which takes the gradient."""

import torch
from torch import Tensor

from rlmega.config.rl import ImportanceConfig


def importance_weights(log_ratio: Tensor, config: ImportanceConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Per-token weights and statistics, from log(trainer / engine) of each token, or of its whole sequence.

    That is NaN for what no engine drew, which gets a weight of 1.
    """
    ratio = log_ratio.nan_to_num(0).clamp(max=20).exp()
    outside = (ratio < config.low) | (ratio > config.high)
    weights = torch.where(outside, 0, ratio) if config.mode == "mask" else ratio.clamp(config.low, config.high)
    return weights, {"importance_weight": weights, "importance_clipfrac": outside}
