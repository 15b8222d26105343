"""Draws under top-p and top-k, and gives the set that they left.

SGLang's processes run this file too, so it imports nothing of rlmega.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor  # over each token's set
    ranked: Tensor  # [rows, width], the likeliest ids first
    sizes: Tensor  # how many of those are in the set


def draw_from_set(logits: Tensor, width: int, top_k: Tensor | int, top_p: Tensor | float, uniform: Tensor) -> Drawn:
    """`logits` are [rows, vocabulary], after temperature. The cuts and `uniform` are [rows, 1], or the same for all.

    As in SGLang, top-p counts the probabilities of the whole vocabulary, and not those that top-k has left.
    """
    top, ranked = logits.topk(min(width, logits.shape[1]))
    probs = (top - logits.logsumexp(1, keepdim=True)).exp().double()
    places = torch.arange(top.shape[1], device=top.device)
    kept = (probs.cumsum(1) - probs < top_p) & (places < top_k) & (probs > 0)
    sizes = kept.sum(1, keepdim=True).clamp(min=1)  # so that logits which are not finite show in the log-prob
    logprobs = top.masked_fill(places >= sizes, -torch.inf).log_softmax(1)
    place = pick(logprobs.exp(), uniform).minimum(sizes - 1)
    return Drawn(ranked.gather(1, place)[:, 0], logprobs.gather(1, place)[:, 0], ranked, sizes[:, 0])


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """[rows, 1]: a column of each row, given a number in [0, 1) for it."""
    totals = weights.cumsum(1, dtype=torch.float64)  # in fp32 it would stop growing before it reached the rare tokens
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True).clamp(max=weights.shape[1] - 1)
