"""Makes an SGLang server say which weights drew each token, and keeps its prefix cache apart by weights.

SGLang names one version for a whole reply, and cannot empty its cache while requests are in flight. This file runs in
the server's processes, so it imports nothing of rlmega.
"""

import importlib
import time
from collections.abc import Callable
from typing import Any


class _Weights:
    version = 0
    syncs = 0  # the cache's key, since a version may be sent twice
    drawn = 0  # tokens, under all versions


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that takes the original first."""
    original = getattr(owner, name)
    return lambda function: setattr(owner, name, lambda *given, **named: function(original, *given, **named))


def patch_scheduler() -> None:
    import torch

    scheduler = importlib.import_module("sglang.srt.managers.scheduler").Scheduler
    runner = importlib.import_module("sglang.srt.model_executor.model_runner").ModelRunner
    messages = importlib.import_module("sglang.srt.managers.io_struct")

    @_around(scheduler, "set_internal_state")
    def take_version(original: Any, self: Any, message: Any) -> Any:
        _Weights.version = message.server_args.pop("rlmega_version")
        _Weights.syncs += 1
        for request in self.waiting_queue:
            request.extra_key = str(_Weights.syncs)
        if torch.cuda.is_available():  # the new weights are copied on another stream than the next forward pass's
            torch.cuda.synchronize()
        return original(self, message)

    @_around(scheduler, "_add_request_to_queue")
    def key_by_weights(original: Any, self: Any, request: Any, *more: Any, **named: Any) -> None:
        request.extra_key = str(_Weights.syncs)
        original(self, request, *more, **named)

    @_around(runner, "sample")
    def name_version(original: Any, self: Any, output: Any, batch: Any) -> Any:
        tokens = original(self, output, batch)
        output.customized_info = (output.customized_info or {}) | {"versions": [_Weights.version] * len(tokens)}
        _Weights.drawn += len(tokens)
        return tokens

    @_around(scheduler, "get_internal_state")
    def tell_drawn(original: Any, self: Any, message: Any) -> Any:
        reply = original(self, message)
        reply.internal_state["rlmega_drawn"] = _Weights.drawn
        return reply

    @_around(scheduler, "pause_generation")
    def come_to_rest(original: Any, self: Any, message: Any) -> None:
        original(self, message)
        if self.chunked_req:  # half of its prompt would be read by the old weights, and it has drawn nothing from them
            self.abort_request(messages.AbortReq(rid=self.chunked_req.rid))
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    @_around(scheduler, "process_input_requests")
    def spare_a_core(original: Any, self: Any, received: Any) -> None:
        original(self, received)
        if self._engine_paused and not received:
            time.sleep(0.002)


def patch_front_end() -> None:
    manager = importlib.import_module("sglang.srt.managers.tokenizer_manager").TokenizerManager

    @_around(manager, "add_logprob_to_meta_info")
    def add_versions(original: Any, self: Any, meta: dict[str, Any], state: Any, *more: Any, **named: Any) -> None:
        """For a request that is aborted while it waits to be computed again."""
        original(self, meta, state, *more, **named)
        meta.update(state.customized_info_accumulated)
