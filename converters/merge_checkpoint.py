"""python converters/merge_checkpoint.py merge --local_dir DIR --target_dir DIR
python converters/merge_checkpoint.py test --local_dir DIR --test_hf_dir MODEL"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["merger", *sys.argv[1:]])
