"""Whole jobs from files with images: both engines, dumps, several turns, SFT, and a task that needs eyes."""

import asyncio
import json
import random
import shutil
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from plain import TOLERANCE, assert_same_metrics
from ranks import configure, on_ranks, run_job, terminal_of
from recipes import FORKING_PYTHON
from saving import learned
from seeing import (
    MARKS,
    PAD,
    TOWERS,
    SeeingTrainer,
    as_transformers4_saves,
    encoded,
    live_settings,
    load_model,
    noise,
    question,
    shape,
    write_model,
    write_parquet,
)
from streaming import StaleTrainer, assert_stream_follows_transformers, draw_slowly, spans_versions
from tiny import read_jsonl, tokenizer, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

from rlmega.batch.sample import Image
from rlmega.config.load import load_config
from rlmega.config.schema import DataConfig
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.errors import InputError
from rlmega.inference.engine import Completion
from rlmega.rollout.conversation import Conversation
from rlmega.rollout.history import History
from rlmega.rollout.template import Template

COLOURS = ["red", "green", "blue", "yellow"]
TWO_TURNS = """
async def twice(chat):
    await chat.generate()
    chat.add({"role": "user", "content": "Sure?"})
    if not chat.truncated:
        await chat.generate()
"""


def assert_transformers_agrees_with_the_dump(folder, settings, found):
    """On the engine's log-probs in every step, and on the updates between them."""
    plain = SeeingTrainer(configure(folder / "plain", settings), len(found), folder / "run/rollouts")
    for step in found:
        rows = read_jsonl(folder / f"run/rollouts/step_{step['step']}.jsonl")
        assert sorted(len(row.get("images", ())) for row in rows[::3]) == [0, 1, 1, 2]
        sampled = [row["logprobs"] for row in rows]
        assert_same_metrics([step], [plain.step(rows)])
        for row, engines in zip(rows, sampled, strict=True):
            mask = torch.tensor(row.get("loss_mask", 1))
            assert ((torch.tensor(row["logprobs"]) - torch.tensor(engines)) * mask).abs().max() < TOLERANCE
    return rows


def with_two_turns(folder, model):
    """Half of the vocabulary ends a turn."""
    (folder / "turns.py").write_text(TWO_TURNS)
    write_jsonl(model / "generation_config.json", [{"eos_token_id": list(range(500))}])
    return {"rollout.function": f"{folder}/turns.py:twice", "rollout.max_response_tokens": 32}


@pytest.mark.parametrize("family", TOWERS)
def test_the_embedded_engine_samples_what_transformers_would_and_its_dump_replays(tmp_path, family):
    model = write_model(tmp_path / "model", family)
    settings = live_settings(tmp_path, model) | {"rollout.backend": "embedded"}
    ranks = 1 if family == "qwen2_vl" else 2
    settings |= with_two_turns(tmp_path, model) if ranks == 2 else {}
    found = run_job(tmp_path / "run", settings, ranks)
    rows = assert_transformers_agrees_with_the_dump(tmp_path, settings, found)
    assert any("loss_mask" in row for row in rows) == (ranks == 2)
    assert len(list((tmp_path / "run/rollouts/images").iterdir())) == 4

    replay = {key: settings[key] for key in ("model.path", "actor.lr", "algorithm.entropy_coef")}
    replay["rollout.replay_dir"] = tmp_path / "run/rollouts"
    for again, first in zip(run_job(tmp_path / "replay", replay), found, strict=True):
        assert again["actor/grad_norm"] == pytest.approx(first["actor/grad_norm"], rel=TOLERANCE)


class StaleSeeingTrainer(StaleTrainer, SeeingTrainer):
    def __init__(self, config, steps):
        super().__init__(config, steps, config.run_folder.with_name("run") / "rollouts")


def test_responses_to_images_go_on_under_new_weights(tmp_path):
    model = write_model(tmp_path / "model", "qwen2_5_vl")
    write_jsonl(model / "generation_config.json", [{"eos_token_id": list(range(100, 180))}])
    settings = live_settings(tmp_path, model) | {
        "data.prompts_per_step": 2,
        "rollout.backend": "embedded",
        "rollout.max_response_tokens": 40,
        "rollout.max_staleness": 2,
        "trainer.steps": 6,
    }
    metrics = run_job(tmp_path / "run", settings, before=draw_slowly)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics, trainer=StaleSeeingTrainer)
    assert any(spans_versions(row) and "images" in row for rows in steps for row in rows)


