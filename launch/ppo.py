"""torchrun [--nproc-per-node N] launch/ppo.py --config FILE [key=value ...]"""

import sys

from rlmega.cli.main import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])
