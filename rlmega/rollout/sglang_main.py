"""The SGLang server's entry point. It runs under the server's own interpreter, so it imports nothing of rlmega.

The flags come as one JSON line on stdin, which keeps the key out of the process list. The pipe then stays open for as
long as the trainer lives, however it dies, and its closing ends the server's whole process group.
"""

import json
import os
import runpy
import signal
import sys
import threading

# SGLang's debugging tools import Megatron if they can, and that import switches the memory saver to a mode that cannot
# release CUDA graphs. The server's child processes run this file's top level too.
sys.modules["megatron"] = None  # type: ignore[assignment]


def end_with_trainer(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads its group


if __name__ == "__main__":
    sys.argv[1:] = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_trainer, args=(os.dup(0),), daemon=True).start()
    runpy.run_module("sglang.launch_server", run_name="__main__")
