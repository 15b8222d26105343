"""Whether a prompt already holds what another column says. `15` does not hold `5`, nor `category` `cat`."""

import re
from typing import Any

_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\uffff]"  # of a script that parts its words with spaces
_MIDDLE = re.compile(rf"(?<={_LETTER}){_LETTER}|(?<=\d)[.,/]\d|(?<=\d[.,/])\d|(?<=-)(?<!\w-)\d")


def holds(text: str, part: str) -> bool:
    part = part.strip()
    start = text.find(part)
    while part and start >= 0 and (_MIDDLE.match(text, start) or _MIDDLE.match(text, start + len(part))):
        start = text.find(part, start + 1)
    return start >= 0


def holds_all(text: str, value: Any) -> bool:
    """Every text and number within a list or an object."""
    if isinstance(value, dict | list | tuple):
        return all(holds_all(text, item) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or holds(text, str(value))
