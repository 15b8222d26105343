"""Starts, watches and stops one SGLang server process, and makes its blocking control calls."""

import contextlib
import http.client
import json
import multiprocessing.connection
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlmega.config.checks import require
from rlmega.config.rl import SGLangConfig
from rlmega.distributed import network
from rlmega.errors import RolloutError
from rlmega.inference.ports import Ports
from rlmega.support.scratch import SHARED_MEMORY, Scratch
from rlmega.support.versions import check_version

# With torchrun's variables the server would try to join the trainer's job, and hang.
_LAUNCHER_PREFIXES = ("TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD", "GROUP_", "ROLE_")
# Expandable segments would turn its memory saver off.
ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_HINTS = {  # by what its log says
    "out of memory": " It ran out of GPU memory: lower rollout.memory_fraction, or raise rollout.tp.",
    "not enough memory": " The model leaves it no room for a KV cache: raise rollout.memory_fraction or rollout.tp.",
}
_STOPPING_S = 10
# It prints nothing for a checkout on PYTHONPATH, which has no version on record.
_FIND_SGLANG = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("sglang")
print(*[found.version for found in importlib.metadata.distributions(name="sglang")][:1])
"""


class Part(NamedTuple):
    """One node's part of a server that spans several."""

    number: int
    nodes: int
    address: str  # of this node
    store: str  # address:port, at which the server's ranks meet
    first: str  # address:port on the first node, from which data-parallel attention counts its own ports


