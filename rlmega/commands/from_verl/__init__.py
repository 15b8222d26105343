"""`rlmega from-verl`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "from-verl",
        help="print a verl launch script as a config",
        description="Print a verl launch script as a config. The script is read, and never run.",
    )
    parser.add_argument("--command", type=int, default=1, metavar="N", help="which of several verl commands (1)")
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="a bash script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARG", help="the script's own arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.commands.from_verl.render import problem, render
    from rlmega.commands.from_verl.script import read_script
    from rlmega.commands.from_verl.translate import translate

    script = read_script(options.script.expanduser(), options.arguments, os.environ, options.command)
    result = translate(script)
    text = render(result, options.script.name)
    print(text, end="", flush=True)
    refusal = problem(result, text)
    verdict = f"The config does not load yet. {refusal}" if refusal else "The config loads."
    counts = f"{len(result.unsupported)} unsupported and {len(result.doubts)} to check"
    print(f"rlmega: read {len(script.settings)} settings; {counts}, listed at the top. {verdict}", file=sys.stderr)
    return 1 if refusal else 0
