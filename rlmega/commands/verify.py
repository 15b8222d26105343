"""`rlmega verify`."""

import argparse
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmega.commands.ppo import add_job_arguments, check_nproc
from rlmega.distributed.launch import Program, launch_ranks

if TYPE_CHECKING:
    from rlmega.config import Config

_ABOUT = "Check a job's model, layout and engine on the ranks that would run it. Exits with 1 if anything disagrees."
_REPORT = "rlmega-verify.json"


def register(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check a job's layout, engine and checkpoints", description=_ABOUT)
    add_job_arguments(parser, "quickstart")
    add_arguments(parser)
    parser.set_defaults(run=run)


def add_arguments(parser: Any) -> None:
    parser.add_argument("--trainer", choices=("ppo", "sft"), help="what the config is for (ppo)")
    parser.add_argument("--layers", type=int, metavar="N", help="to compare with transformers (all, if they fit)")
    parser.add_argument("--json", metavar="FILE", help=f"where to write the report ({_REPORT})")


def has_arguments(options: argparse.Namespace) -> bool:
    return any(value is not None for value in (options.trainer, options.layers, options.json))


def load(options: argparse.Namespace) -> "Config":
    from rlmega.config.load import load_config

    return load_config(options.config, options.overrides, options.trainer or "ppo", for_sft="add --trainer sft")


def program(config: "Config", options: argparse.Namespace) -> Program:
    from rlmega.verify.request import Request

    request = Request(config, Path(options.json or _REPORT).expanduser(), options.layers)
    request.check()
    return Program("rlmega.verify.entry:verify", request)


def run(options: argparse.Namespace) -> int:
    config = load(options)
    check_nproc(config, options.nproc)
    checks = program(config, options)
    if options.nproc > 1:
        return launch_ranks(checks, options.nproc)
    pkgutil.resolve_name(checks.function)(checks.argument)
    return 0
