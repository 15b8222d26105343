"""rollout.gpus: ranks that only generate, while the others train."""

import asyncio
import functools
import itertools
import json
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from faults import patch
from ranks import run_job, terminal_of
from recipes import FORKING_PYTHON
from saving import checkpoints, command, overrides, script
from streaming import assert_stream_follows_transformers, draw_slowly, dumped, long_tailed, prompts_of, spans_versions
from tiny import prompt_rows, read_jsonl, write_jsonl

from rlmega.config.rl import RolloutConfig
from rlmega.errors import RunError
from rlmega.rollout.ledger import Ledger
from rlmega.rollout.request import Progress
from rlmega.rollout.stream import Stream, Supply

LOOP = """
import rlmega

with rlmega.open_run(rlmega.parse_config()) as run:
    for step in run.steps():
        batch = run.collect()
        run.actor.update(batch, lambda span: -span.logprobs)
        run.log({"own/replicas": run.total(1)})
"""


@pytest.fixture
def settings(tmp_path, llama):
    return long_tailed(tmp_path, llama) | {"rollout.gpus": 1}


def note_what_runs_where(folder):
    """Which ranks start a scorer, and the tokens that are drawn while the trainer is inside an update."""
    from rlmega.inference.embedded import EmbeddedEngine
    from rlmega.megatron.model import Model
    from rlmega.rewards.process import ScoringProcess

    draw_slowly()
    start = ScoringProcess.__init__
    update = Model.update
    decode = EmbeddedEngine._decode

    def note_and_start(*arguments):
        (folder / f"scores.{os.environ['RANK']}").touch()
        start(*arguments)

    def update_slowly(*arguments):
        (folder / "updating").touch()
        time.sleep(0.15)
        (folder / "updating").unlink(missing_ok=True)
        return update(*arguments)

    def decode_and_look(*arguments):
        for _ in decode(*arguments):
            if (folder / "updating").exists():
                (folder / "overlapped").touch()
            yield

    patch(ScoringProcess, "__init__", note_and_start)
    patch(Model, "update", update_slowly)
    patch(EmbeddedEngine, "_decode", decode_and_look)


@pytest.mark.parametrize(
    ("trainers", "more"),
    [
        (2, {"parallel.tp": 2, "algorithm.kl_loss_coef": 0.01}),
        (2, {"parallel.pp": 2, "rollout.gpus": 3, "rollout.bucket_mib": 1, "trainer.validate_every": 2}),
    ],
    ids=["one beside TP 2", "three beside PP 2"],
)
def test_tokens_have_their_versions_logprobs_and_the_gradient_is_that_of_transformers(
    tmp_path, settings, trainers, more
):
    settings |= more | {"data.val_files": write_jsonl(tmp_path / "val.jsonl", prompt_rows(3))}
    ranks = trainers + settings["rollout.gpus"]
    metrics = run_job(tmp_path / "run", settings, ranks, functools.partial(note_what_runs_where, tmp_path))
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    assert any(spans_versions(row) for rows in steps for row in rows) and (tmp_path / "overlapped").exists()
    assert len(set(prompts_of(steps))) == 10 and metrics[-1]["val-aux/sums/scored"] == 3
    assert sum(row["perf/generated_tokens"] for row in metrics[1:]) == sum(
        len(row["response_ids"]) for rows in steps for row in rows
    )
    assert sorted(int(file.suffix[1:]) for file in tmp_path.glob("scores.*")) == list(range(trainers, ranks))


def test_without_staleness_the_samples_are_those_of_shared_gpus(tmp_path, settings):
    settings |= {"rollout.max_staleness": 0, "trainer.steps": 2, "actor.lora.rank": 4, "actor.lr": 1e-2}
    run_job(tmp_path / "apart", settings, ranks=2)
    run_job(tmp_path / "shared", settings | {"rollout.gpus": 0})
    assert "take turns" in terminal_of(tmp_path / "apart")
    for apart, shared in zip(*(itertools.chain(*dumped(tmp_path / name)) for name in ("apart", "shared")), strict=True):
        assert apart["response_ids"] == shared["response_ids"]
        assert apart["logprobs"] == pytest.approx(shared["logprobs"], abs=1e-5)


class SlowFleet:
    """One engine, on which every group takes three ticks. A wait for news takes one."""

    def __init__(self, capacity):
        self.now = 0
        self.capacity = capacity
        self.ends = {}

    def submit(self, requests):
        self.ends |= dict.fromkeys(requests.get(0, ()), self.now + 3)

    def progress(self, wait, validation):
        self.now += wait
        finished = {number: False for number, end in self.ends.items() if end <= self.now}
        self.ends = {number: end for number, end in self.ends.items() if number not in finished}
        return [Progress(0, finished, self.capacity, self.capacity - len(self.ends))]

    def take(self, numbers):
        return dict.fromkeys(numbers)

    def open(self, validation): ...

    def shut(self):
        return 0

    def take_drawn(self):
        return 0


