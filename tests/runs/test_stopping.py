"""Every stop between updates saves, a ruined run stops, and neither shows a secret or drives the terminal."""

import json
import os
import signal
import sys
import tempfile
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from faults import patch
from saving import assert_identical, checkpoints, command, generated, learned, overrides, replayed, saved_tensors
from tiny import prompt_rows, read_jsonl, write_jsonl

CRITIC_LR = 2e-4  # unlike any actor's here
# A user's functions. `step` counts from this start's first step, and is 0 in the trials before the ranks have met.
MINE = """
import os, signal, sys, time, psutil, torch
rank = int(os.environ["RANK"])

def advantage(episodes, config):
    step = 0
    if torch.distributed.is_initialized():
        step = int(os.environ.get("STEP", 0)) + 1
        os.environ["STEP"] = str(step)
    result = episodes.per_sample(episodes.rewards)[episodes.sample]
{advantage}
    return result - episodes.total(result.sum()) / episodes.total(episodes.lengths.sum()).clamp(min=1)

def loss(logprobs, old_logprobs, advantages, config):
    step = int(os.environ.get("STEP", 0))
{loss}
    return -advantages * logprobs
"""


def mine(folder, advantage="pass", loss="pass"):
    bodies = {"advantage": textwrap.indent(advantage, "    "), "loss": textwrap.indent(loss, "    ")}
    (folder / "mine.py").write_text(MINE.format(**bodies))
    return {"algorithm.advantage": f"{folder}/mine.py:advantage", "algorithm.loss": f"{folder}/mine.py:loss"}


@pytest.fixture(scope="module")
def replay(tmp_path_factory, llama):
    return replayed(tmp_path_factory.mktemp("replay"), llama, 8) | {"trainer.steps": 4}


@pytest.fixture(scope="module")
def live(tmp_path_factory, llama):
    return generated(tmp_path_factory.mktemp("live"), llama) | {"trainer.steps": 8}


