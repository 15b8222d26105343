"""The launchers: --nproc, torchrun over two nodes, and real Ray, all on loopback."""

import contextlib
import ipaddress
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from ranks import run_job
from saving import checkpoints, generated, overrides
from tiny import divisible, read_jsonl, uneven_steps, write_jsonl, write_steps

from rlmega.commands.main import main
from rlmega.config.engines import check_engines, check_ranks
from rlmega.config.load import load_config

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests/support"
PROGRAMS = TESTS / "programs.py"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # of the tests' own cluster

# Two Ray nodes with 2 and 4 GPUs, which Ray only counts. It lives until its stdin closes.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for gpus in ("4,6", "1,3,8,10"):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    cluster.add_node(num_cpus=0, num_gpus=gpus.count(",") + 1, include_dashboard=False, object_store_memory=2**27)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# torchrun's store listens on every interface, unless its process already serves one on that port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run
port = int(sys.argv.pop(1))
listener = socket.create_server(("127.0.0.1", port)).detach()
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
run.main()
"""


class Command:
    """A command as a user runs it, and every process that it has been seen to start."""

    def __init__(self, folder, *arguments, **variables):
        self.folder = folder
        self.seen = set()
        path = os.pathsep.join([str(ROOT), str(TESTS)])
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | TOKEN | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.root = psutil.Process(self.process.pid)

    def until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out, with {self.alive()} alive"
            with contextlib.suppress(psutil.NoSuchProcess):
                self.seen |= set(self.root.children(recursive=True))
            time.sleep(0.1)

    def until_ranks_run(self, ranks):
        self.until(lambda: len(list(self.folder.glob("*.json"))) == ranks or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.stderr.read()
        self.seen |= set(self.root.children(recursive=True))

    def alive(self):
        found = []
        for process in self.seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def finish(self, timeout=240):
        """Also asserts that nothing is left behind."""
        self.until(lambda: self.process.poll() is not None, timeout)
        self.until(lambda: not self.alive(), 30)
        return self.process.returncode, *self.process.communicate()

    def close(self):
        for process in [self.root, *self.alive()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *words, **env: stack.enter_context(contextlib.closing(Command(tmp_path, *words, **env)))


@pytest.fixture(scope="module")
def cluster():
    # Not under tmp_path: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "RAY_TMPDIR": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with contextlib.closing(Command(home, "-c", CLUSTER, RAY_USAGE_STATS_ENABLED="0", **private)) as command:
            address = command.process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), command.process.stderr.read()
            yield address
            command.process.communicate(timeout=60)


@pytest.fixture(scope="module")
def one_node(tmp_path_factory, llama):
    """A job's settings, and its metrics on two ranks of one node."""
    folder = tmp_path_factory.mktemp("one_node")
    settings = {
        "model.path": str(llama),
        "rollout.replay_dir": str(write_steps(folder / "steps", uneven_steps())),
        "algorithm.kl_loss_coef": 0.1,
        "actor.lr": 1e-3,
        "actor.tokens_per_microbatch": 64,
        "trainer.loggers": [],
        "trainer.save_every": None,
    }
    return settings, run_job(folder / "run", settings, ranks=2)


@pytest.fixture
def job(tmp_path, one_node):
    """That job's arguments, with every path relative to the working folder."""
    paths = {key: os.path.relpath(one_node[0][key], tmp_path) for key in ("model.path", "rollout.replay_dir")}
    (tmp_path / "job.yaml").write_text(json.dumps(one_node[0] | paths))
    return ["--config", "job.yaml", "trainer.output_dir=run"]


def assert_same_metrics(folder, one_node):
    def results(rows):
        timed = ("timing_s/", "memory/", "perf/throughput", "perf/mfu")
        return [{name: value for name, value in row.items() if not name.startswith(timed)} for row in rows]

    assert [row["actor/grad_norm"] > 0 for row in one_node[1]] == [True] * 3
    assert results(read_jsonl(folder / "run/metrics.jsonl")) == results(one_node[1])


def sockets(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # a process that is exiting
            yield from process.net_connections("inet")


def finish_on_loopback(*commands):
    """Watches the sockets of all the commands' processes for as long as the first command runs."""
    listening = set()
    peers = set()

    def ended():
        for found in sockets(process for command in commands for process in [command.root, *command.seen]):
            if found.status == psutil.CONN_LISTEN:
                listening.add(found.laddr.ip)
            elif found.raddr:
                peers.add(found.raddr.ip)
        time.sleep(0.4)
        return commands[0].process.poll() is not None

    commands[0].until(ended)
    outcomes = [command.finish() for command in commands]
    assert [code for code, _, _ in outcomes] == [0] * len(commands), outcomes
    assert listening and peers
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening | peers), listening
    return outcomes[0][1:]


