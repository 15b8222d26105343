"""The held-out KL to the teacher before and after training, with the exact loss and with the sampled one.

rlmega data gsm8k && python -m benchmarks.distill FOLDER [key=value ...]
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.trainers import ENGINE, overrides
from rlmega.runs.folder import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--losses", nargs="+", default=["reverse_kl", "sampled"], help="values of distill_loss")
    options = parser.parse_intermixed_args()
    lines = ["| `distill_loss` | Before | After |", "|---|---|---|"]
    for kind in options.losses:
        run = options.folder / kind
        shutil.rmtree(run, ignore_errors=True)
        settings = {"algorithm.distill_loss": kind, "trainer": {"output_dir": run, "save_every": "null"}}
        own = overrides(settings | {"rollout.sglang.args": ENGINE})
        command = [sys.executable, "-m", "rlmega", "ppo", "--config", "gsm8k_distill_smollm2_135m"]
        subprocess.run([*command, *own, *options.overrides], check=True)
        first, *steps = read_metrics(run).values()
        before, after = (row["val/distill_loss"] for row in (first, steps[-1]))
        lines.append(f"| `{kind}` | {before:.3f} | {after:.3f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
