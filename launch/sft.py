"""torchrun [--nproc-per-node N] launch/sft.py --config FILE [key=value ...]"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
