"""`rlmega data`."""

import argparse
import importlib
from pathlib import Path
from typing import Any

from rlmega.support.terminal import printable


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
    for name, title, local in (
        ("gsm8k", "GSM8K", "train.jsonl and test.jsonl"),
        ("geo3k", "Geometry3K", "a copy of hiyouga/geometry3k"),
    ):
        prepare = sets.add_parser(name, help=f"write {title} as train.parquet and test.parquet")
        prepare.add_argument("--output-dir", type=Path, default=Path("data", name), help="default: %(default)s")
        prepare.add_argument("--local-dir", type=Path, help=f"read {local} here, not from the hub")
        prepare.set_defaults(run=_prepare, data_set=name)
    lists = sets.add_parser("selection_sort", help="write lists to sort as train.parquet, sft.parquet and test.parquet")
    lists.add_argument("--output-dir", type=Path, default=Path("data", "selection_sort"), help="default: %(default)s")
    about = "the fewest and the most numbers in a list (%(default)s)"
    lists.add_argument("--lengths", type=int, nargs=2, default=[6, 9], metavar=("FEWEST", "MOST"), help=about)
    lists.set_defaults(run=_prepare_lists)


def _check(options: argparse.Namespace) -> int:
    from rlmega.config.load import load_config

    other = " For an SFT config, add --trainer sft." if options.trainer == "ppo" else ""
    print(f"Checking the data for `rlmega {options.trainer}`.{other}", flush=True)
    config = load_config(options.config, options.overrides, options.trainer)
    from rlmega.commands.data_check import check_data  # after the config, whose errors should not wait for it

    check_data(config, options.trainer, options.answer)
    return 0


def _prepare(options: argparse.Namespace) -> int:
    prepare = importlib.import_module(f"rlmega.data.{options.data_set}").prepare
    _report(prepare(options.output_dir.expanduser(), options.local_dir))
    return 0


def _prepare_lists(options: argparse.Namespace) -> int:
    from rlmega.data.selection_sort import prepare

    _report(prepare(options.output_dir.expanduser(), *options.lengths))
    return 0


def _report(written: dict[Path, int]) -> None:
    for path, rows in written.items():
        print(printable(f"wrote {rows} rows to {path}"))
