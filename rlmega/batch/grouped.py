"""Sums over the samples and the groups of a flat vector of tokens."""

import torch
from torch import Tensor


class Grouped:
    """Samples that lie back to back. A group is never split between replicas."""

    lengths: Tensor  # [samples], each at least 1
    groups: Tensor  # [samples]

    @property
    def sample(self) -> Tensor:
        """[tokens]: the sample of each token."""
        return torch.repeat_interleave(self.lengths)

    def per_sample(self, tokens: Tensor) -> Tensor:
        """[samples]: the sum over each sample's tokens."""
        return tokens.new_zeros(len(self.lengths)).index_add_(0, self.sample, tokens)

    def per_group(self, samples: Tensor, reduce: str = "sum") -> Tensor:
        """[samples]: the sum, mean, amin or amax over each sample's whole group."""
        names, group = self.groups.unique(return_inverse=True)
        return samples.new_zeros(len(names)).scatter_reduce_(0, group, samples, reduce, include_self=False)[group]
