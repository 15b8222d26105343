"""Each token's exact KL between a student's head and a teacher's, without a tokens x vocabulary matrix.

In KL(p || q), p is the student if the direction is reverse, and else the teacher. With z = hidden @ weight.T /
temperature, a slice of the vocabulary is summarised per token by five numbers:

    for p and for q:   peak = max z     log_mass = log sum exp(z - peak)
    kl, between the two as they are within the slice

Summaries merge exactly, across tiles and across TP ranks alike, by the chain rule: the slices' KLs, weighted by p, plus
the KL between the slices' probabilities. Every KL is summed as p log(p / q) - p + q. No such term is negative, and an
error in a normaliser counts only in proportion to log(p / q), so a tiny KL is not lost in rounding.

The gradient of the student's z is p (log(p / q) - KL) if the direction is reverse, and else q - p.
`linear_kl_gradients` forms it while the logits still exist, in four matrix products. `linear_kl` computes both heads'
logits again in its backward pass, which makes six.

The products take that gradient in the heads' dtype. A few words hold most of it, and so most of its rounding error:
`linear_kl_gradients` adds each token's largest remainder by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlmega.kernels import divergence_torch
from rlmega.kernels.blocks import add_product, block_tokens, even_spans, fixed_spans, summed, two_streams, uses_triton
from rlmega.kernels.divergence_torch import Heads, LogitGradients

KL_SCRATCH_BYTES = 950 * 2**20  # the most that a call holds beside its inputs and results
_BLOCK_TOKENS = 2**14
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def linear_kl(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    direction: str = "reverse",
    temperature: float = 1.0,
    tp_group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each token's KL: float32 [tokens]. Gradients reach `hidden` and `weight`, and never the teacher.

    hidden, teacher_hidden: [tokens, H] and [tokens, H'], the same on every rank of `tp_group`; so is the gradient.
    weight, teacher_weight: [rows, H] and [rows, H']. With `tp_group`, rank r holds rows [r * rows, (r + 1) * rows).
    direction: "reverse" is KL(student || teacher), and "forward" is KL(teacher || student).
    temperature: divides both heads' logits. The KL is not multiplied by its square.
    vocab_size: rows from this one on are padding in both heads. They get no probability and no gradient.
    backend: "triton", "torch", or None or "auto" for Triton on a GPU.
    """
    heads = Heads(hidden, weight, teacher_hidden.detach(), teacher_weight.detach())
    shard = _prepare(heads, direction, temperature, tp_group, vocab_size, backend)
    return _LinearKL.apply(*heads, shard)


