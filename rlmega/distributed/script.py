"""Runs a user's script in a rank's process, as Python itself would."""

import runpy
import sys
from pathlib import Path


def run_script(command: list[str]) -> None:
    """`command` is the script's path, and then its arguments."""
    sys.argv = list(command)
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")
