"""GRPO on responses with a long tail: rlmega's stream, its synchronous run, and verl's `colocate_async`, on one GPU.

pip install verl==0.9.1 liger-kernel
python -m benchmarks.workload FOLDER --prompt-tokens 256 --tail
python -m benchmarks.tail FOLDER [--sides 8 verl 0 2]
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.trainers import SAMPLES, Job, Rows, rlmega, verl

LIMIT = 6144
VERL_BOUND = 8
ASYNC = (
    "trainer.v1.trainer_mode=colocate_async",
    f"trainer.v1.sampler.max_off_policy_threshold={VERL_BOUND + 1}",  # it counts a fresh sample as 1
)
PHASES = ("gen", "old_log_prob", "ref", "update_actor", "step")
STEADY_WITHIN = 0.1  # of generated to trained tokens


def steady_steps(side: str, folder: Path, timed: int) -> Rows:
    """A stream has warmed up once it has trained all that its first step admitted. verl keeps one batch ahead."""
    warm_up = 2 if side == "verl" else int(side) + 1
    if side != "verl":  # the slow steps, which wait for groups at the bound, must not be missed
        timed = max(timed, warm_up)
    job = Job(folder, LIMIT, warm_up + timed, memory_fraction=0.3, token_budget=8192, unreached=20)
    if side == "verl":
        result = verl(job, *ASYNC)
    else:
        job.may_end = lambda rows: abs(generated_to_trained(rows[warm_up:]) - 1) <= STEADY_WITHIN
        result = rlmega(job, f"rollout.max_staleness={side}")
    (folder / f"tail_{side}.json").write_text(json.dumps(result.rows))
    if len(result.rows) == job.steps + job.unreached:
        sys.exit(f"At a bound of {side}, the stream ran dry before it was steady.")
    return result.rows[warm_up:]


def trained_tokens(rows: Rows) -> float:
    """In a step."""
    return mean(rows, "response_length/mean") * Job.prompts * SAMPLES


def generated_to_trained(rows: Rows) -> float:
    return mean(rows, "perf/generated_tokens") / trained_tokens(rows)


def mean(rows: Rows, metric: str) -> float:
    return fmean(row.get(metric, 0) for row in rows)


def describe(side: str, rows: Rows) -> list[str]:
    ours = side != "verl"
    staleness = "rollout/staleness/mean" if ours else "training/off_policy/trajectory_staleness_worst/mean"
    return [
        f"rlmega, bound {side}" if ours else f"verl, bound {VERL_BOUND}",
        str(len(rows)),
        *(f"{mean(rows, f'timing_s/{phase}'):.2f}" for phase in PHASES),
        f"{mean(rows, staleness):.1f}",
        f"{mean(rows, 'response_length/mean'):,.0f}",
        f"{generated_to_trained(rows):.2f}" if ours else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", nargs="+", default=["8", "verl", "0", "2"], help="a bound on staleness, or verl")
    parser.add_argument("--steps", type=int, default=5, help="that are timed, at least")
    options = parser.parse_args()
    columns = ["", "steps", *PHASES, "staleness", "response", "generated / trained", "tokens/s", "the first's lead"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    rates = []
    for side in options.sides:
        rows = steady_steps(side, options.folder.resolve(), options.steps)
        rates.append(trained_tokens(rows) / mean(rows, "timing_s/step"))
        cells = [*describe(side, rows), f"{rates[-1]:,.0f}", f"{rates[0] / rates[-1]:.2f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
