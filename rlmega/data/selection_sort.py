"""The flagship's task: two-digit numbers, sorted by taking out the smallest, one written line at a time."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlmega.errors import InputError
from rlmega.support.disk import replacing

SOURCE = "selection_sort"
NUMBERS = range(10, 100)
SIZES = {"test": 512, "sft": 1024, "train": 4096}  # rows, in the order in which they are drawn
LIMITS = range(4, 41)  # of the lists' lengths. Shorter ones are too few to fill the files.

Row = dict[str, Any]


def prepare(output_dir: Path, shortest: int, longest: int) -> dict[Path, int]:
    """Writes a parquet file for each split. Returns the rows in each."""
    import pyarrow
    import pyarrow.parquet

    files = {output_dir / f"{split}.parquet": rows for split, rows in splits(shortest, longest).items()}
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        for path, rows in files.items():
            with replacing(path) as partial:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial)
    except OSError as error:
        raise InputError(f"Cannot write to {output_dir}: {error}") from None
    return {path: len(rows) for path, rows in files.items()}


def splits(shortest: int, longest: int) -> dict[str, list[Row]]:
    """No two rows hold the same set of numbers. The SFT rows show their steps."""
    if shortest not in LIMITS or longest not in LIMITS or shortest > longest:
        raise InputError(
            f"Lists cannot have {shortest} to {longest} numbers. "
            f"Give --lengths two numbers from {LIMITS[0]} to {LIMITS[-1]}, the smaller first."
        )
    # SFT has the same lengths. After shorter lists, RL can settle on answers that leave numbers out.
    lengths = range(shortest, longest + 1)
    used: set[frozenset[int]] = set()
    rows = {}
    for split, size in SIZES.items():
        generator = random.Random(split)
        # Lengths take turns, so the first rows of a file are a fair sample of it.
        lists = [_new_list(generator, lengths[index % len(lengths)], used) for index in range(size)]
        rows[split] = [_row(numbers, split, index) for index, numbers in enumerate(lists)]
    return rows


def worked_solution(numbers: Sequence[int]) -> str:
    left = list(numbers)
    lines = []
    for smallest in sorted(numbers):
        left.remove(smallest)
        lines.append(f"Take {smallest}, leaving {_spell(left) or 'nothing'}")
    return "\n".join([*lines, f"Answer: {_spell(sorted(numbers))}"])


def _new_list(generator: random.Random, length: int, used: set[frozenset[int]]) -> list[int]:
    """Adds its set to `used`. It is never in order already, since copying the question would then be right."""
    while True:
        numbers = generator.sample(NUMBERS, length)
        if frozenset(numbers) not in used and numbers != sorted(numbers):
            used.add(frozenset(numbers))
            return numbers


def _row(numbers: list[int], split: str, index: int) -> Row:
    row = {
        "data_source": SOURCE,
        "prompt": [
            {"role": "system", "content": "Sort the numbers, smallest first."},
            {"role": "user", "content": _spell(numbers)},
        ],
        "reward_model": {"style": "rule", "ground_truth": _spell(sorted(numbers))},
        "extra_info": {"split": split, "index": index},
    }
    return row | {"response": worked_solution(numbers)} if split == "sft" else row


def _spell(numbers: Sequence[int]) -> str:
    return " ".join(map(str, numbers))
