"""Draws the next token from logits."""

from torch import Tensor

from rlmega.inference.engine import Sampling
from rlmega.inference.nucleus import draw_from_set, pick


def draw(logits: Tensor, sampling: Sampling, uniform: Tensor) -> tuple[Tensor, Tensor, list[list[int]]]:
    """Tokens, their log-probs and their sets for [batch, vocabulary] logits, given one number in [0, 1) for each row.

    Each row brings its own number, so a sample does not depend on what else is in the batch.
    """
    logits = logits.float() / (sampling.temperature or 1)
    if sampling.temperature and (sampling.top_k > 0 or sampling.top_p < 1):
        top_k = sampling.top_k if sampling.top_k > 0 else logits.shape[1]
        drawn = draw_from_set(logits, top_k, top_k, sampling.top_p, uniform[:, None])
        rows = zip(drawn.ranked.tolist(), drawn.sizes.tolist(), strict=True) if sampling.keeps_sets else ()
        return drawn.tokens, drawn.logprobs, [ranked[:size] for ranked, size in rows]
    logprobs = logits.log_softmax(-1)
    tokens = pick(logprobs.exp(), uniform[:, None]) if sampling.temperature else logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], []
