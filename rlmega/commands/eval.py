"""`rlmega eval`."""

import argparse
from typing import TYPE_CHECKING, Any

from rlmega.commands.ppo import add_job_arguments, start

if TYPE_CHECKING:
    from rlmega.config import Config

PROGRAM = "rlmega.trainer.evaluate:evaluate"
_ABOUT = "Validate model.path, a model or a checkpoint, on data.val_files. The results go to trainer.output_dir."


def register(commands: Any) -> None:
    parser = commands.add_parser("eval", help="validate a model or a checkpoint", description=_ABOUT)
    add_job_arguments(parser, "quickstart")
    parser.add_argument("--trainer", choices=("ppo", "sft"), help="what the config is for (ppo)")
    parser.set_defaults(run=lambda options: start(PROGRAM, load(options), options.nproc))


def load(options: argparse.Namespace) -> "Config":
    from rlmega.config.load import load_config

    return load_config(options.config, options.overrides, options.trainer or "ppo", "add --trainer sft", trains=False)
