"""`rlmega doctor`."""

import argparse
from collections import Counter
from typing import Any

from rlmega.errors import InputError
from rlmega.support.terminal import printable


def register(commands: Any) -> None:
    about = "check this machine, and say what a run would use"
    parser = commands.add_parser("doctor", help=about, description=f"{about.capitalize()}.")
    parser.add_argument("--config", metavar="FILE", help="a config whose dtype, layers and engine to check")
    parser.add_argument("--trainer", choices=("ppo", "sft"), default="ppo", help="what the config is for (ppo)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as rollout.sglang.python=PATH")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rlmega.commands.doctor.examine import examine

    if options.overrides and not options.config:
        raise InputError("Overrides need a config. Add one, such as --config quickstart.")
    counts: Counter[str] = Counter()
    for level, topic, text, fix in examine(options.config, options.overrides, options.trainer):
        counts[level] += 1
        print(printable(f"{level if level == 'ok' else level.upper():8} {topic:16} {text}"), flush=True)
        if fix:
            print(f"{'':25} Fix: {fix}")
    print(f"\n{counts['problem']} problem(s), {counts['warning']} warning(s).")
    return 1 if counts["problem"] else 0
