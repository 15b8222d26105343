"""A reward that is mixed in nearly every group, whatever the model writes."""

import hashlib
from typing import Any


def compute_score(solution_str: str, **_: Any) -> float:
    return float(hashlib.sha256(solution_str.encode()).digest()[0] % 2)
