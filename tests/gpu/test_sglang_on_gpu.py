"""What only a GPU runs of SGLang: its CUDA graphs and overlapped steps, our sampler, and FP8."""

import importlib.util
import json

import pytest
import torch
from one_card import pose_as_hosts
from ranks import run_job
from recipes import tiny
from seeing import write_qwen3
from streaming import drawn, dumped, long_tailed, prompts_of, spans_versions

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("sglang")), reason="needs a GPU and SGLang"
)
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
QWEN35_ROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}


def settings_for(folder, family, **sizes):
    return long_tailed(folder, tiny(folder, family, **SIZES, **sizes)) | {
        "rollout.backend": "sglang",
        "rollout.memory_fraction": 0.1,
        "rollout.sglang.args": {"attention_backend": "triton", "sampling_backend": "pytorch", "max_total_tokens": 9999},
        "algorithm.kl_loss_coef": 0.001,
        "actor.lr": 1e-3,
    }


def test_a_stream_keeps_its_bound_and_its_fresh_tokens_are_the_trainers(tmp_path):
    settings = settings_for(tmp_path, "qwen3") | {"trainer.steps": 12, "rollout.max_response_tokens": 400}
    (settings["model.path"] / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(990, 1000)]}))
    metrics = run_job(tmp_path / "run", settings | {"actor.lr": 1e-5}, timeout=600)
    steps = dumped(tmp_path / "run")
    assert len(set(prompts_of(steps))) == 24
    assert any(spans_versions(row) for rows in steps for row in rows)
    assert all(
        step - 2 <= version <= step
        for step, rows in enumerate(steps)
        for row in rows
        for version in drawn(row, "versions")
    )
    assert max(row.get("training/rollout_logprobs_diff_mean", 0) for row in metrics) < 0.05


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3", {}), ("qwen3_moe", {"moe_intermediate_size": 256})], ids=["dense", "moe"]
)
def test_an_fp8_engine_follows_the_trainer(tmp_path, family, sizes):
    settings = settings_for(tmp_path, family, **sizes)
    settings |= {"rollout.quantization": "fp8", "rollout.max_staleness": 0, "trainer.steps": 4}
    metrics = run_job(tmp_path / "run", settings, timeout=600)
    moved = (2 * metrics[-1]["actor/kl_loss"]) ** 0.5  # about the gap that the first weights would now have
    gaps = [row["training/rollout_logprobs_diff_mean"] for row in metrics]
    print(family, gaps, moved)
    assert max(gaps) < moved / 3


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text", "glm4_moe_lite", "qwen3_5", "qwen3_5_moe"])
def test_a_newer_family_follows_the_trainer(tmp_path, family):
    """Under SGLang's own choice of attention, with sizes that its kernels take."""
    sizes = {"hidden_size": 256, "initializer_range": 0.04}
    if family == "glm4_moe_lite":
        sizes |= {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64}
        model = tiny(tmp_path, family, **sizes, v_head_dim=256, moe_intermediate_size=128)
    elif family.startswith("qwen3_5"):
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
        sizes |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
        sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **QWEN35_ROPE}}
        model = write_qwen3(tmp_path / family, family, {"hidden_size": 128, "out_hidden_size": 256}, **sizes)
    else:
        model = tiny(tmp_path, family, **SIZES)
    settings = long_tailed(tmp_path, model) | {"rollout.backend": "sglang", "rollout.memory_fraction": 0.1}
    settings |= {"rollout.max_staleness": 0, "trainer.steps": 4, "algorithm.kl_loss_coef": 0.001, "actor.lr": 1e-3}
    metrics = run_job(tmp_path / "run", settings, timeout=600)
    moved = (2 * metrics[-1]["actor/kl_loss"]) ** 0.5
    gaps = [row["training/rollout_logprobs_diff_mean"] for row in metrics]
    print(family, gaps, moved)
    assert max(gaps) < min(0.05, moved / 3)


def test_sets_routes_and_adapters_under_cuda_graphs_and_overlapped_steps(tmp_path):
    settings = settings_for(tmp_path, "qwen3_moe", moe_intermediate_size=256)
    settings |= {"rollout.top_p": 0.8, "rollout.top_k": 20, "actor.replay_routing": True, "actor.lora.rank": 8}
    settings |= {"rollout.offload": "always", "rollout.max_staleness": 0, "trainer.steps": 4, "actor.lr": 3e-3}
    metrics = run_job(tmp_path / "run", settings, timeout=600)
    moved = (2 * metrics[-1]["actor/kl_loss"]) ** 0.5
    assert max(row["training/rollout_logprobs_diff_mean"] for row in metrics) < min(0.05, moved / 3)
    for row in dumped(tmp_path / "run")[-1]:
        assert all(token in ids for token, ids in zip(row["response_ids"], row["sampling_sets"], strict=True))
        assert len(row["routes"]) == len(row["prompt_ids"]) + len(row["response_ids"]) - 1


def test_a_sync_over_nccl_takes_an_engine_on_its_own_rank_to_the_trainers_logprobs(tmp_path):
    settings = settings_for(tmp_path, "qwen3") | {"rollout.gpus": 1, "parallel.tp": 2, "rollout.bucket_mib": 1}
    settings |= {"rollout.max_staleness": 0, "trainer.steps": 4}
    metrics = run_job(tmp_path / "run", settings, 3, pose_as_hosts, timeout=600)
    moved = (2 * metrics[-1]["actor/kl_loss"]) ** 0.5
    assert max(row["training/rollout_logprobs_diff_mean"] for row in metrics) < min(0.05, moved / 3)
