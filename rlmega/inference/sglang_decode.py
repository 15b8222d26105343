"""Spares SGLang's scheduler most of its work after a decoding step, which for a small model outlasts the step itself.

A request that merely goes on needs a few appends, where SGLang makes some twenty calls. The others take its usual way.
This file runs in the server's processes, so it imports nothing of rlmega.
"""

import copy
import importlib
from typing import Any

import torch


def patch_results() -> None:
    parts = "sglang.srt.managers.scheduler_components"
    processor = importlib.import_module(f"{parts}.batch_result_processor").SchedulerBatchResultProcessor
    reporter = importlib.import_module(f"{parts}.metrics_reporter").SchedulerMetricsReporter
    send_every = importlib.import_module(f"{parts}.output_streamer").DEFAULT_FORCE_STREAM_INTERVAL
    usual = processor.process_batch_result_decode
    report = reporter.report_decode_stats

    def process(self: Any, batch: Any, result: Any) -> None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        if _is_plain(batch, result.logits_output) and not self.server_args.enable_metrics:
            rows = _advance(batch.reqs, result, send_every)
            self.metrics_reporter.num_generated_tokens += len(batch.reqs) - len(rows)
            batch, result = _only(rows, batch, result)
        usual(self, batch, result)

    def report_whole_batch(self: Any, *given: Any, **named: Any) -> None:
        report(self, *given, **named | {"running_batch": None})

    processor.process_batch_result_decode = process
    reporter.report_decode_stats = report_whole_batch


def _is_plain(batch: Any, output: Any) -> bool:
    """Whether a token comes with nothing but its log-prob and what rlmega's patches add."""
    more = output.next_token_top_logprobs_val or output.next_token_token_ids_logprobs_val
    return batch.return_logprob and not more and batch.spec_algorithm.is_none() and batch.mamba_track_indices is None


def _advance(requests: list[Any], result: Any, send_every: int) -> list[int]:
    """Returns the rows that it leaves to SGLang: those that end or have ended, or whose tokens are due to be sent."""
    output = result.logits_output
    drawn = result.next_token_ids.tolist(), output.next_token_logprobs.tolist()
    added = output.customized_info.items()
    rows = []
    for row, (request, token, logprob) in enumerate(zip(requests, *drawn, strict=True)):
        settings = request.sampling_params
        length = len(request.output_ids) + 1
        stopped = request.finished_reason or request.to_finish or request.is_retracted
        stops = token in (settings.stop_token_ids or ()) or token in (request.eos_token_ids or ())
        if stopped or stops or length >= settings.max_new_tokens or length % send_every == 0:
            rows.append(row)
            continue
        request.output_ids.append(token)
        request.logprob.output_token_logprobs_idx.append(token)
        request.logprob.output_token_logprobs_val.append(logprob)
        for name, values in added:
            request.customized_info[name].append(values[row])
    return rows


def _only(rows: list[int], batch: Any, result: Any) -> tuple[Any, Any]:
    index = torch.tensor(rows, dtype=torch.long)
    batch = copy.copy(batch)
    batch.reqs = [batch.reqs[row] for row in rows]
    result = copy.copy(result)
    result.next_token_ids = result.next_token_ids[index]
    output = copy.copy(result.logits_output)
    output.next_token_logprobs = output.next_token_logprobs[index]
    output.customized_info = {name: [values[row] for row in rows] for name, values in output.customized_info.items()}
    result.logits_output = output
    return batch, result
