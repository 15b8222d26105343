"""The `rlmega` command. Each subcommand imports what it needs only when it runs, so that --help is instant."""

import argparse
import importlib
import os
import pkgutil
import select
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import rlmega
from rlmega import cli
from rlmega.errors import InputError, RlmegaError
from rlmega.launch import Placement
from rlmega.trainer.watch import Aftershock, RankFailure


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rlmega", description=rlmega.__doc__)
    parser.add_argument("--version", action="version", version=rlmega.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(cli.__path__):  # every other module here is a command
        if module.name != "main":
            importlib.import_module(f"rlmega.cli.{module.name}").register(commands)
    try:
        options, rest = parser.parse_known_args(arguments)
    finally:
        print(end="", flush=True)  # the help, which exits
    # argparse takes one unbroken run of positionals; this lets overrides stand on both sides of a flag.
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.overrides += rest
    return options


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Unwinding removes half-written output, and has a launcher pass the signal on to its ranks.
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        options = _parse(arguments)
        code = options.run(options)
        print(end="", flush=True)  # at exit, a closed pipe could no longer be caught
    except BrokenPipeError:
        (stdout := select.poll()).register(1, 0)  # reports only a reader that has left, as `head` does
        if not stdout.poll(0):
            raise
        os._exit(128 + signal.SIGPIPE)  # Python's own exit would try the write again
    except RlmegaError as error:
        _report(error)
        code = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        sys.stdout.flush()
        os._exit(128 + signal.SIGINT)  # Python's own exit would wait for threads and process groups
    finally:
        signal.signal(signal.SIGTERM, handler)
    sys.exit(code)


def _report(error: RlmegaError) -> None:
    """Bad input fails on every rank alike. The others give a node's first rank time to speak, and the launcher then
    ends them; a rank that is still here after that had an error of its own. Likewise for a rank that failed first."""
    placement, named = Placement.from_environment(), isinstance(error, RankFailure | Aftershock)
    if isinstance(error, Aftershock) or (placement.local_rank and not named):
        time.sleep(10)
    rank = f"rank {placement.rank}: " if placement.rank and not named else ""
    print(f"rlmega: {rank}{error}", file=sys.stderr, flush=True)
