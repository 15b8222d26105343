"""The engine's speed and its log-prob gap in bf16 and in FP8, one after the other, in GRPO with LoRA.

python -m benchmarks.workload FOLDER --shape 7b --prompt-tokens 512
python -m benchmarks.fp8 FOLDER [--sides bf16 fp8]

At this shape, random weights give FP8 a larger gap than rlmega accepts, so FP8 runs without that limit.
"""

import argparse
from pathlib import Path

from benchmarks.step import WARM_UP, mean
from benchmarks.trainers import Job, rlmega

SETTINGS = ("actor.lora.rank=32", "algorithm.kl_loss_coef=0")
METRICS = (
    "rollout/tokens_per_s",
    "timing_s/gen",
    "timing_s/update_weights",
    "timing_s/step",
    "training/rollout_logprobs_diff_mean",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"])
    options = parser.parse_args()
    job = Job(options.folder.resolve(), response_tokens=512, steps=3, memory_fraction=0.45, token_budget=4096)
    print(f"Means of steps {WARM_UP + 1} to {job.steps}.\n\n| | {' | '.join(METRICS)} |\n|---{'|---' * len(METRICS)}|")
    for side in options.sides:
        if side == "fp8":
            result = rlmega(job, *SETTINGS, "rollout.quantization=fp8", program="benchmarks.any_gap")
        else:
            result = rlmega(job, *SETTINGS)
        print(f"| {side} | {' | '.join(f'{mean(result, metric):.5g}' for metric in METRICS)} |", flush=True)


if __name__ == "__main__":
    main()
