"""The published methods in examples/, against plain implementations of their papers' formulas."""

import ast
import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import plain_methods
import pytest
import torch
from plain import TOLERANCE
from saving import copy_without, learned, overrides, script
from tiny import CHATML, EOS, VOCABULARY, chat, read_jsonl, tokenizer, uneven_steps, write_jsonl, write_steps

import rlmega
from rlmega.batch.balance import Update
from rlmega.config.load import load_config

ROOT = Path(__file__).parents[2]
RECIPES = {
    "dpo": "ultrafeedback_dpo_qwen25_05b",
    "spin": "gsm8k_spin_qwen25_05b",
    "sppo": "gsm8k_sppo_qwen25_05b",
    "prime": "gsm8k_prime_qwen25_05b",
}
TOKENIZER = tokenizer()
COMMON = {"actor.lr": 3e-4, "actor.tokens_per_microbatch": 96, "trainer.save_every": 2}
SYSTEM = {"role": "system", "content": "Be brief."}


def run_example(name, run, settings, ranks=1):
    return script(ROOT / f"examples/{name}.py", *overrides(run, settings)[1:], ranks=ranks)


def trained(name, run, settings, ranks=1):
    """The metrics of the steps."""
    outcome = run_example(name, run, settings, ranks)
    assert outcome.code == 0, outcome
    return [row for row in read_jsonl(run / "metrics.jsonl") if row["step"]]


def config_of(run, settings):
    return load_config(overrides(run, settings)[-1], trainer=None)


def assert_follows(found, expected):
    expected = list(expected)
    assert len(found) == len(expected) == 3
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            margin = 0 if name.endswith("grad_norm") else TOLERANCE
            assert ours[name] == pytest.approx(value, rel=TOLERANCE, abs=margin), f"{name} in step {ours['step']}"


def assert_resumes(name, run, settings):
    """From step 2, to the very same step 3."""
    copy = copy_without(run, run.with_name("resumed"), 3)
    outcome = run_example(name, copy, settings)
    assert outcome.code == 0 and "resuming from" in outcome.out, outcome
    assert learned(read_jsonl(copy / "metrics.jsonl")) == learned(read_jsonl(run / "metrics.jsonl"))


def response(messages, text):
    """As tiny.CHATML writes it."""
    prompt = "<s>" + "".join(f"{message['role']}\n{message['content']}{EOS}\n" for message in messages) + "assistant\n"
    return {
        "prompt_ids": TOKENIZER.encode(prompt, add_special_tokens=False),
        "response_ids": TOKENIZER.encode(text + EOS, add_special_tokens=False),
    }


def says(text):
    return {"role": "assistant", "content": text}


def preference_rows(count):
    """Rows in the forms that preference sets have, and the pairs of responses that they stand for."""
    rows = []
    pairs = []
    for index in range(count):
        question = f"What is {index} + {7 * index}?"
        asked = chat(question)
        good = f"It is {8 * index}."
        bad = "It is hard to say, really." if index % 2 else "no"
        earlier = chat("Hello", "Hi", question)
        forms = [
            (asked, {"prompt": question, "chosen": good, "rejected": bad}),
            (earlier, {"prompt": earlier, "chosen": [says(good)], "rejected": [says(bad)]}),
            (asked, {"prompt": question, "chosen": [*asked, says(good)], "rejected": [*asked, says(bad)]}),
            (earlier, {"chosen": [*earlier, says(good)], "rejected": json.dumps([*earlier, says(bad)])}),
            (
                [SYSTEM, *asked],
                {
                    "system": SYSTEM["content"],
                    "prompt": [{"from": "human", "value": question}],
                    "chosen": {"from": "gpt", "value": good},
                    "rejected": {"from": "gpt", "value": bad},
                },
            ),
        ]
        messages, row = forms[index % len(forms)]
        rows.append(row)
        pairs.append((response(messages, good), response(messages, bad)))
    return rows, pairs


@pytest.fixture(scope="module")
def chatting(tmp_path_factory, llama):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(CHATML)
    return COMMON | {"model.path": llama, "data.chat_template": template, "data.shuffle": False}


@pytest.fixture(scope="module")
def preferences(tmp_path_factory, chatting):
    """The settings, and what the plain implementation makes of them."""
    folder = tmp_path_factory.mktemp("preferences")
    rows, pairs = preference_rows(11)
    overlong = {"prompt": "Go on.", "chosen": "no", "rejected": "and on " * 40}
    settings = chatting | {
        "data.train_files": write_jsonl(folder / "train.jsonl", [*rows[:5], overlong]),
        "data.val_files": write_jsonl(folder / "val.jsonl", rows[5:]),
        "data.prompts_per_step": 4,
        "data.overlong": "drop",
        "sft.max_tokens": 80,
        "custom.beta": 0.3,
        "trainer.steps": 3,
        "trainer.validate_every": 1,
    }
    steps = [pairs[:4], [pairs[4], *pairs[:2]], pairs[2:5]]
    expected = list(plain_methods.dpo(config_of(folder / "run", settings), steps, pairs[5:]))
    for row in expected:
        row |= {"train/loss": row["actor/loss"], "train/accuracy": row["actor/accuracy"]}
    return settings, expected


