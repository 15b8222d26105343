"""The flagship on one GPU: SFT, then GRPO from its checkpoint under rlmega, rlmega's stream and verl.

pip install verl==0.9.1 liger-kernel matplotlib
python -m benchmarks.flagship FOLDER [key=value ...] [--sides 0 2 verl] [--seconds 300]

FOLDER keeps what has finished, so the sides may run in separate calls. It gets flagship.png, and each model's answers.
"""

import argparse
import json
import math
import operator
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import flagship_answers
from benchmarks.plot import learning
from benchmarks.trainers import ENGINE, HERE, Result, overrides, run, run_verl
from rlmega.config.load import load_config
from rlmega.config.schema import Config
from rlmega.errors import RlmegaError
from rlmega.runs.folder import LATEST

RECIPE = "selection_sort_grpo"
SIDES = {"0": "rlmega, synchronous", "2": "rlmega, max_staleness=2", "verl": "verl"}
ACCURACY = "val-aux/selection_sort/correct/mean@1"
CURVES = {"critic/score/mean": "Training reward", ACCURACY: "Held-out accuracy"}
GOAL_POINTS = 30

# Each of verl's keys, and the key of ours whose value it gets. In all else that decides what is learned, the recipe
# keeps the defaults, and the two trainers' agree.
VERL_KEYS = {
    "data.train_batch_size": "data.prompts_per_step",
    "data.max_prompt_length": "data.max_prompt_tokens",
    "data.max_response_length": "rollout.max_response_tokens",
    "data.shuffle": "data.shuffle",
    "actor_rollout_ref.model.path": "model.path",
    "actor_rollout_ref.actor.ppo_mini_batch_size": "data.prompts_per_step",
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": "actor.tokens_per_microbatch",
    "actor_rollout_ref.actor.optim.lr": "actor.lr",
    "actor_rollout_ref.rollout.n": "rollout.samples_per_prompt",
    "actor_rollout_ref.rollout.temperature": "rollout.temperature",
    "actor_rollout_ref.rollout.gpu_memory_utilization": "rollout.memory_fraction",
    "+reward.custom_reward_function.reward_kwargs.limit": "rollout.max_response_tokens",
    "trainer.total_training_steps": "trainer.steps",
    "trainer.test_freq": "trainer.validate_every",
}


def shared_settings(folder: Path) -> list[str]:
    """Without shuffling, every side meets the same prompts in the same order."""
    data = {"train_files": folder / "data/train.parquet", "val_files": folder / "data/test.parquet", "shuffle": False}
    return overrides({"model.path": folder / "start", "data": data, "rollout.sglang.args": ENGINE})


def verl_settings(config: Config) -> list[str]:
    settings = {theirs: operator.attrgetter(ours)(config) for theirs, ours in VERL_KEYS.items()}
    settings |= {
        "data.train_files": config.data.train_files[0],
        "data.val_files": config.data.val_files[0],
        "reward.custom_reward_function.path": HERE / "flagship_reward.py",
        "+reward.custom_reward_function.reward_kwargs.tokenizer": Path(config.model.path, "tokenizer.json"),
        "trainer.test_freq": config.trainer.validate_every or config.trainer.steps,  # at 0, verl skips the last too
        # Its Triton kernel wants a hidden size that 128 divides, and the model's is 960. Liger's for Hopper wants a
        # newer nvidia-cutlass-dsl than SGLang's.
        "actor_rollout_ref.model.fused_kernel_options.impl_backend": "torch",
    }
    return overrides(settings)


def rlmega(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "rlmega", *map(str, arguments)]).returncode:
        sys.exit(f"rlmega {arguments[0]} failed.")


