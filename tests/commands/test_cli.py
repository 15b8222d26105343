"""What a user sees in the terminal."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import configure
from tiny import prompt_rows, uneven_steps, write_jsonl, write_steps

from rlmega.commands.main import main
from rlmega.config.load import load_config

ROOT = Path(__file__).parents[2]


@pytest.fixture
def job(tmp_path, llama, monkeypatch):
    """A config file that works, in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "model")
    write_jsonl(Path("train.jsonl"), [*prompt_rows(3), prompt_rows(1)[0] | {"prompt": "? " * 40}])
    settings = {
        "model.path": "model",
        "data": {"train_files": "train.jsonl", "val_files": "train.jsonl", "prompts_per_step": 2},
        "rollout": {"samples_per_prompt": 2, "max_response_tokens": 4},
        "reward.workers": 1,
        "trainer.steps": 2,
    }
    configure(Path("run"), settings)
    return "run.yaml"


def test_torchrun_prints_one_line_a_step_and_no_library_noise(job):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    overrides = ["data.max_prompt_tokens=40", "data.overlong=drop"]
    result = subprocess.run(
        [*command, ROOT / "launch/ppo.py", "--config", job, *overrides], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    expected = [
        "model    model, float32, on 1 x CPU",
        "data     3 training and 3 validation prompts; 2 over 40 tokens dropped",
        "rollouts embedded, 2 prompts x 2 samples a step",
        "output   run",
        "warning: in validation, . of 3 responses were cut at .*",
        "validation before training: sums/reward/mean@1 .*",
        "warning: in step 1, . of 4 responses were cut at .*",
        "step 1/2  reward .* ETA .*",
        "step 2/2  reward .* ETA 0:00:00",
        "validation after step 2: .*",
    ]
    assert re.fullmatch("\n".join(expected), result.stdout.strip())
    assert load_config("run/config.yaml") == load_config(job, overrides)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["ppo", "--config", *arguments])
    output = capsys.readouterr()
    assert stop.value.code == 2 and not output.out and output.err.count("\n") == 1
    assert not Path("run/metrics.jsonl").exists()
    return output.err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.learning_rate=1", "Unknown key actor.learning_rate"),
        ("data.train_files=gone.jsonl", "gone.jsonl does not exist"),
        ("data.prompts_per_step=5", "hold 4 rows, fewer than data.prompts_per_step"),
        ("data.max_prompt_tokens=40", "train.jsonl, line 4: the prompt has"),
        ("model.path=./gone", "is not a folder"),
        ("model.path=.", "has no config.json"),
        ("--nproc=1000000000", "the limit is 1024"),
        ("parallel.tp=2", "try parallel.tp=1"),
        ("reward.function=gone.py:score", "gone.py does not exist"),
        ("rollout.backend=sglang", "SGLang is not installed"),
        ("rollout.replay_dir=model", "step_1.jsonl does not exist"),
        ("trainer.output_dir=train.jsonl/run", "not a writable folder"),
    ],
)
def test_bad_input_ends_in_one_message(job, capsys, override, message):
    assert message in refusal(capsys, job, override)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "has the architecture 'gpt2'"), ({"hidden_act": "gelu"}, "asks for hidden_act=gelu")],
)
def test_an_unsupported_model_is_refused_by_name(job, capsys, change, message):
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert message in refusal(capsys, job)


def test_the_users_own_config_file_is_not_overwritten(job, capsys):
    assert "that file is yours" in refusal(capsys, shutil.copy(job, "run/config.yaml"))


def test_weights_that_were_cut_short(job, capsys):
    file = Path("model/model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    assert "cannot read model.safetensors" in refusal(capsys, job)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_ids": [1003]}, "response_ids must be a list of one or more token ids below"),
        ({"loss_mask": [1] * 99}, "loss_mask must be"),
        ({"reward": "1"}, "reward must be a number"),
        ({"format": 2}, "a later format needs a later rlmega"),
    ],
)
def test_a_bad_row_of_a_late_replay_step_is_found_at_once(job, capsys, change, message):
    steps = uneven_steps(steps=2)
    steps[1][2] |= change
    error = refusal(capsys, job, f"rollout.replay_dir={write_steps(Path('replay'), steps)}")
    assert "step_2.jsonl, line 3" in error and message in error


def test_mistakes_that_need_no_model_are_found_without_importing_torch(job):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import rlmega.__main__"
    command = [sys.executable, "-c", script, "ppo", "--config", job, "data.val_files=gone.jsonl"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n")


# The write fails at the end, within the command, or before it.
@pytest.mark.parametrize(("unbuffered", "more"), [("", []), ("1", []), ("", ["--help"])])
def test_a_reader_that_has_left_ends_a_command_quietly(tmp_path, unbuffered, more):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "critic/score/mean": 0.5}])
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rlmega", "report", tmp_path, "--output", tmp_path / "report.html", *more]
    result = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": unbuffered}
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_broken_socket_is_still_an_error(monkeypatch, capsys):
    ours, theirs = socket.socketpair()
    theirs.close()
    monkeypatch.setattr("rlmega.commands.ppo.run", lambda _: ours.send(b"weights"))
    with ours, pytest.raises(SystemExit, match="1"):
        main(["ppo", "--config", "quickstart"])
    assert "BrokenPipeError" in capsys.readouterr().err