def test_a_local_ray_trains_like_one_node_and_stays_on_loopback(tmp_path, start, job, one_node):
    output, errors = finish_on_loopback(start(ROOT / "launch/on_ray.py", "ppo", "--workers", 2, *job))
    assert_same_metrics(tmp_path, one_node)
    assert output.count("step 3/3") == 1 and errors == ""


def test_a_loop_of_the_users_own_starts_under_every_launcher(tmp_path, start, job, port):
    loop = ROOT / "examples/own_loop.py"
    launchers = {"run": ["-m", "rlmega", "run", loop, "--nproc=2"], "ray": ["-m", "rlmega", "ray", loop, "--workers=2"]}
    launchers["torchrun"] = ["-c", TORCHRUN_ON_LOOPBACK, port, "--nproc-per-node=2", f"--master-port={port}", loop]
    for steps, words in enumerate(launchers.values(), 1):
        code, output, errors = start(*words, *job, f"trainer.steps={steps}", "trainer.save_every=0").finish()
        assert code == 0 and "2 x CPU" in output and output.count(f"step {steps}/{steps}") == 1, errors
        assert ("resuming from" in output) == (steps > 1)


def test_two_torchrun_nodes_train_like_one(tmp_path, start, job, one_node, port):
    shared = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "launch/ppo.py", *job]
    first = start("-c", TORCHRUN_ON_LOOPBACK, port, "--node-rank=0", *shared)
    finish_on_loopback(first, start("-m", "torch.distributed.run", "--node-rank=1", *shared))
    assert_same_metrics(tmp_path, one_node)


