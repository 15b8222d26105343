"""python launch/on_ray.py ppo --config FILE --workers N [--address A] [key=value ...]"""

import sys

from rlmega.commands.main import main

if __name__ == "__main__":
    main(["ray", *sys.argv[1:]])
