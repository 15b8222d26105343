"""How evenly `plan_updates` loads the replicas on long-tailed lengths, and how long it takes. It needs no GPU."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Sequence

from rlmega.batch.balance import Flops, plan_updates
from rlmega.batch.sample import Summary

# Qwen2-7B: 28 layers of 233M weights and width 3,584, and 152,064 tokens.
FLOPS = Flops(per_token=2 * 28 * 233_046_016, per_pair=4 * 28 * 3584, per_target=2 * 3584 * 152_064)


def long_tailed(groups: int, size: int, sigma: float, seed: int) -> list[list[Summary]]:
    """Each group has its own typical response length, log-normal around 1,000 tokens. None is over 32,768."""
    rng = random.Random(seed)
    step = []
    for group in range(groups):
        prompt = math.ceil(rng.lognormvariate(math.log(200), 0.5))
        typical = rng.gauss(math.log(1000), sigma)
        lengths = [min(32768, math.ceil(rng.lognormvariate(typical, 0.5))) for _ in range(size)]
        step.append([Summary(group, prompt, length, length, 0.0, False, {}, None) for length in lengths])
    return step


def ratios(step: Sequence[Sequence[Summary]], replicas: int) -> tuple[float, float, float]:
    """The busiest replica over a bound that no split beats and over the mean, and an in-order split over the bound."""
    costs = [FLOPS.of_group(group, share_prompts=True) for group in step]
    mean = sum(costs) / replicas
    bound = max(mean, *costs)
    (update,) = plan_updates([sample for group in step for sample in group], 1, replicas, FLOPS, share_prompts=True)
    busiest = max(sum(costs[group] for group in groups) for groups in update.groups)
    in_order = max(sum(costs[replica::replicas]) for replica in range(replicas))
    return busiest / bound, busiest / mean, in_order / bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    seeds = range(parser.parse_args().seeds)

    print("| Sigma | Replicas | Over the bound, worst | Over the mean, median | Round robin over the bound, median |")
    print("|---|---|---|---|---|")
    for sigma in (0.25, 0.5, 1.0):
        steps = [long_tailed(512, 8, sigma, seed) for seed in seeds]
        for replicas in (8, 16, 32, 64):
            to_bound, to_mean, in_order = zip(*(ratios(step, replicas) for step in steps), strict=True)
            cells = max(to_bound), statistics.median(to_mean), statistics.median(in_order)
            print(f"| {sigma} | {replicas} | {' | '.join(f'{cell - 1:.2%}' for cell in cells)} |")

    print("\n| Groups x samples | Replicas | CPU seconds, worst of 5 |\n|---|---|---|")
    for groups, size, replicas in ((8192, 8, 8), (8192, 8, 64), (8192, 8, 512), (65536, 1, 64), (65536, 1, 512)):
        summaries = [sample for group in long_tailed(groups, size, 1.0, seed=0) for sample in group]
        seconds = []
        for _ in range(5):
            start = time.process_time()
            plan_updates(summaries, 1, replicas, FLOPS, share_prompts=True)
            seconds.append(time.process_time() - start)
        print(f"| {groups:,} x {size} | {replicas} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
