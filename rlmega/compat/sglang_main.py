"""The SGLang server's entry point. It runs under the server's own interpreter, so it imports nothing of rlmega.

The flags come as one JSON line on stdin, which keeps the key out of the process list. The pipe then stays open for as
long as the trainer lives, however it dies, and its closing ends the server's whole process group.

The server's child processes run this file's top level too, so the patches below reach its schedulers.
"""

import importlib.util
import json
import os
import runpy
import signal
import sys
import time
from typing import Any


def end_with_trainer() -> None:
    """A process and not a thread, so that it works when the server is frozen."""
    group = os.getpid()
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.read(0, 1)
        finally:
            os.killpg(group, signal.SIGKILL)


def finish_work_before_releasing() -> None:
    """SGLang queues copies of the model's buffers and unmaps the weights at once. On a busy GPU the copies then read
    memory that has gone, and the server dies of an illegal address."""
    import torch

    saver = importlib.import_module("torch_memory_saver").torch_memory_saver
    pause = saver.pause

    def wait_and_pause(*arguments: Any, **options: Any) -> None:
        torch.cuda.synchronize()
        pause(*arguments, **options)

    saver.pause = wait_and_pause


def measure_memory_after_the_trainer() -> None:
    """SGLang reads the free memory before it allocates any, and sizes its cache by that. The trainer loads its models
    meanwhile, and makes the gate file once they have left the GPU."""
    import torch

    measure = torch.cuda.mem_get_info

    def wait_and_measure(*arguments: Any, **options: Any) -> tuple[int, int]:
        while not os.path.exists(os.environ["RLMEGA_GATE"]):
            time.sleep(0.05)
        return measure(*arguments, **options)

    torch.cuda.mem_get_info = wait_and_measure


# SGLang's debugging tools import Megatron if they can, and that import switches the memory saver to a mode that cannot
# release CUDA graphs.
sys.modules["megatron"] = None  # type: ignore[assignment]

if __name__ == "__main__":
    sys.argv[1:] = json.loads(sys.stdin.readline())
    end_with_trainer()
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__mp_main__":
    measure_memory_after_the_trainer()
    if importlib.util.find_spec("torch_memory_saver"):
        finish_work_before_releasing()
