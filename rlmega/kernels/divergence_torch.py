"""The blocks of `linear_kl` in plain torch. divergence.py defines the quantities."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlmega.kernels.blocks import fixed_spans
from rlmega.kernels.logprobs_torch import scaled_logits

SERIES_BELOW = 0.125  # the size of log(p / q) under which a term of the KL comes from its series
_SLICE_LOGITS = 2**21  # 8 MiB for each temporary


class LogitGradients(NamedTuple):
    """d(hidden @ weight.T) in the heads' dtype and, for each token, the most that rounding took from one word's."""

    rounded: Tensor
    words: Tensor
    remainders: Tensor


ToGradients = Callable[[Tensor, Tensor], LogitGradients]


class Heads(NamedTuple):
    """The two factors of the student's logits, and those of the teacher's."""

    hidden: Tensor
    weight: Tensor
    teacher_hidden: Tensor
    teacher_weight: Tensor

    def block(self, tokens: slice, words: slice) -> "Heads":
        return Heads(self.hidden[tokens], self.weight[words], self.teacher_hidden[tokens], self.teacher_weight[words])


def kept_bytes(dtype: torch.dtype) -> int:
    """Scratch for each logit in `summarise_and_keep`: both heads', its gradient, and its part of the temporaries."""
    return 8 + dtype.itemsize + 3


def merge(parts: Tensor) -> Tensor:
    """[5, tokens, parts] summaries of slices of the vocabulary -> [5, tokens]."""
    peaks_p, log_masses_p, peaks_q, log_masses_q, kls = parts
    peak_p, log_mass_p, log_p = _normalised(peaks_p, log_masses_p)
    peak_q, log_mass_q, log_q = _normalised(peaks_q, log_masses_q)
    kl = (log_p.exp() * kls + _terms(log_p, log_q)).sum(1)
    return torch.stack([peak_p, log_mass_p, peak_q, log_mass_q, kl])


def summarise(heads: Heads, reverse: bool, scale: float) -> Tensor:
    """[5, tokens]."""
    parts = [_summary(*_logits(heads, words, reverse, scale)) for words in _slices(heads)]
    return merge(torch.stack(parts, dim=2))


def summarise_and_keep(heads: Heads, reverse: bool, scale: float) -> tuple[Tensor, ToGradients]:
    """Also returns a function from the whole vocabulary's summary and the scales to the gradients."""
    kept = [(words, *_logits(heads, words, reverse, scale)) for words in _slices(heads)]

    def to_gradients(whole: Tensor, scales: Tensor) -> LogitGradients:
        peak_p, log_mass_p, peak_q, log_mass_q, kl = whole[:, :, None]
        gradients = heads.hidden.new_empty(len(heads.hidden), len(heads.weight))
        worst = torch.zeros_like(kl, dtype=torch.long)
        remainders = torch.zeros_like(kl)
        for words, logits_p, logits_q in kept:
            log_p = logits_p - peak_p - log_mass_p
            log_q = logits_q - peak_q - log_mass_q
            slopes = log_p.exp() * (log_p - log_q - kl) if reverse else log_q.exp() - log_p.exp()
            gradients[:, words] = slopes.mul_(scales[:, None] * scale)
            lost = slopes.sub_(gradients[:, words])
            size, word = lost.abs().max(1, keepdim=True)
            larger = size > remainders.abs()
            worst = torch.where(larger, words.start + word, worst)
            remainders = torch.where(larger, lost.gather(1, word), remainders)
        return LogitGradients(gradients, worst[:, 0], remainders[:, 0])

    parts = [_summary(logits_p, logits_q) for _, logits_p, logits_q in kept]
    return merge(torch.stack(parts, dim=2)), to_gradients


def _slices(heads: Heads) -> list[slice]:
    return fixed_spans(len(heads.weight), _SLICE_LOGITS // len(heads.hidden))


def _logits(heads: Heads, words: slice, reverse: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Those of p, and those of q."""
    student = scaled_logits(heads.hidden, heads.weight[words], scale)
    teacher = scaled_logits(heads.teacher_hidden, heads.teacher_weight[words], scale)
    return (student, teacher) if reverse else (teacher, student)


def _summary(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    peak_p, log_mass_p, log_p = _normalised(logits_p, 0.0)
    peak_q, log_mass_q, log_q = _normalised(logits_q, 0.0)
    return torch.stack([peak_p, log_mass_p, peak_q, log_mass_q, _terms(log_p, log_q).sum(1)])


def _normalised(peaks: Tensor, log_masses: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's peak and log-mass, and the log-prob of each of its parts."""
    peak = peaks.amax(1)
    below = peaks - peak[:, None] + log_masses
    log_mass = below.exp().sum(1).log()
    return peak, log_mass, below.sub_(log_mass[:, None])


def _terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q) - p + q."""
    p = log_p.exp()
    ratio = log_p - log_q
    series = ratio * ratio * (1 / 2 - ratio * (1 / 6 - ratio * (1 / 24 - ratio / 120)))
    return torch.where(ratio.abs() < SERIES_BELOW, p * series, p * (ratio - 1) + log_q.exp())
