"""What a run shows of itself, and what can be done with it afterwards: evaluation, its best checkpoint, a branch."""

import gzip
import itertools
import json
import shutil
import struct
from collections import Counter, defaultdict
from statistics import fmean

import pytest
from faults import patch
from saving import (
    assert_identical,
    checkpoints,
    command,
    copy_without,
    generated,
    hf_tensors,
    learned,
    merge,
    overrides,
)
from tiny import prompt_rows, read_jsonl, write_jsonl

from rlmega.batch.sample import Sample
from rlmega.models.checkpoint.manifest import read_manifest
from rlmega.rollout.dumps import read_step
from rlmega.runs.retention import best_checkpoint, yardstick
from rlmega.runs.samples import choose

# In one source a pass is the scorer's `correct`, and in the other a score of 1 or more.
SCORER = """
def score(data_source, solution_str, ground_truth, **_):
    mark = sum(map(ord, solution_str)) % 7
    if mark == 6 and data_source == "small":
        raise ValueError("no score")
    verdict = {"correct": mark < 2} if data_source == "small" else {}
    return {"score": mark / 4, "mark": mark, "why": f"<b>{mark}</b> for {ground_truth}\\x1b[2J"} | verdict
"""
SAMPLES = 6


@pytest.fixture(scope="module")
def job(tmp_path_factory, llama):
    """A run of four steps on two ranks, and its settings."""
    folder = tmp_path_factory.mktemp("seeing")
    settings = generated(folder, llama) | {
        "data.train_files": write_jsonl(folder / "train.jsonl", prompt_rows(9, "large") + prompt_rows(2, "small")),
        "data.val_files": write_jsonl(folder / "val.jsonl", prompt_rows(3, "large") + prompt_rows(4, "small")),
        "data.weights": {"large": 1, "small": 3},
        "data.prompts_per_step": 4,
        "rollout.val": {"samples_per_prompt": SAMPLES, "temperature": 1.0},
        "rollout.dump": True,
        "algorithm.kl_loss_coef": 0.1,
        "trainer": {"steps": 4, "save_every": 1, "validate_every": 1, "keep_checkpoints": 4, "profile_step": 2},
    }
    (folder / "reward.py").write_text(SCORER)
    outcome = command(*overrides(folder / "run", settings), ranks=2)
    assert outcome.code == 0, outcome.err
    return folder / "run", settings, outcome.out


def pass_rates(rows):
    """By going through every way to pick k responses."""
    passes = defaultdict(list)
    for row in rows:
        verdict = row["reward"] is not None and row["extras"].get("correct", row["reward"] >= 1)
        passes[row["data_source"], row["group"]].append(verdict)
    rates = defaultdict(list)
    for ((source, _), verdicts), k in itertools.product(passes.items(), (1, 2, 4, SAMPLES)):
        assert len(verdicts) == SAMPLES
        rates[f"val-core/{source}/reward/pass@{k}"].append(fmean(map(any, itertools.combinations(verdicts, k))))
    return {name: fmean(values) for name, values in rates.items()}


def test_pass_at_k_is_that_of_the_saved_responses(job):
    run, _, _ = job
    for metrics in read_jsonl(run / "metrics.jsonl"):
        rows = read_jsonl(run / f"val/step_{metrics['step']}.jsonl")
        expected = pass_rates(rows)
        assert {name: value for name, value in metrics.items() if "pass@" in name} == pytest.approx(expected)
        assert len(set(expected.values())) > 4
    first = read_step(run / "val", 0, 1003)
    assert len(first) == 7 * SAMPLES and any(sample.error for sample in first)


def test_steps_hold_their_shares_and_a_resume_changes_nothing(job, tmp_path):
    run, settings, _ = job
    for metrics in read_jsonl(run / "metrics.jsonl")[1:]:
        rows = read_jsonl(run / f"rollouts/step_{metrics['step']}.jsonl")
        assert Counter(row["data_source"] for row in rows) == {"large": 3, "small": 9}
        large = fmean(row["reward"] for row in rows if row["data_source"] == "large")
        assert metrics["reward/by_source/large/mean"] == pytest.approx(large)
    again = copy_without(run, tmp_path / "again", 3, 4)
    assert command(*overrides(again, settings), ranks=2).code == 0
    assert learned(read_jsonl(again / "metrics.jsonl")) == learned(read_jsonl(run / "metrics.jsonl"))


