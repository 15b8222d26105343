"""Draws a token and gives its log-prob in one pass over the logits, where SGLang's sampler takes over a dozen.

It serves sampling without top-p and top-k. This file runs in the server's processes, so it imports nothing of rlmega.
"""

import importlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def draw(logits: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """For [rows, vocabulary] logits. It follows torch's seed, so the ranks of a server draw alike."""
    rows, vocabulary = logits.shape
    seed = torch.randint(2**62, (1,), device=logits.device)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    temperatures = temperatures.contiguous()
    _draw[(rows,)](logits, logits.stride(0), temperatures, seed, tokens, logprobs, vocabulary, _BLOCK, num_warps=8)
    return tokens, logprobs


@triton.jit
def _draw(  # type: ignore[no-untyped-def]
    logits, stride, temperatures, seeds, tokens, logprobs, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """Chooses a block by its share of the probability, and then a token in it, both by the Gumbel-max trick."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    temperature = tl.load(temperatures + row)
    seed = tl.load(seeds) + row
    columns = tl.arange(0, BLOCK)

    top = tl.full((), -1e30, tl.float32)  # finite, so that a block of impossible tokens gives no NaN
    total = tl.zeros((), tl.float32)
    best = tl.full((), float("-inf"), tl.float32)
    chosen = tl.zeros((), tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        block = tl.load(logits + start + columns, start + columns < VOCABULARY, float("-inf")) / temperature
        peak = tl.maximum(tl.max(block), -1e30)
        mass = tl.sum(tl.exp(block - peak))
        total = total * tl.exp(top - tl.maximum(top, peak)) + mass * tl.exp(peak - tl.maximum(top, peak))
        top = tl.maximum(top, peak)
        key = peak + tl.log(mass) - tl.log(-tl.log(tl.rand(seed, chosen * 0 + BLOCK + start)))
        chosen = tl.where(key > best, start, chosen)
        best = tl.maximum(best, key)

    block = tl.load(logits + chosen + columns, chosen + columns < VOCABULARY, float("-inf")) / temperature
    token = tl.minimum(chosen + tl.argmax(block - tl.log(-tl.log(tl.rand(seed, columns))), 0), VOCABULARY - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token) / temperature - top - tl.log(total))


def patch_sampler() -> None:
    sampler = importlib.import_module("sglang.srt.layers.sampler").Sampler
    usual = sampler.forward

    def forward(self: Any, output: Any, settings: Any, *more: Any) -> Any:
        _, top_counts, asked_ids, _ = more
        cuts = settings.need_top_p_sampling or settings.need_top_k_sampling or settings.need_min_p_sampling
        if cuts or settings.is_all_greedy or any(top_counts or ()) or any(asked_ids or ()):
            return usual(self, output, settings, *more)
        tokens, output.next_token_logprobs = draw(output.next_token_logits, settings.temperatures)
        self._sync_token_ids_across_tp(tokens, settings)
        return tokens

    sampler.forward = forward
