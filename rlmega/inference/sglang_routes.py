"""Mends SGLang's record of routed experts.

This file runs in the server's processes, so it imports nothing of rlmega.
"""

import importlib
import re
from typing import Any

import torch


def patch_routes(dtype: str) -> None:
    """They are sent as `dtype`."""
    _keep_first_routes(getattr(torch, dtype))
    _copy_before_the_next_pass()
    _size_buffers()
    _number_routers()


def _keep_first_routes(dtype: torch.dtype) -> None:
    """When its cache is full, SGLang drops a request's part and computes it again later, perhaps under new weights."""
    batches: Any = importlib.import_module("sglang.srt.managers.schedule_batch")
    results = importlib.import_module("sglang.srt.managers.scheduler_components.batch_result_processor")
    release = batches.release_req

    def routes_so_far(request: Any, pool: Any) -> torch.Tensor:
        kept = getattr(request, "first_routes", None)
        start = request.routed_experts_start_len + (0 if kept is None else len(kept))
        length = len(request.origin_input_ids) + len(request.output_ids_through_stop)
        new = results.get_global_experts_capturer().get_topk(request.req_pool_idx, length, pool, start).to(dtype)
        return new if kept is None else torch.cat([kept, new])

    def keep_and_release(*, req: Any, req_to_token_pool: Any, **named: Any) -> None:
        if req.return_routed_experts and req.output_ids:
            req.first_routes = routes_so_far(req, req_to_token_pool)
        release(req=req, req_to_token_pool=req_to_token_pool, **named)

    def collect(self: Any, request: Any) -> None:
        if request.return_routed_experts:
            request.routed_experts = routes_so_far(request, self.req_to_token_pool)

    batches.release_req = keep_and_release
    results.SchedulerBatchResultProcessor._maybe_collect_routed_experts = collect


def _copy_before_the_next_pass() -> None:
    """On a GPU, SGLang sends a view of its one buffer to the host on another stream, while the next pass writes it."""
    capturer = importlib.import_module("sglang.srt.state_capturer.base").BaseTopkCapturer
    end = capturer.on_forward_end

    def end_and_copy(self: Any, *more: Any, **named: Any) -> Any:
        output = end(self, *more, **named)
        if output is not None:
            output.topk = output.topk.clone()
            output.out_cache_loc = output.out_cache_loc.clone()
        return output

    capturer.on_forward_end = end_and_copy


def _size_buffers() -> None:
    """The device's is too small where prompts are not read in chunks. The host's is pinned, which a CPU cannot do."""
    buffers: Any = importlib.import_module("sglang.srt.state_capturer.base")
    settings = importlib.import_module("sglang.srt.server_args").get_global_server_args
    on_device = buffers.BaseDeviceCache.__init__

    def for_whole_prompts(self: Any, tokens: int, *more: Any, **named: Any) -> None:
        flags = settings()
        whole = flags.max_prefill_tokens + flags.context_length if flags.chunked_prefill_size <= 0 else 0
        on_device(self, max(tokens, whole), *more, **named)

    def unpinned(self: Any, *shape: int, name: str) -> None:
        self.buffer = torch.zeros(shape, dtype=torch.int32)

    buffers.BaseDeviceCache.__init__ = for_whole_prompts
    buffers.BaseHostCache.__init__ = unpinned


def _number_routers() -> None:
    """Mixtral's do not know their layer."""
    runner = importlib.import_module("sglang.srt.model_executor.model_runner").ModelRunner
    router = importlib.import_module("sglang.srt.layers.moe.topk").TopK
    load = runner.load_model

    def load_and_number(self: Any) -> None:
        load(self)
        for name, module in self.model.named_modules():
            if isinstance(module, router) and module.layer_id is None:
                module.layer_id = int(re.findall(r"layers\.(\d+)", name)[0])

    runner.load_model = load_and_number
