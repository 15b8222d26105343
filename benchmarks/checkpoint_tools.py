"""Time and peak memory of the converter and the merger, on random Qwen2 models of two sizes ten times apart.

    python benchmarks/checkpoint_tools.py [--gb 0.2] [--shard 100MB] [--scratch DIR]

The models differ in their number of layers. The first row, a model of one layer, is what start-up costs.
Each model is merged twice: as the command does it, and with the check of every tensor's CRC-32 patched out.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN = 512
FFN = 2048
VOCABULARY = 8192
LAYER_BYTES = 2 * HIDDEN * (4 * HIDDEN + 3 * FFN)
ENDS_BYTES = 2 * 2 * HIDDEN * VOCABULARY
COMMAND = "from rlmega.commands.main import main; main()"
UNVERIFIED = f"""
import io, torch
from unittest import mock
from rlmega.models.checkpoint import archive as checkpoint_archive
load = lambda content: torch.load(io.BytesIO(content), "cpu", weights_only=True)
mock.patch.object(checkpoint_archive, "load_verified", load).start()
{COMMAND}
"""


def write_model(folder: Path, layers: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    shape = {"hidden_size": HIDDEN, "intermediate_size": FFN, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    config = AutoConfig.for_model("qwen2", **shape, num_attention_heads=8, num_key_value_heads=8)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def measure(*arguments: object, program: str = COMMAND) -> str:
    """Table cells: seconds on the clock, seconds of CPU, and the peak resident memory."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{time.perf_counter() - start:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, default=0.2, help="the smaller model's size")
    parser.add_argument("--shard", default="100MB", help="the merger's --max_shard_size")
    parser.add_argument("--scratch", help="a folder with room for 30 times --gb")
    options = parser.parse_args()

    columns = "".join(f" {name}, s | CPU s | Peak MiB |" for name in ("Convert", "Merge", "Unverified merge"))
    print(f"| Model, GB |{columns}\n" + "|---" * 10 + "|")
    for size in (0, options.gb * 1e9, options.gb * 1e10):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            model, mcore, merged = (Path(scratch, name) for name in ("model", "mcore", "merged"))
            # In another process: on Linux a child's peak starts from its parent's.
            layers = max(1, round((size - ENDS_BYTES) / LAYER_BYTES))
            writer = multiprocessing.Process(target=write_model, args=(model, layers))
            writer.start()
            writer.join()
            gb = sum(file.stat().st_size for file in model.glob("*.safetensors")) / 1e9
            there = measure("convert", "--hf_model_path", model, "--output_path", mcore)
            merge = "merger", "merge", "--local_dir", mcore, "--target_dir", merged, "--max_shard_size", options.shard
            back = measure(*merge)
            shutil.rmtree(merged)
            unverified = measure(*merge, program=UNVERIFIED)
            print(f"| {gb:.2f} | {there} | {back} | {unverified} |", flush=True)


if __name__ == "__main__":
    main()
