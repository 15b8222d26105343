"""Causal attention over a packed run of tokens.

Queries come in runs. Each run has its own list of keys, and its last query is its last key, so the causal mask is
aligned to the lower right. That one rule covers whole sequences, responses that continue a shared prompt, and the
pieces of either that a context-parallel rank holds. In bf16 on a GPU no tokens x tokens mask is built,
unless there are sinks and no flash-attn-4.

Each run gets a copy of its keys. Where many short runs share long prefixes, they take turns, and no copy is kept.
"""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from rlmega.kernels.rows import repeat_rows
from rlmega.kernels.upload import upload

# torch 2.11 groups query heads unasked; later versions want to be told.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
MOST_KEY_COPIES = 8  # of each row, on average, at one time
_FLASH_HEADS = (64, 128, 256)
_HOPPER = 9
_BLACKWELL = 10


@dataclass
class Runs:
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor | None  # the keys of every run, back to back; None if they already lie that way
    query_offsets: Tensor
    key_offsets: Tensor

    @classmethod
    def on(cls, device: torch.device, queries: list[int], keys: list[int], key_index: Tensor | None) -> "Runs":
        offsets = torch.tensor([[0, *itertools.accumulate(n)] for n in (queries, keys)], dtype=torch.int32)
        offsets = upload(offsets, device)
        return cls(queries, keys, None if key_index is None else key_index.to(device), offsets[0], offsets[1])


@dataclass
class Turn:
    """Some of the runs, whose keys are listed only while they attend."""

    runs: Runs
    spans: Tensor  # [2, spans]: the first key of each, and its length

    @classmethod
    def on(cls, device: torch.device, queries: list[int], keys: Sequence[Sequence[range]]) -> "Turn":
        spans = torch.tensor([(span.start, len(span)) for run in keys for span in run])
        return cls(Runs.on(device, queries, [sum(map(len, run)) for run in keys], None), upload(spans, device).T)

    def listed(self) -> Runs:
        starts, lengths = self.spans
        count = sum(self.runs.key_lengths)
        shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths, output_size=count)
        return replace(self.runs, key_index=shifts + torch.arange(count, device=shifts.device))


def arrange_runs(
    device: torch.device, queries: list[int], keys: Sequence[Sequence[range]], rows: int
) -> Runs | list[Turn]:
    """For `packed_attention`, given each run's keys as spans of the `rows` that it will get."""
    firsts = [0]
    copies = 0
    for number, length in enumerate(sum(map(len, run)) for run in keys):
        if copies + length > MOST_KEY_COPIES * rows:
            firsts.append(number)
            copies = 0
        copies += length
    turns = [Turn.on(device, queries[a:b], keys[a:b]) for a, b in itertools.pairwise([*firsts, len(queries)])]
    if len(turns) > 1:
        return turns
    edges = [0, *(edge for run in keys for span in run for edge in (span.start, span.stop)), rows]
    return turns[0].runs if edges[::2] == edges[1::2] else turns[0].listed()


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    runs: Runs | list[Turn],
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """query: [tokens, heads, dim]; key and value: [keys, kv heads, dim]. Returns [tokens, heads, dim].

    A value's dim may differ from the others', and is then the result's. A query sees at most `window` keys, its own
    among them. `sinks` holds a further score for each head, whose value is zero.
    """
    if isinstance(runs, list):
        return _in_turns(query, key, value, runs, scale, window, sinks)
    if runs.key_index is not None:
        key, value = (repeat_rows(tensor, runs.key_index) for tensor in (key, value))
    size = query.shape[-1]
    scale = scale or size**-0.5
    window = window if window and window < max(runs.key_lengths) else None
    if query.is_cuda and query.dtype != torch.float32:
        if size == value.shape[-1] and _flash_takes(query.device, size, window):
            return _with_flash(query, key, value, runs, scale, window, sinks)
        if sinks is None:
            return _with_varlen(query, key, value, runs, scale, window)
    return _run_by_run(query, key, value, runs, scale, window, sinks)