@pytest.fixture
def sft(tmp_path, llama):
    rows = [{"prompt": f"What is {index}?", "response": f"It is {index}."} for index in range(8)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    return {"model.path": llama, "data.train_files": file, "data.prompts_per_step": 1, "trainer.steps": 8}


def train(run, settings, trainer="ppo", **options):
    return command(trainer, *overrides(run, settings)[1:], **options)


def assert_saved(run, outcome, code, step):
    assert (outcome.code, checkpoints(run)) == (code, [str(step)]), outcome
    assert len(outcome.err.splitlines()) == (code == 1), outcome


def from_step(step, change):
    """Runs `change` ahead of each update, from `step` on."""
    from rlmega.trainer.role import Role

    original = Role.update

    def wrapped(self, *arguments, **options):
        if self._parts.step >= step:
            change()
        return original(self, *arguments, **options)

    patch(Role, "update", wrapped)


@pytest.mark.parametrize(
    ("faults", "ranks", "message"),
    [
        ({"advantage": "assert (step, rank) != (3, 1), 'mine'"}, 2, "Rank 1 failed in algorithm.advantage, in step 3"),
        ({"advantage": "if step == 3: sys.exit(0)"}, 1, "in step 3: SystemExit"),
        ({"loss": "assert (step, rank) != (3, 1), 'mine'"}, 2, "Rank 1 failed in the loss, in step 3"),
    ],
    ids=["advantage", "exit", "loss"],
)
def test_a_users_function_that_fails_saves_the_step_before(tmp_path, replay, faults, ranks, message):
    settings = replay | {"algorithm.kl_reward_coef": 0.1, "algorithm.kl_target": 1.0, "algorithm.kl_horizon": 50}
    run = tmp_path / "run"
    outcome = train(run, settings | mine(tmp_path, **faults), ranks=ranks)
    assert_saved(run, outcome, 1, 2)
    assert message in outcome.err and "Step 2 is saved" in outcome.err

    short = tmp_path / "short"
    assert train(short, settings | mine(tmp_path) | {"trainer.steps": 2}, ranks=ranks).code == 0
    assert_identical(*(saved_tensors(folder / "global_step_2/actor") for folder in (run, short)))
    found, expected = (json.loads((folder / "global_step_2/manifest.json").read_text()) for folder in (run, short))
    assert found["kl_coef"] == expected["kl_coef"] != 0.1


def test_a_step_that_was_partly_trained_is_not_saved(tmp_path, replay):
    settings = replay | {"algorithm.epochs": 2}
    moved = "assert step < 3 or torch.allclose(logprobs, old_logprobs, atol=1e-4)"
    run = tmp_path / "run"
    outcome = train(run, settings | mine(tmp_path, loss=moved))
    assert (outcome.code, checkpoints(run)) == (1, []) and "Step 3 was partly trained" in outcome.err, outcome


def fill_the_disk_under(name):
    """For whoever opens that file, and for whoever has it open."""
    if os.environ["RANK"] == "0":
        for file in psutil.Process().open_files():
            if file.path.startswith(str(name)):
                os.dup2(os.open("/dev/full", os.O_WRONLY), file.fd)
        for file in list(name.iterdir()) if name.is_dir() else [name]:
            file.unlink()
            file.symlink_to("/dev/full")


@pytest.mark.parametrize(
    ("trainer", "name", "ranks"), [("ppo", "metrics.jsonl", 2), ("sft", "metrics.jsonl", 2), ("sft", "tensorboard", 1)]
)
def test_a_tracker_on_a_full_disk_saves_and_says_so_once(tmp_path, replay, sft, trainer, name, ranks):
    run = tmp_path / "run"
    settings = (replay if trainer == "ppo" else sft) | {"trainer.loggers": ["tensorboard"]}
    fault = partial(from_step, 2, partial(fill_the_disk_under, run / name))
    outcome = train(run, settings, trainer, ranks=ranks, before=fault)
    assert_saved(run, outcome, 1, 2)
    assert f"{run / name}: No space left on device" in outcome.err
    assert json.loads((run / "global_step_2/manifest.json").read_text())["metrics"]["actor/grad_norm"] > 0


def test_a_dump_that_the_first_rank_cannot_write_saves(tmp_path, live):
    run = tmp_path / "run"
    block = f"if step == 2: os.makedirs('{run}/rollouts/step_3.jsonl/taken', exist_ok=True)"
    assert_saved(run, train(run, live | mine(tmp_path, block) | {"rollout.dump": True}, ranks=2), 1, 2)


def test_a_replay_file_that_has_gone_saves(tmp_path, llama):
    settings = replayed(tmp_path, llama, 3)
    remove = f"if (step, rank) == (2, 0): os.remove('{tmp_path}/replay/step_3.jsonl')"
    assert_saved(tmp_path / "run", train(tmp_path / "run", settings | mine(tmp_path, remove), ranks=2), 1, 2)


@pytest.mark.parametrize("validate_every", [0, 1], ids=["training", "validation"])
def test_a_scorers_outage_saves_and_its_error_is_shown_as_text(tmp_path, live, validate_every):
    (tmp_path / "reward.py").write_text(
        "import os\n"
        "def score(solution_str, api_key, **_):\n"
        f"    assert not os.path.exists('{tmp_path}/down'), f'\\x1b[2J refused {{api_key}}'\n"
        "    return sum(map(ord, solution_str)) % 7\n"
    )
    settings = live | {"reward.function": f"{tmp_path}/reward.py:score", "reward.kwargs.api_key": "hunter2-hunter2"}
    settings |= mine(tmp_path, f"if step == 2: open('{tmp_path}/down', 'w').close()")
    run = tmp_path / "run"
    outcome = train(run, settings | {"trainer.validate_every": validate_every})
    assert_saved(run, outcome, 1, 2)
    assert "\\x1b[2J refused ***" in outcome.err
    for text in (outcome.out, outcome.err, *(file.read_text() for file in (run / "logs").iterdir())):
        assert "\x1b" not in text and "hunter2" not in text


def as_the_command_line(arguments):
    patch(sys, "argv", ["rlmega", *map(str, arguments)])


def test_wandb_and_a_traceback_hold_no_secret(tmp_path, replay):
    run = tmp_path / "run"
    leak = "if step: key = 'hunter2' + '-hunter2'; print(key); assert step < 2, f'{key} \\x1b[2J'"
    settings = replay | mine(tmp_path, leak) | {"trainer.loggers": ["wandb"]}
    arguments = [*overrides(run, settings), "reward.kwargs.api_key=hunter2-hunter2"]
    outcome = command(*arguments, before=partial(as_the_command_line, arguments))
    assert outcome.code == 1 and "*** \\x1b[2J" in outcome.err, outcome
    assert "*** \\x1b[2J" in (run / "logs/failure.txt").read_text() and list(run.rglob("*.wandb"))
    assert [file for file in run.rglob("*") if file.is_file() and b"hunter2-hunter2" in file.read_bytes()] == []


@pytest.mark.parametrize(("name", "ranks"), [("SIGINT", 1), ("SIGHUP", 1), ("SIGINT", 2), ("SIGUSR1", 1)])
def test_ctrl_c_and_a_hangup_save(tmp_path, replay, name, ranks):
    run = tmp_path / "run"
    send = f"if (step, rank) == (3, {ranks - 1}): os.kill(os.getpid(), signal.{name})"
    outcome = train(run, replay | mine(tmp_path, send), ranks=ranks)
    assert_saved(run, outcome, 128 + getattr(signal, name), 3)
    assert "Step 3 is saved" in outcome.out and not (run / "logs/failure.txt").exists()


def test_a_second_ctrl_c_ends_all_ranks_without_blaming_one(tmp_path, replay):
    run = tmp_path / "run"
    press = "while (step, rank) == (2, 1): os.kill(os.getpid(), signal.SIGINT); time.sleep(0.5)"
    outcome = train(run, replay | mine(tmp_path, press), ranks=2)
    assert (outcome.code, outcome.err, checkpoints(run)) == (130, "", [])
    assert not (run / "logs/failure.txt").exists()


def test_nohup_is_obeyed(tmp_path, replay):
    settings = replay | mine(tmp_path, "os.kill(os.getpid(), signal.SIGHUP)")
    outcome = train(tmp_path / "run", settings, before=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    assert_saved(tmp_path / "run", outcome, 0, 4)


def use_sigusr1():
    signal.signal(signal.SIGUSR1, lambda *_: None)


def test_a_signal_that_the_user_handles_stops_nothing(tmp_path, replay):
    settings = replay | mine(tmp_path, "os.kill(os.getpid(), signal.SIGUSR1)")
    assert_saved(tmp_path / "run", train(tmp_path / "run", settings, before=use_sigusr1), 0, 4)


def lose_the_output(kind):
    """In step 2."""
    theirs, ours = os.pipe() if kind == "pipe" else os.openpty()
    os.dup2(ours, 1)
    os.dup2(ours, 2)
    from_step(2, partial(os.dup2, os.open(os.devnull, os.O_RDONLY), theirs))


@pytest.mark.parametrize(("kind", "code", "step"), [("pipe", 141, 2), ("terminal", 0, 8)])
def test_a_closed_pipe_saves_and_a_lost_terminal_alone_stops_nothing(tmp_path, sft, kind, code, step):
    assert_saved(
        tmp_path / "run", train(tmp_path / "run", sft, "sft", before=partial(lose_the_output, kind)), code, step
    )


def age_the_clock_of_rank_one():
    """By an hour in each of steps 2 and 4."""
    from rlmega.trainer.role import Role

    hours = []
    clock = time.monotonic
    update = Role.update

    def update_slowly(self, *arguments, **options):
        if self._parts.step in (2, 4) and os.environ["RANK"] == "1":
            hours.append(3600)
        return update(self, *arguments, **options)

    patch(time, "monotonic", lambda: clock() + sum(hours))
    patch(Role, "update", update_slowly)


@pytest.mark.parametrize(
    ("more", "saved"),
    [({}, ["2", "4", "6"]), ({"trainer.save_every_minutes": 0}, ["6"]), ({"trainer.save_every": None}, [])],
    ids=["default", "off", "never"],
)
def test_saves_also_come_by_the_clock(tmp_path, replay, more, saved):
    settings = replay | {"trainer.steps": 6, "trainer.keep_checkpoints": 9} | more
    outcome = train(tmp_path / "run", settings, ranks=2, before=age_the_clock_of_rank_one)
    assert (outcome.code, checkpoints(tmp_path / "run")) == (0, saved), outcome


def terminate_rank_one_while_loading():
    from rlmega.megatron.model import Model

    def wait_for_the_end(*_, **__):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    if os.environ["RANK"] == "1":
        patch(Model, "__init__", wait_for_the_end)


def test_sigterm_during_start_up_is_no_crash(tmp_path, replay):
    outcome = train(tmp_path / "run", replay, ranks=2, before=terminate_rank_one_while_loading)
    assert (outcome.code, outcome.err) == (143, "") and not (tmp_path / "run/logs/failure.txt").exists()


def set_learning_rate(role, first_step, rate):
    from rlmega.trainer import role as roles

    schedule = roles.learning_rate

    def jump(settings, step, steps):
        is_critic = settings.lr == CRITIC_LR
        return rate if step >= first_step and is_critic == (role == "critic") else schedule(settings, step, steps)

    patch(roles, "learning_rate", jump)


@pytest.mark.parametrize(
    ("job", "role", "steps", "ranks"),
    [
        ("replay", "actor", 8, 2),
        ("replay", "critic", 8, 1),
        ("replay", "actor", 3, 1),  # in the last step
        ("live", "actor", 8, 1),
        ("sft", "actor", 8, 1),
    ],
)
def test_a_ruined_run_fails_and_keeps_its_last_healthy_checkpoint(tmp_path, request, job, role, steps, ranks):
    settings = request.getfixturevalue(job) | {"trainer.save_every": 1, "trainer.keep_checkpoints": 1}
    settings |= {"trainer.steps": steps, "trainer.keep_best": False}
    if role == "critic":
        settings |= {"algorithm.advantage": "gae", "critic.lr": CRITIC_LR}
    run = tmp_path / "run"
    trainer = "sft" if job == "sft" else "ppo"
    outcome = train(run, settings, trainer, ranks=ranks, before=partial(set_learning_rate, role, 3, 1e20))
    assert (outcome.code, checkpoints(run)[-1]) == (1, "2"), outcome
    assert f"Lower {role}.lr" in outcome.err and "Step 2 is the last healthy checkpoint" in outcome.err
    assert read_jsonl(run / "metrics.jsonl")[-1]["step"] <= 6
    assert all(tensor.abs().max() < 100 for tensor in saved_tensors(run / "global_step_2" / role).values())


@pytest.mark.parametrize(
    ("job", "rate", "sign"), [("live", 1.0, "-fold"), ("sft", 1000.0, "-fold"), ("sft", 0.5, "guess")]
)
def test_a_run_that_diverges_with_finite_numbers_fails_too(tmp_path, request, job, rate, sign):
    settings = request.getfixturevalue(job) | {"trainer.save_every": 1, "trainer.keep_checkpoints": 1}
    settings |= {"trainer.keep_best": False}
    run = tmp_path / "run"
    trainer = "sft" if job == "sft" else "ppo"
    assert train(run, settings | {"trainer.steps": 2}, trainer).code == 0
    outcome = train(run, settings | {"actor.lr": rate, "trainer.accept_changes": True}, trainer)
    assert outcome.code == 1 and sign in outcome.err and "Lower actor.lr" in outcome.err, outcome
    (kept,) = checkpoints(run)
    if sign == "guess":  # a random model has little to lose, so one such update may leave it as good as before
        losses = [row["train/loss"] for row in read_jsonl(run / "metrics.jsonl")]
        assert losses[int(kept)] < losses[0] + 2 < min(losses[int(kept) + 1 :])
    else:
        assert kept == "2"


IDLE = {
    "cut": ("return 0", "every response was cut"),
    "skipped": ("return rlmega.SKIP", "every response was left out"),
    "one source": ("assert data_source == 'up', 'no judge'; return len(solution_str)", "source down could be scored"),
}


@pytest.mark.parametrize("name", IDLE)
def test_a_run_that_long_has_no_score_to_learn_from_saves_and_stops(tmp_path, live, name):
    body, message = IDLE[name]
    (tmp_path / "reward.py").write_text(f"import rlmega\ndef score(solution_str, data_source, **_):\n    {body}\n")
    rows = write_jsonl(tmp_path / "rows.jsonl", prompt_rows(1, "up") + prompt_rows(1, "down"))
    settings = live | {"reward.function": f"{tmp_path}/reward.py:score", "data.train_files": rows, "data.val_files": []}
    settings |= {"trainer.steps": 25, "rollout.max_response_tokens": 1, "rollout.samples_per_prompt": 2}
    outcome = train(tmp_path / "run", settings)
    assert_saved(tmp_path / "run", outcome, 1, 19)
    assert message in outcome.err


def overflow_from_step_three():
    """As weights do that are ruined and yet of an ordinary size."""
    from rlmega.megatron.model import Model

    run = Model._run

    def overflowing(self, packs, batch, temperature, loss, *rest):
        factor = torch.inf if self.updates >= 3 else 1
        scaled = loss and (lambda outputs, slots: loss(outputs, slots) * factor)
        return run(self, packs, batch, temperature, scaled, *rest)

    patch(Model, "_run", overflowing)


def test_a_checkpoint_that_proves_ruined_is_not_resumed(tmp_path, replay):
    settings = replay | {"trainer.steps": 8, "trainer.save_every": 1, "trainer.keep_checkpoints": 1}
    run = tmp_path / "run"
    outcome = train(run, settings, before=overflow_from_step_three)
    assert (outcome.code, checkpoints(run)[-1]) == (1, "2"), outcome
    assert "3 actor updates in a row were skipped" in outcome.err
    assert train(run, settings).code == train(tmp_path / "whole", settings).code == 0
    assert learned(read_jsonl(run / "metrics.jsonl")) == learned(read_jsonl(tmp_path / "whole/metrics.jsonl"))


@pytest.mark.parametrize(
    ("poisoned", "code", "saved"),
    [("3 <= step", 1, 5), ("step == 8", 1, 8), ("step in (2, 3, 5, 6)", 0, 8)],
    ids=["lasting", "last", "passing"],
)
def test_skipped_updates_with_sound_weights(tmp_path, replay, poisoned, code, saved):
    settings = replay | {"trainer.steps": 8} | mine(tmp_path, f"if {poisoned}: result *= torch.nan")
    outcome = train(tmp_path / "run", settings)
    assert_saved(tmp_path / "run", outcome, code, saved)
    assert ("the gradient was not finite. The weights are sound" in outcome.err) == bool(code)


def spoil_the_sync_after_step_two():
    from rlmega.megatron.model import Model

    export = Model.hf_weights

    def spoiled(self):
        return ((name, tensor * 3 if self.updates >= 2 else tensor) for name, tensor in export(self))

    patch(Model, "hf_weights", spoiled)


@pytest.mark.parametrize(("more", "ranks"), [({}, 2), ({"algorithm.kl_reward_coef": 0.1}, 1)])
def test_an_engine_that_drifts_stops_the_run_before_its_samples_train(tmp_path, live, more, ranks):
    outcome = train(tmp_path / "run", live | more, ranks=ranks, before=spoil_the_sync_after_step_two)
    assert_saved(tmp_path / "run", outcome, 1, 2)
    assert "In step 3, the engine disagrees with the trainer" in outcome.err


def test_rounding_in_bf16_at_a_low_temperature_stops_nothing(tmp_path, live):
    settings = live | {"model.dtype": "bf16", "rollout.temperature": 0.1, "actor.lora.rank": 4, "trainer.steps": 3}
    assert_saved(tmp_path / "run", train(tmp_path / "run", settings), 0, 3)


def meet_through_variables(port):
    """As under a launcher that serves no store, at a site that names its own network for every job."""
    del os.environ["RLMEGA_RENDEZVOUS"]
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_WORLD_SIZE": "2"}
    os.environ["GLOO_SOCKET_IFNAME"] = "site0"


def test_the_ranks_of_one_node_listen_on_loopback_alone(tmp_path, replay, port):
    note = (
        "for found in psutil.Process().net_connections():\n"
        f"    if found.status == 'LISTEN': print(*found.laddr, file=open('{tmp_path}/sockets', 'a'))"
    )
    outcome = train(
        tmp_path / "run", replay | mine(tmp_path, note), ranks=2, before=partial(meet_through_variables, port)
    )
    assert outcome.code == 0, outcome
    listening = (tmp_path / "sockets").read_text().splitlines()
    assert f"127.0.0.1 {port}" in listening and {line.split()[0] for line in listening} == {"127.0.0.1"}


def keep_temporary_files_in(folder):
    patch(tempfile, "tempdir", str(folder))


def test_a_start_sweeps_nothing_that_is_alive_or_not_ours(tmp_path, replay):
    from rlmega.support.scratch import Scratch

    temporary = tmp_path / "tmp"
    (temporary / "rlmega-notes").mkdir(parents=True)
    alive = Scratch("launch", temporary)
    child = os.fork()
    if child == 0:
        dead = Scratch("launch", temporary)
        Path(f"{dead.path}.segment").touch()
        os._exit(0)
    os.waitpid(child, 0)
    assert len(list(temporary.iterdir())) == 4
    assert train(tmp_path / "run", replay, before=partial(keep_temporary_files_in, temporary)).code == 0
    assert {path.name for path in temporary.glob("rlmega-*")} == {"rlmega-notes", alive.path.name}


def write_to_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_full_disk_under_any_command_is_one_message(tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "critic/score/mean": 0.5}])
    outcome = command("report", tmp_path, "--output", tmp_path / "report.html", before=write_to_a_full_disk)
    assert (outcome.code, outcome.err) == (1, "rlmega: No space left on device.\n")


def test_a_mistyped_command_line_is_shown_as_text_and_without_values():
    outcome = command("ppo", "--config", "\x1b[2J.yaml")
    assert outcome.code == 2 and "\\x1b[2J.yaml" in outcome.err and "\x1b" not in outcome.err
    outcome = command("ppo", "--config", "quickstart", "--reward.kwargs.api_key=hunter2")
    assert outcome.code == 2 and "--reward.kwargs.api_key" in outcome.err and "hunter2" not in outcome.err
