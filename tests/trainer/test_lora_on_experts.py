"""LoRA on routed experts and on the newer blocks equals adding B A to transformers' own weights."""

import json

import pytest
import torch
from adding import LORA, AddingTrainer
from peft import PeftModel
from plain import TOLERANCE, assert_trains_like_transformers
from ranks import run_job
from recipes import layout, tiny
from saving import copy_without, learned, merge, replayed, saved_tensors
from tiny import uneven_steps
from transformers import AutoModelForCausalLM

IDS = torch.arange(3, 400, 17)[None]


@pytest.mark.parametrize(
    ("family", "ranks", "axes"),
    [
        ("qwen3_5_moe_text", 2, layout(tp=2, ep=2, etp=1)),
        ("gpt_oss", 4, layout(tp=2, ep=2, etp=2)),
        ("mixtral", 2, layout(etp=2)),
        ("olmo3", 2, layout(tp=2)),
    ],
)
def test_three_steps_then_merged_and_through_peft(tmp_path, family, ranks, axes):
    model = tiny(tmp_path, family)
    settings = LORA | axes | {"model.path": model, "trainer.save_every": 0}
    assert_trains_like_transformers(tmp_path, uneven_steps(groups=3), settings, ranks, trainer=AddingTrainer)
    expected = AddingTrainer.last.actor(IDS).logits
    base = AutoModelForCausalLM.from_pretrained(model)
    assert (base(IDS).logits - expected).abs().max() > 0.1
    merged = AutoModelForCausalLM.from_pretrained(merge(tmp_path / "run", tmp_path / "merged"))
    adapted = PeftModel.from_pretrained(base, merge(tmp_path / "run", tmp_path / "adapter", "--lora_adapter"))
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=0, atol=10 * TOLERANCE)
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, rtol=0, atol=TOLERANCE)


def test_experts_adapters_resume_under_another_layout(tmp_path):
    settings = replayed(tmp_path, tiny(tmp_path, "qwen3_moe"), 3) | LORA | {"trainer.save_every": 1}
    settings |= {"trainer.keep_checkpoints": 3, "actor.lora.targets": ["up_proj", "q_proj"]}
    whole = learned(run_job(tmp_path / "whole", settings | layout(ep=2), ranks=2))
    run = copy_without(tmp_path / "whole", tmp_path / "run", 2, 3)
    resumed = learned(run_job(run, settings | layout(tp=2), ranks=2))
    assert resumed[-1]["actor/grad_norm"] == pytest.approx(whole[-1]["actor/grad_norm"], rel=TOLERANCE)


def test_a_run_from_when_experts_stayed_frozen_keeps_its_targets(tmp_path):
    settings = replayed(tmp_path, tiny(tmp_path, "qwen3_moe"), 2) | LORA | {"trainer.save_every": 1}
    whole = learned(run_job(tmp_path / "whole", settings | {"actor.lora.exclude": ["experts.*"]}))
    run = copy_without(tmp_path / "whole", tmp_path / "run", 2)
    manifest = json.loads((run / "global_step_1/manifest.json").read_text())
    manifest["run"]["config"]["actor.lora.exclude"] = []
    (run / "global_step_1/manifest.json").write_text(json.dumps(manifest))
    assert learned(run_job(run, settings)) == whole
    assert not [key for key in saved_tensors(run / "global_step_2/actor") if "experts" in key]