class Server:
    """Construction returns at once. The server puts no model on the GPU before `let_load` or `is_ready`."""

    def __init__(
        self,
        config: SGLangConfig,
        flags: Mapping[str, Any],
        env: Mapping[str, str],
        log: Path,
        window: int | None,
        stopping: Callable[[], bool],
        part: Part | None = None,
    ) -> None:
        """`window` is the model's narrowest, if a sample can outgrow it."""
        self.takes_requests = not (part and part.number)
        self._deadline: float | None = None  # for its start
        self._ready = False
        self._timeout_s = config.timeout_s
        self._stopping = stopping
        self.log = log
        self._ports = Ports(network.LOOPBACK)
        self.port = self._ports.http
        key = secrets.token_hex(24)
        self.headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._failure: RolloutError | None = None
        self._context = flags["context_length"]
        self._window = window
        self._scratch = Scratch("sglang", SHARED_MEMORY)
        self._gate = self._scratch.path / "go"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES + ALLOCATOR_SETTINGS)}
        private = {
            **(_across_nodes(part) if part else _on_loopback(self._scratch.path)),
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # generating while asleep kills it
            "RLMEGA_GATE": str(self._gate),
            "RLMEGA_SCRATCH": str(self._scratch.path),
        }
        flags = {"log_level": "warning", **flags, **own_flags(config), "host": "127.0.0.1", "port": self.port}
        if part:
            flags |= {"nnodes": part.nodes, "node_rank": part.number, "dist_init_addr": part.first}
        elif flags.get("enable_dp_attention"):  # or it counts from `port`, into a neighbour's
            flags["dist_init_addr"] = network.with_port(network.LOOPBACK, self._ports.attention)
        with log.open("ab") as output:
            self._quote_from = output.tell()  # what comes before says nothing of a later failure
            self._process = subprocess.Popen(
                [str(interpreter(config)), "-P", str(Path(__file__).with_name("sglang_main.py"))],
                env=inherited | private | dict(env),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert self._process.stdin
        self._process.stdin.write(json.dumps({"key": key, "arguments": _arguments(flags)}).encode() + b"\n")
        self._process.stdin.flush()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def timeout_s(self) -> float:
        """Short once the job has been told to stop, so that a server that hangs does not cost the checkpoint."""
        return min(self._timeout_s, _STOPPING_S) if self._stopping() else self._timeout_s

    def let_load(self) -> None:
        """Once no trainer is on its GPUs."""
        self._gate.touch()

    def is_ready(self) -> bool:
        """Raises RolloutError if it never will be. The first node's part speaks for the others, while they run."""
        if self._deadline is None:
            self.let_load()
            self._deadline = time.monotonic() + self._timeout_s
        if not self.running:
            raise self.failure("did not start")
        if self._ready or not self.takes_requests:
            return True
        with contextlib.suppress(OSError, http.client.HTTPException):
            self._ready = self._request("GET", "health", None, timeout=5)[0] == 200
        if self._ready:
            self._quote_from = self.log.stat().st_size
            self.call("freeze_gc")  # or a collection walks all that it has imported, while the GPU waits
            info = self.call("server_info", "GET")
            check_window(info, self._window)  # by now it has chosen its backend
            self._check_cache(info)
        elif time.monotonic() > self._deadline:
            raise self.failure(f"did not start in {self._timeout_s:g} s (rollout.sglang.timeout_s)")
        return self._ready

    def call(self, route: str, method: str = "POST", **body: Any) -> Any:
        try:
            status, text = self._request(method, route, json.dumps(body), self.timeout_s)
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(f"did not answer /{route} ({type(error).__name__})") from None
        if status != 200:
            raise self.failure(f"refused /{route} with HTTP {status}: {text[:300]}")
        return json.loads(text) if text.startswith("{") else None

    def failure(self, what: str) -> RolloutError:
        """An error that quotes the server's own last words. Its first is the cause, for every request that follows."""
        self._failure = self._failure or self._describe(what)
        return self._failure

    def _describe(self, what: str) -> RolloutError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            what += f" and exited with code {self._process.wait(timeout=2)}"
        lines = self.log.read_bytes()[self._quote_from :][-20000:].decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.match(r"(?! )(?!.*Ignore import).*error", line, re.IGNORECASE)]
        quoted = "".join(f"\n  {line[:400]}" for line in (errors or lines)[-3:])
        hint = next((hint for sign, hint in _HINTS.items() if any(sign in line.lower() for line in lines)), "")
        return RolloutError(f"SGLang {what}.{hint} Its log is {self.log}.{quoted}")

    def stop(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process.stdin.close()
            self._scratch.cleanup()
            self._ports.release()

    def _check_cache(self, info: dict[str, Any]) -> None:
        """SGLang shortens, without a word, a response that its KV cache could not hold."""
        needed = self._context + 2 * (info["page_size"] - 1)  # it rounds a prompt up to a page, and keeps one spare
        if info["max_total_num_tokens"] < needed:
            capped = info["max_total_tokens"] is not None and info["max_total_tokens"] < needed
            fix = "rollout.sglang.args.max_total_tokens" if capped else "rollout.memory_fraction or rollout.tp"
            raise RolloutError(
                f"SGLang's KV cache holds {info['max_total_num_tokens']} tokens, and a sample of "
                f"data.max_prompt_tokens + rollout.max_response_tokens needs {needed}. Lower those, or raise {fix}."
            )

    def _request(self, method: str, route: str, body: str | None, timeout: float) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
            connection.request(method, f"/{route}", body, self.headers)
            began = time.monotonic()
            while not multiprocessing.connection.wait([connection.sock], 1):
                if time.monotonic() - began > min(timeout, self.timeout_s):
                    raise TimeoutError
            reply = connection.getresponse()
            return reply.status, reply.read().decode(errors="replace")


def _on_loopback(scratch: Path) -> dict[str, str]:
    return {
        "SGLANG_HOST_IP": network.LOOPBACK,  # or it probes an outside address to learn its own
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Its default rendezvous is a TCP store, which listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
    }


def _across_nodes(part: Part) -> dict[str, str]:
    """It inherits the job's interface for gloo and NCCL, and all its ranks are clients of a store that we serve."""
    return {
        "SGLANG_HOST_IP": part.address,
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"tcp://{part.store}",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def own_flags(config: SGLangConfig) -> dict[str, Any]:
    """The user's."""
    return {name.replace("-", "_"): value for name, value in config.args.items()}


def check_window(flags: Mapping[str, Any], window: int | None) -> None:
    """While it decodes, SGLang's Triton backend reads one key less than the window. A prefill does not show that."""
    backend = flags.get("decode_attention_backend") or flags.get("attention_backend")
    require(
        not (window and backend == "triton"),
        f"SGLang's Triton attention decodes with one key less than sliding_window={window}. "
        "Choose another rollout.sglang.args.attention_backend, such as fa3, or set rollout.backend=embedded.",
    )


def interpreter(config: SGLangConfig) -> str | None:
    """None if the config names no program."""
    return shutil.which(os.path.expanduser(config.python)) if config.python else sys.executable


def check_installed(config: SGLangConfig) -> None:
    """Raises InputError unless the server's interpreter has a version of SGLang that the tests run."""
    program = interpreter(config)
    require(
        program is not None,
        f"rollout.sglang.python: {config.python} is not a program. Give an environment's bin/python.",
    )
    found = subprocess.run([str(program), "-P", "-c", _FIND_SGLANG], capture_output=True, text=True)
    require(
        found.returncode == 0,
        f"SGLang is not installed for {program}. Install the `sglang` extra, point rollout.sglang.python at an "
        "environment that has it, or set rollout.backend=embedded.",
    )
    check_version("sglang", found.stdout.strip(), str(program))


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += [f"--{name.replace('_', '-')}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return arguments
