"""Peak memory and time of a rank that opens a parquet file: `python benchmarks/data_memory.py --rows 1000000`.

It reads, checks, tokenises and hashes the rows as `rlmega ppo` does, and draws 100 steps. Linux only.
"""

import argparse
import hashlib
import json
import multiprocessing
import random
import re
import tempfile
import time
from pathlib import Path

from rlmega.config.load import load_config
from rlmega.data.order import PromptStream
from rlmega.distributed.launch import Placement
from rlmega.trainer.preflight import preflight


def write(path: Path, count: int) -> None:
    """Distinct prompts in one row group, as pandas writes up to a million rows."""
    import pyarrow
    import pyarrow.parquet

    draw = random.Random(0)
    rows = []
    for index in range(count):
        terms = [draw.randrange(1000) for _ in range(6)]
        question = f"A shop sells {', then '.join(map(str, terms))} apples on six days. How many does it sell in all?"
        prompt = [{"role": "user", "content": question}]
        truth = {"ground_truth": str(sum(terms))}
        rows.append({"prompt": prompt, "data_source": "gsm8k", "reward_model": truth, "extra_info": {"index": index}})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.parquet"
        writer = multiprocessing.Process(target=write, args=(file, options.rows))  # so its memory is not counted
        writer.start()
        writer.join()
        settings = {"model.path": options.model, "data.train_files": file, "trainer.output_dir": f"{folder}/run"}
        settings["rollout.backend"] = "embedded"
        config = load_config(
            "gsm8k_grpo_smollm2_360m", ["data.val_files=[]", *(f"{k}={v}" for k, v in settings.items())]
        )
        start = time.perf_counter()
        digest = hashlib.sha256()
        inputs = preflight(config, Placement())
        for item in inputs.contents():
            digest.update(json.dumps(item).encode())
        seconds = time.perf_counter() - start
        stream = PromptStream(inputs.train, config.data, 0)
        tokens = [len(prompt.ids) for step in range(1, 101) for prompt in stream.batch(step)]
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        copies = [
            fd.stat().st_size for fd in Path("/proc/self/fd").iterdir() if fd.is_file() and not fd.stat().st_nlink
        ]
        print(
            f"{options.rows:,} rows of {sum(tokens) / len(tokens):.1f} tokens: peak RSS {peak:.0f} MiB, "
            f"{sum(copies) / 2**20:.0f} MiB on disk, {seconds:.0f} s, hash {digest.hexdigest()[:12]}"
        )


if __name__ == "__main__":
    main()
