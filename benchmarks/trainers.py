"""One GRPO job on one GPU, as rlmega and as verl run it, with the same SGLang."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SAMPLES = 8
RECIPE = "gsm8k_grpo_qwen25_05b"
HERE = Path(__file__).resolve().parent
ENGINE = {"attention_backend": "triton", "sampling_backend": "pytorch"}

Rows = list[dict[str, float]]  # each step's metrics
Enough = Callable[[Rows], bool]


@dataclass
class Job:
    folder: Path  # of benchmarks.workload
    response_tokens: int
    steps: int
    prompts: int = 32
    memory_fraction: float = 0.25  # holds every sample's cache, and lets verl keep its engine awake throughout
    token_budget: int = 12288  # of a micro-batch in the update
    unreached: int = 0  # further steps that the trainer is told of, so that a stream does not run dry
    may_end: Enough | None = None  # if given, the job goes on past `steps` until this holds

    def is_done(self, rows: Rows) -> bool:
        return len(rows) >= self.steps and (not self.may_end or self.may_end(rows))


class Result(NamedTuple):
    rows: Rows
    times: list[float]  # seconds from the launch until each was written

    @property
    def first(self) -> float:
        return self.times[0]


def overrides(settings: dict[str, Any], prefix: str = "") -> list[str]:
    """A key that starts with + is new to Hydra."""
    words = []
    for key, value in settings.items():
        name = "+" * (key[0] == "+" and not prefix.startswith("+")) + prefix + key.lstrip("+")
        words += overrides(value, f"{name}.") if isinstance(value, dict) else [f"{name}={value}"]
    return words


def prompt_tokens(folder: Path) -> int:
    return int((folder / "prompt_tokens.txt").read_text())


def rlmega_settings(job: Job) -> dict[str, Any]:
    folder = job.folder
    return {
        "model.path": folder / "model",
        "data": {"train_files": folder / "prompts.parquet", "val_files": "null", "shuffle": False},
        "data.prompts_per_step": job.prompts,
        "data.max_prompt_tokens": prompt_tokens(folder),
        "rollout": {"samples_per_prompt": SAMPLES, "max_response_tokens": job.response_tokens, "sglang.args": ENGINE},
        "rollout.memory_fraction": job.memory_fraction,
        "reward.function": f"{HERE}/coin.py:compute_score",
        "algorithm.updates_per_step": 1,
        "actor": {"layers": "torch", "tokens_per_microbatch": job.token_budget},
        "trainer": {"steps": job.steps + job.unreached, "save_every": "null", "output_dir": folder / "rlmega"},
    }


def rlmega(job: Job, *more: str, program: str = "rlmega") -> Result:
    shutil.rmtree(job.folder / "rlmega", ignore_errors=True)
    command = [program, "ppo", "--config", RECIPE, *overrides(rlmega_settings(job)), *more]
    return run(command, job.is_done, job.folder / "rlmega/metrics.jsonl", job.folder / "rlmega.log", {})


def verl(job: Job, *more: str) -> Result:
    folder = job.folder
    worker = {
        "model.path": folder / "model",
        "actor": {
            "use_kl_loss": True,
            "ppo_mini_batch_size": job.prompts,
            "ppo_max_token_len_per_gpu": job.token_budget,
        },
        "rollout": {"n": SAMPLES, "gpu_memory_utilization": job.memory_fraction},
    }
    settings = {
        "data": dict.fromkeys(["train_files", "val_files"], folder / "prompts.parquet") | {"shuffle": False},
        "data.train_batch_size": job.prompts,
        "data.max_prompt_length": prompt_tokens(folder),
        "data.max_response_length": job.response_tokens,
        "reward.custom_reward_function.path": HERE / "coin.py",
        "actor_rollout_ref": worker,
        "trainer": {"total_training_steps": job.steps + job.unreached, "val_before_train": False},
    }
    return run_verl([*overrides(settings), *more], job.is_done, folder)


def verl_tuning() -> list[str]:
    """GRPO on its FSDP2 path, tuned: Liger, its Triton loss kernel, fused AdamW, no recomputation, and an actor and an
    engine that stay on the card. It always keeps its reference on the host."""
    engine = ENGINE | {"grammar_backend": "none", "disable_prefill_cuda_graph": True, "cuda_graph_max_bs_decode": 512}
    worker = {
        "model": {
            "external_lib": "benchmarks.verl_attention",
            "+override_config.attn_implementation": "torch_packed",
            "enable_gradient_checkpointing": False,
            "use_liger": True,
            "use_fused_kernels": True,
            "fused_kernel_options.impl_backend": "triton",
        },
        "actor": {
            "strategy": "fsdp2",
            "fsdp_config.reshard_after_forward": False,
            "optim.override_optimizer_config": "{fused:true}",
            "use_dynamic_bsz": True,
        },
        "ref": {"log_prob_max_token_len_per_gpu": 49152, "fsdp_config.model_dtype": "bf16"},
        "rollout": {
            "name": "sglang",
            "tensor_model_parallel_size": 1,
            "log_prob_max_token_len_per_gpu": 49152,
            "free_cache_engine": False,
            "max_num_seqs": 512,  # as rlmega's. Its default would hold back the batch that it keeps ahead
            "+engine_kwargs.sglang": engine,
        },
    }
    settings = {
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref": worker,
        "trainer": {"resume_mode": "disable", "n_gpus_per_node": 1, "logger": "[console,file]"},
        "+ray_kwargs.ray_init": {"address": "local", "include_dashboard": False, "object_store_memory": 4 * 10**9},
    }
    return overrides(settings)


def run_verl(settings: list[str], enough: Enough, folder: Path) -> Result:
    # Ray and SGLang stay on loopback. Without this file in its home, Ray also asks for cloud metadata.
    home = folder / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for cache in (".cache", ".triton"):
        if (Path.home() / cache).exists() and not (home / cache).exists():
            (home / cache).symlink_to(Path.home() / cache)
    environment = {
        **dict.fromkeys(["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"], "0"),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        "SGLANG_HOST_IP": "127.0.0.1",
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "VERL_FILE_LOGGER_PATH": str(folder / "verl.jsonl"),
    }
    command = ["verl.trainer.main_ppo", *verl_tuning(), *settings]
    return run(command, enough, folder / "verl.jsonl", folder / "verl.log", environment)


def run(command: list[str], enough: Enough, metrics: Path, log: Path, environment: dict[str, str]) -> Result:
    """Runs a module to its own end, or until it has logged enough rows."""
    metrics.unlink(missing_ok=True)
    start = time.monotonic()
    times: list[float] = []
    with log.open("w") as output:
        trainer = psutil.Popen(
            [sys.executable, "-m", *command], stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment
        )
    try:
        while True:
            code = trainer.poll()
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            times += [time.monotonic() - start] * (len(lines) - len(times))
            rows = [_metrics(line) for line in lines]
            if enough(rows) or code == 0:
                return Result(rows, times)
            if code is not None:
                sys.exit(f"{command[0]} failed: see {log}")
            time.sleep(0.1)
    finally:
        _end(trainer)


def _metrics(line: str) -> dict[str, float]:
    row = json.loads(line)
    return {"step": row["step"]} | row.get("data", row)  # verl nests its metrics


def _end(trainer: psutil.Popen) -> None:
    """With all its processes, since verl's asynchronous mode does not exit."""
    if trainer.poll() is not None:
        return
    family = [trainer, *trainer.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=10)
