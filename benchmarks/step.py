"""A whole GRPO step of rlmega and of verl on one GPU, one after the other, with responses of one length.

pip install verl==0.9.1 liger-kernel
python -m benchmarks.workload FOLDER
python -m benchmarks.step FOLDER [key=value ...]
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.trainers import Job, Result, rlmega, verl

WARM_UP = 1
PHASES = ("gen", "old_log_prob", "ref", "update_actor", "update_weights", "step")
# Equal lengths get cuDNN's attention. rlmega stops at the rare end token, which saves it 0.2% of tokens.
TO_THE_LIMIT = "+actor_rollout_ref.rollout.engine_kwargs.sglang.preferred_sampling_params.ignore_eos=True"


def mean(result: Result, metric: str) -> float:
    return fmean(row.get(metric, 0) for row in result.rows[WARM_UP:])


def print_row(name: str, result: Result) -> None:
    seconds = [mean(result, f"timing_s/{phase}") for phase in PHASES]
    cells = [f"{value:.2f}" for value in (*seconds, result.first - result.rows[0]["timing_s/step"])]
    each = ", ".join(f"{row['timing_s/step']:.1f}" for row in result.rows)
    print(f"| {name} | {' | '.join(cells)} | {each} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="for rlmega")
    parser.add_argument("--response-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", action="store_true", help="leave verl out")
    options = parser.parse_intermixed_args()
    job = Job(options.folder.resolve(), options.response_tokens, options.steps)
    print(f"Seconds, as means of steps {WARM_UP + 1} to {options.steps}. The launch ends where step 1 starts.\n")
    print(f"| | {' | '.join(PHASES)} | launch | each step |\n|---{'|---' * (len(PHASES) + 2)}|")
    ours = rlmega(job, *options.overrides)
    print_row("rlmega", ours)
    if not options.alone:
        theirs = verl(job, TO_THE_LIMIT)
        print_row("verl", theirs)
        print(f"\nrlmega's step is {mean(theirs, 'timing_s/step') / mean(ours, 'timing_s/step'):.2f}x as fast.")
    gap = mean(ours, "training/rollout_logprobs_diff_mean")
    print(f"\nrlmega's engine made {mean(ours, 'rollout/tokens_per_s'):,.0f} tokens/s, at a log-prob gap of {gap:.4f}.")


if __name__ == "__main__":
    main()
