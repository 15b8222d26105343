"""The `rlmega` command without its limits on the engine's log-prob gap, so that any gap can be measured."""

import math
import runpy
from unittest import mock

import torch

from rlmega.runs.health import GAP_LIMIT

if __name__ == "__main__":
    with (
        mock.patch("rlmega.trainer.agreement._GAP_LIMIT_FP8", math.inf),
        mock.patch.dict(GAP_LIMIT, {torch.bfloat16: math.inf}),
    ):
        runpy.run_module("rlmega", run_name="__main__")