def test_two_ray_nodes_train_like_one(tmp_path, start, job, one_node, cluster):
    """Another job holds 4 GPUs, in such a way that one is left on each node."""
    hold = (
        "import ray, sys; ray.init(sys.argv[1], logging_level='error');"
        "ray.get(ray.util.placement_group([{'GPU': 3}, {'GPU': 1}], 'STRICT_SPREAD').ready());"
        "print('held', flush=True); input()"
    )
    holder = start("-c", hold, cluster, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    assert holder.process.stdout.readline() == "held\n"
    command = ["-m", "rlmega", "ray", "ppo", "--address", cluster, *job]

    code, _, errors = start(*command, "--workers=7").finish()
    assert code == 2 and "needs 7 GPUs, and Ray has room for 6" in errors and errors.count("\n") == 1
    code, _, errors = start(*command, "--workers=3", "--wait=1").finish()
    assert code == 1 and "did not free 3 GPUs in 1 s" in errors and errors.count("\n") == 1
    code, _, errors = start(*command, "--workers=2", RAY_AUTH_TOKEN="stale").finish()
    assert code == 2 and "rlmega: Cannot join Ray" in errors, errors

    code, output, errors = start(*command, "--workers=2").finish()
    assert code == 0 and output.count("step 3/3") == 1, errors
    assert_same_metrics(tmp_path, one_node)
    holder.process.communicate("\n")


def test_ranks_go_node_by_node_and_see_their_nodes_gpus(tmp_path, start, cluster):
    code, _, errors = start(PROGRAMS, "ray", "describe", 6, 2, cluster, HF_HOME="/models", PRIVATE="1").finish()
    assert code == 0, errors
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(6)]
    found = [(rank["LOCAL_RANK"], rank["LOCAL_WORLD_SIZE"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks]
    assert found == [(str(i), "4", "1,3,8,10") for i in range(4)] + [(str(i), "2", "4,6") for i in range(2)]
    assert all(rank["HF_HOME"] == "/models" and "PRIVATE" not in rank for rank in ranks)


def test_a_cluster_ends_the_ranks_of_a_killed_launcher(tmp_path, start, cluster):
    command = start(PROGRAMS, "ray", "save_on_signal", 2, 1, cluster)
    command.until_ranks_run(2)
    command.seen |= {psutil.Process(int(json.loads(file.read_text())["pid"])) for file in tmp_path.glob("*.json")}
    command.process.kill()
    command.finish()


def test_a_local_ray_has_its_own_home_and_the_ranks_keep_the_users(tmp_path, start):
    home = tmp_path / "home"
    home.mkdir()
    command = start(PROGRAMS, "ray", "save_on_signal", 2, HOME=str(home))
    command.until_ranks_run(2)
    (raylet,) = [process.environ() for process in command.alive() if process.name() == "raylet"]
    assert Path(raylet["HOME"], "ray_bootstrap_config.yaml").exists() and raylet["RAY_USAGE_STATS_ENABLED"] == "0"
    assert json.loads((tmp_path / "1.json").read_text())["HOME"] == str(home)
    # These two try for 60 s to tell Ray's dead head that it died. The fixture ends them.
    agents = {process for process in command.alive() if process.name().endswith("Agent")}
    command.process.kill()
    command.until(lambda: set(command.alive()) <= agents, 30)
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("launcher", "number"),
    [("nproc", signal.SIGTERM), ("nproc", signal.SIGINT), ("ray", signal.SIGTERM), ("ray", signal.SIGINT)],
)
def test_a_signal_reaches_the_ranks_and_they_are_waited_for(start, launcher, number):
    command = start(PROGRAMS, launcher, "save_on_signal", 2)
    command.until_ranks_run(2)
    os.killpg(command.process.pid, number)  # a terminal signals the whole group
    assert command.finish() == (128 + number, "saved 0\nsaved 1\n", "")


def test_a_second_ctrl_c_leaves_nothing_behind(tmp_path, start):
    command = start(PROGRAMS, "nproc", "save_on_signal", 2, SAVE_S="600")
    command.until_ranks_run(2)
    os.killpg(command.process.pid, signal.SIGINT)
    command.until((tmp_path / "1.saving").exists, 30)
    time.sleep(0.5)
    os.killpg(command.process.pid, signal.SIGINT)
    code, output, errors = command.finish(timeout=60)
    assert (code, errors) == (130, "") and "saved 1" not in output


def test_a_killed_launcher_leaves_no_process_and_its_folder_goes_with_the_next_start(tmp_path, start):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    command = start(PROGRAMS, "nproc", "save_on_signal", 2, TMPDIR=str(temporary))
    command.until_ranks_run(2)
    command.process.kill()
    assert command.finish(timeout=60) == (-9, "", "") and list(temporary.iterdir())
    assert start(PROGRAMS, "nproc", "describe", 2, TMPDIR=str(temporary)).finish()[0] == 0
    assert not list(temporary.iterdir())


# Runs a command in a terminal, as a login shell would, and hangs that up when its own stdin gives a line.
TERMINAL = """
import os, pty, select, signal, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
while 0 not in select.select([0, terminal], [], [])[0]:
    os.read(terminal, 4096)
os.close(terminal)
os.killpg(pid, signal.SIGHUP)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.fixture
def endless(tmp_path, llama):
    """The arguments of an SFT job that only a signal ends."""
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "What is 1?", "response": "1"}] * 2)
    settings = {"model.path": llama, "data.train_files": rows, "data.prompts_per_step": 2, "trainer.steps": 10**6}
    settings |= {"trainer.save_every": 0, "trainer.loggers": [], "trainer.output_dir": "run"}
    (tmp_path / "job.yaml").write_text(json.dumps(settings, default=str))
    return ["sft", "--config", "job.yaml"]


def until_it_trains(command):
    metrics = command.folder / "run/metrics.jsonl"
    command.until(lambda: (metrics.exists() and metrics.read_text()) or command.process.poll() is not None)
    assert command.process.poll() is None, command.process.stderr.read()


def assert_last_step_is_saved(run):
    (saved,) = checkpoints(run)
    assert int(saved) >= read_jsonl(run / "metrics.jsonl")[-1]["step"] and not (run / "logs/failure.txt").exists()


@pytest.mark.parametrize("launcher", ["nproc", "ray"])
def test_a_dropped_terminal_saves(tmp_path, start, llama, launcher):
    settings = generated(tmp_path, llama) | {"trainer.steps": 10**6, "trainer.save_every": 0}  # SFT has no secrets
    endless = overrides(tmp_path / "run", settings)
    arguments = [*endless, "--nproc=2"] if launcher == "nproc" else ["ray", *endless, "--workers=1"]
    with tempfile.TemporaryDirectory() as temporary:  # the paths of Ray's sockets must be short
        secret = "reward.kwargs.api_key=hunter2-hunter2"
        command = start("-c", TERMINAL, "-m", "rlmega", *arguments, secret, TMPDIR=temporary, TERM="xterm")
        until_it_trains(command)
        listening = {found.laddr.ip for found in sockets(command.alive()) if found.status == psutil.CONN_LISTEN}
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        print(file=command.process.stdin, flush=True)
        assert command.finish()[0] == 129
        assert not list(Path(temporary).glob("rlmega-*"))
        assert not [file for file in Path(temporary).rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert_last_step_is_saved(tmp_path / "run")


def test_ctrl_c_under_torchrun_saves_and_the_ranks_open_no_port_to_the_network(tmp_path, start, endless, port):
    torchrun = ["-c", TORCHRUN_ON_LOOPBACK, port, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = start(*torchrun, f"--master-port={port}", "-m", "rlmega", *endless)
    until_it_trains(command)
    assert {found.laddr.ip for found in sockets(command.alive()) if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    os.killpg(command.process.pid, signal.SIGINT)
    assert "Stopped by Ctrl-C" in command.finish()[1]
    assert_last_step_is_saved(tmp_path / "run")


def test_sigterm_while_ray_starts_is_no_crash(start, endless):
    command = start("-m", "rlmega", "ray", *endless, "--workers=1")
    command.until(lambda: any(process.name() == "raylet" for process in command.alive()))
    command.process.terminate()
    assert command.process.wait(120) == 143


def test_a_cluster_is_not_told_the_command_line(tmp_path, start, cluster):
    assert start(PROGRAMS, "ray", "describe", 1, 1, cluster, "api_key=hunter2").finish()[0] == 0
    ask = "import ray, sys; ray.init(sys.argv[1]); print([job['Entrypoint'] for job in ray._private.state.jobs()])"
    code, output, errors = start("-c", ask, cluster, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0").finish()
    assert code == 0 and "hunter2" not in output and "rlmega ray" in output, errors


@pytest.mark.parametrize(
    ("launcher", "program", "error"),
    [
        ("ray", "be_killed", "RunError: rank 1 was killed by signal 9, which often means"),
        ("nproc", "crash", "RunError: rank 1: Traceback"),
        ("nproc", "give_up", "RunError: rank 1: The engine is gone.\n"),
        ("nproc", "refuse", "InputError: The data is bad.\n"),
    ],
)
def test_one_failure_ends_all_ranks_with_one_error(start, launcher, program, error):
    code, _, errors = start(PROGRAMS, launcher, program, 2).finish()
    assert code == 1 and errors.startswith(error)
    assert errors.endswith("ZeroDivisionError: division by zero\n") if program == "crash" else errors.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--workers=2 actor.lrr=1", "Did you mean actor.lr?"),
        ("--workers=0", "at least 1"),
        ("--workers=1000000000", "the limit on one machine is 1024"),
        ("--workers=3 parallel.tp=2", "multiple of 2 ranks"),
        ("--workers=3 rollout.tp=2", "multiple of rollout.tp (2)"),
        ("--workers=2 --address=local", "Give the HOST:PORT"),
        ("--workers=2 --address=127.0.0.1:{port}", "No Ray cluster answers at 127.0.0.1:"),
    ],
)
def test_bad_input_is_refused_before_ray_is_imported(capsys, monkeypatch, arguments, error):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.socket() as closed, pytest.raises(SystemExit, match="2"):
        closed.bind(("127.0.0.1", 0))
        main(["ray", "ppo", "--config=quickstart", *arguments.format(port=closed.getsockname()[1]).split()])
    assert error in capsys.readouterr().err and "ray" not in sys.modules


@pytest.mark.parametrize(
    ("recipe", "nodes", "model"),
    [
        (
            "gsm8k_grpo_qwen3_30b_a3b",
            2,
            divisible(
                "qwen3_moe",
                num_hidden_layers=48,
                num_attention_heads=32,
                num_key_value_heads=4,
                num_experts=128,
                moe_intermediate_size=768,
            ),
        ),
        (
            "gsm8k_grpo_llama3_70b",
            4,
            divisible(
                "llama",
                num_hidden_layers=80,
                hidden_size=8192,
                num_attention_heads=64,
                num_key_value_heads=8,
                intermediate_size=28672,
            ),
        ),
    ],
)
def test_the_recipes_for_several_nodes_divide_their_models(recipe, nodes, model):
    config = load_config(recipe)
    check_ranks(config, 8 * nodes, [model])
    check_engines(config.rollout, 8 * nodes, model)
