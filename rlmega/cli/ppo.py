"""`rlmega ppo`."""

import argparse
from typing import Any

from rlmega.errors import InputError
from rlmega.launch import Placement, Program, launch_ranks


def register(commands: Any) -> None:
    parser = commands.add_parser("ppo", help="train with PPO or GRPO", description="Train with PPO or GRPO.")
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks to start on this node, one a GPU")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.steps=10")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.config import load_config

    config = load_config(options.config, options.overrides)
    if options.nproc < 1 or (options.nproc > 1 and Placement.from_environment().ranks > 1):
        raise InputError("--nproc starts 1 or more ranks by itself. Under torchrun, use its --nproc-per-node.")
    if options.nproc > 1:
        return launch_ranks(Program("rlmega.trainer.ppo:train", config), options.nproc)

    from rlmega.trainer.ppo import train

    train(config)
    return 0