def test_dpo_follows_its_formula_computes_a_prompt_once_and_resumes(tmp_path, preferences):
    settings, expected = preferences
    settings = settings | {"actor.tokens_per_microbatch": 512}
    found = trained("dpo", tmp_path / "run", settings)
    assert all(1 < row["actor/entropy"] <= math.log(VOCABULARY) for row in found)
    assert_follows(found, expected)
    prompts = sum(len(good["prompt_ids"]) for good, _ in preference_rows(4)[1])
    assert found[0]["perf/computed_tokens"] <= found[0]["perf/total_num_tokens"] - prompts
    assert_resumes("dpo", tmp_path / "run", settings)


def test_dpo_follows_its_formula_under_cp(tmp_path, preferences):
    settings, expected = preferences
    settings = settings | {"parallel.cp": 2, "actor.tokens_per_microbatch": 48, "trainer.save_every": None}
    assert_follows(trained("dpo", tmp_path / "run", settings, ranks=2), expected)


def test_spin_follows_its_formula_on_its_own_samples_over_two_replicas(tmp_path, chatting):
    asked = [chat(f"What is {index} + {7 * index}?") for index in range(5)]
    written = [response(messages, f"It is {8 * index}.") for index, messages in enumerate(asked)]
    rows = [{"prompt": messages, "worked": f"It is {8 * index}."} for index, messages in enumerate(asked)]
    settings = chatting | {
        "data.train_files": write_jsonl(tmp_path / "train.jsonl", rows),
        "data.shuffle": True,
        "data.prompts_per_step": 4,
        "data.max_prompt_tokens": 48,
        "rollout.backend": "embedded",
        "rollout.samples_per_prompt": 1,
        "rollout.max_response_tokens": 5,
        "rollout.top_k": 20,
        "rollout.dump": True,
        "reward.function": f"{ROOT}/examples/spin.py:no_score",
        "reward.workers": 1,
        "algorithm.updates_per_step": 2,
        "custom.beta": 0.3,
        "custom.response_key": "worked",
        "trainer.steps": 3,
    }
    found = trained("spin", tmp_path / "run", settings, ranks=2)
    steps = []
    for step in (1, 2, 3):
        drawn = read_jsonl(tmp_path / f"run/rollouts/step_{step}.jsonl")
        steps.append([(real, row) for row in drawn for real in written if real["prompt_ids"] == row["prompt_ids"]])
    assert_follows(found, plain_methods.spin(config_of(tmp_path / "run", settings), steps))


def test_sppo_follows_its_formula_and_resumes(tmp_path, llama):
    steps = uneven_steps(groups=3)
    settings = COMMON | {
        "model.path": llama,
        "rollout.replay_dir": write_steps(tmp_path / "replay", steps),
        "rollout.temperature": 0.7,
        "algorithm.updates_per_step": 2,
        "custom.eta": 20,
    }
    found = trained("sppo", tmp_path / "run", settings)
    assert_follows(found, plain_methods.sppo(config_of(tmp_path / "run", settings), steps))
    assert_resumes("sppo", tmp_path / "run", settings)


def prime_settings(folder, model, steps):
    return COMMON | {
        "model.path": model,
        "rollout.replay_dir": write_steps(folder / "replay", steps),
        "algorithm.epochs": 2,
        "algorithm.dual_clip": 1e9,
        "custom": {"beta": 0.5, "prm_lr": 1e-3, "min_accuracy": 0.2, "max_accuracy": 0.8},
    }


def test_prime_follows_its_formula_and_resumes_with_its_process_model(tmp_path, llama):
    steps = [[row | {"reward": round(row["reward"])} for row in rows] for rows in uneven_steps(groups=4)]
    for rows, reward in ((steps[0], 1), (steps[2], 0)):  # a group that is too easy, and one that is too hard
        rows[:] = [row | {"reward": reward} if row["group"] == 1 else row for row in rows]
    settings = prime_settings(tmp_path, llama, steps)
    found = trained("prime", tmp_path / "run", settings)
    assert_follows(found, plain_methods.prime(config_of(tmp_path / "run", settings), steps))
    assert [row["train/kept"] < 1 for row in found] == [True, False, True]
    assert_resumes("prime", tmp_path / "run", settings)