def test_bf16_stays_near_transformers_in_fp32(tmp_path):
    settings = live_settings(tmp_path, write_model(tmp_path / "model", "qwen2_5_vl"))
    settings |= {"rollout.backend": "embedded", "model.dtype": "bf16", "trainer.steps": 1}
    (found,) = run_job(tmp_path / "run", settings)
    plain = SeeingTrainer(configure(tmp_path / "plain", settings), 1, tmp_path / "run/rollouts")
    expected = plain.step(read_jsonl(tmp_path / "run/rollouts/step_1.jsonl"))
    assert found["actor/grad_norm"] == pytest.approx(expected["actor/grad_norm"], rel=0.02)
    assert found["training/rollout_logprobs_diff_mean"] < 0.02


@pytest.mark.parametrize("family", TOWERS)
def test_sglang_returns_the_trainers_logprobs_on_images_after_an_update(tmp_path, family):
    """The second step has the same images, so whatever SGLang cached of the old tower would show."""
    model = write_model(tmp_path / "model", family, published=family == "qwen2_5_vl")
    settings = live_settings(tmp_path, model) | {"rollout.sglang.python": FORKING_PYTHON}
    settings |= with_two_turns(tmp_path, model) if family == "qwen2_5_vl" else {}
    settings["algorithm.kl_loss_coef"] = 0.001
    if family == "qwen2_5_vl":  # which is tied
        model = as_transformers4_saves(shutil.copytree(model, tmp_path / "saved"))
    found = run_job(tmp_path / "run", settings | {"model.path": model}, timeout=600)
    assert_transformers_agrees_with_the_dump(tmp_path, settings, found)
    assert found[1]["actor/kl_loss"] > 100 * TOLERANCE
    assert "retokenize" not in (tmp_path / "run/logs/sglang_0.log").read_text()


def test_a_model_learns_to_name_colours_unless_the_images_are_shuffled(tmp_path):
    words = ["<s>", "</s>", "?", *COLOURS]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    small = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    model = write_model(tmp_path / "model", "qwen2_5_vl", tokenizer=small, num_hidden_layers=1)
    (tmp_path / "reward.py").write_text(
        "def score(solution_str, ground_truth, **_): return solution_str == ground_truth"
    )
    rng = random.Random(0)

    def rows(colours, pictures):
        return [question("", [p], c) | {"prompt": "<image> ?"} for c, p in zip(colours, pictures, strict=True)]

    train, val = ([COLOURS[index % 4] for index in range(count)] for count in (240, 40))
    pictures, unseen = ([encoded(shape(rng, colour)) for colour in colours] for colours in (train, val))
    settings = {
        "model.path": model,
        "data.val_files": write_parquet(tmp_path / "val.parquet", rows(val, unseen)),
        "data.prompts_per_step": 8,
        "data.epochs": 1,
        "rollout.backend": "embedded",
        "rollout.samples_per_prompt": 16,
        "rollout.max_response_tokens": 1,
        "reward.function": f"{tmp_path}/reward.py:score",
        "reward.workers": 1,
        "algorithm.entropy_coef": 0.1,
        "actor.lr": 1e-3,
    }
    results = {}
    for name, images in (("true", pictures), ("shuffled", rng.sample(pictures, len(pictures)))):
        file = write_parquet(tmp_path / f"{name}.parquet", rows(train, images))
        steps = run_job(tmp_path / name, settings | {"data.train_files": file})
        results[name] = fmean(s["critic/score/mean"] for s in steps[-10:]), steps[-1]["val-core/geo3k/reward/mean@1"]
    assert results["true"][0] > 0.8 and results["true"][1] > 0.9
    assert results["shuffled"][0] < 0.35 and results["shuffled"][1] <= 0.5  # chance is 0.25


