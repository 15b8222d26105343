"""Draws a run's reward and response length: python -m benchmarks.plot_run RUN_FOLDER FILE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

CURVES = {"critic/score/mean": "Training reward", "response_length/mean": "Response length, tokens"}


def plot(run: Path, file: Path) -> None:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        axes.plot(*zip(*((row["step"], row[name]) for row in rows if name in row), strict=True))
        axes.set(title=title, xlabel="Step", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    plot(Path(sys.argv[1]), Path(sys.argv[2]))