@pytest.mark.parametrize(("bound", "capacity", "most_ahead"), [(4, 100, 4), (20, 8, 4)])
def test_a_trainer_that_is_slower_than_the_engines_waits_only_for_its_first_step(bound, capacity, most_ahead):
    """A step takes one tick. The engines run no further ahead than the bound, or than it took to fill them."""
    fleet = SlowFleet(capacity)
    config = SimpleNamespace(rollout_ranks=1, rollout=RolloutConfig())
    stream = Stream(fleet, mock.MagicMock(), config)
    supply = Supply(itertools.count(), 1, Ledger(2, bound, 30))
    for step in range(1, 31):
        assert [each.request for each in stream.take(supply, step, 2)] == [2 * step - 2, 2 * step - 1]
        assert fleet.now == step + 2 and len(supply.ledger) <= 2 * most_ahead
        fleet.now += 1
    assert not len(supply.ledger)


def lose_a_tensor_on_the_way():
    from rlmega.inference.broadcast import Channel

    send = Channel.send
    patch(
        Channel,
        "send",
        lambda self, named, size: send(self, (each for each in named if "1.mlp.up" not in each[0]), size),
    )


def test_a_tensor_that_does_not_arrive_stops_the_run(tmp_path, settings):
    with pytest.raises(RunError, match=r"left out 1 tensor|which runs engine 0, has ended"):
        run_job(tmp_path / "run", settings, ranks=2, before=lose_a_tensor_on_the_way)
    assert "left out 1 tensor(s) of the model: model.layers.1.mlp.up" in (tmp_path / "run/logs/failure.txt").read_text()


def signal_the_rollout_rank():
    from rlmega.inference.embedded import EmbeddedEngine

    name = EmbeddedEngine.set_version
    patch(
        EmbeddedEngine, "set_version", lambda self, v: (name(self, v), v == 2 and os.kill(os.getpid(), signal.SIGUSR1))
    )


def test_a_signal_to_a_rollout_rank_saves_and_a_loop_of_the_users_resumes(tmp_path, settings):
    (tmp_path / "loop.py").write_text(LOOP)
    arguments = overrides(tmp_path / "run", settings)[1:]
    stopped = script(tmp_path / "loop.py", *arguments, ranks=3, before=signal_the_rollout_rank)
    assert (stopped.code, stopped.err) == (128 + signal.SIGUSR1, "") and checkpoints(tmp_path / "run") == ["2"]
    resumed = script(tmp_path / "loop.py", *arguments, "rollout.gpus=2", ranks=3)
    assert (resumed.code, resumed.err) == (0, "")
    assert [row["own/replicas"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == [2, 2, 1, 1, 1]
    assert len(set(prompts_of(dumped(tmp_path / "run")))) == 10


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--nproc=2 rollout.gpus=2", "none is left to train"),
        ("--nproc=4 rollout.gpus=1 parallel.tp=2", "Of 4 ranks, 3 train beside rollout.gpus=1"),
        ("--nproc=4 rollout.gpus=3 rollout.tp=2", "must be a multiple of rollout.tp"),
    ],
)
def test_a_split_that_cannot_work_is_refused(words, error):
    outcome = command("ppo", "--config=quickstart", *words.split())
    assert outcome.code == 2 and error in outcome.err


def kill_a_server_once(folder):
    """Engine 0's, with responses in flight. Each engine notes the versions under which it has finished a response."""
    from rlmega.inference.sglang import SGLangEngine
    from rlmega.megatron.model import Model

    generate = SGLangEngine.generate
    update = Model.update

    async def generate_and_kill(self, *arguments):
        if self.number == 0 and not (folder / "killed").exists():
            (folder / "killed").touch()
            family = psutil.Process(self._server._process.pid).children(recursive=True)
            asyncio.get_running_loop().call_later(0.01, lambda: [process.kill() for process in family])
            self._server._process.kill()
        reply = await generate(self, *arguments)
        with (folder / f"engine_{self.number}").open("a") as notes:
            print(*reply.versions[-1:], file=notes)
        return reply

    def update_once_it_could_be_back(self, *arguments):
        """A real step outlasts a restart."""
        log = folder / "run/logs/sglang_0.log"
        while self.updates == 1 and log.read_text().count("Uvicorn running") < 2:
            time.sleep(0.2)
        return update(self, *arguments)

    patch(SGLangEngine, "generate", generate_and_kill)
    patch(Model, "update", update_once_it_could_be_back)


@pytest.mark.parametrize(("ranks", "gpus"), [(3, 2), (2, 0)], ids=["separate", "shared"])
def test_sglang_follows_updates_and_the_groups_of_a_dead_server_go_to_the_other(tmp_path, qwen2, ranks, gpus):
    settings = long_tailed(tmp_path, qwen2) | {"rollout.backend": "sglang", "rollout.sglang.python": FORKING_PYTHON}
    settings |= {"rollout.gpus": gpus, "rollout.max_staleness": 1, "trainer.steps": 6, "actor.lr": 1e-3}
    settings |= {"rollout.sglang.args.log_level": "info"}
    metrics = run_job(tmp_path / "run", settings, ranks, functools.partial(kill_a_server_once, tmp_path))
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics, in_place=True)
    assert len(set(prompts_of(steps))) == 12 and sum(row.get("rollout/restarts", 0) for row in metrics) == 1
    dead, other = ([*map(json.loads, (tmp_path / f"engine_{n}").read_text().split())] for n in range(2))
    assert other.count(0) >= 6 and min(dead) > 0 and max(dead) >= 3  # all of step 1, and it came back
