"""Makes an SGLang server give each token's sampling set, and its log-prob over that set.

SGLang's own log-probs come before the cut, and its lists of top log-probs cost two Python objects for each of top-k's
ids, of which top-p keeps a few. This file runs in the server's processes, so it imports nothing of rlmega.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Sets:
    """A batch's, each as its int32 ids in hex. They reach the host ahead of the tokens, and are read after those."""

    def __init__(self, ranked: Tensor, sizes: Tensor) -> None:
        self._ranked = ranked.int().to("cpu", non_blocking=True)
        self._sizes = sizes.to("cpu", non_blocking=True)

    def __getitem__(self, row: int) -> str:
        return self._texts[row]

    @functools.cached_property
    def _texts(self) -> list[str]:
        return [ids[:size].data.hex() for ids, size in zip(self._ranked.numpy(), self._sizes.tolist(), strict=True)]


def patch_sampler(width: int, draw_from_set: Callable[..., Any]) -> None:
    """For requests whose top-k is at most `width`. The others, which are validation's, are drawn as usual."""
    sampler = importlib.import_module("sglang.srt.layers.sampler").Sampler
    scheduler = importlib.import_module("sglang.srt.managers.scheduler").Scheduler
    usual = sampler.forward
    run_batch = scheduler.run_batch
    bounded: set[bool] = set()  # what the running batch's requests are, known without waiting for the GPU

    def look_and_run(self: Any, batch: Any, *more: Any, **named: Any) -> Any:
        bounded.clear()
        bounded.update(request.sampling_params.top_k <= width for request in batch.reqs)
        return run_batch(self, batch, *more, **named)

    def forward(self: Any, output: Any, settings: Any, *more: Any) -> Any:
        logits = output.next_token_logits / settings.temperatures
        uniform = torch.rand(len(logits), 1, dtype=torch.float64, device=logits.device)
        drawn = draw_from_set(logits, width, settings.top_ks[:, None], settings.top_ps[:, None], uniform)
        output.customized_info = {"sampling_sets": _Sets(drawn.ranked, drawn.sizes)}
        tokens = drawn.tokens.int()
        logprobs = drawn.logprobs
        if False in bounded:
            ours = settings.top_ks <= width
            tokens = torch.where(ours, tokens, usual(self, output, settings, *more).int())
            logprobs = torch.where(ours, logprobs, output.next_token_logprobs)
        output.next_token_logprobs = logprobs
        self._sync_token_ids_across_tp(tokens, settings)
        return tokens

    sampler.forward = forward
    scheduler.run_batch = look_and_run
