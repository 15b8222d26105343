"""Training against a real SGLang server on the CPU. `make test` installs it in an environment of its own."""

import asyncio
import fnmatch
import functools
import itertools
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from faults import patch
from ranks import configure, run_job
from recipes import FORKING_PYTHON, PYTHON, tiny
from records import RoutedTrainer, assert_first_routes_are_kept, assert_sets_are_the_nucleus, routes_of
from saving import SCORER, checkpoints, command, overrides
from streaming import assert_stream_follows_transformers, long_tailed, spans_versions
from tiny import prompt_rows, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from rlmega.config.sglang_flags import RESERVED, why_reserved
from rlmega.errors import RolloutError, RunError
from rlmega.inference import sglang_server
from rlmega.inference.ports import Ports
from rlmega.models.source import ModelSource
from rlmega.support.scratch import SHARED_MEMORY, Scratch

MAIN = Path(sglang_server.__file__).with_name("sglang_main.py")
OFFLINE = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_USE_CPU_ENGINE": "1"}


@pytest.fixture
def settings(tmp_path, qwen2):
    assert PYTHON.exists(), "run `make test`, or name SGLang's interpreter in RLMEGA_TEST_SGLANG_PYTHON"
    (tmp_path / "reward.py").write_text(SCORER)
    return {
        "model.path": qwen2,
        "data.train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(2)),
        "data.prompts_per_step": 2,
        "data.max_prompt_tokens": 48,
        "rollout.sglang.python": FORKING_PYTHON,
        "rollout.samples_per_prompt": 8,
        "rollout.max_response_tokens": 8,
        "rollout.dump": True,
        "reward.function": f"{tmp_path}/reward.py:score",
        "reward.workers": 1,
        "actor.lr": 1e-2,
        "trainer.steps": 3,
    }


def servers_of(folder):
    """The processes that write to a run's SGLang logs."""
    found = []
    for process in psutil.process_iter(["open_files"]):
        if any(file.path.startswith(str(folder / "logs/sglang_")) for file in process.info["open_files"] or []):
            found.append(process)
    return found


