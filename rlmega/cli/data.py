"""`rlmega data`."""

import argparse
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("data", help="prepare a data set", description="Prepare a data set.")
    sets = parser.add_subparsers(required=True, metavar="NAME")
    gsm8k = sets.add_parser("gsm8k", help="write GSM8K as train.parquet and test.parquet")
    gsm8k.add_argument("--output-dir", type=Path, default=Path("data/gsm8k"), help="default: %(default)s")
    gsm8k.add_argument("--local-dir", type=Path, help="read train.jsonl and test.jsonl here, not from the hub")
    gsm8k.set_defaults(run=_gsm8k)


def _gsm8k(options: argparse.Namespace) -> int:
    from rlmega.data.gsm8k import prepare

    for path, rows in prepare(options.output_dir.expanduser(), options.local_dir).items():
        print(f"wrote {rows} rows to {path}")
    return 0
