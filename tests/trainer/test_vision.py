"""Vision-language models train as in transformers, under any layout, and their checkpoints convert and resume."""

import functools
import json
import re
import shutil

import pytest
import torch
from faults import patch
from peft import LoraConfig, PeftModel, get_peft_model
from plain import TOLERANCE, assert_trains_like_transformers
from ranks import configure, run_job
from recipes import GRPO, PPO
from saving import (
    assert_identical,
    command,
    copy_without,
    hf_tensors,
    learned,
    merge,
    offload_as_on_a_gpu,
    saved_tensors,
)
from seeing import (
    PAD,
    TOWERS,
    SeeingTrainer,
    as_published,
    as_transformers4_saves,
    image_steps,
    load_model,
    write_model,
)
from tiny import write_steps
from torch.utils.flop_counter import FlopCounterMode

from rlmega.errors import InputError
from rlmega.megatron.lora import initial_down
from rlmega.models.source import ModelSource

# Groups 1 and 3 have the same ids and other pixels. One has two images, and one none.
GRIDS = [[(3, 5), (2, 2)], [(4, 3)], [], [(4, 3)]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One family in each spelling."""
    return {name: write_model(tmp_path_factory.mktemp(name), name, name == "qwen2_5_vl") for name in TOWERS}


def like_transformers(folder, settings, ranks=1, grids=GRIDS, steps=2, trainer=SeeingTrainer, before=None):
    """Returns the plain trainer, after its last step."""
    made = []

    def build(*arguments):
        made.append(trainer(*arguments))
        return made[0]

    rows = image_steps(folder / "replay", grids, steps)
    assert_trains_like_transformers(folder, rows, settings, ranks, before, trainer=build)
    return made[0]


def allow_a_huge_step():
    from rlmega.runs import health

    patch(health, "GROWTH_LIMIT", 1000)


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, {}), (4, {"tp": 2, "pp": 2}), (2, {"cp": 2})], ids=["one", "tp2_pp2", "cp2"]
)
@pytest.mark.parametrize("family", TOWERS)
def test_logprobs_and_every_gradient_equal_transformers(tmp_path, models, family, ranks, layout):
    # With an epsilon far above any gradient, Adam's first step is the gradient, here times 1000.
    adam = {"actor.lr": 1e9, "actor.adam_eps": 1e6, "actor.weight_decay": 0, "actor.grad_clip": 0}
    saving = {"trainer.save_every": 0, "trainer.save_hf": True}
    settings = GRPO | adam | saving | {"model.path": models[family], "parallel": layout}
    plain = like_transformers(tmp_path, settings, ranks, steps=1, before=allow_a_huge_step)
    expected = as_published({name: parameter.grad for name, parameter in plain.actor.named_parameters()})
    before = as_published(hf_tensors(models[family]))
    after = hf_tensors(tmp_path / "run/global_step_1/actor/huggingface")
    assert after.keys() == expected.keys()
    for name, gradient in expected.items():
        assert ((before[name] - after[name]) / 1000 - gradient).norm() < TOLERANCE * gradient.norm(), name


def in_small_buckets():
    """Then DDP sends the tower's gradients while the backward pass still runs, as it does at real sizes."""
    from rlmega.megatron import optimizer

    patch(
        optimizer,
        "DistributedDataParallelConfig",
        functools.partial(optimizer.DistributedDataParallelConfig, bucket_size=4000),
    )


def test_replicas_without_an_image_keep_up_with_the_one_that_has_it(tmp_path, models):
    settings = GRPO | {"model.path": models["qwen2_5_vl"], "parallel.tp": 2, "actor.recompute": True}
    like_transformers(tmp_path, settings, 4, [[], [(3, 3)], [], []], steps=3, before=in_small_buckets)


def test_ppo_with_interleaved_stages_and_a_frozen_tower_for_the_actor(tmp_path, models):
    settings = PPO | {"model.path": models["qwen2_vl"], "actor.freeze_vision_tower": True, "actor.recompute": True}
    settings |= {"parallel": {"pp": 2, "vpp": 2}}
    like_transformers(tmp_path, settings, ranks=2, steps=3, before=offload_as_on_a_gpu)


def test_interleaved_stages_where_a_replica_has_no_image(tmp_path, models):
    settings = GRPO | {"model.path": models["qwen2_5_vl"], "parallel": {"pp": 2, "vpp": 2}}
    like_transformers(tmp_path, settings, 4, [[], [(3, 3)], [], []], before=in_small_buckets)


def test_tp_with_cp(tmp_path, models):
    like_transformers(tmp_path, GRPO | {"model.path": models["qwen2_vl"], "parallel": {"tp": 2, "cp": 2}}, ranks=4)


def test_without_sequence_parallelism_the_tower_must_be_frozen(tmp_path, models):
    settings = {"model.path": models["qwen2_5_vl"], "parallel.tp": 2}
    settings["actor.transformer_overrides"] = {"sequence_parallel": False}
    with pytest.raises(InputError, match="freeze_vision_tower=true"):
        like_transformers(tmp_path / "trained", settings, ranks=2, steps=1)
    like_transformers(tmp_path, GRPO | settings | {"actor.freeze_vision_tower": True}, ranks=2)


def count_patches(file):
    from rlmega.megatron import tower

    def counted(*arguments, real=tower.patches):
        pixels, grids = real(*arguments)
        with file.open("a") as out:
            print(len(pixels), file=out)
        return pixels, grids

    patch(tower, "patches", counted)


@pytest.mark.parametrize("share", [True, False])
def test_a_groups_image_is_encoded_once_among_all_ranks(tmp_path, models, share):
    settings = {"model.path": models["qwen2_5_vl"], "parallel.tp": 2, "actor.share_prompts": share}
    count = functools.partial(count_patches, tmp_path / "patches")
    like_transformers(tmp_path, settings, ranks=2, steps=1, before=count)
    counts = list(map(int, (tmp_path / "patches").read_text().split()))
    assert len(counts) == 2 and sum(counts) == 4 * sum(rows * columns for group in GRIDS for rows, columns in group)


def with_peft(exclude, config, steps):
    trainer = SeeingTrainer(config, steps)
    lora = config.actor.lora
    settings = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", exclude_modules=exclude)
    get_peft_model(trainer.actor, settings)
    for name, parameter in as_published(dict(trainer.actor.named_parameters())).items():
        found = re.match(r"(.*)\.lora_A", name)
        if found:  # only the random start is taken from rlmega
            parameter.data = initial_down(config.trainer.seed, found[1], *parameter.shape)
    trainer.optimizers["actor"].param_groups[0]["params"] += [p for p in trainer.actor.parameters() if p.requires_grad]
    return trainer


@pytest.mark.parametrize(("family", "exclude"), [("qwen2_5_vl", ["visual.*"]), ("qwen2_vl", [])])
def test_lora_equals_peft_with_the_tower_left_out_or_adapted(tmp_path, models, family, exclude):
    settings = GRPO | {"model.path": models[family], "parallel.tp": 2, "trainer.save_every": 0, "actor.lr": 3e-3}
    settings["actor.lora"] = {"rank": 4, "exclude": exclude}
    plain = like_transformers(tmp_path, settings, 2, trainer=functools.partial(with_peft, exclude and ".*visual.*"))
    saved = saved_tensors(tmp_path / "run/global_step_2/actor")
    assert any("visual" in key for key in saved) != bool(exclude)

    for name, flags in (("merged", []), ("adapter", ["--lora_adapter"])):
        merge(tmp_path / "run", tmp_path / name, *flags)
    row = next(row for row in image_steps(tmp_path / "other", GRIDS)[0] if "images" in row)
    expected = plain.distribution(plain.actor, row)[0]
    assert (expected - plain.distribution(plain.reference, row)[0]).abs().max() > 100 * TOLERANCE
    adapted = PeftModel.from_pretrained(load_model(models[family]), tmp_path / "adapter")
    for model in (load_model(tmp_path / "merged"), adapted):
        torch.testing.assert_close(plain.distribution(model, row)[0], expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("published", [True, False], ids=["published", "transformers5"])
@pytest.mark.parametrize("family", TOWERS)
def test_convert_and_merge_are_bit_exact_and_keep_the_processor(tmp_path, family, published):
    model = write_model(tmp_path / "model", family, published)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    for arguments in (
        ("convert", "--hf_model_path", model, "--output_path", tmp_path / "mcore", "--test"),
        ("merger", "merge", "--local_dir", tmp_path / "mcore", "--target_dir", tmp_path / "back"),
    ):
        outcome = command(*arguments)
        assert outcome.code == 0 and "Warning" not in outcome.err, outcome
    assert any(name.startswith("visual.") for name in hf_tensors(model)) == published
    assert_identical(hf_tensors(tmp_path / "back"), as_published(hf_tensors(model)))
    assert_identical(load_model(tmp_path / "back").state_dict(), load_model(model).state_dict())
    for file in model.iterdir():
        assert file.suffix == ".safetensors" or (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


def test_a_tie_that_only_text_config_has_is_kept(tmp_path, models):
    model = as_transformers4_saves(shutil.copytree(models["qwen2_5_vl"], tmp_path / "model"))
    assert not command("convert", "--hf_model_path", model, "--output_path", tmp_path / "mcore").code
    merge(tmp_path / "mcore", tmp_path / "back")
    assert_identical(load_model(tmp_path / "back").state_dict(), load_model(models["qwen2_5_vl"]).state_dict())


def test_a_run_from_a_converted_model_resumes_under_another_layout(tmp_path, models):
    assert not command("convert", "--hf_model_path", models["qwen2_5_vl"], "--output_path", tmp_path / "mcore").code
    rows = image_steps(tmp_path / "replay", GRIDS, steps=3)
    settings = PPO | {"rollout.replay_dir": tmp_path / "replay", "actor.lr": 3e-4, "critic.freeze_vision_tower": True}
    plain = SeeingTrainer(configure(tmp_path / "plain", settings | {"model.path": models["qwen2_5_vl"]}), 3)
    for step in rows:
        plain.step(step)
    write_steps(tmp_path / "replay", rows)
    settings |= {"model.path": tmp_path / "mcore", "trainer.save_every": 1, "trainer.keep_checkpoints": 3}
    whole = learned(run_job(tmp_path / "whole", settings))
    assert all(step["training/rollout_logprobs_diff_max"] < TOLERANCE for step in whole)
    resumed = learned(
        run_job(copy_without(tmp_path / "whole", tmp_path / "cut", 2, 3), settings | {"parallel.tp": 2}, 2)
    )
    for ours, theirs in zip(resumed, whole, strict=True):
        assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=TOLERANCE)


@pytest.mark.parametrize("family", TOWERS)
def test_the_towers_size_and_work_are_known_without_weights(tmp_path, models, family):
    shutil.copy(models[family] / "config.json", tmp_path)
    ours = ModelSource(str(tmp_path)).family
    tower = load_model(models[family]).model.visual
    assert ours.tower.parameters() == sum(parameter.numel() for parameter in tower.parameters())
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        tower(torch.zeros(4, 1176), torch.tensor([[1, 2, 2]]))
    assert ours.flops().per_image_token == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_an_image_token_that_the_model_drew_is_a_token_like_any_other(tmp_path, models):
    rows = image_steps(tmp_path / "replay", GRIDS, steps=1)
    for row in rows[0]:
        row["response_ids"][0] = PAD
    assert_trains_like_transformers(tmp_path, rows, GRPO | {"model.path": models["qwen2_5_vl"]}, trainer=SeeingTrainer)