@torch.no_grad()
def linear_kl_gradients(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    scales: Tensor,
    weight_grad: Tensor | None,
    direction: str = "reverse",
    temperature: float = 1.0,
    tp_group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's KL and the gradient of `hidden`, in one pass, for the loss sum(scales * kl).

    scales: [tokens].
    weight_grad: shaped like `weight`, best in fp32. The weight's gradient is added to it. None for a frozen weight.
    The other arguments are those of `linear_kl`. No result is part of a graph.
    """
    heads = Heads(hidden, weight, teacher_hidden, teacher_weight)
    shard = _prepare(heads, direction, temperature, tp_group, vocab_size, backend)
    _check_gradient_arguments(heads, scales, weight_grad)
    scales = scales.float().contiguous()
    kl = torch.empty_like(scales)
    d_hidden = hidden.new_empty(hidden.shape)
    # Every TP rank must cut the same blocks, so the padded rows count.
    per_token = len(weight) * shard.backend.kept_bytes(hidden.dtype) + _bytes_beside_logits(heads)
    per_token += 4 * hidden.shape[1]  # its remainder's product
    # Full blocks and a short one: cuBLAS is slower on the odd sizes that even blocks have.
    for span in fixed_spans(len(hidden), block_tokens(KL_SCRATCH_BYTES / per_token, _BLOCK_TOKENS)):
        block = heads.block(span, slice(shard.rows))
        if shard.rows:
            summary, to_gradients = shard.backend.summarise_and_keep(block, shard.reverse, shard.scale)
        summary = _over_ranks(summary if shard.rows else _no_summary(block.hidden), shard.group)
        kl[span] = summary[-1]
        if shard.rows:
            d_block = _through_head(block, to_gradients(summary, scales[span]), weight_grad)
            del to_gradients  # or two blocks exist at once
        else:
            d_block = torch.zeros(block.hidden.shape, dtype=torch.float32, device=hidden.device)
        d_hidden[span] = summed(d_block, shard.group)
        del d_block
    return kl, d_hidden


@dataclass
class _Shard:
    """This rank's part of the problem."""

    rows: int  # of the weights that are not padding
    reverse: bool
    scale: float
    group: dist.ProcessGroup | None
    backend: ModuleType


def _prepare(
    heads: Heads,
    direction: str,
    temperature: float,
    tp_group: dist.ProcessGroup | None,
    vocab_size: int | None,
    backend: str | None,
) -> _Shard:
    _check_heads(heads)
    ranks = 1 if tp_group is None else tp_group.size()
    rank = 0 if tp_group is None else tp_group.rank()
    rows = len(heads.weight)
    vocab_size = rows * ranks if vocab_size is None else vocab_size
    if direction not in ("reverse", "forward"):
        raise ValueError(f"direction must be reverse or forward, not {direction!r}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if not 0 < vocab_size <= rows * ranks:
        raise ValueError(f"vocab_size is {vocab_size}, but the weights have {rows * ranks} rows")
    real = min(max(vocab_size - rank * rows, 0), rows)
    group = tp_group if ranks > 1 else None
    return _Shard(real, direction == "reverse", 1 / temperature, group, _choose_backend(backend, heads.hidden))


def _check_heads(heads: Heads) -> None:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in heads)
    for name, hidden, weight in (("student", *heads[:2]), ("teacher", *heads[2:])):
        if hidden.dim() != 2 or weight.dim() != 2 or hidden.shape[1] != weight.shape[1]:
            raise ValueError(f"the {name}'s hidden and weight must be shaped [tokens, H] and [V, H]; given {shapes}")
        if hidden.dtype != weight.dtype or hidden.dtype not in _DTYPES:
            raise ValueError(
                f"the {name}'s hidden and weight must both be bf16, fp16 or fp32, not {hidden.dtype} and {weight.dtype}"
            )
    if len(heads.hidden) != len(heads.teacher_hidden):
        raise ValueError(f"the student has {len(heads.hidden)} tokens, and the teacher {len(heads.teacher_hidden)}")
    if len(heads.weight) != len(heads.teacher_weight):
        raise ValueError(
            f"the student's weight has {len(heads.weight)} rows, and the teacher's {len(heads.teacher_weight)}; "
            "pad or cut them to the same number, and give vocab_size"
        )
    if len({tensor.device for tensor in heads}) > 1:
        raise ValueError(f"both heads must be on one device, not {', '.join(str(each.device) for each in heads)}")


def _check_gradient_arguments(heads: Heads, scales: Tensor, weight_grad: Tensor | None) -> None:
    hidden = heads.hidden
    if not isinstance(scales, Tensor) or scales.shape != hidden.shape[:1] or scales.device != hidden.device:
        raise ValueError(f"scales must be a tensor on {hidden.device}, with a value for each of {len(hidden)} tokens")
    if weight_grad is not None and weight_grad.shape != heads.weight.shape:
        raise ValueError(
            f"weight_grad must be shaped like the weight, {list(heads.weight.shape)}, not {list(weight_grad.shape)}"
        )


def _choose_backend(name: str | None, hidden: Tensor) -> ModuleType:
    if not uses_triton("auto" if name is None else name, hidden):
        return divergence_torch
    from rlmega.kernels import divergence_triton

    return divergence_triton


def _through_head(block: Heads, gradients: LogitGradients, weight_grad: Tensor | None) -> Tensor:
    """Adds to the weight's gradient, and returns that of the hidden states in fp32."""
    d_logits, words, remainders = gradients
    with two_streams(d_logits.device) as second:
        if weight_grad is not None:
            with second:
                weight_grad.index_add_(0, words, (block.hidden * remainders[:, None]).to(weight_grad.dtype))
                add_product(weight_grad[: len(block.weight)], d_logits.T, block.hidden)
        d_hidden = block.weight[words] * remainders[:, None]
        add_product(d_hidden, d_logits, block.weight)
    return d_hidden


def _bytes_beside_logits(heads: Heads) -> int:
    """For each token of a block: its fp32 gradient, and a dense copy of hidden states that are strided."""
    return heads.hidden.shape[1] * (4 + heads.hidden.itemsize)


def _no_summary(hidden: Tensor) -> Tensor:
    """[5, tokens], of no words: p's peak and log-mass, q's, and the KL."""
    summary = hidden.new_zeros(5, len(hidden), dtype=torch.float32)
    summary[0:4:2] = -1e30
    return summary


def _over_ranks(summary: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The summary of the whole vocabulary. These are all that ranks exchange before the gradient of `hidden`."""
    if group is None:
        return summary
    gathered = summary.new_empty(group.size(), *summary.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), summary, group=group)
    return divergence_torch.merge(gathered.permute(1, 2, 0))


def _blocks(heads: Heads, shard: _Shard) -> Iterator[tuple[slice, list[slice]]]:
    """Spans of tokens, each with its spans of words. They are tall, so that a weight's gradient is seldom rounded."""
    room = KL_SCRATCH_BYTES / 2  # for the logits, and as much for the rest
    for span in even_spans(len(heads.hidden), block_tokens(room / _bytes_beside_logits(heads), _BLOCK_TOKENS)):
        per_word = (span.stop - span.start) * shard.backend.kept_bytes(heads.hidden.dtype)
        yield span, fixed_spans(shard.rows, max(int(room / per_word) // 128, 1) * 128)


class _LinearKL(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: _Shard
    ) -> Tensor:
        heads = Heads(hidden, weight, teacher_hidden, teacher_weight)
        summary = _no_summary(hidden)
        for span, columns in _blocks(heads, shard):
            parts = [shard.backend.summarise(heads.block(span, words), shard.reverse, shard.scale) for words in columns]
            own = divergence_torch.merge(torch.stack(parts, dim=2)) if parts else _no_summary(hidden[span])
            summary[:, span] = _over_ranks(own, shard.group)
        ctx.save_for_backward(*heads, summary)
        ctx.shard = shard
        return summary[-1].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_kl: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, summary = ctx.saved_tensors
        heads = Heads(*tensors)
        shard = ctx.shard
        scales = d_kl.contiguous()
        d_hidden = heads.hidden.new_empty(heads.hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = heads.weight.new_zeros(heads.weight.shape) if ctx.needs_input_grad[1] else None
        for span, columns in _blocks(heads, shard):
            whole = summary[:, span].contiguous()
            d_block = torch.zeros(heads.hidden[span].shape, dtype=torch.float32, device=whole.device)
            for words in columns:
                block = heads.block(span, words)
                _, to_gradients = shard.backend.summarise_and_keep(block, shard.reverse, shard.scale)
                d_logits = to_gradients(whole, scales[span]).rounded
                if d_hidden is not None:
                    add_product(d_block, d_logits, block.weight)
                if d_weight is not None:
                    add_product(d_weight[words], d_logits.T, block.hidden)
                del d_logits, to_gradients  # or two blocks exist at once
            if d_hidden is not None:
                d_hidden[span] = summed(d_block, shard.group)
            del d_block
        return d_hidden, d_weight, None, None, None
