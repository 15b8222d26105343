"""What `rlmega doctor` looks at. Only probe.py imports torch, and it runs in a process of its own."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]  # a problem stops a run, and a warning may, or costs speed
    topic: str
    text: str
    fix: str = ""
