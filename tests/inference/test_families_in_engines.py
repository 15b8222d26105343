"""Both engines draw with the trainer's log-probs after a large update, and what SGLang gets wrong is refused."""

import json

import pytest
from faults import patch
from plain import TOLERANCE
from quantizing import as_fp8
from ranks import run_job
from recipes import FORKING_PYTHON, tiny
from saving import command, generated, overrides
from seeing import live_settings, write_gemma3, write_qwen3

from rlmega.errors import InputError
from rlmega.inference.sglang_server import check_window

SGLANG = {"rollout.backend": "sglang", "rollout.sglang.python": FORKING_PYTHON}


def on_text(folder, model):
    return generated(folder, model) | {"data.val_files": None, "rollout.max_response_tokens": 8, "actor.lr": 1e-2}


def as_published(folder, family):
    """OLMo 3 has YaRN beside its windows, for which SGLang is the reference."""
    model = tiny(folder, family)
    if family == "olmo3":
        config = json.loads((model / "config.json").read_text())
        length = config["max_position_embeddings"] // 8
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config["rope_scaling"] = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": length}
        config["rope_scaling"]["attention_factor"] = 1.2079441541679836
        (model / "config.json").write_text(json.dumps(config))
    return model


def assert_follows_an_update(folder, settings):
    steps = run_job(folder / "run", settings | {"trainer.steps": 2, "algorithm.kl_loss_coef": 0.001}, timeout=600)
    assert max(step["training/rollout_logprobs_diff_max"] for step in steps) < TOLERANCE
    assert steps[1]["actor/kl_loss"] > 100 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite", "gemma3_text", "olmo3", "smollm3"])
def test_the_embedded_engine(tmp_path, family):
    assert_follows_an_update(tmp_path, on_text(tmp_path, as_published(tmp_path, family)))


@pytest.mark.parametrize("family", ["glm4_moe", "gemma3_text", "gemma3", "olmo3", "smollm3"])
def test_sglang_on_text(tmp_path, family):
    model = write_gemma3(tmp_path / "model") if family == "gemma3" else as_published(tmp_path, family)
    if family == "glm4_moe":  # the server must not take the files' quantization for its own
        as_fp8(model)
    assert_follows_an_update(tmp_path, on_text(tmp_path, model) | SGLANG)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_sglang_on_images(tmp_path, family):
    settings = live_settings(tmp_path, write_qwen3(tmp_path / "model", family))
    assert_follows_an_update(tmp_path, settings | SGLANG)


@pytest.mark.parametrize(
    ("family", "flags", "named"),
    [("gemma3_text", {"attention_backend": "triton"}, "sliding_window=6"), ("gpt_oss", {}, "attention sinks")],
)
def test_a_launch_is_refused_before_a_server_starts(tmp_path, family, flags, named):
    settings = on_text(tmp_path, tiny(tmp_path, family)) | SGLANG
    settings |= {f"rollout.sglang.args.{name}": value for name, value in flags.items()}
    outcome = command(*overrides(tmp_path / "run", settings))
    assert outcome.code == 2 and named in outcome.err
    assert not list(tmp_path.glob("run/logs/sglang_*"))


def test_only_decoding_with_triton_past_a_window_is_refused():
    check_window({"attention_backend": "triton", "decode_attention_backend": None}, None)
    check_window({"attention_backend": "triton", "decode_attention_backend": "fa3"}, 128)
    with pytest.raises(InputError, match="sliding_window=128"):
        check_window({"attention_backend": "fa3", "decode_attention_backend": "triton"}, 128)


def turn_the_routers_round_in_each_update():
    from rlmega.megatron.model import Model

    update = Model.update

    def and_turn(self, *arguments, **options):
        result = update(self, *arguments, **options)
        for name, weight in self.chunks[0].named_parameters():
            if name.endswith("router.weight"):
                weight.data.neg_()
        return result

    patch(Model, "update", and_turn)


def test_glms_router_follows_a_sync_in_bf16(tmp_path):
    """SGLang routes with a copy in fp32, which in an fp32 run is the weight itself."""
    settings = on_text(tmp_path, tiny(tmp_path, "glm4_moe")) | SGLANG | {"model.dtype": "bf16", "actor.lr": 0}
    settings |= {"trainer.steps": 2, "rollout.samples_per_prompt": 8}
    steps = run_job(tmp_path / "run", settings, before=turn_the_routers_round_in_each_update, timeout=600)
    first, second = (step["training/rollout_logprobs_diff_mean"] for step in steps)
    assert second < 3 * first
