"""Writes Geometry3K (Lu et al., 2021) as parquet rows in verl's format, with the diagrams inside."""

from pathlib import Path
from typing import Any

from rlmega.data.files import download, write_splits
from rlmega.data.images import PLACEHOLDER, parse_images
from rlmega.errors import InputError

SOURCE = "hiyouga/geometry3k"
INSTRUCTION = "Reason step by step between <think> and </think>. Then give the final answer in \\boxed{}."


def prepare(output_dir: Path, local_dir: Path | None = None) -> dict[Path, int]:
    """Reads the hub's parquet files, or a copy of its repository in `local_dir`. Returns the rows in each file."""

    def locate(split: str) -> str:
        name = f"data/{split}-00000-of-00001.parquet"
        return str(local_dir / name) if local_dir else download(SOURCE, name, "a copy of that repository")

    return write_splits(output_dir, locate, _row)


def _row(place: str, raw: dict[str, Any], split: str, index: int) -> dict[str, Any]:
    problem = raw.get("problem")
    answer = raw.get("answer")
    if not isinstance(problem, str) or not isinstance(answer, str) or not raw.get("images"):
        raise InputError(f'{place} needs "images", a "problem" with an {PLACEHOLDER} for each, and an "answer".')
    prompt = [{"role": "user", "content": f"{problem}\n{INSTRUCTION}"}]
    images = parse_images(place, raw["images"], prompt)
    return {
        "data_source": SOURCE,
        "prompt": prompt,
        "images": [{"bytes": Path(image).read_bytes() if isinstance(image, str) else image} for image in images],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"split": split, "index": index, "question": problem, "answer": answer},
    }