def test_kept_samples_lead_to_their_rows_and_reach_the_report_as_text(job, tmp_path):
    run, settings, _ = job
    data = read_jsonl(settings["data.train_files"])
    dumped = read_jsonl(run / "rollouts/step_4.jsonl")
    kept = read_jsonl(run / "samples/step_4.jsonl")
    assert len(kept) == 6 and {row["data_source"] for row in kept} == {"large", "small"}
    assert {min(row["reward"] for row in dumped), max(row["reward"] for row in dumped)} <= {k["reward"] for k in kept}
    for row in kept:
        file, _, line = row["source"].rpartition(" line ")
        given = data[int(line) - 1]
        truth = given["reward_model"]["ground_truth"]
        assert file.startswith(str(settings["data.train_files"]))
        assert (row["prompt"], row["ground_truth"]) == (given["prompt"][0]["content"], truth)
        assert row["error"] or row["notes"] == {"why": f"<b>{row['extras']['mark']:.0f}</b> for {truth}\x1b[2J"}
        assert (row["response"], row["source"]) in [(each["response"], each["source"]) for each in dumped]

    undumped = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("rollouts"))
    for folder in (run, undumped):
        assert command("report", folder, "--output", tmp_path / "page.html").code == 0
        page = (tmp_path / "page.html").read_text()
        assert "train.jsonl" in page and "<dt>ground truth</dt>" in page and "&lt;/b&gt; for" in page
        assert page.count("<b>Pass rate</b>") == 8 and page.count("<b>Reward of a source</b>") == 2
        assert f"best checkpoint <code>{best_checkpoint(run).name}</code>" in page

    shown = command("answers", run, "--count", 2).out
    first, last = (read_jsonl(run / f"val/step_{step}.jsonl")[0] for step in (0, 4))
    assert shown.count("\nprompt ") == 2 and "\nprompt     What is 0 + 0?\nexpected   0\nbefore  " in shown
    assert f"[reward {first['reward']:.3g}]\nstep 4 " in shown and f"[reward {last['reward']:.3g}]\n\n" in shown


def test_the_kept_samples_are_of_different_prompts_while_there_are_any():
    samples = [Sample(group, [1], [1], group + offset) for group in range(3) for offset in (0, 0.5)]
    assert [sample.reward for sample in choose(samples, 4)] == [2.5, 0, 1.5, 0.5]
    assert len(choose(samples, 9)) == 6


@pytest.mark.parametrize(
    ("trainer", "change", "compared"),
    [
        ("ppo", {"actor.lr": 1.0, "custom": {"beta": 0.5}}, True),
        ("sft", {"rollout.max_response_tokens": 999}, True),
        ("ppo", {"rollout.max_response_tokens": 999}, False),
        ("rows", {"custom": {"beta": 0.5}}, False),
        ("ppo", {"reward.model.weight": 0.1}, False),
        ("ppo", {"rollout.temperature": 0.1}, False),  # the KL to the teacher is taken at it
    ],
)
def test_the_best_is_not_chosen_among_scores_on_different_scales(job, trainer, change, compared):
    identity = read_manifest(job[0] / "global_step_1")["run"] | {"reward_sha256": "a", "teachers_sha256": "b"}
    identity["trainer"] = trainer
    assert change.keys() <= identity["config"].keys()
    assert (yardstick(identity | {"config": identity["config"] | change}) == yardstick(identity)) == compared


def test_the_best_checkpoint_is_named_and_merged(job, tmp_path):
    run, _, terminal = job
    rows = read_jsonl(run / "metrics.jsonl")[1:]
    means = [sum(row[f"val-core/{name}/reward/mean@{SAMPLES}"] for name in ("large", "small")) for row in rows]
    best = max(zip(means, itertools.count(1)))[1]
    assert (run / "best_checkpointed_iteration.txt").read_text() == str(best)
    assert f"best     {run}/global_step_{best}," in terminal

    copy = shutil.copytree(run, tmp_path / "run")
    rows[1][f"val-core/large/reward/mean@{SAMPLES}"] = 9
    rows[2]["val-core/large/reward/pass@1"] = 99  # which does not count
    write_jsonl(copy / "metrics.jsonl", rows)
    merged = merge(copy, tmp_path / "best", "--best")
    assert_identical(hf_tensors(merged), hf_tensors(merge(run / "global_step_2", tmp_path / "second")))
    refused = command(
        "merger", "merge", "--best", "--local_dir", run / "global_step_2", "--target_dir", tmp_path / "no"
    )
    assert refused.code == 2 and "holds no checkpoint whose step was validated" in refused.err


