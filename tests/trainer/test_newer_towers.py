"""Qwen3-VL and Qwen3.5 with images, and Gemma 3 with the tower that it carries."""

import pytest
import torch
from plain import TOLERANCE, assert_trains_like_transformers
from ranks import run_job
from recipes import GRPO, PPO, layout
from safetensors.torch import save_file
from saving import assert_identical, command, generated, hf_tensors, learned, merge, replayed
from seeing import QWEN3, SeeingTrainer, image_steps, live_settings, load_model, write_gemma3, write_qwen3
from tiny import uneven_steps

from rlmega.models.source import ModelSource

GRIDS = [[(3, 5), (2, 2)], [(4, 3)], [], [(4, 3)]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {name: write_qwen3(tmp_path_factory.mktemp(name), name) for name in QWEN3}
    return made | {"gemma3": write_gemma3(tmp_path_factory.mktemp("gemma3"))}


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        # The tower feeds three layers, which lie in three chunks on two ranks.
        ("qwen3_vl", 4, GRPO | layout(tp=2, pp=2, vpp=2)),
        ("qwen3_vl", 1, PPO | {"actor.freeze_vision_tower": True, "critic.recompute": True}),
        ("qwen3_vl_moe", 4, GRPO | layout(pp=2, cp=2, ep=2) | {"actor.recompute": True}),
        ("qwen3_5", 4, GRPO | layout(tp=2, pp=2)),
        ("qwen3_5_moe", 2, GRPO | layout(cp=2, ep=2)),
    ],
    ids=["vl-tp2-pp2-vpp2", "vl-ppo", "vl-moe-pp2-cp2-ep2", "3.5-tp2-pp2", "3.5-moe-cp2-ep2"],
)
def test_three_steps_with_images(tmp_path, models, family, ranks, settings):
    rows = image_steps(tmp_path / "replay", GRIDS, steps=3)
    settings = settings | {"model.path": models[family]}
    assert_trains_like_transformers(tmp_path, rows, settings, ranks, trainer=SeeingTrainer)


def test_a_replica_without_an_image_beside_one_that_has_it(tmp_path, models):
    rows = image_steps(tmp_path / "replay", [[], [(3, 3)], [], []], steps=3)
    settings = GRPO | layout(pp=2) | {"model.path": models["qwen3_vl"]}
    assert_trains_like_transformers(tmp_path, rows, settings, 4, trainer=SeeingTrainer)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_the_embedded_engine_sees_what_the_trainer_sees(tmp_path, models, family):
    steps = run_job(tmp_path / "run", live_settings(tmp_path, models[family]) | {"rollout.backend": "embedded"})
    assert [step["training/rollout_logprobs_diff_max"] < TOLERANCE for step in steps] == [True, True]


@pytest.mark.parametrize("family", [*QWEN3, "gemma3"])
def test_there_and_back_is_bit_exact(tmp_path, models, family):
    outcome = command("convert", "--hf_model_path", models[family], "--output_path", tmp_path / "mcore", "--test")
    assert outcome.code == 0, outcome
    assert_identical(hf_tensors(merge(tmp_path / "mcore", tmp_path / "back")), hf_tensors(models[family]))


def test_experts_as_qwen3_vl_publishes_them_train_alike_and_are_exported_so(tmp_path):
    saved, turned = (write_qwen3(tmp_path / name, "qwen3_vl_moe") for name in ("saved", "turned"))
    tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in hf_tensors(saved).items()}
    save_file(tensors, turned / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(load_model(turned).state_dict(), load_model(saved).state_dict(), rtol=0, atol=0)
    settings = replayed(tmp_path, saved, 1) | {"trainer.save_every": 0, "actor.lr": 0}
    expected = learned(run_job(tmp_path / "a", settings))
    assert learned(run_job(tmp_path / "b", settings | {"model.path": turned})) == expected
    assert_identical(hf_tensors(merge(tmp_path / "b", tmp_path / "back")), tensors)


def test_qwen3_5s_multi_token_prediction_is_not_part_of_the_policy(tmp_path):
    folder = write_qwen3(tmp_path, "qwen3_5")
    before = ModelSource(str(folder)).policy_tensors()
    save_file(hf_tensors(folder) | {"mtp.fc.weight": torch.ones(64, 128)}, folder / "model.safetensors")
    assert ModelSource(str(folder)).exported_tensors() == before


def test_gemma3_trains_on_text_and_its_tower_stays_as_it_came(tmp_path, models):
    settings = GRPO | layout(tp=2, pp=2) | {"model.path": models["gemma3"], "trainer.save_every": 0}
    assert_trains_like_transformers(tmp_path, uneven_steps(groups=3), settings, 4)
    lora = generated(tmp_path, tmp_path / "run") | {"actor.lora.rank": 4, "trainer.steps": 2, "trainer.save_every": 0}
    assert run_job(tmp_path / "lora", lora)[-1]["training/rollout_logprobs_diff_max"] < TOLERANCE

    before = load_model(models["gemma3"]).state_dict()
    for run in ("run", "lora"):
        after = load_model(merge(tmp_path / run, tmp_path / f"merged_{run}")).state_dict()
        same = {name for name, tensor in before.items() if torch.equal(tensor, after[name])}
        assert same == {name for name in before if "vision_tower" in name or "projector" in name}
