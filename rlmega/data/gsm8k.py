"""Writes GSM8K (Cobbe et al., 2021) as parquet rows in verl's format."""

from pathlib import Path
from typing import Any

from rlmega.data.files import download, write_splits
from rlmega.errors import InputError

SOURCE = "openai/gsm8k"
INSTRUCTION = 'Work through the problem step by step. End with a line that holds "#### " and the final number.'
_OFFLINE = "train.jsonl and test.jsonl from github.com/openai/grade-school-math"


def prepare(output_dir: Path, local_dir: Path | None = None) -> dict[Path, int]:
    """Reads train.jsonl and test.jsonl in `local_dir`, or the hub's copy. Returns the rows in each written file."""

    def locate(split: str) -> str:
        name = f"main/{split}-00000-of-00001.parquet"
        return str(local_dir / f"{split}.jsonl") if local_dir else download(SOURCE, name, _OFFLINE)

    return write_splits(output_dir, locate, _row)


def _row(place: str, raw: dict[str, Any], split: str, index: int) -> dict[str, Any]:
    question = raw.get("question")
    answer = raw.get("answer")
    if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
        raise InputError(f'{place} needs a "question", and an "answer" that ends in "#### <number>".')
    return {
        "data_source": SOURCE,
        "prompt": [{"role": "user", "content": f"{question}\n{INSTRUCTION}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer.rpartition("####")[2].strip().replace(",", "")},
        "extra_info": {"split": split, "index": index, "question": question, "answer": answer},
    }
