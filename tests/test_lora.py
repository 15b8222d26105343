"""LoRA equals transformers with peft, and its checkpoints resume, merge and start other runs."""

import re

import pytest
from peft import LoraConfig, get_peft_model
from plain import TOLERANCE, PlainTrainer, assert_trains_like_transformers
from tiny import uneven_steps

from rlmega.models.lora import initial_down

GRPO = {
    "actor.lora.rank": 4,
    "actor.lora.alpha": 12,
    "actor.lr": 3e-3,
    "actor.tokens_per_microbatch": 64,
    "algorithm.kl_loss_coef": 0.1,
    "rollout.temperature": 0.7,
}


def share_the_reference():
    from rlmega.trainer import job

    models = job.Models
    job.Models = lambda actor, critic, reference: models(actor, critic, reference and actor.without_adapters())
    job.moves_memory = lambda device: True


def adapt(model, role, seed, targets="all-linear"):
    """Adds peft's adapters in place. Only their random start is taken from rlmega."""
    get_peft_model(model, LoraConfig(r=role.lora.rank, lora_alpha=role.lora.alpha, target_modules=targets))
    for name, parameter in model.named_parameters():
        if found := re.search(r"(layers\..*)\.lora_A", name):
            parameter.data = initial_down(seed, f"model.{found[1]}", *parameter.shape)


def with_peft(targets="all-linear"):
    def build(config, steps):
        trainer = PlainTrainer(config, steps)
        models = {"actor": trainer.actor, "critic": trainer.critic and trainer.critic.body}
        for name, optimizer in trainer.optimizers.items():
            if (role := getattr(config, name)).lora.rank:
                adapt(models[name], role, config.trainer.seed, targets)
                optimizer.param_groups[0]["params"] += [p for p in models[name].parameters() if p.requires_grad]
        build.trainer = trainer
        return trainer

    return build


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("qwen2", 4, {"parallel.tp": 2, "parallel.pp": 2, "actor.recompute": True}),
        ("llama", 4, {"parallel.cp": 2, "parallel.pp": 2, "parallel.vpp": 2}),
    ],
    ids=["tp2-pp2-recompute", "cp2-pp2-vpp2-tied"],
)
def test_three_steps(request, tmp_path, model, ranks, layout):
    settings = GRPO | layout | {"model.path": request.getfixturevalue(model)}
    steps = uneven_steps(groups=3)
    metrics = assert_trains_like_transformers(
        tmp_path, steps, settings, ranks, share_the_reference, trainer=with_peft()
    )
    assert metrics[0]["actor/kl_loss"] < 1e-8 and metrics[2]["actor/kl_loss"] > 10 * TOLERANCE
