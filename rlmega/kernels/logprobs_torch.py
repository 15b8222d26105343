"""The blocks of `linear_logprobs` in plain torch. logprobs.py defines the quantities."""

import torch
from torch import Tensor

BLOCK_TOKENS = 2048


def block_words(tokens: int) -> int:
    """Vocabulary rows in a block of 32 MiB."""
    return 2**23 // tokens


def summarise(hidden: Tensor, weight: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """[3, parts, tokens] summaries, and each label's logit (0 where the label is not in `weight`)."""
    parts, size = [], block_words(len(hidden))
    picked = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for start in range(0, len(weight), size):
        logits = _logits(hidden, weight[start : start + size], scale)
        columns, here = _locate(labels - start, logits)
        picked += logits.gather(1, columns)[:, 0] * here
        peak = logits.amax(1)
        share = logits.sub_(peak[:, None]).exp()
        parts.append(torch.stack([peak, share.sum(1), logits.mul_(share).sum(1)]))
    return torch.stack(parts, dim=1), picked


def logit_gradients(hidden: Tensor, weight: Tensor, labels: Tensor, scale: float, terms: Tensor) -> Tensor:
    peak, at_label, constant, slope = terms.split(1, dim=1)
    logits = _logits(hidden, weight, scale).sub_(peak)
    gradients = logits.exp().mul_(logits.mul_(-slope).sub_(constant))
    columns, here = _locate(labels, gradients)
    return gradients.scatter_add_(1, columns, at_label * here[:, None]).to(hidden.dtype)


def _logits(hidden: Tensor, weight: Tensor, scale: float) -> Tensor:
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32).mul_(scale)
    return (hidden.float() @ weight.float().T).mul_(scale)


def _locate(labels: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    columns = labels.clamp(0, block.shape[1] - 1)
    return columns[:, None], columns == labels
