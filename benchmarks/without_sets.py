"""The `rlmega` command with SGLang's own top-p and top-k, and no sampling sets. Its gradient is biased."""

import runpy
from unittest import mock

from rlmega.config.rl import RolloutConfig

if __name__ == "__main__":
    with mock.patch.object(RolloutConfig, "largest_set", None):
        runpy.run_module("rlmega", run_name="__main__")
