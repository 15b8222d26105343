"""The flags and the environment with which rlmega starts an SGLang server."""

import json
import math
import os
from typing import Any

import torch

from rlmega.config import Config
from rlmega.config.engines import EngineShape
from rlmega.inference.adapters import served_adapters
from rlmega.inference.engine import MOST_REQUESTS
from rlmega.inference.sglang_server import own_flags
from rlmega.models.source import ModelSource

_BINDING = "SGLANG_CPU_OMP_THREADS_BIND"
_FULL = 512  # requests at once. More would add little speed, and make the samples staler
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, _FULL, 32))

Flags = dict[str, Any]
Environment = dict[str, str]


def capacity(config: Config) -> int:
    """The requests that a stream keeps in flight at one server."""
    full = min(_FULL * EngineShape.of(config.rollout).dp, MOST_REQUESTS)
    return int(own_flags(config.rollout.sglang).get("max_running_requests") or full)


def in_flight(config: Config, of_a_step: int) -> int:
    """The most responses at one server, given its share of a step's."""
    return max(of_a_step, min(capacity(config), of_a_step * (config.rollout.max_staleness + 1)))


def server_settings(
    config: Config, model: ModelSource, dtype: torch.dtype, seed: int, engines: int, gpus: list[str] | None
) -> tuple[Flags, Environment]:
    """`gpus` are the server's on this node, or None for a CPU."""
    overrides = model.family.sglang_config()
    if getattr(model.hf, "quantization_config", None):  # the trainer has read the weights into bf16
        overrides["quantization_config"] = None
    flags: Flags = {
        "model_path": str(model.folder),
        "json_model_override_args": overrides or None,
        "dtype": str(dtype).removeprefix("torch."),
        "tp_size": config.rollout.tp,
        "context_length": config.context + 8,  # its scheduler keeps a few places for itself
        "random_seed": seed,
        # It starts with random weights, so the check after the first sync cannot pass unless the sync worked.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "skip_server_warmup": True,
        "grammar_backend": "none",
    }
    env = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    if config.rollout.quantization:  # as if the files held the quantized weights
        flags["quantization"] = "w8a8_fp8"
        saved_so = {"quantization_config": {"quant_method": "w8a8_fp8"}}
        flags["json_model_override_args"] = overrides | saved_so
    if model.family.tower:
        flags["mm_process_config"] = {"image": {"do_resize": False}}  # they come at the trainer's size
        # No flush empties its cache of encoded images, which would go on giving the old tower's output.
        env["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
    if config.actor.replay_routing:
        flags["enable_return_routed_experts"] = True
    if model.family.routing and gpus:
        # Those that it may otherwise choose, as on Blackwell, record no routes, and keep the weights in an order of
        # their own, which a sync would undo.
        flags["moe_runner_backend"] = "triton"
    env |= _for_patches(config, model)
    device_flags, device_env = _for_gpus(config, engines, gpus) if gpus else _for_cpu(config)
    return flags | device_flags, env | device_env


def visible_name(device: torch.device) -> str:
    """How CUDA_VISIBLE_DEVICES names this rank's GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index].strip() if visible and device.type == "cuda" else str(device.index)


def _for_patches(config: Config, model: ModelSource) -> Environment:
    """What sglang_main.py reads."""
    env = {}
    if config.rollout.largest_set:
        env["RLMEGA_LARGEST_SET"] = str(config.rollout.largest_set)
    if config.actor.replay_routing and model.family.routing:
        env["RLMEGA_ROUTES_DTYPE"] = model.family.routing.dtype
    served = served_adapters(model, config.actor, "sglang")
    if served.projections:
        env["RLMEGA_ADAPTERS"] = json.dumps(served._asdict())
    return env


def _for_gpus(config: Config, engines: int, gpus: list[str]) -> tuple[Flags, Environment]:
    """Unless told, the memory saver leaves CUDA graphs on the GPU, and it cannot release those for prefill."""
    flags: Flags = {
        "mem_fraction_static": config.rollout.memory_fraction,
        "enable_memory_saver": True,
        "disable_prefill_cuda_graph": True,
    }
    if not any("cuda_graph" in name and name not in flags for name in own_flags(config.rollout.sglang)):
        # SGLang's own sizes end at 256 on one card, and a larger batch is then launched kernel by kernel.
        of_a_step = math.ceil(config.data.prompts_per_step / engines) * config.rollout.samples_per_prompt
        of_a_validation = capacity(config) if config.data.val_files else 0
        batch = max(in_flight(config, of_a_step), of_a_validation) // EngineShape.of(config.rollout).dp
        largest = min(max(batch, _FULL // 2), _FULL)
        flags["cuda_graph_bs_decode"] = [*(size for size in _GRAPH_SIZES if size < largest), largest]
    return flags, {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}


def _for_cpu(config: Config) -> tuple[Flags, Environment]:
    flags = {
        "device": "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "max_total_tokens": max(8192, 4 * config.context),
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,
    }
    env = {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"}
    if config.rollout.tp > 1:  # or it wants a NUMA node for each rank
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        env[_BINDING] = os.environ.get(_BINDING, "|".join([cores] * config.rollout.tp))
    return flags, env
