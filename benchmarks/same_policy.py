"""What sampling sets cost, or what routing replay gains: the same job with and without, one after the other.

python -m benchmarks.workload FOLDER
python -m benchmarks.same_policy FOLDER sets|routes [key=value ...]
"""

import argparse
from pathlib import Path

from benchmarks.step import WARM_UP, mean
from benchmarks.trainers import Job, rlmega

CUTS = ("rollout.top_p=0.8", "rollout.top_k=20")
METRICS = (
    "timing_s/gen",
    "timing_s/update_actor",
    "timing_s/step",
    "perf/computed_tokens",
    "training/rollout_logprobs_diff_mean",
    "training/rollout_logprobs_diff_max",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("what", choices=("sets", "routes"))
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--response-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_intermixed_args()
    job = Job(options.folder.resolve(), options.response_tokens, options.steps)
    if options.what == "sets":
        without = rlmega(job, *CUTS, *options.overrides, program="benchmarks.without_sets")
        recorded = rlmega(job, *CUTS, *options.overrides)
    else:
        without = rlmega(job, *options.overrides)
        recorded = rlmega(job, "actor.replay_routing=true", *options.overrides)
    print(f"Means of steps {WARM_UP + 1} to {options.steps}.\n\n| | Without | With | Ratio |\n|---|---|---|---|")
    for metric in METRICS:
        before = mean(without, metric)
        after = mean(recorded, metric)
        print(f"| `{metric}` | {before:.4g} | {after:.4g} | {after / before:.2f} |")


if __name__ == "__main__":
    main()