def test_one_step_is_profiled_with_its_phases(job):
    run, _, _ = job
    (file,) = (run / "profile").iterdir()
    names = Counter(event.get("name") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"])
    assert file.name == "step_2_rank_0.json.gz" and names["update_actor"] == names["gen"] == 1 and names["aten::mm"]


def forbid_optimizers():
    from rlmega.megatron.optimizer import Optimizer

    patch(Optimizer, "__init__", None)


def test_eval_gives_a_checkpoints_own_validation_without_an_optimizer(job, tmp_path):
    run, _, _ = job
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*") if file.is_file()}

    def evaluate(*more, **options):
        return command("eval", "--config", run / "config.yaml", *more, before=forbid_optimizers, **options)

    refused = evaluate()
    assert refused.code == 2 and "holds a training run" in refused.err
    own = f"trainer.output_dir={tmp_path / 'eval'}"
    outcome = evaluate(own, "data.train_files=gone.jsonl", ranks=2)
    assert outcome.code == 0 and "no effect" not in outcome.out, outcome.err
    assert read_jsonl(tmp_path / "eval/val/step_0.jsonl") == read_jsonl(run / "val/step_0.jsonl")
    assert learned(read_jsonl(tmp_path / "eval/metrics.jsonl")) == learned(read_jsonl(run / "metrics.jsonl")[:1])

    trained = f"model.path={run / 'global_step_3'}", "rollout.val.temperature=0"
    refused = evaluate(own, *trained)
    assert refused.code == 2 and "holds another validation" in refused.err
    merged = merge(run / "global_step_3", tmp_path / "merged")
    for name, more in (("saved", trained), ("plain", (*trained, f"model.path={merged}"))):
        assert evaluate(f"trainer.output_dir={tmp_path / name}", *more).code == 0
    saved, plain = (read_jsonl(tmp_path / name / "val/step_0.jsonl") for name in ("saved", "plain"))
    assert saved == plain
    training = command("ppo", "--config", run / "config.yaml", f"trainer.output_dir={tmp_path / 'saved'}")
    assert training.code == 2 and "holds the results of `rlmega eval`" in training.err
    assert before == {file: file.stat().st_mtime_ns for file in run.rglob("*") if file.is_file()}


def test_a_branch_goes_on_with_the_optimizer_and_outlives_its_parent(job, tmp_path):
    run, settings, _ = job
    parent = shutil.copytree(run, tmp_path / "parent")
    whole = read_jsonl(run / "metrics.jsonl")

    def branch(name, *more):
        start = f"trainer.branch_from={parent / 'global_step_2'}"
        return command(*overrides(tmp_path / name, settings), start, *more, ranks=2)

    outcome = branch("same")
    assert outcome.code == 0 and f"branching from {parent}/global_step_2" in outcome.out, outcome.err
    assert learned(read_jsonl(tmp_path / "same/metrics.jsonl")) == learned(whole)

    # A start that is refused does not stand in the way, and a harsher scorer is not compared with the first.
    assert "A branch cannot change" in branch("harsh", "actor.lora.rank=2", f"trainer.branch_from={parent}").err
    (tmp_path / "harsh.py").write_text("def score(solution_str, **_):\n    return -len(solution_str)\n")
    assert branch("harsh", f"reward.function={tmp_path}/harsh.py:score", "trainer.steps=3").code == 0
    assert checkpoints(tmp_path / "harsh") == ["2", "3"] and best_checkpoint(tmp_path / "harsh").name == "global_step_3"

    assert branch("slower", "actor.lr=1e-4", "trainer.steps=3").code == 0
    assert "holds one" in branch("parent").err and checkpoints(parent) == ["1", "2", "3", "4"]
    shutil.rmtree(parent)
    assert "actor.lr was 0.0001" in branch("slower").err  # from here on it is a run like any other
    assert branch("slower", "actor.lr=1e-4").code == 0
    norms = [
        [row["actor/grad_norm"] for row in rows[1:]] for rows in (whole, read_jsonl(tmp_path / "slower/metrics.jsonl"))
    ]
    assert norms[0][:3] == norms[1][:3] and norms[0][3] != norms[1][3]
    assert "is no checkpoint" in branch("orphan").err


def log_records(content):
    """LevelDB's log: in blocks of 32 KiB, each piece has a checksum, a length and a kind. 1 and 4 end a record."""
    place = 7
    record = b""
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record += content[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def logged_by_wandb(run):
    """The history of each start of an offline run, by its folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        records = map(Record.FromString, log_records(file.read_bytes()))
        items = [each.history.item for each in records if each.HasField("history")]
        yield file, [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]


def test_a_resume_goes_on_in_the_same_wandb_run_with_its_samples(job, tmp_path):
    _, settings, _ = job
    run = tmp_path / "run"
    for steps in (1, 2):
        more = "trainer.loggers=[wandb]", f"trainer.steps={steps}", "trainer.validate_first=false"
        outcome = command(*overrides(run, settings), *more, "trainer.profile_step=null")
        assert outcome.code == 0, outcome.err
    files, histories = zip(*logged_by_wandb(run), strict=True)
    assert files[0].name == files[1].name and [[row["step"] for row in rows] for rows in histories] == [[1], [2]]
    (table,) = files[1].parent.glob("files/media/table/samples_*.json")
    columns, cells = (json.loads(table.read_text())[name] for name in ("columns", "data"))
    kept = read_jsonl(run / "samples/step_2.jsonl")
    assert [row[columns.index("prompt")] for row in cells] == [row["prompt"] for row in kept]
    assert sorted(file.name for file in (run / "val").iterdir()) == ["step_1.jsonl", "step_2.jsonl"]