def test_prime_passes_over_a_step_with_nothing_to_keep_and_refuses_a_score_that_is_no_chance(tmp_path, llama):
    steps = [[row | {"reward": reward} for row in uneven_steps(groups=2)[0]] for reward in (1, -1)]
    outcome = run_example("prime", tmp_path / "run", prime_settings(tmp_path, llama, steps))
    assert outcome.code and "Give scores from 0 to 1" in outcome.err and "Traceback" not in outcome.err
    (row,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert row["train/kept"] == 0 and "actor/loss" not in row


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("dpo", "custom.beta=null", "custom.beta"),
        ("spin", "custom.beta=high", "custom.beta"),
        ("sppo", "custom.eta=0", "custom.eta"),
        ("sppo", "rollout.samples_per_prompt=1", "rollout.samples_per_prompt"),
        ("prime", "custom.prm_lr=null", "custom.prm_lr"),
        ("prime", "custom.max_accuracy=0.1", "custom.max_accuracy"),
    ],
)
def test_a_recipe_with_one_bad_setting_is_refused_by_that_name(name, change, named):
    outcome = script(ROOT / f"examples/{name}.py", "--config", RECIPES[name], change)
    assert outcome.code and named in outcome.err and "Traceback" not in outcome.err


@pytest.mark.parametrize("name", RECIPES)
def test_a_method_uses_only_public_names(name):
    nodes = list(ast.walk(ast.parse((ROOT / f"examples/{name}.py").read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in modules if module.startswith("rlmega")} == {"rlmega"}
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("rlmega")]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if ast.unparse(node.value) == "rlmega"} <= set(rlmega.__all__)
    assert not [node.attr for node in attributes if node.attr.startswith("_")]


def responses_of(folder, settings, rows, keys=("chosen", "rejected"), data="rows"):
    config = config_of(folder / "run", settings | {"data.train_files": write_jsonl(folder / "rows.jsonl", rows)})
    config.loop = replace(config.loop, data=data)
    return rlmega.Responses(SimpleNamespace(config=config, say=print), keys)


def test_a_rows_responses_carry_its_source_to_its_teacher(tmp_path, llama):
    row = {"prompt": "Q", "chosen": "a", "rejected": "b", "data_source": "code"}
    responses = responses_of(tmp_path, {"model.path": llama}, [row])
    assert [sample.data_source for sample in responses.of_row(row)] == ["code", "code"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "a"}, "has no 'rejected'. It has: prompt, chosen"),
        ({"chosen": "a", "rejected": "b"}, "has no 'prompt'"),
        ({"prompt": "Q", "chosen": " ", "rejected": "b"}, "'chosen' must be some text"),
        ({"prompt": "Q", "chosen": "a", "rejected": ["b"]}, "rejected: message 1 must be"),
        ({"chosen": chat("Q", "a"), "rejected": chat("Q", "b", "Sure?")}, "rejected ends in a message of the role"),
        ({"chosen": chat("Q", "a"), "rejected": chat("R", "b")}, "must answer the same prompt"),
        (
            {"prompt": "Why?", "chosen": chat("Q", "a"), "rejected": chat("Q", "b")},
            "prompt and chosen, and they differ",
        ),
        ({"prompt": "Q", "chosen": "a", "rejected": "b " * 900}, "sft.max_tokens is 1024"),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, chatting, row, message):
    with pytest.raises(rlmega.RlmegaError, match=f"rows.jsonl.*2.*{message}"):
        responses_of(tmp_path, chatting, [{"prompt": "Q", "chosen": "a", "rejected": "b"}, row])


def test_a_bad_row_stops_dpo_before_its_first_step(tmp_path, preferences):
    rows = [*preference_rows(4)[0], {"prompt": "Q", "chosen": "a"}]
    settings = preferences[0] | {"data.train_files": write_jsonl(tmp_path / "rows.jsonl", rows)}
    outcome = run_example("dpo", tmp_path / "run", settings)
    assert outcome.code and "has no 'rejected'" in outcome.err and "Traceback" not in outcome.err
    assert not list((tmp_path / "run").glob("global_step_*"))


def test_a_prompt_finds_the_responses_of_all_its_rows_and_an_unknown_one_is_refused(tmp_path, chatting):
    rows = [{"prompt": prompt, "response": text} for prompt, text in ("Qa", "Rb", "Qc")]
    responses = responses_of(tmp_path, chatting, rows, ["response"], "prompts")
    found = responses.of_prompt(rlmega.Sample(0, **response(chat("Q"), "z")))
    assert [TOKENIZER.decode(sample.response_ids) for sample in found] == [f"a{EOS}", f"c{EOS}"]
    with pytest.raises(rlmega.RlmegaError, match="No row"):
        responses.of_prompt(rlmega.Sample(0, **response(chat("S"), "z")))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sums: sums.mean(), "one value for each of 2 samples"),
        (lambda sums: sums.detach(), "no gradient"),
        (lambda sums: rlmega.Loss(sums, statistics={"size": sums}), "as terms"),
    ],
)
def test_a_loss_over_samples_that_cannot_work_is_refused(function, message):
    batch = rlmega.Batch([rlmega.Sample(0, [1], [2, 3], 0.0)] * 2, [Update([[0]], 2, 4)], 0)
    with pytest.raises(rlmega.RlmegaError, match=message):
        rlmega.SampleLoss(batch, torch.zeros(4), function)
