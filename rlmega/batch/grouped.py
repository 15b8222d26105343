"""Sums over the samples and the groups of a flat vector of tokens."""

import torch
from torch import Tensor

from rlmega.errors import UsageError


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
        sample = self.sample
        check_length("per_sample", tokens, len(sample), "tokens")
        tokens = _reducible(tokens, "sum")
        return tokens.new_zeros(len(self.lengths)).index_add_(0, sample, tokens)

    def per_group(self, samples: Tensor, reduce: str = "sum") -> Tensor:
        """[samples]: the sum, mean, amin or amax over each sample's whole group."""
        check_length("per_group", samples, len(self.groups), "samples")
        samples = _reducible(samples, reduce)
        names, group = self.groups.unique(return_inverse=True)
        return samples.new_zeros(len(names)).scatter_reduce_(0, group, samples, reduce, include_self=False)[group]


def check_length(taker: str, values: Tensor, length: int, of: str) -> None:
    """`of` is `tokens` or `samples`."""
    if isinstance(values, Tensor) and values.shape == (length,):
        return
    found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
    advice = " To spread one value a sample, index it with batch.sample." if of == "tokens" else ""
    raise UsageError(
        f"{taker} is given {found}, and needs a tensor with one value for each of the batch's {length} {of}.{advice}"
    )


def _reducible(values: Tensor, reduce: str) -> Tensor:
    """In its own type, a sum of booleans would stop at 1 and a mean of integers would be rounded down."""
    if reduce == "mean" and not values.is_floating_point():
        return values.double()
    return values.long() if reduce == "sum" and values.dtype == torch.bool else values