def _in_turns(query: Tensor, key: Tensor, value: Tensor, turns: list[Turn], *options: Any) -> Tensor:
    """The backward pass attends again. Keys and values go in as fp32, so that the turns' gradients add up in it."""

    def attend(own: Tensor, keys: Tensor, values: Tensor, turn: Turn) -> Tensor:
        return packed_attention(own, keys.to(own.dtype), values.to(own.dtype), turn.listed(), *options)

    both = key.float(), value.float()
    parts = zip(query.split([sum(turn.runs.query_lengths) for turn in turns]), turns, strict=True)
    again = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([again(own, *both, turn) for own, turn in parts])


def _flash_takes(device: torch.device, head_size: int, window: int | None) -> bool:
    if window and head_size == 256 and torch.cuda.get_device_capability(device)[0] == _BLACKWELL:
        return False  # a kernel of its own, without windows
    return head_size in _FLASH_HEADS and _flash_attention_4(device) is not None


def _with_flash(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    flash = _flash_attention_4(query.device)
    assert flash
    attended, log_mass = flash(
        query,
        key,
        value,
        cu_seqlens_q=runs.query_offsets,
        cu_seqlens_k=runs.key_offsets,
        max_seqlen_q=max(runs.query_lengths),
        max_seqlen_k=max(runs.key_lengths),
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (None, None),
        return_lse=sinks is not None,
    )
    if sinks is None:
        return attended
    share = (log_mass.T - sinks.float()).sigmoid()  # the kernel takes sinks itself, and gives them no gradient
    return (attended * share[..., None]).to(attended.dtype)


def _with_varlen(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float, window: int | None) -> Tensor:
    size = query.shape[-1]
    value_size = value.shape[-1]
    if size != value_size:  # the kernel wants one head size, and zeros add nothing to either product
        query, key, value = (F.pad(x, (0, max(size, value_size) - x.shape[-1])) for x in (query, key, value))
    longest = max(runs.query_lengths), max(runs.key_lengths)
    offsets = runs.query_offsets, runs.key_offsets
    reach = window - 1 if window else -1
    out = varlen_attn(query, key, value, *offsets, *longest, scale=scale, window_size=(reach, 0), **_GROUPED)
    assert isinstance(out, Tensor)
    return out if size == value_size else out[..., :value_size]


def _run_by_run(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    if query.is_cuda:  # the one fused kernel that takes fp32 or a mask does not group heads
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    queries, keys, values = (
        tensor.transpose(0, 1)[None].split(lengths, dim=2)
        for tensor, lengths in ((query, runs.query_lengths), (key, runs.key_lengths), (value, runs.key_lengths))
    )
    outs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        rows = q.shape[2]
        columns = k.shape[2]
        if q.is_cuda and not window and sinks is None:
            mask: Tensor = causal_lower_right(rows, columns)
        else:
            mask = torch.ones(rows, columns, dtype=torch.bool, device=q.device).tril(columns - rows)
            mask = mask.triu(columns - rows - window + 1) if window else mask
        if sinks is not None:
            q, k, v, mask = _with_sink_key(q, k, v, mask, sinks / scale)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=not q.is_cuda)
        outs.append(out[0, ..., : value.shape[-1]].transpose(0, 1))
    return torch.cat(outs)


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """One more key, which every query sees. It meets them in a further dimension, where a query holds its score."""
    more = 8  # dimensions, as the kernels align them
    q = torch.cat([q, F.pad(scores[None, :, None, None].expand(1, -1, q.shape[2], 1), (0, more - 1))], dim=-1)
    k, v = (F.pad(tensor, (0, more, 0, 1)) for tensor in (k, v))
    k[..., -1, -more] = 1
    return q, k, v, F.pad(mask, (0, 1), value=True)


@functools.cache
def _flash_attention_4(device: torch.device) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """SGLang installs it. It compiles its kernels at their first call."""
    if torch.cuda.get_device_capability(device)[0] not in (_HOPPER, _BLACKWELL):
        return None
    try:
        return importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    except ImportError:
        return None
