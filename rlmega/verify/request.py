"""What a launcher gives each rank. Nothing here imports torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from rlmega.config import Config
from rlmega.config.checks import require


@dataclass(frozen=True)
class Request:
    config: Config
    report: Path  # the JSON file, which the first rank writes
    layers: int | None = None  # to compare with transformers; None is all of them if they fit

    def check(self) -> None:
        """Raises InputError."""
        require(self.layers is None or self.layers >= 1, f"--layers is {self.layers}; it must be at least 1.")
        report = self.report.resolve()
        require(
            not report.is_relative_to(self.config.run_folder.resolve()),
            f"{self.report} lies in trainer.output_dir, which verify leaves alone. Give --json a file elsewhere.",
        )
        require(
            report.parent.is_dir() and os.access(report.parent, os.W_OK) and (report.is_file() or not report.exists()),
            f"Cannot write the report to {self.report}. Give --json a file in a writable folder.",
        )
        require(
            not report.exists() or not report.stat().st_size or b'"checks":' in report.read_bytes(),
            f"{self.report} exists, and is not an earlier report. Give --json another name.",
        )
