"""`rlmega run`."""

import argparse
from pathlib import Path
from typing import Any

from rlmega.commands.ppo import add_job_arguments, check_nproc
from rlmega.distributed.launch import Program, launch_ranks
from rlmega.distributed.script import run_script
from rlmega.errors import InputError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run", help="train with a loop of your own", description="Train with a loop of your own."
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python file, which gets --config and the overrides")
    add_job_arguments(parser, "quickstart")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.config.load import load_config

    config = load_config(options.config, options.overrides, trainer=None)
    program = script_program(options.script, options)
    check_nproc(config, options.nproc)
    if options.nproc > 1:
        return launch_ranks(program, options.nproc)
    run_script(program.argument)
    return 0


def script_program(script: str, options: argparse.Namespace) -> Program:
    if not (script.endswith(".py") and Path(script).is_file()):
        raise InputError(f"{script} is not a Python file. Give the path of a loop's script.")
    return Program("rlmega.distributed.script:run_script", [script, "--config", options.config, *options.overrides])
