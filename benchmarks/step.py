"""A whole GRPO step of rlmega and of verl on one GPU, one after the other, with the same SGLang settings.

pip install verl==0.9.1 liger-kernel
python -m benchmarks.workload FOLDER
python -m benchmarks.step FOLDER
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

PROMPTS = 32
SAMPLES = 8
WARM_UP = 1
RECIPE = "gsm8k_grpo_qwen25_05b"
HERE = Path(__file__).resolve().parent
ENGINE = {"attention_backend": "triton", "sampling_backend": "pytorch"}
MEMORY_FRACTION = 0.25  # holds every sample's cache, and lets verl keep its engine awake throughout
TOKEN_BUDGET = 12288  # of a micro-batch in the update
PHASES = ("gen", "old_log_prob", "ref", "update_actor", "update_weights", "step")


def overrides(settings: dict[str, Any], prefix: str = "") -> list[str]:
    """A key that starts with + is new to Hydra."""
    words = []
    for key, value in settings.items():
        name = "+" * (key[0] == "+" and not prefix.startswith("+")) + prefix + key.lstrip("+")
        words += overrides(value, f"{name}.") if isinstance(value, dict) else [f"{name}={value}"]
    return words


def prompt_tokens(folder: Path) -> int:
    return int((folder / "prompt_tokens.txt").read_text())


def run(command: list[str], metrics: Path, log: Path, environment: dict[str, str]) -> tuple[list[Any], float]:
    """The rows of `metrics`, and the seconds from the launch until the first was written."""
    metrics.unlink(missing_ok=True)
    start = time.monotonic()
    first = None
    with log.open("w") as output:
        job = subprocess.Popen(
            [sys.executable, "-m", *command], stdout=output, stderr=output, env=os.environ | environment
        )
    while job.poll() is None:
        if first is None and metrics.exists() and metrics.stat().st_size:
            first = time.monotonic() - start
        time.sleep(0.1)
    if job.returncode or first is None:
        sys.exit(f"{command[0]} failed: see {log}")
    return [json.loads(line) for line in metrics.read_text().splitlines()], first


def rlmega_settings(folder: Path, prompts: int, response_tokens: int, steps: int) -> dict[str, Any]:
    return {
        "model.path": folder / "model",
        "data": {"train_files": folder / "prompts.parquet", "val_files": "null", "shuffle": False},
        "data.prompts_per_step": prompts,
        "data.max_prompt_tokens": prompt_tokens(folder),
        "rollout": {"samples_per_prompt": SAMPLES, "max_response_tokens": response_tokens, "sglang.args": ENGINE},
        "rollout.memory_fraction": MEMORY_FRACTION,
        "reward.function": f"{HERE}/coin.py:compute_score",
        "algorithm.updates_per_step": 1,
        "actor": {"layers": "torch", "tokens_per_microbatch": TOKEN_BUDGET},
        "trainer": {"steps": steps, "save_every": "null", "output_dir": folder / "rlmega"},
    }


def rlmega(folder: Path, response_tokens: int, steps: int) -> tuple[list[dict[str, float]], float]:
    shutil.rmtree(folder / "rlmega", ignore_errors=True)
    settings = overrides(rlmega_settings(folder, PROMPTS, response_tokens, steps))
    command = ["rlmega", "ppo", "--config", RECIPE, *settings]
    return run(command, folder / "rlmega/metrics.jsonl", folder / "rlmega.log", {})


def verl(folder: Path, response_tokens: int, steps: int) -> tuple[list[dict[str, float]], float]:
    """Its FSDP2 path, tuned: Liger, its Triton loss kernel, fused AdamW, no recomputation, and an actor and an engine
    that stay on the card. It always keeps its reference on the host."""
    worker = {
        "model": {
            "path": folder / "model",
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
            "use_kl_loss": True,
            "ppo_mini_batch_size": PROMPTS,
            "use_dynamic_bsz": True,
            "ppo_max_token_len_per_gpu": TOKEN_BUDGET,
        },
        "ref": {"log_prob_max_token_len_per_gpu": 49152, "fsdp_config.model_dtype": "bf16"},
        "rollout": {
            "name": "sglang",
            "n": SAMPLES,
            "tensor_model_parallel_size": 1,
            "log_prob_max_token_len_per_gpu": 49152,
            "free_cache_engine": False,
            "gpu_memory_utilization": MEMORY_FRACTION,
            "+engine_kwargs.sglang": ENGINE | {"grammar_backend": "none", "disable_prefill_cuda_graph": True},
            # Equal lengths get cuDNN's attention. rlmega stops at the rare end token, which saves it 0.2% of tokens.
            "+engine_kwargs.sglang.preferred_sampling_params.ignore_eos": True,
        },
    }
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data": dict.fromkeys(["train_files", "val_files"], folder / "prompts.parquet") | {"shuffle": False},
        "data.train_batch_size": PROMPTS,
        "data.max_prompt_length": prompt_tokens(folder),
        "data.max_response_length": response_tokens,
        "reward.custom_reward_function.path": HERE / "coin.py",
        "actor_rollout_ref": worker,
        "trainer": {"total_training_steps": steps, "val_before_train": False, "resume_mode": "disable"},
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": "[console,file]",
        "+ray_kwargs.ray_init": {"address": "local", "include_dashboard": False, "object_store_memory": 4 * 10**9},
    }
    # Ray and SGLang stay on loopback. Without this file in its home, Ray also asks for cloud metadata.
    (home := folder / "home").mkdir(exist_ok=True)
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
        "VERL_FILE_LOGGER_PATH": str(metrics := folder / "verl.jsonl"),
    }
    rows, first = run(["verl.trainer.main_ppo", *overrides(settings)], metrics, folder / "verl.log", environment)
    return [row["data"] for row in rows], first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--response-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", action="store_true", help="leave verl out")
    options = parser.parse_args()
    print(f"Seconds, as means of steps {WARM_UP + 1} to {options.steps}. The launch ends where step 1 starts.\n")
    print(f"| | {' | '.join(PHASES)} | launch | each step |\n|---{'|---' * (len(PHASES) + 2)}|")
    means = []
    for trainer in [rlmega] if options.alone else [rlmega, verl]:
        rows, first = trainer(options.folder.resolve(), options.response_tokens, options.steps)
        seconds = [fmean(row.get(f"timing_s/{phase}", 0) for row in rows[WARM_UP:]) for phase in PHASES]
        cells = [f"{value:.2f}" for value in (*seconds, first - rows[0]["timing_s/step"])]
        each = ", ".join(f"{row['timing_s/step']:.1f}" for row in rows)
        print(f"| {trainer.__name__} | {' | '.join(cells)} | {each} |", flush=True)
        means.append(seconds[-1])
    if not options.alone:
        print(f"\nrlmega's step is {means[1] / means[0]:.2f}x as fast.")


if __name__ == "__main__":
    main()
