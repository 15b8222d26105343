"""Loops that a user writes on rlmega's top-level names: what they compute, what they get, and how misuse ends."""

import ast
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from plain import PlainTrainer, assert_same_metrics, assert_trains_like_transformers
from ranks import configure
from recipes import GRPO
from saving import checkpoints, command, generated, learned, overrides, replayed, script
from streaming import StaleTrainer, drawn
from tiny import read_jsonl, uneven_steps, write_jsonl, write_steps
from transformers import AutoModelForCausalLM

import rlmega

ROOT = Path(__file__).parents[2]
ROWS = {"data.train_files": "rows.jsonl"}
OWN_LOOP = ROOT / "examples/own_loop.py"


def run_loop(path, run, settings, **options):
    return script(path, *overrides(run, settings)[1:], **options)


def loop_file(folder, body, opening='["actor"]', before="", after=""):
    """A script whose step is `body`."""
    (folder / "loop.py").write_text(
        "import os, sys, torch, rlmega\n"
        "config = rlmega.parse_config()\n"
        "rank = int(os.environ['RANK'])\n"
        "nll = lambda span: -span.logprobs\n"
        f"{textwrap.dedent(before)}\n"
        f"with rlmega.open_run(config, {opening}) as run:\n"
        "    for step in run.steps():\n"
        f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
        f"{textwrap.indent(after, ' ' * 4)}\n"
    )
    return folder / "loop.py"


def assert_example_follows(trainer, example, folder, settings, ranks):
    settings = {"actor.lr": 3e-4, "rollout.replay_dir": folder / "replay"} | settings
    steps = uneven_steps()
    plain = trainer(configure(folder / "run", settings), len(steps))
    expected = [plain.step(rows) for rows in steps]
    write_steps(folder / "replay", steps)
    outcome = run_loop(example, folder / "run", settings, ranks=ranks)
    assert outcome.code == 0, outcome
    compared = [{name: row[name] for name in ("actor/grad_norm", "actor/loss")} for row in expected]
    assert_same_metrics(read_jsonl(folder / "run/metrics.jsonl"), compared)


def test_the_example_of_grpo_equals_transformers_under_tp_and_dp(tmp_path, qwen2):
    assert_example_follows(PlainTrainer, OWN_LOOP, tmp_path, GRPO | {"model.path": qwen2, "parallel.tp": 2}, ranks=4)


REMADE = """
    samples = run.collect().all_samples()
    batch = run.make_batch([replace(each, logprobs=None) if each.group == 0 else each for each in samples])
    run.log({"own/staleness": batch.mean(batch["staleness"])})
    rlmega.add_advantages(batch, config)
    run.actor.update(batch, rlmega.PolicyLoss(config))
"""


@pytest.mark.parametrize(("against", "remakes"), [("trainer", False), ("trainer", True), ("rollout", True)])
def test_a_loop_corrects_stale_tokens_also_in_a_batch_that_it_makes(tmp_path, llama, against, remakes):
    """The engine's log-probs lie up to 1 from the trainer's. The loop that remakes its batch drops group 0's."""
    settings = {"model.path": llama, "rollout.max_staleness": 2, "algorithm.old_logprobs": against}
    settings |= {"rollout.replay_dir": tmp_path / "replay"}
    weights = {"algorithm.importance.mode": "truncate"} if against == "trainer" else {}
    plain = StaleTrainer(configure(tmp_path / "run", settings | weights), 2)
    steps = uneven_steps(2)
    generator = torch.Generator().manual_seed(0)
    expected = []
    for rows in steps:
        for row in rows:
            logprobs = plain.distribution(plain.actor, row)[0].detach()
            gaps = torch.rand(len(logprobs), generator=generator) * 2 - 1
            row["logprobs"] = (logprobs + gaps * bool(row["group"] or not remakes)).tolist()
            row["versions"] = [0] * len(logprobs)
        expected.append(plain.step(rows)["actor/grad_norm"])
    write_steps(tmp_path / "replay", steps)

    loop = loop_file(tmp_path, REMADE, before="from dataclasses import replace") if remakes else OWN_LOOP
    outcome = run_loop(loop, tmp_path / "run", settings)
    assert outcome.code == 0, outcome
    found = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["actor/grad_norm"] for row in found] == pytest.approx(expected, rel=1e-4)
    if remakes:
        tokens = [row["group"] > 0 for row in steps[1] for _ in drawn(row, "response_ids")]
        assert [row["own/staleness"] for row in found] == pytest.approx([0, sum(tokens) / len(tokens)])


