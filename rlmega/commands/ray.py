"""`rlmega ray`."""

import argparse
import importlib.util
from typing import Any

from rlmega.commands.run import script_program
from rlmega.distributed.launch import MAX_NODE_RANKS, Placement, Program

_TRAINERS = ("ppo", "sft")  # modules of rlmega.trainer that have train(config)


def register(commands: Any) -> None:
    parser = commands.add_parser("ray", help="train on a Ray cluster", description="Train on a Ray cluster.")
    parser.add_argument("trainer", metavar="ppo|sft|SCRIPT", help="a trainer, or the Python file of a loop of your own")
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("--workers", type=int, required=True, metavar="N", help="ranks in all, one a GPU")
    parser.add_argument("--address", metavar="A", help="HOST:PORT or auto; without it, Ray starts on this machine")
    parser.add_argument("--wait", type=float, default=60, metavar="S", help="seconds to wait on a busy cluster (60)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.steps=10")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.config import load_config
    from rlmega.config.checks import require
    from rlmega.config.layout import check_layout
    from rlmega.distributed.cluster import launch_on_ray

    built_in = options.trainer in _TRAINERS
    config = load_config(options.config, options.overrides, options.trainer if built_in else None)
    workers = options.workers
    require(workers >= 1, f"--workers is {workers}; it must be at least 1.")
    require(
        options.address is not None or workers <= MAX_NODE_RANKS,
        f"--workers is {workers}, and the limit on one machine is {MAX_NODE_RANKS}. Give a cluster's --address.",
    )
    require(options.wait > 0, f"--wait is {options.wait:g}; it must be above 0.")
    require(Placement.from_environment().ranks == 1, "`rlmega ray` starts the ranks itself. Run it without torchrun.")
    check_layout(config.parallel, workers)
    team = 1 if config.replays else config.rollout.tp
    require(workers % team == 0, f"--workers is {workers}; it must be a multiple of rollout.tp ({team}).")
    require(importlib.util.find_spec("ray") is not None, "Ray is not installed. Install rlmega's `ray` extra.")
    if built_in:
        program = Program(f"rlmega.trainer.{options.trainer}:train", config)
    else:
        program = script_program(options.trainer, options)
    return launch_on_ray(program, workers, team, options.address, options.wait)
