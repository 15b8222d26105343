"""`rlmega ray`."""

import argparse
import importlib.util
import math
from typing import Any

from rlmega.commands import eval as evaluation
from rlmega.commands import verify
from rlmega.commands.run import script_program
from rlmega.distributed.launch import MAX_NODE_RANKS, Placement, Program

_TRAINERS = ("ppo", "sft")  # modules of rlmega.trainer that have train(config)


def register(commands: Any) -> None:
    parser = commands.add_parser("ray", help="train on a Ray cluster", description="Train on a Ray cluster.")
    parser.add_argument(
        "program", metavar="ppo|sft|eval|verify|SCRIPT", help="a command, or the Python file of a loop of your own"
    )
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("--workers", type=int, required=True, metavar="N", help="ranks in all, one a GPU")
    parser.add_argument("--address", metavar="A", help="HOST:PORT or auto; without it, Ray starts on this machine")
    parser.add_argument("--wait", type=float, default=60, metavar="S", help="seconds to wait on a busy cluster (60)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.steps=10")
    verify.add_arguments(parser.add_argument_group("for verify"))
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.config.checks import require
    from rlmega.config.engines import check_ranks
    from rlmega.config.load import load_config
    from rlmega.distributed.cluster import launch_on_ray

    name = options.program
    if name == "verify":
        config = verify.load(options)
    elif name == "eval":
        require(options.layers is None and options.json is None, "--layers and --json are for `rlmega ray verify`.")
        config = evaluation.load(options)
    else:
        require(not verify.has_arguments(options), "--trainer, --layers and --json are for `rlmega ray verify` alone.")
        config = load_config(options.config, options.overrides, name if name in _TRAINERS else None)
    workers = options.workers
    require(workers >= 1, f"--workers is {workers}; it must be at least 1.")
    require(
        options.address is not None or workers <= MAX_NODE_RANKS,
        f"--workers is {workers}, and the limit on one machine is {MAX_NODE_RANKS}. Give a cluster's --address.",
    )
    require(options.wait > 0, f"--wait is {options.wait:g}; it must be above 0.")
    require(Placement.from_environment().ranks == 1, "`rlmega ray` starts the ranks itself. Run it without torchrun.")
    check_ranks(config, workers)
    team = 1 if config.replays else config.rollout.tp
    if config.rollout_ranks:  # only they need to be a multiple of it
        team = math.gcd(team, workers)
    require(workers % team == 0, f"--workers is {workers}; it must be a multiple of rollout.tp ({team}).")
    require(importlib.util.find_spec("ray") is not None, "Ray is not installed. Install rlmega's `ray` extra.")
    if name == "verify":
        program = verify.program(config, options)
    elif name == "eval":
        program = Program(evaluation.PROGRAM, config)
    elif name in _TRAINERS:
        program = Program(f"rlmega.trainer.{name}:train", config)
    else:
        program = script_program(name, options)
    return launch_on_ray(program, workers, team, options.address, options.wait)
