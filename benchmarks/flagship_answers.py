"""A Hugging Face model's greedy answers to the flagship's lists, from plain transformers.

python -m benchmarks.flagship_answers MODEL data/selection_sort/test.parquet ANSWERS.jsonl
"""

import argparse
import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlmega.rewards.scorers import selection_sort

VERDICTS = ("correct", "lenient", "ended")

Answer = dict[str, Any]


def lenient(response: str, truth: str) -> bool:
    """Whether the sorted list stands anywhere in the response, or its lines start with the numbers in that order."""
    everywhere = re.findall(r"\d+", response)
    line_starts = re.findall(r"^[^\d\n]*(\d+)", response, re.MULTILINE)
    return any(f" {truth} " in f" {' '.join(numbers)} " for numbers in (everywhere, line_starts))


def answer(folder: Path, problems: Path, limit: int) -> list[Answer]:
    """Shorter lists come first, so that the responses in a batch end together."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch_size = 512 if device == "cuda" else 64
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    stops = torch.tensor(model.generation_config.eos_token_id)
    rows = pyarrow.parquet.read_table(problems).to_pylist()
    rows.sort(key=lambda row: len(row["reward_model"]["ground_truth"]))
    answers = []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        chats = [row["prompt"] for row in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        outputs = model.generate(**inputs.to(device), max_new_tokens=limit, do_sample=False).cpu()
        for row, ids in zip(batch, outputs[:, inputs["input_ids"].shape[1] :], strict=True):
            ends = torch.isin(ids, stops).nonzero()
            tokens = int(ends[0]) + 1 if len(ends) else len(ids)
            response = tokenizer.decode(ids[:tokens], skip_special_tokens=True)
            answers.append(_judged(row, response, tokens, ended=len(ends) > 0))
    return answers


def _judged(row: dict[str, Any], response: str, tokens: int, ended: bool) -> Answer:
    truth = row["reward_model"]["ground_truth"]
    return {
        "list": row["prompt"][-1]["content"],
        "response": response,
        "tokens": tokens,
        "ended": ended,
        "lenient": lenient(response, truth),
        **selection_sort(response, truth, truncated=not ended),
    }


def write(answers: list[Answer], file: Path) -> None:
    file.write_text("".join(json.dumps(each) + "\n" for each in answers))


def print_table(groups: dict[str, list[Answer]]) -> None:
    print("| In transformers | Problems | Right | Right, read leniently | Ended | Tokens: mean, fewest, most |")
    print("|---" * 6 + "|")
    for name, answers in groups.items():
        shares = [f"{fmean(each[verdict] for each in answers):.1%}" for verdict in VERDICTS]
        tokens = [each["tokens"] for each in answers]
        lengths = f"{fmean(tokens):.0f}, {min(tokens)}, {max(tokens)}"
        print(f"| {name} | {len(answers)} | {' | '.join(shares)} | {lengths} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("problems", type=Path)
    parser.add_argument("file", type=Path, help="for the answers")
    parser.add_argument("--response-tokens", type=int, default=256)
    options = parser.parse_args()
    answers = answer(options.model, options.problems, options.response_tokens)
    write(answers, options.file)
    by_length: dict[str, list[Answer]] = {}
    for each in answers:
        by_length.setdefault(f"{len(each['list'].split())} numbers", []).append(each)
    print_table(by_length | {"All": answers})


if __name__ == "__main__":
    main()