def watch_the_server():
    """Runs the staged handoff that a GPU gets, and looks at the server from outside whenever it has woken."""
    import http.client

    from rlmega.inference.sglang import SGLangEngine
    from rlmega.trainer import job

    patch(job, "moves_memory", lambda device: True)
    wake = SGLangEngine.wake_cache

    def wake_and_look(self):
        wake(self)
        leader = psutil.Process(self._server._process.pid)
        sockets = [socket for process in [leader, *leader.children(True)] for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        key = self._server.headers["Authorization"].split()[1]
        assert key not in " ".join(leader.cmdline()) and key not in self._server.log.read_text()
        for method, route in [("POST", "flush_cache"), ("GET", "health_generate"), ("GET", "health"), ("OPTIONS", "")]:
            stranger = http.client.HTTPConnection("127.0.0.1", self._server.port)
            stranger.request(method, f"/{route}")
            assert stranger.getresponse().status == 401, route

    patch(SGLangEngine, "wake_cache", wake_and_look)


def test_two_engines_follow_the_trainer_through_large_steps(tmp_path, settings, qwen2):
    model = shutil.copytree(qwen2, tmp_path / "model")
    wishes = {"eos_token_id": [1, *range(900, 1000)], "do_sample": True, "top_k": 2, "repetition_penalty": 1.5}
    (model / "generation_config.json").write_text(json.dumps(wishes))
    settings |= {
        "model.path": model,
        "rollout.sglang.python": PYTHON,  # which starts its processes as it does for users
        "rollout.temperature": 0.7,
        "rollout.bucket_mib": 1,
        "rollout.sglang.args.log_level": "info",  # at which it prints all its flags
        "algorithm.kl_loss_coef": 0.001,
        "data.val_files": write_jsonl(tmp_path / "val.jsonl", prompt_rows(3)),
        "data.train_files": write_jsonl(tmp_path / "same.jsonl", prompt_rows(1) * 2),
    }
    before, *steps = run_job(tmp_path / "run", settings, ranks=2, before=watch_the_server)

    # The prompt is the same in every step, so stale weights and a stale prefix cache would both show.
    assert [step["training/rollout_logprobs_diff_max"] < 1e-4 for step in steps] == [True] * 3
    assert steps[-1]["actor/kl_loss"] > 0.05
    assert before["val-aux/sums/scored"] == steps[-1]["val-aux/sums/scored"] == 3

    rows = list(itertools.chain(*map(read_jsonl, (tmp_path / "run/rollouts").glob("step_*.jsonl"))))
    assert len({tuple(row["response_ids"]) for row in rows}) > 0.9 * len(rows) == 0.9 * 48
    assert {row["truncated"] for row in rows} == {True, False}
    for row in rows:
        stops = [token in wishes["eos_token_id"] for token in row["response_ids"]]
        assert stops == [False] * 8 if row["truncated"] else stops.index(True) == len(stops) - 1
    assert not servers_of(tmp_path / "run")


def send_one_tensor_wrong():
    from rlmega.megatron.model import Model

    export = Model.hf_weights
    patch(Model, "hf_weights", lambda self: ((n, t * 0 if "2.mlp.down" in n else t) for n, t in export(self)))


def test_a_first_sync_that_went_wrong_stops_the_run(tmp_path, settings):
    with pytest.raises(RunError, match="engine 0 disagrees with the trainer"):
        run_job(tmp_path / "run", settings, before=send_one_tensor_wrong)
    assert not servers_of(tmp_path / "run")


def test_a_server_that_cannot_start_is_quoted(tmp_path, settings):
    with pytest.raises(RunError, match=r"(?s)SGLang did not start and exited.*--no-such-flag"):
        run_job(tmp_path / "run", settings | {"rollout.sglang.args.no_such_flag": 1})


def note_the_servers_files_and_die(notes):
    from rlmega.inference.sglang import SGLangEngine

    def note_and_die(self):
        leader = psutil.Process(self._server._process.pid)
        family = [leader, *leader.children(recursive=True)]
        mapped = {region.path for process in family for region in process.memory_maps()}
        sockets = {socket.laddr for process in family for socket in process.net_connections("unix")}
        files = {path for path in mapped if path.startswith("/dev/shm/") and "/torch_" not in path} | sockets
        notes.write_text(json.dumps(list(filter(os.path.exists, files))))
        os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["RANK"] == "0":
        patch(SGLangEngine, "wake_cache", note_and_die)


def test_a_killed_runs_files_go_at_the_next_start_and_a_small_cache_is_refused(tmp_path, settings):
    notes = tmp_path / "files.json"
    arguments = overrides(tmp_path / "run", settings)
    command(
        *arguments,
        "rollout.tp=2",
        f"rollout.sglang.python={PYTHON}",
        ranks=2,
        before=functools.partial(note_the_servers_files_and_die, notes),
    )
    files = json.loads(notes.read_text())
    assert len(files) > 3

    outcome = command(*arguments, "rollout.max_response_tokens=400", "rollout.sglang.args.max_total_tokens=256")
    assert outcome.code == 1 and "KV cache holds 256 tokens" in outcome.err and "max_total_tokens" in outcome.err
    assert list(filter(os.path.exists, files)) == []


def test_a_killed_servers_semaphores_go_with_its_folder():
    """SGLang makes them only on a GPU, so this process makes one in its place."""
    script = f"""
import multiprocessing, os, runpy, signal, sys
runpy.run_path({str(MAIN)!r})["keep_files_in"](sys.argv[1])
lock = multiprocessing.get_context("spawn").Lock()
print(lock._semlock.name, flush=True)
os.killpg(0, signal.SIGKILL)
"""
    scratch = Scratch("sglang", SHARED_MEMORY)
    words = [PYTHON, "-P", "-c", script, scratch.path]
    killed = subprocess.run(words, capture_output=True, text=True, env=os.environ | OFFLINE, start_new_session=True)
    semaphore = SHARED_MEMORY / f"sem.{killed.stdout.split()[-1][1:]}"
    assert semaphore.exists()
    scratch.cleanup()
    assert not semaphore.exists()


def test_latent_norms_have_the_epsilon_of_transformers(tmp_path):
    """SGLang builds such a model on a CPU, and cannot run it there."""
    model = tiny(tmp_path, "glm4_moe_lite", rms_norm_eps=1e-5)
    script = f"""
import json, os, runpy, sys
runpy.run_path({str(MAIN)!r})["match_latent_norms"]()
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

def load_and_tell(self, load=ModelRunner.load_model):
    load(self)
    norms = [(name, each) for name, each in self.model.named_modules() if hasattr(each, "variance_epsilon")]
    print(json.dumps({{name: each.variance_epsilon for name, each in norms}}), flush=True)
    os._exit(0)

ModelRunner.load_model = load_and_tell
flags = ServerArgs(
    sys.argv[1], device="cpu", load_format="dummy", attention_backend="torch_native", skip_tokenizer_init=True,
    json_model_override_args=sys.argv[2],
)
ModelRunner(ModelConfig.from_server_args(flags), 0.5, 0, 0, 1, 0, 1, 0, 1, 0, flags)
"""
    meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/meeting"}
    words = [PYTHON, "-P", "-c", script, model, json.dumps(ModelSource(str(model)).family.sglang_config())]
    built = subprocess.run(words, capture_output=True, text=True, env=os.environ | OFFLINE | meeting)
    assert built.returncode == 0, built.stderr
    modules = AutoModelForCausalLM.from_pretrained(model).named_modules()
    expected = {name: each.variance_epsilon for name, each in modules if hasattr(each, "variance_epsilon")}
    assert json.loads(built.stdout.splitlines()[-1]) == expected and set(expected.values()) == {1e-5, 1e-6}


def test_every_reserved_flag_is_one_of_sglangs_and_takes_no_other_with_it():
    script = """
import argparse
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
print(*{" ".join(sorted(action.option_strings)) for action in parser._actions}, sep="\\n")
"""
    lines = subprocess.check_output([PYTHON, "-P", "-c", script], text=True, env=os.environ | OFFLINE).splitlines()
    aliases = [
        [word[2:].replace("-", "_") for word in line.split() if word[:2] == "--"]
        for line in lines
        if line.startswith("--")
    ]
    flags = list(itertools.chain(*aliases))
    named = [fnmatch.filter(flags, pattern) for patterns in RESERVED.values() for pattern in patterns.split()]
    assert all(named)
    assert set(filter(why_reserved, flags)) == set(itertools.chain(*named))
    assert all(len(set(map(why_reserved, names))) == 1 for names in aliases)


def break_the_server(plan):
    """`plan` maps the number of a response, counted over the run, to the signal that the scheduler gets after it."""
    from rlmega.inference.sglang import SGLangEngine

    generate = SGLangEngine.generate
    count = itertools.count(1)
    one_at_a_time = {}

    async def generate_and_break(self, *arguments):
        async with one_at_a_time.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            reply = await generate(self, *arguments)
            number = next(count)
            if number in plan:
                await asyncio.sleep(0.5)  # for the earlier ones to be scored
                patch(self._server, "_timeout_s", 3)
                family = psutil.Process(self._server._process.pid).children(recursive=True)
                next(child for child in family if "scheduler" in " ".join(child.cmdline())).send_signal(plan[number])
            return reply

    patch(SGLangEngine, "generate", generate_and_break)


def test_a_killed_server_is_restarted_and_when_the_tries_run_out_the_run_saves(tmp_path, settings):
    settings |= {"rollout.sglang.restarts": 1, "trainer.save_every": 0, "rollout.samples_per_prompt": 4}
    # Killed in step 2; frozen in step 3, and again after that step's one restart.
    plan = {12: signal.SIGKILL, 19: signal.SIGSTOP, 22: signal.SIGSTOP}
    with pytest.raises(RolloutError, match=r"(?s)After 1 restart.*SGLang stopped answering.*Step 2 is saved"):
        run_job(tmp_path / "run", settings, before=functools.partial(break_the_server, plan), timeout=600)
    first, second = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert "rollout/restarts" not in first and second["rollout/restarts"] == 1
    assert second["training/rollout_logprobs_diff_max"] < 1e-4  # so the new server got the weights of step 1
    assert len(read_jsonl(tmp_path / "run/rollouts/step_2.jsonl")) == 8
    assert not servers_of(tmp_path / "run")


def freeze_the_server_and_stop():
    """As the engine is sent the weights of step 1."""
    from rlmega.inference.sglang import SGLangEngine

    set_version = SGLangEngine.set_version

    def freeze_and_set(self, version):
        if version == 1:
            self._server._process.send_signal(signal.SIGSTOP)
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        set_version(self, version)

    patch(sglang_server, "_STOPPING_S", 1)
    patch(SGLangEngine, "set_version", freeze_and_set)


def test_a_server_that_hangs_does_not_keep_a_stopped_run_from_saving(tmp_path, settings):
    stopped = command(*overrides(tmp_path / "run", settings), before=freeze_the_server_and_stop, timeout=200)
    assert stopped.code == 128 + signal.SIGTERM and checkpoints(tmp_path / "run") == ["1"], stopped
    assert not servers_of(tmp_path / "run")


def run_large_steps(folder, settings, ranks):
    """Returns the first step's rows."""
    first, second = run_job(
        folder, settings | {"algorithm.kl_loss_coef": 0.001, "trainer.steps": 2}, ranks, timeout=600
    )
    assert max(step["training/rollout_logprobs_diff_max"] for step in (first, second)) < 1e-4
    assert second["actor/kl_loss"] > 0.01
    return read_jsonl(folder / "rollouts/step_1.jsonl")


def test_an_engine_with_another_layout_computes_adapters_and_records_sets(tmp_path, settings):
    """It has more ranks than the model has KV heads. In one layer k_proj has no adapter, between two that do."""
    settings |= {"model.path": tiny(tmp_path, "qwen3"), "parallel": {"tp": 2, "pp": 2}, "rollout.tp": 4}
    settings |= {"actor.lora.rank": 4, "actor.lora.exclude": ["layers.1.*k_proj"]}
    settings |= {"rollout.top_p": 0.8, "rollout.top_k": 20, "rollout.temperature": 0.15}
    model = AutoModelForCausalLM.from_pretrained(settings["model.path"])
    for row in run_large_steps(tmp_path / "run", settings, ranks=4):
        assert_sets_are_the_nucleus(model, row, 0.8, 20, temperature=0.15)


def test_an_engine_with_another_layout_records_routes(tmp_path, settings):
    settings |= {"model.path": tiny(tmp_path, "qwen3_moe"), "parallel.ep": 2, "rollout.tp": 2}
    model = AutoModelForCausalLM.from_pretrained(settings["model.path"])
    for row in run_large_steps(tmp_path / "run", settings | {"actor.replay_routing": True}, ranks=2):
        assert row["routes"] == routes_of(model, row).tolist()


def test_an_engine_with_expert_parallelism_and_data_parallel_attention_follows(tmp_path, settings):
    settings |= {"model.path": tiny(tmp_path, "qwen3_moe"), "rollout.tp": 2, "actor.replay_routing": True}
    settings |= {"rollout.sglang.restarts": 0}
    settings |= {"rollout.sglang.args": {"ep_size": 2, "dp_size": 2, "enable_dp_attention": True}}
    model = AutoModelForCausalLM.from_pretrained(settings["model.path"])
    for row in run_large_steps(tmp_path / "run", settings, ranks=2):
        assert row["routes"] == routes_of(model, row).tolist()


def test_the_server_sizes_its_cache_only_once_the_trainer_has_made_room(tmp_path, monkeypatch):
    """The patch of sglang_main.py, on a card whose memory is free only once the gate is there."""
    gate = tmp_path / "go"
    monkeypatch.setenv("RLMEGA_GATE", str(gate))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80 if gate.exists() else 10, 80))
    with mock.patch.dict(sys.modules):  # that file hides Megatron
        script = runpy.run_path(str(MAIN))
    script["measure_memory_after_the_trainer"]()
    with ThreadPoolExecutor() as threads:
        measured = threads.submit(torch.cuda.mem_get_info)
        assert not wait([measured], timeout=0.2).done
        gate.touch()
        assert measured.result(60) == (80, 80)


