"""How much of a run's log-prob gap bf16 explains: its first step's samples, under plain transformers in bf16 and fp32.

python -m benchmarks.rounding RUN    # which has rollout.dump=true, and neither top-p nor top-k
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rlmega.config import Config
from rlmega.config.load import load_config
from rlmega.rollout.dumps import step_file
from rlmega.runs.folder import read_metrics
from rlmega.runs.samples import DUMPED


@torch.no_grad()
def logprobs(config: Config, rows: list[dict[str, Any]], dtype: torch.dtype) -> Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(config.model.path, dtype=dtype).to(device)
    found = []
    for row in rows:
        ids = torch.tensor(row["prompt_ids"] + row["response_ids"], device=device)
        count = len(row["response_ids"])
        logits = model(ids[None, :-1], use_cache=False, logits_to_keep=count).logits[0].float()
        found.append((logits / config.rollout.temperature).log_softmax(-1).gather(1, ids[-count:, None])[:, 0])
    return torch.cat(found).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--samples", type=int, default=64)
    options = parser.parse_args()
    config = load_config(options.run / "config.yaml")
    if not config.rollout.dump:
        parser.error("the run has no dumps: it needs rollout.dump=true")
    lines = step_file(options.run / DUMPED, 1).read_text().splitlines()
    rows = [json.loads(line) for line in lines[: options.samples]]
    engine = torch.tensor([value for row in rows for value in row["logprobs"]])
    exact = logprobs(config, rows, torch.float32)
    rounded = logprobs(config, rows, torch.bfloat16)

    print(f"{len(engine):,} tokens of step 1\n\n| Between | Mean gap |\n|---|---|")
    print(f"| The engine and transformers in fp32 | {(engine - exact).abs().mean():.4f} |")
    print(f"| transformers in bf16 and in fp32 | {(rounded - exact).abs().mean():.4f} |")
    print(f"| The engine and transformers in bf16 | {(engine - rounded).abs().mean():.4f} |")
    for step, row in read_metrics(options.run).items():
        if step:
            print(f"| The engine and the trainer, step {step} | {row['training/rollout_logprobs_diff_mean']:.4f} |")


if __name__ == "__main__":
    main()
