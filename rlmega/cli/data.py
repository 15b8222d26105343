"""`rlmega data`."""

import argparse
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("data", help="check or prepare data", description="Check or prepare data.")
    sets = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "show a config's data as training will see it, and try its reward function"
    check = sets.add_parser("check", help=about, description=f"{about.capitalize()}.")
    check.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    check.add_argument("--trainer", choices=("ppo", "sft"), default="ppo", help="what the config is for (ppo)")
    check.add_argument("--answer", action="append", default=[], metavar="TEXT", help="a response to score; repeatable")
    check.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.train_files=rows.csv")
    check.set_defaults(run=_check)
    gsm8k = sets.add_parser("gsm8k", help="write GSM8K as train.parquet and test.parquet")
    gsm8k.add_argument("--output-dir", type=Path, default=Path("data/gsm8k"), help="default: %(default)s")
    gsm8k.add_argument("--local-dir", type=Path, help="read train.jsonl and test.jsonl here, not from the hub")
    gsm8k.set_defaults(run=_gsm8k)


def _check(options: argparse.Namespace) -> int:
    from rlmega.config import load_config

    other = " For an SFT config, add --trainer sft." if options.trainer == "ppo" else ""
    print(f"Checking the data for `rlmega {options.trainer}`.{other}", flush=True)
    config = load_config(options.config, options.overrides, options.trainer)
    from rlmega.trainer.data_check import check_data  # after the config, whose errors should not wait for it

    check_data(config, options.trainer, options.answer)
    return 0


def _gsm8k(options: argparse.Namespace) -> int:
    from rlmega.data.gsm8k import prepare

    for path, rows in prepare(options.output_dir.expanduser(), options.local_dir).items():
        print(f"wrote {rows} rows to {path}")
    return 0