def merge(checkpoint: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    rlmega("merger", "merge", "--local_dir", checkpoint, "--target_dir", target)


def make_start(folder: Path, lengths: list[str] | None, more: list[str]) -> None:
    """Writes the data, and the model that every side starts from."""
    rlmega("data", "selection_sort", "--output-dir", folder / "data", *(["--lengths", *lengths] if lengths else []))
    settings = {"data.train_files": folder / "data/sft.parquet", "trainer.output_dir": folder / "sft"}
    rlmega("sft", "--config", "selection_sort_sft", *overrides(settings), *more)
    merge(folder / "sft", folder / "start")


def warm_up(side: str, folder: Path, settings: list[str]) -> None:
    """One untimed step, so that no side pays for compiling kernels."""
    scratch = folder / "warm_up"
    scratch.mkdir(exist_ok=True)
    train(side, scratch, [*settings, "trainer.steps=1", "trainer.save_every=null"], math.inf)


def train(side: str, folder: Path, settings: list[str], seconds: float) -> Result:
    """To the last step, or for that long."""
    deadline = time.monotonic() + seconds
    config = load_config(RECIPE, settings)
    last = config.trainer.steps
    assert last
    if side == "verl":  # whose first row is a validation
        return run_verl(verl_settings(config), lambda rows: len(rows) > last or time.monotonic() > deadline, folder)
    output = folder / f"run_{side}"
    shutil.rmtree(output, ignore_errors=True)  # a resumed run would have no wall time
    own = overrides({"rollout.max_staleness": side, "trainer.output_dir": output})
    command = ["rlmega", "ppo", "--config", RECIPE, *settings, *own]
    return run(command, lambda _: time.monotonic() > deadline, output / "metrics.jsonl", output.with_suffix(".log"), {})


def measure(side: str, folder: Path, settings: list[str], seconds: float) -> None:
    """Keeps the side's curve and, if it has saved one, rlmega's model."""
    model = folder / f"model_{side}"
    shutil.rmtree(model, ignore_errors=True)
    result = train(side, folder, settings, seconds)
    if not any(ACCURACY in row for row in result.rows):
        sys.exit(f"{SIDES[side]} had not validated after {seconds:.0f} s. Raise --seconds.")
    (folder / f"result_{side}.json").write_text(json.dumps(result))
    if (folder / f"run_{side}" / LATEST).exists():
        merge(folder / f"run_{side}", model)


def describe(result: Result) -> list[str]:
    checks = [(row[ACCURACY], time) for row, time in zip(*result, strict=True) if ACCURACY in row]
    before = checks[0][0]
    after = checks[-1][0]
    reached = [time for accuracy, time in checks if 100 * (accuracy - before) >= GOAL_POINTS]
    return [
        f"{before:.1%}",
        f"{after:.1%}",
        f"{reached[0]:.0f}" if reached else "never",
        f"{result.times[-1]:.0f}",
        f"{sum(row.get('timing_s/step', 0) for row in result.rows):.0f}",
    ]


def report_training(folder: Path) -> None:
    files = {name: folder / f"result_{side}.json" for side, name in SIDES.items()}
    results = {name: Result(*json.loads(file.read_text())) for name, file in files.items() if file.exists()}
    learning(results, CURVES).savefig(folder / "flagship.png", dpi=100)
    columns = ["", "Right before", "Right after", f"Seconds to {GOAL_POINTS} points more", "In all", "In steps"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(describe(result))} |")
    print(flush=True)


def report_answers(folder: Path, config: Config) -> None:
    """Comes after all training, since this process keeps some of the card."""
    models = {"After SFT": folder / "start"} | {name: folder / f"model_{side}" for side, name in SIDES.items()}
    groups = {}
    for name, model in models.items():
        if model.exists():
            answers = flagship_answers.answer(model, Path(config.data.val_files[0]), config.rollout.max_response_tokens)
            flagship_answers.write(answers, folder / f"answers_{model.name}.jsonl")
            groups[name] = answers
    flagship_answers.print_table(groups)


def check_shared(changes: list[str]) -> None:
    """Stops at a change that verl would not get."""
    known = sorted(set(VERL_KEYS.values()))
    for change in changes:
        if change.partition("=")[0] not in known:
            sys.exit(f"verl would run without {change}. Leave verl out of --sides, or keep to {', '.join(known)}.")


def claim(folder: Path, options: argparse.Namespace) -> None:
    """Stops if the folder holds the results of other settings."""
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "settings.json"
    settings = json.dumps({"overrides": options.overrides, "sft": options.sft, "lengths": options.lengths})
    if (folder / "start").exists() and record.exists() and record.read_text() != settings:
        sys.exit(f"{folder} was made with {record.read_text()}. Give the same settings, or a new folder.")
    record.write_text(settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for GRPO, on every side")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="a bound on staleness, or verl")
    parser.add_argument("--sft", nargs="+", default=[], metavar="key=value", help="for SFT, such as model.path=NAME")
    parser.add_argument("--lengths", nargs=2, metavar=("FEWEST", "MOST"), help="numbers in a list")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which a side is stopped")
    options = parser.parse_intermixed_args()
    folder = options.folder.resolve()
    settings = [*shared_settings(folder), *options.overrides]
    try:
        config = load_config(RECIPE, settings)
    except RlmegaError as error:
        sys.exit(str(error))
    if "verl" in options.sides:
        check_shared(options.overrides)
    claim(folder, options)

    if not (folder / "start").exists():
        make_start(folder, options.lengths, options.sft)
    for side in (side for side in options.sides if not (folder / f"result_{side}.json").exists()):
        print(f"Training with {SIDES[side]}. Its log is in {folder}.", flush=True)
        warm_up(side, folder, settings)
        measure(side, folder, settings, options.seconds)
    report_training(folder)
    report_answers(folder, config)


if __name__ == "__main__":
    main()
