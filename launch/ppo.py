"""torchrun [--nproc-per-node N] launch/ppo.py --config FILE [key=value ...]"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])
