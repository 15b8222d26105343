"""examples/verifiers_env.py as a whole job, against the game's rules and a plain transformers trainer."""

import contextlib
import functools
import itertools
import os
import runpy
import sys
from pathlib import Path

import pytest
import tiny
from episodes import EpisodeTrainer
from plain import assert_same_metrics
from ranks import configure, run_job
from streaming import dumped

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/verifiers_env.py"
PACKAGES = ROOT / f".venv-verifiers/lib/python3.{sys.version_info.minor}/site-packages"
BUDGET = 60  # too little for a third try after a long hint


def refuse_all_but_loopback(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], tuple):
        assert arguments[1][0] in ("127.0.0.1", "::1"), (event, arguments)
    if event == "socket.getaddrinfo":
        assert arguments[0] in ("127.0.0.1", b"127.0.0.1"), (event, arguments)


def write_the_rows_with_verifiers(rows):
    os.environ["HOME"] = str(rows.parent)  # verifiers makes a folder there for each episode
    sys.path[:0] = [str(PACKAGES), str(EXAMPLE.parent)]
    sys.addaudithook(refuse_all_but_loopback)
    with rows.open("w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def assert_follows_the_rules(row, secret):
    """Returns how the game ended."""
    words = tiny.tokenizer()
    tokens = zip(row["response_ids"], row.get("loss_mask") or [1] * len(row["response_ids"]), strict=True)
    parts = [words.decode([token for token, _ in part]) for _, part in itertools.groupby(tokens, lambda each: each[1])]
    guesses = [next((int(each) for each in reply if each in "0123456789"), None) for reply in parts[::2]]
    hints = ["That is no digit." if each is None else "Higher." if each < secret else "Lower." for each in guesses]
    asks = [f"<|end|>user: {hint}<|end|>assistant:" for hint in hints]
    assert parts[1::2] == asks[:-1] and secret not in guesses[:-1]
    found = guesses[-1] == secret
    variety = len(set(guesses) - {None}) / 3
    assert row["extras"] == {"found": found, "variety": variety}
    assert row["reward"] == pytest.approx(found + 0.1 * variety)
    if found or len(guesses) == 3:
        return "found" if found else "out of tries"
    assert len(row["response_ids"]) + len(words.encode(asks[-1], add_special_tokens=False)) >= BUDGET
    return "out of tokens"


def test_an_environment_of_verifiers_trains_through_the_endpoint(tmp_path):
    assert PACKAGES.is_dir(), "run `make .venv-verifiers/.installed`"
    rows = tmp_path / "tasks.jsonl"
    settings = {
        "model.path": tiny.write_model(tmp_path / "model", "llama", num_hidden_layers=1),
        "data": {"train_files": rows, "prompts_per_step": 3, "shuffle": False},
        "rollout": {"function": f"{EXAMPLE}:run", "samples_per_prompt": 4, "max_response_tokens": BUDGET, "dump": True},
        "algorithm.entropy_coef": 0.01,  # so that every sample runs
        "trainer.steps": 2,
    }
    metrics = run_job(tmp_path / "run", settings, before=functools.partial(write_the_rows_with_verifiers, rows))
    steps = dumped(tmp_path / "run")
    assert [step["reward/failed"] for step in metrics] == [0, 0]
    assert [len(step) for step in steps] == [12, 12]  # an episode's turns are one sample

    endings = {assert_follows_the_rules(row, 3 * n + row["group"]) for n, step in enumerate(steps) for row in step}
    assert endings == {"found", "out of tries", "out of tokens"}
    assert all(len({row["reward"] for row in step}) > 1 for step in steps)

    trainer = EpisodeTrainer(configure(tmp_path / "plain", settings), 2)
    assert_same_metrics(metrics, [trainer.step(step) for step in steps])
