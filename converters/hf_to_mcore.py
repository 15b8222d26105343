"""python converters/hf_to_mcore.py --hf_model_path MODEL --output_path DIR [--test]"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