def test_an_image_that_goes_in_mid_run_costs_its_group_and_another_image_is_another_run(tmp_path):
    rng = random.Random(0)
    settings = live_settings(tmp_path, write_model(tmp_path / "model", "qwen2_vl"))
    for name in ("a.png", "b.png"):
        noise(rng, 56, 56).save(tmp_path / name)
    (tmp_path / "reward.py").write_text(
        "import pathlib\n"
        "def score(solution_str, **_):\n"
        "    pathlib.Path(__file__).with_name('b.png').unlink(missing_ok=True)\n"
        "    return len(solution_str)\n"
    )
    file = write_jsonl(tmp_path / "rows.jsonl", [question("<image>", [name]) for name in ("a.png", "b.png")])
    settings |= {"data.train_files": file, "data.prompts_per_step": 2, "trainer.save_every": 0}
    assert [step["reward/failed"] for step in learned(run_job(tmp_path / "run", settings))] == [0, 3]
    assert f"rows.jsonl, line 2, image 1 ({tmp_path}/b.png) cannot be read" in terminal_of(tmp_path / "run")
    noise(rng, 56, 56).save(tmp_path / "b.png")
    with pytest.raises(InputError, match="What differs: the training data"):
        run_job(tmp_path / "run", settings)
    with pytest.raises(InputError, match=r"data\.max_image_pixels was 18816 and is 3136"):
        run_job(tmp_path / "run", settings | {"data.max_image_pixels": 3136})


def test_a_conversation_does_not_go_on_after_the_model_writes_an_image_token():
    async def request(*_):
        return Completion([PAD, 1], [0.0, 0.0])

    async def talk():
        prompt = Prompt([5], Row("row 1", "", "", "", {}), reserved=(PAD,))
        words = tokenizer()
        words.add_tokens(MARKS)
        template = Template(words, DataConfig(), (1,), SimpleNamespace(reserved=(PAD,), marks=""))
        chat = Conversation(prompt, (Image(b"", 0, 1, 1),), History(template, 99, 999, request))
        await chat.generate()
        chat.add({"role": "user", "content": "Sure?"})
        await chat.generate()

    with pytest.raises(ValueError, match="wrote an image or video token"):
        asyncio.run(talk())


def sft(placement, config):
    from rlmega.trainer.sft import train

    train(config)


def test_sft_has_the_loss_and_gradient_of_transformers(tmp_path):
    model = write_model(tmp_path / "model", "qwen2_5_vl")
    rng = random.Random(0)
    pictures = [[noise(rng, 90, 120)], [noise(rng, 60, 60), noise(rng, 150, 40)], []]
    rows = [
        {"prompt": "<image>" * len(own) + "What?", "response": "A cat.", "images": list(map(encoded, own))}
        for own in pictures
    ]
    settings = {"model.path": model, "data.train_files": write_parquet(tmp_path / "rows.parquet", rows)}
    settings |= {"data.prompts_per_step": 3, "trainer.steps": 1, "trainer.output_dir": tmp_path / "run"}
    settings |= {"trainer.loggers": [], "trainer.save_every": None}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings, default=str))
    on_ranks(2, sft, load_config(tmp_path / "sft.yaml", [], "sft"))

    plain = load_model(model)
    words = AutoTokenizer.from_pretrained(model)
    processor = Qwen2VLImageProcessorPil.from_pretrained(model)
    losses = []
    for own in pictures:
        pixels = processor(own, return_tensors="pt") if own else {}
        counts = [int(grid.prod()) // 4 for grid in pixels.get("image_grid_thw", [])]
        marks = "".join(f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts)
        asked, answer = (
            words.encode(text, add_special_tokens=False)
            for text in (f"<s>user: {marks}What?<|end|>assistant:", " A cat.<|end|></s>")
        )
        ids = torch.tensor([asked + answer])
        logits = plain(ids, mm_token_type_ids=(ids == plain.config.image_token_id).int(), **pixels).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[len(asked) - 1 : -1], torch.tensor(answer)))
    loss = torch.stack(losses).mean()
    loss.backward()
    found = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert found["train/loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e9).item()
    assert found["actor/grad_norm"] == pytest.approx(norm, rel=TOLERANCE)
