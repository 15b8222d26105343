"""LoRA on routed experts and on the newer blocks equals adding B A to transformers' own weights."""

import json

import pytest
import torch
from peft import PeftModel
from plain import TOLERANCE, PlainTrainer, assert_trains_like_transformers
from ranks import run_job
from recipes import layout, tiny
from saving import copy_without, learned, merge, replayed, saved_tensors
from tiny import uneven_steps
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM

from rlmega.megatron.lora import initial_down

IDS = torch.arange(3, 400, 17)[None]
RANK = 4
LORA = {"actor.lora.rank": RANK, "actor.lora.alpha": 12, "actor.lr": 3e-3, "algorithm.kl_loss_coef": 0.1}
MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}


class Added(torch.nn.Module):
    """Pairs for the projections of these names. Only their random start is taken from rlmega."""

    def __init__(self, names, outputs, inputs, arrange):
        super().__init__()
        self.downs = torch.nn.Parameter(torch.stack([initial_down(0, name, RANK, inputs) for name in names]))
        self.ups = torch.nn.Parameter(torch.zeros(len(names), outputs, RANK))
        self.arrange = arrange

    def forward(self, weight):
        return weight + self.arrange(self.ups @ self.downs).reshape(weight.shape) * 12 / RANK


def adapt_experts(module, path, kind):
    count = len(module.down_proj)
    turned = kind == "gpt_oss"
    hidden, units = module.down_proj.shape[1:][:: -1 if turned else 1]

    def names(*projections):
        if kind == "mixtral":
            stem = path.replace(".mlp.", ".block_sparse_moe.")
            return [f"{stem}.{expert}.{MIXTRAL[each]}" for expert in range(count) for each in projections]
        return [f"{path}.{expert}.{each}_proj" for expert in range(count) for each in projections]

    def widening(changes):
        return changes.unflatten(0, (count, 2)).permute(0, 3, 2, 1) if turned else changes

    register_parametrization(module, "gate_up_proj", Added(names("gate", "up"), units, hidden, widening))
    register_parametrization(module, "down_proj", Added(names("down"), hidden, units, lambda x: x.mT if turned else x))


class AddingTrainer(PlainTrainer):
    def __init__(self, config, steps):
        super().__init__(config, steps)
        self.actor.requires_grad_(False)
        for path, module in list(self.actor.named_modules()):
            if isinstance(module, torch.nn.Linear) and "proj" in path:
                register_parametrization(module, "weight", Added([path], *module.weight.shape, lambda x: x))
            if path.endswith(".experts"):
                adapt_experts(module, path, self.actor.config.model_type)
        self.optimizers["actor"].param_groups[0]["params"] += [p for p in self.actor.parameters() if p.requires_grad]
        AddingTrainer.last = self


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