class HighEntropyTrainer(PlainTrainer):
    def _train(self, name, step, steps, batches, losses_of):
        (samples,) = batches
        with torch.no_grad():
            entropies = [losses_of(sample)["entropy"] for sample in samples]
        ranked = sorted(torch.cat(entropies).tolist(), reverse=True)
        for sample, entropy in zip(samples, entropies, strict=True):
            sample["kept"] = entropy >= ranked[-(-len(ranked) // 5) - 1]
        return super()._train(name, step, steps, batches, lambda one: {"loss": losses_of(one)["loss"][one["kept"]]})


def test_the_example_of_high_entropy_tokens_equals_a_plain_implementation(tmp_path, llama):
    settings = {"model.path": llama, "algorithm.kl_loss_coef": 0.1, "actor.tokens_per_microbatch": 64}
    assert_example_follows(HighEntropyTrainer, ROOT / "examples/high_entropy.py", tmp_path, settings, ranks=2)


@pytest.mark.parametrize(
    "file", ["examples/own_loop.py", "examples/high_entropy.py", "rlmega/trainer/ppo.py", "rlmega/trainer/sft.py"]
)
def test_the_loops_use_only_public_names(file):
    nodes = list(ast.walk(ast.parse((ROOT / file).read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "rlmega"}
    used |= {alias.name for node in nodes if getattr(node, "module", "") == "rlmega" for alias in node.names}
    assert {module for module in modules if module.startswith("rlmega")} == {"rlmega"} and used <= set(rlmega.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]


def test_every_public_name_exists_and_is_taught_and_none_costs_torch_until_it_is_used():
    page = (ROOT / "docs/loops.md").read_text()
    assert [name for name in rlmega.__all__ if not getattr(rlmega, name) or name not in page] == []
    code = "import sys, rlmega; rlmega.load_config('quickstart'); rlmega.open_run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def die_before_step_three():
    import os

    from faults import patch

    from rlmega.trainer.run import Run

    collect = Run.collect

    def collect_or_die(run):
        if run._parts.step == 3:
            run._stops._saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return collect(run)

    patch(Run, "collect", collect_or_die)


def test_a_killed_loop_resumes_with_its_validation_and_metrics(tmp_path, llama):
    settings = generated(tmp_path, llama) | {"trainer.steps": 4, "trainer.save_every": 1, "trainer.validate_every": 2}
    assert run_loop(OWN_LOOP, tmp_path / "whole", settings).code == 0
    assert run_loop(OWN_LOOP, tmp_path / "run", settings, before=die_before_step_three).code == -signal.SIGKILL
    assert "resuming from" in run_loop(OWN_LOOP, tmp_path / "run", settings).out
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert learned(rows) == learned(read_jsonl(tmp_path / "whole/metrics.jsonl"))
    assert [row["step"] for row in rows if "val-core/sums/reward/mean@1" in row] == [0, 2, 4]
    assert "This run has finished" in run_loop(OWN_LOOP, tmp_path / "run", settings).out


@pytest.fixture(scope="module")
def replay(tmp_path_factory, llama):
    return replayed(tmp_path_factory.mktemp("replay"), llama, 3)


MISUSES = {
    "a model that was not asked for": ("run.reference.logprobs(batch)", "asked open_run only for actor"),
    "a column of the wrong length": (
        "batch['a'] = torch.zeros(batch.size + rank)",
        "one value for each of the batch's",
    ),
    "one rank raising": ("assert rank == 0, 'mine'", "Rank 1 failed in the loop, in step 2: AssertionError: mine"),
    "one rank exiting": ("rank and sys.exit(3)", "Rank 1 failed in the loop, in step 2: SystemExit"),
    "one rank leaving the loop": ("if rank: break", "rank 1 to the end of its loop"),
    "a call on one rank": ("run.is_main and run.total(1)", "Rank 0 has come to a total"),
    "totals of two shapes": ("run.total(torch.zeros(1 + rank))", "rank 1 to a total of float32 [2]"),
    "a missing column": ("run.actor.update(batch, lambda span: span['no'])", "no column 'no'"),
    "a loss that is a mean": ("run.actor.update(batch, lambda span: nll(span).mean())", "one value a token"),
    "a loss without gradient": ("run.actor.update(batch, lambda span: span['rewards'])", "has no gradient"),
    "a total inside a loss": ("run.actor.update(batch, lambda span: nll(span) * run.total(1))", "a loss cannot call"),
    "two minibatches": (
        "run.actor.update([batch, *batch.minibatches()][rank], nll)",
        "rank 1 to an update of the actor on minibatch 1 of batch 2",
    ),
    "a loss that is no function": ("run.actor.update(batch, batch['rewards'])", "The loss is a Tensor"),
    "a mean of samples": ("batch.mean(batch.scores)", "batch.mean or batch.variance is given the shape"),
    "another head": ("run.actor.values(batch)", "gives logprobs, full_logprobs, entropy, and no values"),
    "samples that differ": ("run.make_batch([rlmega.Sample(0, [1], [rank])])", "Every rank must make the same calls"),
    "a token past the vocabulary": ("run.make_batch([rlmega.Sample(0, [1], [1003])])", "token ids below 1003"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse_ends_the_job_with_one_message_and_the_step_before_is_saved(tmp_path, replay, name):
    misuse, message = MISUSES[name]
    body = f"batch = run.collect()\nif step == 2:\n    {misuse}\nrun.actor.update(batch, nll)"
    outcome = run_loop(loop_file(tmp_path, body), tmp_path / "run", replay, ranks=2, timeout=100)
    assert outcome.code == 1 and len(outcome.err.splitlines()) == 1 and message in outcome.err, outcome
    assert checkpoints(tmp_path / "run") == ["1"]


def test_a_ratio_without_old_logprobs_is_refused_once_the_weights_have_moved(tmp_path, replay):
    body = """
        batch = run.collect()
        rlmega.add_advantages(batch, config)
        run.actor.update(batch, rlmega.PolicyLoss(config))
    """
    outcome = run_loop(loop_file(tmp_path, body), tmp_path / "run", replay | {"algorithm.epochs": 2})
    assert outcome.code == 1 and "needs the column old_logprobs" in outcome.err, outcome


@pytest.mark.parametrize("launcher", ["rlmega", "torchrun"])
def test_a_rank_that_exits_before_the_run_opens_ends_the_job(tmp_path, replay, launcher):
    file = loop_file(tmp_path, "pass", before="rank and sys.exit()")
    starts = {
        "rlmega": ["rlmega", "run", file, "--nproc", "2"],
        "torchrun": ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", file],
    }
    words = [sys.executable, "-m", *starts[launcher], *overrides(tmp_path / "run", replay)[1:]]
    outcome = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert outcome.returncode == 1 and "waits in open_run for a rank that has exited" in outcome.stderr


def test_a_script_opens_one_run_after_another_and_logs_around_its_loop(tmp_path, replay):
    (tmp_path / "loop.py").write_text(
        "import rlmega\n"
        "config = rlmega.parse_config()\n"
        "for name in 'ab':\n"
        f"    config.trainer.output_dir = '{tmp_path}/' + name\n"
        "    with rlmega.open_run(config) as run:\n"
        "        run.log({'before': 1})\n"
        "        for step in run.steps(validate=lambda: None):\n"
        "            run.state['best'] = float('nan')\n"
        "            run.actor.update(run.collect(), lambda span: -span.logprobs)\n"
        "        run.log({'after': 2})\n"
    )
    outcome = run_loop(tmp_path / "loop.py", tmp_path / "run", replay, ranks=2)
    assert outcome.code == 0, outcome
    first, second = (learned(read_jsonl(tmp_path / name / "metrics.jsonl")) for name in "ab")
    assert first == second and (first[0], first[-1]) == ({"step": 0, "before": 1}, {"step": 3, "after": 2})


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        ('["actor", "referance"]', "Did you mean reference?"),
        ('["critic"]', "must include the actor"),
        ('["actor", rlmega.ModelSpec("prm", settings={"lrr": 1})]', "lrr"),
        ('["actor"], data="rows"', "takes no rollouts"),
    ],
)
def test_a_run_that_cannot_open_says_why(tmp_path, replay, opening, message):
    outcome = run_loop(loop_file(tmp_path, "pass", opening), tmp_path / "run", replay)
    assert outcome.code == 2 and len(outcome.err.splitlines()) == 1 and message in outcome.err, outcome


def test_a_loop_that_is_left_early_is_saved_with_its_state_and_goes_on(tmp_path, replay):
    body = """
        run.actor.update(run.collect(), nll)
        run.state["seen"] = run.state.get("seen", []) + [step]
        run.log({"seen": sum(run.state["seen"])})
        if step == 2: break
    """
    file = loop_file(tmp_path, body, after="run.say(f'so far {run.state}')")
    assert "so far {'seen': [1, 2]}" in run_loop(file, tmp_path / "run", replay, ranks=2).out
    assert checkpoints(tmp_path / "run") == ["2"]
    assert run_loop(file, tmp_path / "run", replay).code == 0
    assert [row["seen"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 3, 6]

    outcome = run_loop(loop_file(tmp_path, "run.state['a'] = {1: 2}"), tmp_path / "other", replay)
    assert outcome.code == 1 and "run.state['a'] cannot be saved" in outcome.err


def test_own_samples_train_a_further_model_that_resumes(tmp_path, llama, qwen2):
    rows = [{"ids": [5 + index, 9, 40 + index, 7, 3 * index]} for index in range(6)]
    body = """
        batch = run.make_batch([rlmega.Sample(n, row["ids"][:2], row["ids"][2:]) for n, row in enumerate(run.rows())])
        run.model("second").update(batch, nll)
        run.actor.update(batch, nll)
    """
    second = f"rlmega.ModelSpec('second', '{qwen2}', settings={{'lr': config.custom['lr']}})"
    file = loop_file(tmp_path, body, f"['actor', {second}], data='rows'")
    settings = {"model.path": llama, "custom.lr": 0.01, "sft.max_tokens": 8}
    settings["data"] = {"train_files": write_jsonl(tmp_path / "a.jsonl", rows), "prompts_per_step": 2, "shuffle": False}
    for steps, ranks in ((1, 2), (3, 1)):
        outcome = run_loop(file, tmp_path / "run", settings | {"trainer.steps": steps}, ranks=ranks)
        assert outcome.code == 0, outcome

    model = AutoModelForCausalLM.from_pretrained(qwen2)
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.01)
    for number, found in enumerate(read_jsonl(tmp_path / "run/metrics.jsonl")):
        ids = torch.tensor([row["ids"] for row in rows[2 * number : 2 * number + 2]])
        optimizer.zero_grad()
        loss = model(ids, labels=ids.index_fill(1, torch.tensor([0, 1]), -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert found["second/loss"] == pytest.approx(loss.item(), abs=1e-4) and found["actor/lr"] == 1e-6
    assert number == 2

    outcome = run_loop(file, tmp_path / "run", settings | {"trainer.steps": 4, "custom.lr": 0.02})
    assert outcome.code == 2 and "custom.lr was 0.01 and is 0.02" in outcome.err


PLUGINS = """
def advantage(episodes, config):
    returns = episodes.per_sample(episodes.rewards)
    return {"advantages": returns[episodes.sample], "length": episodes.lengths[episodes.sample]}

def loss(logprobs, advantages, entropy, ref_logprobs, length, custom, scale=2):
    return scale * (custom["beta"] * (logprobs - ref_logprobs) ** 2 - advantages * logprobs / length - entropy / 100)

def mistyped(logprobs, old_logprobs, advantages, config, entrophy): ...
"""


class ByNameTrainer(PlainTrainer):
    def _policy_losses(self, sample):
        mask = torch.tensor(sample.get("loss_mask") or [1] * len(sample["response_ids"])).bool()
        logprobs, entropy = (each[mask] for each in self.distribution(self.actor, sample))
        pull = 0.5 * (logprobs - sample["ref"]) ** 2
        return {"loss": 2 * (pull - sample["reward"] * logprobs / len(logprobs) - entropy / 100)}


def test_a_plug_in_loss_gets_what_it_names(tmp_path, llama):
    (tmp_path / "mine.py").write_text(PLUGINS)
    settings = {"model.path": llama, "custom.beta": 0.5, "algorithm.advantage": f"{tmp_path}/mine.py:advantage"}
    settings["algorithm.loss"] = f"{tmp_path}/mine.py:loss"
    assert_trains_like_transformers(tmp_path, uneven_steps(), settings, ranks=2, trainer=ByNameTrainer)

    settings |= {"algorithm.loss": f"{tmp_path}/mine.py:mistyped", "rollout.replay_dir": tmp_path / "replay"}
    outcome = command(*overrides(tmp_path / "other", settings))
    assert outcome.code == 2 and "argument entrophy, which this run cannot give. Did you mean entropy?" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "second"),
    [
        ("logprobs, staleness, advantages, config", "staleness"),
        ("logprobs, mine, advantages, config", "mine"),
        ("logprobs, mine", "mine"),
        ("logprobs, before, advantages, settings", "old_logprobs"),
        ("new, rewards, gains, settings", "old_logprobs"),
    ],
)
def test_a_loss_gets_a_column_by_its_name_in_any_place(tmp_path, llama, arguments, second):
    first, name = arguments.split(", ")[:2]
    (tmp_path / "mine.py").write_text(f"def loss({arguments}):\n    return {first} * {name}\n")
    config = configure(tmp_path / "run", {"model.path": llama, "algorithm.loss": f"{tmp_path}/mine.py:loss"} | ROWS)
    batch = rlmega.Batch([], [], replica=0)
    names = "old_logprobs", "advantages", "staleness", "rewards", "mine"
    batch.columns = {name: torch.tensor([2.0 + index]) for index, name in enumerate(names)}
    span = rlmega.Span(rlmega.Outputs({"logprobs": torch.ones(1)}), batch, torch.arange(1))
    assert rlmega.PolicyLoss(config)(span).value == batch[second]
