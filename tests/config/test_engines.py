"""Which engines can run a model, and where."""

import itertools

import pytest
import torch
from ranks import configure
from recipes import tiny
from tiny import divisible

from rlmega.config.engines import check_engine_nodes, check_engines
from rlmega.config.rl import RolloutConfig, SGLangConfig
from rlmega.errors import InputError
from rlmega.inference.sglang_settings import in_flight, server_settings
from rlmega.models.source import ModelSource

SPREAD = {"dp_size": 8, "enable_dp_attention": True, "ep_size": 64}


def check(model, tp, flags):
    check_engines(RolloutConfig(tp=tp, sglang=SGLangConfig(args=flags)), 64, divisible(model, num_attention_heads=16))


def test_data_parallel_attention_lets_an_engine_have_more_ranks_than_the_model_has_heads():
    check("qwen3_moe", 64, SPREAD)
    with pytest.raises(InputError, match=r"16 attention heads.*These work: 1, 2, 4, 8, 16"):
        check("qwen3_moe", 64, {})


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("qwen3_moe", {"dp_size": 2}, "needs enable_dp_attention=true"),
        ("qwen3_moe", {"ep_size": 3}, "ep_size"),
        ("qwen3", {"ep_size": 2}, "the model has none"),
    ],
)
def test_a_shape_that_sglang_cannot_run_is_refused(model, flags, message):
    with pytest.raises(InputError, match=message):
        check(model, 4, flags)


def test_an_engine_takes_the_same_number_of_ranks_from_each_of_its_nodes():
    check_engine_nodes(4, [0, 0, 1, 1, 2, 2, 2, 2])
    with pytest.raises(InputError, match=r"Engine 0 would have 3 \+ 1 ranks"):
        check_engine_nodes(4, [0, 0, 0, 1])


def test_experts_run_on_the_kernel_that_keeps_their_weights_in_order(tmp_path):
    model = tiny(tmp_path, "qwen3_moe")
    config = configure(tmp_path / "run", {"model.path": model, "data.train_files": "rows.jsonl"})
    flags, _ = server_settings(config, ModelSource(str(model)), torch.bfloat16, 0, 1, ["0"])
    assert flags["moe_runner_backend"] == "triton"


@pytest.mark.parametrize(
    ("more", "engines", "requests", "largest_graph"),
    [
        ({}, 1, 320, 320),
        ({}, 2, 160, 256),  # never fewer than SGLang's own
        ({"rollout.max_staleness": 1}, 2, 320, 320),
        ({"rollout.max_staleness": 8}, 1, 512, 512),
        ({"rollout.max_staleness": 8, "rollout.sglang.args.max_running_requests": 400}, 1, 400, 400),
        ({"data.val_files": "held_out.jsonl"}, 2, 160, 512),  # a validation fills every engine
    ],
)
def test_cuda_graphs_cover_the_requests_in_flight(tmp_path, llama, more, engines, requests, largest_graph):
    step = {"data.prompts_per_step": 40, "rollout.samples_per_prompt": 8}
    config = configure(tmp_path / "run", {"model.path": llama, "data.train_files": "rows.jsonl"} | step | more)
    flags, _ = server_settings(config, ModelSource(str(llama)), torch.bfloat16, 0, engines, ["0"])
    sizes = flags["cuda_graph_bs_decode"]
    assert in_flight(config, 320 // engines) == requests
    assert (sizes[0], sizes[-1]) == (1, largest_graph)
    assert all(0 < larger - smaller <= 32 for smaller, larger in itertools.pairwise(sizes))
