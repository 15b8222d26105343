"""Whole steps with a teacher equal a plain transformers trainer that builds both sets of logits."""

import json
import shutil

import pytest
import torch
from faults import patch
from plain import assert_trains_like_transformers
from plain_distiller import PlainDistiller, distributions, exact_kl, frozen
from ranks import configure, run_job, terminal_of
from recipes import layout, tiny
from saving import command, generated, learned, offload_as_on_a_gpu, overrides, script
from streaming import StaleTrainer, assert_stream_follows_transformers, draw_slowly, long_tailed
from tiny import prompt_rows, read_jsonl, tokenizer, uneven_steps, write_jsonl
from transformers import AutoModelForCausalLM

from rlmega.algorithms.kl import sampled_reverse_kl
from rlmega.batch.sample import Sample
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.rollout.metrics import rollout_metrics, validation_metrics
from rlmega.trainer.preflight import preflight


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Of another family, width and depth, and with a vocabulary that is padded further."""
    shape = {"hidden_size": 96, "num_hidden_layers": 6, "vocab_size": 1290, "tie_word_embeddings": False}
    return tiny(tmp_path_factory.mktemp("teacher"), "qwen3", **shape)


def distills(tmp_path, settings, ranks=1, steps=None, before=None):
    settings = {"algorithm.distill_coef": 0.7, "actor.tokens_per_microbatch": 64, "rollout.temperature": 0.8} | settings
    found = assert_trains_like_transformers(
        tmp_path, steps or uneven_steps(), settings, ranks, before, trainer=PlainDistiller
    )
    assert all(abs(step["actor/distill_loss"]) > 1e-3 for step in found)
    return found


@pytest.mark.parametrize(
    ("kind", "sizes", "more"),
    [
        ("reverse_kl", {"tp": 2, "pp": 2}, {"algorithm.kl_loss_coef": 0.1, "algorithm.updates_per_step": 2}),
        ("forward_kl", {"tp": 2, "pp": 2}, {"algorithm.loss": "none", "algorithm.aggregation": "seq-mean-token-mean"}),
        ("reverse_kl", {"cp": 2}, {"algorithm.loss": "none"}),
    ],
)
def test_exact_kl_from_a_teacher_of_another_shape(tmp_path, llama, wide, kind, sizes, more):
    settings = {"model.path": llama, "teacher.path": wide, "algorithm.distill_loss": kind} | layout(**sizes) | more
    distills(tmp_path, settings, ranks=2 * len(sizes))


@pytest.mark.parametrize("kind", ["forward_kl", "sampled"])
def test_each_source_has_its_own_teacher_or_none(tmp_path, llama, qwen2, kind):
    steps = uneven_steps()
    for number, rows in enumerate(steps):
        for row in rows:  # in the second step, one teacher has no sample at all
            row["data_source"] = ["a", "b" if number != 1 else "a", "alone", "a", "a"][row["group"]]
            row["reward"] = 0.5 if row["group"] == 0 else row["reward"]
    teachers = {"teacher.path": qwen2, "teacher.by_source": {"b": str(tiny(tmp_path, "qwen3_moe")), "alone": None}}
    settings = {"model.path": llama, "algorithm.distill_loss": kind, "algorithm.epochs": 2} | teachers
    distills(tmp_path, settings, 2, steps, offload_as_on_a_gpu)


def test_the_sampled_estimate_has_the_exact_kls_mean_and_gradient():
    torch.manual_seed(0)
    logits = torch.randn(9, dtype=torch.float64, requires_grad=True)
    teacher = torch.randn(9, dtype=torch.float64).log_softmax(0)
    older = (logits.detach() + 0.2 * torch.randn(9)).log_softmax(0)
    student = logits.log_softmax(0)
    estimate = older.exp() @ sampled_reverse_kl(student, student - teacher, student - older)
    exact = torch.nn.functional.kl_div(teacher, student, log_target=True, reduction="sum")
    torch.testing.assert_close(estimate, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, retain_graph=True) for each in (estimate, exact)))


class StaleDistiller(StaleTrainer, PlainDistiller):
    def _distill(self, sample, teacher):
        return super()._distill(sample | {"old": torch.tensor(sample["logprobs"])}, teacher)


@pytest.mark.parametrize("kind", ["reverse_kl", "sampled"])
def test_a_teacher_reads_stale_samples(tmp_path, llama, qwen2, kind):
    settings = long_tailed(tmp_path, llama) | {"teacher.path": qwen2, "algorithm.distill_coef": 0.7}
    settings |= {
        "algorithm.distill_loss": kind,
        "algorithm.old_logprobs": "trainer",
        "algorithm.importance.mode": "truncate",
    }
    metrics = run_job(tmp_path / "run", settings, before=draw_slowly)
    assert_stream_follows_transformers(tmp_path / "run", settings, metrics, trainer=StaleDistiller)
    assert max(row["rollout/staleness/max"] for row in metrics) > 0


def expect_room_to_be_judged_by_an_update():
    from rlmega.trainer.staying import Staying

    offload_as_on_a_gpu()

    def measure(_, metrics):
        assert "memory/update_actor_gib" in metrics

    patch(Staying, "measure", measure)


def test_the_sync_after_a_validation_does_not_decide_whether_the_trainer_stays(tmp_path, llama, qwen2):
    settings = generated(tmp_path, llama) | {"teacher.path": qwen2, "algorithm.distill_coef": 1}
    settings |= {"trainer.steps": 2, "trainer.validate_every": 1}
    assert "val/distill_loss" in run_job(tmp_path / "run", settings, before=expect_room_to_be_judged_by_an_update)[1]


def mean_kl(student, teacher, rows, kind="reverse_kl"):
    return torch.cat([exact_kl(kind, *distributions(student, teacher, row)) for row in rows]).mean()


def watch_the_teacher():
    """Its weights are there only while it runs, and its head no longer than the step."""
    from rlmega.megatron.model import Model
    from rlmega.rollout.live import LiveSource
    from rlmega.trainer.teachers import Teachers

    offload_as_on_a_gpu()
    seen = []

    def lesson(self, batch, real=Teachers.lesson):
        seen[:] = [*self._models.values(), real(self, batch)]
        return seen[-1]

    def update(self, *arguments, real=Model.update):
        assert not any(each.untyped_storage().nbytes() for each in seen[0].chunks[0].parameters())
        assert seen[-1].states
        return real(self, *arguments)

    def collect(self, step, real=LiveSource.collect):
        assert not (seen and seen[-1].states)
        return real(self, step)

    patch(Teachers, "lesson", lesson)
    patch(Model, "update", update)
    patch(LiveSource, "collect", collect)


def test_bare_prompts_need_no_reward_and_the_held_out_kl_falls(tmp_path, llama, wide):
    rows = [{"prompt": f"Say {number}."} for number in range(5)]
    settings = generated(tmp_path, llama) | {
        "data.train_files": write_jsonl(tmp_path / "bare.jsonl", rows),
        "data.val_files": write_jsonl(tmp_path / "held.jsonl", [{"prompt": "Say no."}, *rows[:2]]),
        "reward.function": None,
        "critic.lr": 1e-5,
        "rollout.samples_per_prompt": 1,
        "rollout.dump": True,
        "teacher.path": wide,
        "algorithm.distill_coef": 1.0,
        "trainer.steps": 6,
        "trainer.save_every": 3,
    }
    run = tmp_path / "run"
    first, *steps = run_job(run, settings, 2, watch_the_teacher)
    assert "none for 5 of 5 training prompts" in terminal_of(run) and "warning" not in terminal_of(run)
    assert not [name for row in (first, *steps) for name in row if name.startswith(("critic/", "val-core/"))]
    assert {row["reward"] for row in read_jsonl(run / "samples/step_1.jsonl")} == {None}
    models = frozen(llama), frozen(wide)
    assert first["val/distill_loss"] == pytest.approx(
        mean_kl(*models, read_jsonl(run / "val/step_0.jsonl")).item(), rel=1e-4
    )
    trained = read_jsonl(run / "rollouts/step_1.jsonl")
    assert steps[0]["actor/distill_loss"] == pytest.approx(mean_kl(*models, trained).item(), rel=1e-4)
    assert steps[-1]["val/distill_loss"] < first["val/distill_loss"]
    assert (run / "best_checkpointed_iteration.txt").read_text() == "6"

    again = shutil.copytree(run, tmp_path / "again", ignore=shutil.ignore_patterns("global_step_6"))
    refused = command(*overrides(again, settings | {"teacher.path": llama}))
    assert refused.code == 2 and "What differs: the teacher" in refused.err
    assert learned(run_job(again, settings, 2)) == learned([first, *steps])


@pytest.mark.parametrize("loss", ["ppo", "none"])
def test_sft_learns_from_a_teacher_beside_its_responses_or_alone(tmp_path, llama, wide, loss):
    pairs = [("What is 1?", " one"), ("And 22?", " two and two"), ("Say no.", " no")]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": ask, "response": answer} for ask, answer in pairs])
    settings = {
        "model.path": llama,
        "data": {"train_files": file, "val_files": file, "prompts_per_step": 3, "chat_template": tmp_path / "t.jinja"},
        "algorithm": {"loss": loss, "distill_coef": 0.5, "distill_loss": "forward_kl"},
        "teacher.path": wide,
        "actor": {"lr": 3e-4, "weight_decay": 0},
        "trainer.steps": 3,
    }
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    outcome = command("sft", *overrides(tmp_path / "run", settings)[1:])
    assert outcome.code == 0, outcome.err
    first, *steps = read_jsonl(tmp_path / "run/metrics.jsonl")

    def ids(text):
        return tokenizer().encode(text, add_special_tokens=False)

    rows = [{"prompt_ids": ids(ask), "response_ids": [*ids(ask + answer)[len(ids(ask)) :], 1]} for ask, answer in pairs]
    student = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    teacher = frozen(wide)
    optimizer = torch.optim.AdamW(student.parameters(), 3e-4, weight_decay=0)
    assert first["val/distill_loss"] == pytest.approx(mean_kl(student, teacher, rows, "forward_kl").item(), rel=1e-4)
    for step in steps:
        fits = [distributions(student, teacher, row)[0].log_prob(torch.tensor(row["response_ids"])) for row in rows]
        kl = mean_kl(student, teacher, rows, "forward_kl")
        total = 0.5 * kl - (loss != "none") * torch.cat(fits).mean()
        optimizer.zero_grad()
        total.backward()
        expected = kl, total, torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        found = [step[name] for name in ("actor/distill_loss", "train/loss", "actor/grad_norm")]
        assert found == pytest.approx([each.item() for each in expected], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher.path": "swapped"}, "to the teacher. The teacher reads the actor's token ids"),
        ({"teacher.path": None}, "needs a teacher. Set teacher.path"),
        ({"teacher.by_source": {"sums": "./x"}, "teacher.path": None}, "teacher.by_source.sums: ./x is not a folder"),
        ({"teacher.by_source": {"sum": None}}, "which no row has. Did you mean sums?"),
        ({"teacher.by_source": {"sums": None}, "algorithm.loss": "none"}, "'sums' has no teacher"),
        ({"teacher.by_source": {"sums": 3}}, "Give a hub name, a folder or null"),
        ({"algorithm.distill_coef": 0, "algorithm.loss": "none"}, "leaves only a teacher to learn from"),
        ({"algorithm.loss": "none", "algorithm.advantage": "gae"}, "reads no advantage"),
        ({"rollout.samples_per_prompt": 1}, "has no baseline"),
    ],
)
def test_what_cannot_teach_is_refused_at_launch(tmp_path, llama, qwen2, changes, message, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = shutil.copytree(qwen2, tmp_path / "swapped") / "tokenizer.json"
    content = json.loads(file.read_text())
    words = content["model"]["vocab"]
    words["aa"], words["ab"] = words["ab"], words["aa"]
    file.write_text(json.dumps(content))
    settings = generated(tmp_path, llama) | {"teacher.path": qwen2, "algorithm.distill_coef": 1} | changes
    with pytest.raises(InputError) as refusal:
        preflight(configure(tmp_path / "run", settings), Placement())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("sums", {}, "line 8 has no ground truth, and other rows of the data_source 'sums' have one"),
        ("chat", {"algorithm.advantage": "reinforce++"}, "would take that for a score of 0"),
        ("chat", {"algorithm.refill_rounds": 2}, "would replace them all"),
    ],
)
def test_a_missing_reward_is_never_taken_for_a_score(tmp_path, llama, source, changes, message):
    settings = generated(tmp_path, llama) | {
        "teacher.path": llama,
        "algorithm.distill_coef": 1,
        "reward.function": None,
    }
    write_jsonl(settings["data.train_files"], [*prompt_rows(7), {"prompt": "Hello.", "data_source": source}])
    with pytest.raises(InputError, match=message):
        preflight(configure(tmp_path / "run", settings | changes), Placement())
    if changes:  # no step draws those rows then
        preflight(
            configure(tmp_path / "run", settings | changes | {"data.weights": {"sums": 1, "chat": 0}}), Placement()
        )


def test_sources_without_a_reward_stay_out_of_the_rewards_metrics():
    summaries = [Sample(0, [1], [2], score, data_source=name).summary() for name, score in (("a", 1.0), ("chat", 0.0))]
    assert rollout_metrics(summaries, {"chat"})["critic/score/mean"] == 1
    assert not [name for name in validation_metrics(summaries, 0, 1, {"chat"}) if name.startswith("val-core/chat")]


OWN_LOOP = """
import rlmega

with rlmega.open_run(rlmega.parse_config(), ["actor", "teacher"]) as run:
    for step in run.steps():
        batch = run.collect()
        if step == 1:
            lesson = run.teacher.lesson(batch)
        run.actor.update(batch, None, lesson=lesson)
"""


def test_a_loop_of_your_own_distills_and_is_told_of_an_old_lesson(tmp_path, llama, qwen2):
    (tmp_path / "loop.py").write_text(OWN_LOOP)
    settings = generated(tmp_path, llama) | {"teacher.path": qwen2, "algorithm.distill_coef": 2, "trainer.steps": 2}
    outcome = script(tmp_path / "loop.py", *overrides(tmp_path / "run", settings)[1:])
    assert outcome.code and "A lesson holds for its own batch" in outcome.err
    step = read_jsonl(tmp_path / "run/metrics.jsonl")[1]
    assert step["actor/loss"] == pytest.approx(2 * step["actor/distill_loss"]) and step["actor/grad_norm"] > 0
