"""`rlmega plan`."""

import argparse
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlmega.support.terminal import printable

if TYPE_CHECKING:
    from rlmega.config import Config
    from rlmega.plan.scenario import Cluster

_ABOUT = "Estimate a job's memory and time and rank the layouts that fit, from the model's config alone. Exits with "
_ABOUT += "1 if the job does not fit as configured."
_MOST_GPUS = 2**16


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan", help="estimate memory and time, and find a layout that fits", description=_ABOUT
    )
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("--gpus", type=int, metavar="N", help="in all (this machine's, else the fewest for the layout)")
    parser.add_argument("--gpu-memory", type=float, metavar="GiB", help="of each GPU (this machine's, else 80)")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="(8, or all of them if they are fewer)")
    parser.add_argument("--mean-response", type=int, metavar="TOKENS", help="(a quarter of the longest)")
    parser.add_argument("--longest-response", type=int, metavar="TOKENS", help="(rollout.max_response_tokens)")
    parser.add_argument("--trainer", choices=("ppo", "sft"), default="ppo", help="what the config is for (ppo)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as parallel.tp=2")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.config.load import load_config

    longest = [] if options.longest_response is None else [f"rollout.max_response_tokens={options.longest_response}"]
    config = load_config(options.config, [*options.overrides, *longest], options.trainer, for_sft="add --trainer sft")
    cluster = _cluster(options, config)
    mean = _mean_response(options.mean_response, config)

    from rlmega.plan.scenario import open_scenario
    from rlmega.plan.text import describe

    text, fits = describe(replace(open_scenario(config, options.trainer, cluster), mean_response=mean))
    print(printable(text))
    return 0 if fits else 1


def _mean_response(given: int | None, config: "Config") -> float | None:
    from rlmega.config.checks import require

    if config.loop.data != "prompts" or config.replays:
        require(given is None, "--mean-response is for a job that generates. Remove it.")
        return None
    longest = config.rollout.max_response_tokens
    require(
        given is None or 1 <= given <= longest,
        f"--mean-response is {given}; it must be from 1 to the longest response, {longest}.",
    )
    return given or max(longest / 4, 1)


def _cluster(options: argparse.Namespace, config: "Config") -> "Cluster":
    from rlmega.config.checks import require

    gpus = options.gpus
    memory = options.gpu_memory
    per_node = options.gpus_per_node
    parallel = config.parallel
    for flag, count in (("--gpus", gpus), ("--gpus-per-node", per_node)):
        require(count is None or 1 <= count <= _MOST_GPUS, f"{flag} is {count}; it must be from 1 to {_MOST_GPUS}.")
    require(memory is None or 1 <= memory <= 4096, f"--gpu-memory is {memory or 0:g}; give it in GiB, such as 80.")

    import torch

    from rlmega.plan.launch import gpu_memory
    from rlmega.plan.scenario import GIB, Cluster

    expert_ranks = (parallel.etp or parallel.tp) * parallel.ep
    fewest = math.lcm(parallel.tp * parallel.cp, expert_ranks) * parallel.pp
    fewest = fewest + config.rollout_ranks if config.rollout_ranks else math.lcm(fewest, config.rollout.tp)
    gpus = gpus or torch.cuda.device_count() or fewest
    per_node = min(per_node or 8, gpus)
    require(gpus % per_node == 0, f"{gpus} GPUs do not fill nodes of {per_node}. Give --gpus-per-node.")
    return Cluster(gpus, per_node, memory * GIB if memory else gpu_memory() or 80 * GIB)
