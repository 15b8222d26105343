"""torchrun [--nproc-per-node N] launch/verify.py --config FILE [key=value ...]"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["verify", *sys.argv[1:]])
