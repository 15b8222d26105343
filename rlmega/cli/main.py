"""The `rlmega` command. Each subcommand imports what it needs only when it runs, so that --help is instant."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import rlmega
from rlmega import cli
from rlmega.errors import InputError, RlmegaError
from rlmega.launch import Placement


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(prog="rlmega", description=rlmega.__doc__)
    parser.add_argument("--version", action="version", version=rlmega.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(cli.__path__):  # every other module here is a command
        if module.name != "main":
            importlib.import_module(f"rlmega.cli.{module.name}").register(commands)
    options, rest = parser.parse_known_args(arguments)
    # argparse takes one unbroken run of positionals; this lets overrides stand on both sides of a flag.
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.overrides += rest

    try:
        code = options.run(options)
    except RlmegaError as error:
        _report(error)
        code = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    sys.exit(code)


def _report(error: RlmegaError) -> None:
    """Bad input fails on every rank alike. The others give a node's first rank time to speak, and the launcher then
    ends them; a rank that is still here after that had an error of its own."""
    placement = Placement.from_environment()
    if placement.local_rank:
        time.sleep(10)
    print(f"rlmega: {f'rank {placement.rank}: ' if placement.rank else ''}{error}", file=sys.stderr, flush=True)