def test_servers_that_are_still_loading_never_share_a_port(monkeypatch):
    """As two jobs on one machine may, all draw the same numbers."""

    def choose():
        draws = itertools.count()
        monkeypatch.setattr("secrets.choice", lambda firsts: firsts[next(draws)])
        return Ports("127.0.0.1")

    first, second = choose(), choose()
    assert first.http != second.http
    first.release()
    with socket.create_server(("127.0.0.1", first.attention)):
        third = choose()
    assert third.http not in (first.http, second.http)
    again = choose()
    assert again.http == first.http
    for ports in (second, third, again):
        ports.release()


def stream(folder, model):
    settings = long_tailed(folder, model, prompts=2) | {  # so each prompt comes again under newer weights
        "rollout.backend": "sglang",
        "rollout.sglang.python": FORKING_PYTHON,
        "data.val_files": write_jsonl(folder / "val.jsonl", prompt_rows(2)),
        "trainer.validate_every": 3,
        "trainer.steps": 6,
        "rollout.max_response_tokens": 60,  # SGLang sends tokens on after every 50
    }
    (settings["model.path"] / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(900, 940)]}))
    return settings


def forbid_sleep_after_the_start():
    from rlmega.inference.sglang import SGLangEngine

    sleep = SGLangEngine.sleep

    def sleep_once(self):
        patch(SGLangEngine, "sleep", None)
        sleep(self)

    patch(SGLangEngine, "sleep", sleep_once)


