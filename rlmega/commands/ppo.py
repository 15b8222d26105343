"""`rlmega ppo`, and what `rlmega sft` and `rlmega eval` share with it."""

import argparse
import pkgutil
from typing import TYPE_CHECKING, Any

from rlmega.distributed.launch import MAX_NODE_RANKS, Placement, Program, launch_ranks
from rlmega.errors import InputError

if TYPE_CHECKING:
    from rlmega.config import Config


def register(commands: Any) -> None:
    add_trainer(commands, "ppo", "train with PPO or GRPO", "quickstart")


def add_trainer(commands: Any, name: str, about: str, recipe: str) -> None:
    """`name` is a module of rlmega.trainer that has train(config)."""
    parser = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
    add_job_arguments(parser, recipe)
    parser.set_defaults(run=run, trainer=name)


def add_job_arguments(parser: argparse.ArgumentParser, recipe: str) -> None:
    parser.add_argument("--config", required=True, metavar="FILE", help=f"a YAML file, or a recipe such as {recipe}")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks to start on this node, one a GPU")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.steps=10")


def check_nproc(config: "Config", nproc: int) -> None:
    from rlmega.config.engines import check_ranks

    ranks = Placement.from_environment().ranks
    if nproc < 1 or (nproc > 1 and ranks > 1):
        raise InputError("--nproc starts 1 or more ranks by itself. Under torchrun or srun, give that the number.")
    if nproc > MAX_NODE_RANKS:
        raise InputError(f"--nproc is {nproc}, and the limit is {MAX_NODE_RANKS}. Start one rank for each GPU.")
    check_ranks(config, max(nproc, ranks))


def run(options: argparse.Namespace) -> int:
    from rlmega.config.load import load_config

    config = load_config(options.config, options.overrides, options.trainer)
    return start(f"rlmega.trainer.{options.trainer}:train", config, options.nproc)


def start(function: str, config: "Config", nproc: int) -> int:
    """Calls `module:name` with the config, on every rank."""
    from rlmega.config.rl_checks import check_recipe
    from rlmega.data.files import read_rows
    from rlmega.support.versions import check_versions

    # The trainer checks these too, but only after its imports and on every rank.
    check_nproc(config, nproc)
    has_rollouts = config.loop.data == "prompts"
    if has_rollouts:
        check_recipe(config)
    generates = has_rollouts and not config.replays and config.rollout.backend != "embedded"
    check_versions(["sglang"] if generates and not config.rollout.sglang.python else [])
    for name in [] if config.replays else config.data.train_files + config.data.val_files:
        read_rows(name)  # refuses a missing file at once, and reads nothing until it is iterated
    if nproc > 1:
        return launch_ranks(Program(function, config), nproc)
    pkgutil.resolve_name(function)(config)
    return 0
