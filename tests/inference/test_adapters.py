"""LoRA reaches an engine as adapters, and where it cannot, the trainer rounds as the engine does."""

import pytest
import torch
from plain import TOLERANCE
from ranks import configure, on_ranks, run_job
from recipes import FORKING_PYTHON, tiny
from safetensors.torch import load_file, save_file
from saving import generated
from seeing import live_settings, write_qwen3

import rlmega

TEXTS = torch.randint(100, 103, (8, 40), generator=torch.Generator().manual_seed(0)).tolist()
SMALL_STEP = {"actor.lora.rank": 64, "actor.lora.alpha": 64, "actor.lr": 7e-5}


def with_coarse_matrices(model):
    """Each entry is 0.09375 or its negative, where bf16's numbers lie 2**-11 apart."""
    weights = load_file(model / "model.safetensors")
    coarse = {name: tensor.sign() * 0.09375 for name, tensor in weights.items() if name.endswith("_proj.weight")}
    save_file(weights | coarse, model / "model.safetensors", {"format": "pt"})
    return model


def _one_small_update(_placement, config):
    """By how much each side's log-probs of TEXTS have risen, and the share of weights that a merge would change."""
    with rlmega.open_run(config) as run:
        handoff = run._parts.handoff
        batch = run.make_batch([rlmega.Sample(group, text[:1], text[1:]) for group, text in enumerate(TEXTS)])

        def state():
            trainer = run.actor.logprobs(batch)
            weights = torch.cat([tensor.flatten() for _, tensor in run._parts.actor.hf_weights()])
            handoff.to_engine()
            return trainer, torch.tensor([handoff._inference.engine.logprobs(text) for text in TEXTS]), weights

        for _ in run.steps():
            before = state()
            run.actor.update(batch, lambda span: -span.logprobs)
        trainer, engine, weights = (new - old for new, old in zip(state(), before, strict=True))
    return trainer.mean().item(), engine.mean().item(), (weights != 0).float().mean().item()


def one_small_update(folder, family, settings):
    settings = generated(folder, with_coarse_matrices(tiny(folder, family))) | SMALL_STEP | settings
    settings |= {"model.dtype": "bf16", "data.val_files": None, "trainer.steps": 1, "trainer.save_every": None}
    return on_ranks(1, _one_small_update, configure(folder / "run", settings), timeout=600)[0]


@pytest.mark.parametrize("backend", ["embedded", "sglang"])
def test_the_engine_follows_an_update_that_a_merge_would_lose(tmp_path, backend):
    settings = {"rollout.backend": backend} | ({"rollout.sglang.python": FORKING_PYTHON} if backend == "sglang" else {})
    trainer, engine, merged = one_small_update(tmp_path, "qwen2", settings)
    assert merged == 0 and trainer > 0.02
    assert engine == pytest.approx(trainer, rel=0.25)


def test_neither_side_follows_it_in_routed_experts(tmp_path):
    assert one_small_update(tmp_path, "qwen3_moe", {"actor.lora.targets": ["experts.*"], "actor.lr": 3e-5}) == (0, 0, 0)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text", "qwen3_vl"])
def test_the_embedded_engine_adapts_every_kind_of_block(tmp_path, family):
    if family == "qwen3_vl":
        settings = live_settings(tmp_path, write_qwen3(tmp_path / "model", family))
    else:
        settings = generated(tmp_path, tiny(tmp_path, family)) | {"data.val_files": None}
    settings |= {"actor.lora.rank": 4, "actor.lr": 1e-2, "algorithm.kl_loss_coef": 0.001, "trainer.steps": 2}
    _, second = run_job(tmp_path / "run", settings)
    assert second["training/rollout_logprobs_diff_max"] < TOLERANCE < second["actor/kl_loss"] / 100