def test_a_stream_goes_on_in_place_under_new_weights(tmp_path, qwen2):
    """Validation draws from the whole vocabulary, in the same batches as requests that have sets."""
    settings = stream(tmp_path, qwen2) | {"rollout.top_p": 0.6, "rollout.val.temperature": 1.0}
    metrics = run_job(tmp_path / "run", settings, before=forbid_sleep_after_the_start)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics, in_place=True)
    assert any(spans_versions(row) for rows in steps for row in rows)
    assert not servers_of(tmp_path / "run")


def test_a_stream_that_is_aborted_and_retracted_keeps_its_first_routes(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")  # as if its cache were full
    monkeypatch.setenv("SGLANG_TEST_RETRACT_INTERVAL", "23")
    settings = stream(tmp_path, tiny(tmp_path, "mixtral"))
    settings |= {"rollout.offload": "always", "actor.replay_routing": True}
    metrics = run_job(tmp_path / "run", settings)
    trainer = RoutedTrainer(configure(tmp_path / "plain", settings), 6)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics, trainer=lambda *_: trainer)
    assert sum(assert_first_routes_are_kept(row, trainer.versions) for rows in steps for row in rows) > 0
    assert "retract" in (tmp_path / "run/logs/sglang_0.log").read_text().lower()
    assert not servers_of(tmp_path / "run")
