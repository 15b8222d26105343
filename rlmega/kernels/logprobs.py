"""Log-probs and entropy straight from hidden states, without a tokens x vocabulary matrix.

With z = hidden @ weight.T / temperature, a slice of the vocabulary is summarised per token by

    peak = max z        mass = sum exp(z - peak)        moment = sum exp(z - peak) * (z - peak)

Summaries merge exactly, across tiles and across TP ranks alike. Everything is relative to the peak, so logits far
from zero lose no precision. The backward pass computes z again, one block at a time.
"""

import importlib.util
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlmega.kernels import logprobs_torch


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    tp_group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The log-prob of each label and the entropy of each distribution: float32, shaped like `labels`.

    hidden: [..., H], the same on every rank of `tp_group`; so is its gradient.
    weight: [rows, H]. With `tp_group`, rank r holds rows [r * rows, (r + 1) * rows) of the vocabulary.
    labels: [...], ids in the whole vocabulary.
    vocab_size: rows from this one on are padding. They get no probability and no gradient.
    backend: "triton", "torch", or "auto" for Triton on a GPU.
    """
    ranks, rank = (tp_group.size(), tp_group.rank()) if tp_group is not None else (1, 0)
    rows = len(weight)
    vocab_size = rows * ranks if vocab_size is None else vocab_size
    if weight.dim() != 2 or hidden.shape != (*labels.shape, weight.shape[1]):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, weight, labels))
        raise ValueError(f"hidden, weight and labels must be shaped [..., H], [V, H] and [...], not {shapes}")
    if hidden.dtype != weight.dtype or hidden.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"hidden and weight must both be bf16, fp16 or fp32, not {hidden.dtype} and {weight.dtype}")
    if labels.is_floating_point():
        raise ValueError(f"labels must be integers, not {labels.dtype}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if not 0 < vocab_size <= rows * ranks:
        raise ValueError(f"vocab_size is {vocab_size}, but the weight has {rows * ranks} rows")
    known, complaint = ((labels >= 0) & (labels < vocab_size)).all(), f"labels must lie in [0, {vocab_size})"
    if labels.is_cuda:
        torch._assert_async(known, complaint)  # a plain check would make the host wait for the GPU
    elif not known:
        raise ValueError(complaint)

    logprobs, entropy = _LinearLogprobs.apply(
        hidden.reshape(-1, weight.shape[1]),
        weight,
        labels.reshape(-1).long() - rank * rows,
        1 / temperature,
        min(max(vocab_size - rank * rows, 0), rows),
        tp_group if ranks > 1 else None,
        _backend(backend, hidden),
    )
    return logprobs.view(labels.shape), entropy.view(labels.shape)


def _backend(name: str, hidden: Tensor) -> ModuleType:
    if name == "auto":
        name = "triton" if hidden.is_cuda and importlib.util.find_spec("triton") else "torch"
    if name == "torch":
        return logprobs_torch
    if name != "triton":
        raise ValueError(f"backend must be auto, triton or torch, not {name!r}")
    from rlmega.kernels import logprobs_triton

    if not hidden.is_cuda and not logprobs_triton.INTERPRETED:
        raise ValueError("the triton backend needs tensors on a GPU, or TRITON_INTERPRET=1")
    return logprobs_triton


def _merge(parts: Tensor) -> Tensor:
    """[3, parts, tokens] summaries -> [3, tokens]."""
    peaks, masses, moments = parts
    peak = peaks.amax(0)
    drop = peaks - peak
    share = drop.exp()
    return torch.stack([peak, (share * masses).sum(0), (share * (moments + drop * masses)).sum(0)])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without rounding the product to the factors' precision first."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())


def _spans(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class _LinearLogprobs(torch.autograd.Function):
    """`labels` count from this rank's first row, and only its first `rows` rows are real."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        scale: float,
        rows: int,
        group: dist.ProcessGroup | None,
        backend: ModuleType,
    ) -> tuple[Tensor, Tensor]:
        # peak, mass, moment and the label's logit, as they stand for a shard that is all padding
        stats = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        stats[0] = -1e30
        for span in _spans(len(hidden) if rows else 0, backend.BLOCK_TOKENS):
            parts, stats[3, span] = backend.summarise(hidden[span], weight[:rows], labels[span], scale)
            stats[:3, span] = _merge(parts)
        if group is not None and len(hidden):
            gathered = stats.new_empty(group.size(), *stats.shape)
            dist.all_gather_into_tensor(gathered.flatten(0, 1), stats, group=group)
            stats[:3], stats[3] = _merge(gathered[:, :3].transpose(0, 1)), gathered[:, 3].sum(0)

        peak, mass, moment, picked = stats
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, labels, peak, mass, entropy)
        ctx.settings = scale, rows, group, backend
        # The label's logit is summed in another order than the peak, so a certain token can come out a hair above 0.
        return (picked - peak - mass.log()).clamp(max=0), entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, peak, mass, entropy = ctx.saved_tensors
        scale, rows, group, backend = ctx.settings
        # With u = z - peak: d(hidden @ weight.T) = at_label * onehot - exp(u) * (constant + slope * u).
        # Stacking also makes strided and expanded upstream gradients dense.
        at_label, slope = d_logprobs * scale, d_entropy * scale / mass
        terms = torch.stack([peak, at_label, at_label / mass + slope * (entropy - mass.log()), slope], dim=1)

        d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = weight.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        for span in _spans(len(hidden), backend.BLOCK_TOKENS):
            block = hidden[span]
            d_block = torch.zeros(block.shape, dtype=torch.float32, device=block.device)
            for words in _spans(rows, backend.block_words(len(block))):
                d_logits = backend.logit_gradients(block, weight[words], labels[span] - words.start, scale, terms[span])
                if d_hidden is not None:
                    _add_product(d_block, d_logits, weight[words])
                if d_weight is not None:
                    _add_product(d_weight[words], d_logits.T, block)
                del d_logits  # or two blocks exist at once
            if d_hidden is not None:
                if group is not None:
                    dist.all_reduce(d_block, group=group)
                d_hidden[span] = d_block
        return d_hidden, d_weight, None, None, None, None, None
