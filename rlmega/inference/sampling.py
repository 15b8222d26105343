"""Draws the next token from logits."""

import torch
from torch import Tensor

from rlmega.inference.engine import Sampling


def draw(logits: Tensor, sampling: Sampling, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs for [batch, vocabulary] logits, given one number in [0, 1) for each row.

    Each row brings its own number, so a sample does not depend on what else is in the batch. As in SGLang, log-probs
    are after temperature and before top-k and top-p.
    """
    logprobs = (logits.float() / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    elif sampling.top_k < 0 and sampling.top_p == 1:
        tokens = _pick(logprobs.exp(), uniform)
    else:
        probs, ranked = logprobs.exp().sort(-1, descending=True)
        probs *= probs.cumsum(-1) - probs < sampling.top_p
        tokens = ranked.gather(1, _pick(probs[:, : sampling.top_k] if sampling.top_k > 0 else probs, uniform))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    # In fp32 the running total would stop growing before it reached the rare tokens.
    totals = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(totals, uniform[:, None] * totals[:, -1:], right=True).clamp(max=weights.shape[1] - 1)
