"""Images in bf16: the tower's fused attention, and SGLang on the same card."""

import importlib.util

import pytest
import torch
from ranks import configure, run_job
from seeing import SeeingTrainer, live_settings, write_model
from tiny import read_jsonl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# SGLang's default kernels differ from card to card. These run on all.
PORTABLE = {"attention_backend": "triton", "sampling_backend": "pytorch", "mm_attention_backend": "triton_attn"}


@pytest.mark.parametrize(("family", "backend"), [("qwen2_vl", "embedded"), ("qwen2_5_vl", "sglang")])
def test_bf16_stays_near_transformers_in_fp32_and_near_the_engine(tmp_path, family, backend):
    if backend == "sglang" and not importlib.util.find_spec("sglang"):
        pytest.skip("needs SGLang")
    # Heads of the published sizes, 128 and 80, since the fused kernels have none for the smallest.
    vision = (
        {"embed_dim": 160, "hidden_size": 256} if family == "qwen2_vl" else {"hidden_size": 160, "out_hidden_size": 256}
    )
    text = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.04}
    model = write_model(
        tmp_path / "model", family, vision=vision | {"initializer_range": 0.04}, sections=[16, 24, 24], **text
    )
    settings = live_settings(tmp_path, model) | {"model.dtype": "bf16", "rollout.backend": backend}
    settings |= {"rollout.memory_fraction": 0.2, "rollout.offload": "always", "algorithm.kl_loss_coef": 0.001}
    settings["rollout.sglang.args"] = PORTABLE | {"cuda_graph_max_bs_decode": 4, "max_total_tokens": 20000}
    first, second = run_job(tmp_path / "run", settings, timeout=600)
    assert max(step["training/rollout_logprobs_diff_mean"] for step in (first, second)) < 0.03
    assert second["actor/kl_loss"] > 0.005  # so an engine with the old weights would be far off

    plain = SeeingTrainer(configure(tmp_path / "plain", settings), 2, tmp_path / "run/rollouts")
    rows = read_jsonl(tmp_path / "run/rollouts/step_1.jsonl")
    sampled = torch.tensor([value for row in rows for value in row["logprobs"]])
    assert first["actor/grad_norm"] == pytest.approx(plain.step(rows)["actor/grad_norm"], rel=0.05)
    assert (sampled - torch.tensor([value for row in rows for value in row["logprobs"]])).abs().mean() < 0.03
