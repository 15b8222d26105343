"""A whole GRPO step of rlmega and of verl on one GPU, one after the other, with the same SGLang settings.

pip install verl==0.9.1 liger-kernel
python -m benchmarks.workload FOLDER
python -m benchmarks.step FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

PROMPTS, SAMPLES, PROMPT_TOKENS, RESPONSE_TOKENS = 32, 8, 1024, 512
STEPS, WARM_UP = 3, 1
HERE = Path(__file__).resolve().parent
ENGINE = {"attention_backend": "triton", "sampling_backend": "pytorch"}
MEMORY_FRACTION = 0.2  # holds every sample's cache, and lets verl keep its engine awake throughout
PHASES = ("gen", "old_log_prob", "ref", "update_actor", "update_weights", "step")


def overrides(settings: dict[str, Any], prefix: str = "") -> list[str]:
    """A key that starts with + is new to Hydra."""
    words = []
    for key, value in settings.items():
        name = "+" * (key[0] == "+" and not prefix.startswith("+")) + prefix + key.lstrip("+")
        words += overrides(value, f"{name}.") if isinstance(value, dict) else [f"{name}={value}"]
    return words


def run(name: str, command: list[str], folder: Path, environment: dict[str, str]) -> None:
    with (folder / f"{name}.log").open("w") as log:
        if subprocess.run(
            [sys.executable, "-m", *command], stdout=log, stderr=log, env=os.environ | environment
        ).returncode:
            sys.exit(f"{name} failed: see {log.name}")


def rlmega(folder: Path) -> list[dict[str, float]]:
    settings = {
        "model.path": folder / "model",
        "data": {"train_files": folder / "prompts.parquet", "val_files": "null", "shuffle": False},
        "data.prompts_per_step": PROMPTS,
        "data.max_prompt_tokens": PROMPT_TOKENS,
        "rollout": {"samples_per_prompt": SAMPLES, "max_response_tokens": RESPONSE_TOKENS, "sglang.args": ENGINE},
        "rollout.memory_fraction": MEMORY_FRACTION,
        "reward.function": f"{HERE}/coin.py:compute_score",
        "algorithm.updates_per_step": 1,
        "actor": {"layers": "torch", "tokens_per_microbatch": 10240},
        "trainer": {"steps": STEPS, "save_every": "null", "output_dir": folder / "rlmega"},
    }
    run("rlmega", ["rlmega", "ppo", "--config", "gsm8k_grpo_qwen25_05b", *overrides(settings)], folder, {})
    return [json.loads(line) for line in (folder / "rlmega/metrics.jsonl").read_text().splitlines()]


def verl(folder: Path) -> list[dict[str, float]]:
    """Its FSDP2 path, tuned: Liger, its Triton loss kernel, fused AdamW, no recomputation and no offload."""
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
            "ppo_max_token_len_per_gpu": 12288,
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
        "data.max_prompt_length": PROMPT_TOKENS,
        "data.max_response_length": RESPONSE_TOKENS,
        "reward.custom_reward_function.path": HERE / "coin.py",
        "actor_rollout_ref": worker,
        "trainer": {"total_training_steps": STEPS, "val_before_train": False, "resume_mode": "disable"},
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
    run("verl", ["verl.trainer.main_ppo", *overrides(settings)], folder, environment)
    return [json.loads(line)["data"] for line in metrics.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    print(f"Seconds, as means of steps {WARM_UP + 1} to {STEPS}\n")
    print(f"| | {' | '.join(PHASES)} |\n|---{'|---' * len(PHASES)}|")
    seconds = {}
    for trainer in (rlmega, verl):
        rows = trainer(folder)[WARM_UP:]
        seconds[trainer] = [fmean(row.get(f"timing_s/{phase}", 0) for row in rows) for phase in PHASES]
        print(f"| {trainer.__name__} | {' | '.join(f'{value:.2f}' for value in seconds[trainer])} |", flush=True)
    print(f"\nrlmega's step is {seconds[verl][-1] / seconds[rlmega][-1]:.2f}x as fast.")


if __name__ == "__main__":
    main()
