"""Lists and objects that a file holds as text: as JSON, or in Python's notation, which pandas writes to CSV."""

import ast
import json
import re
import warnings
from typing import Any

from rlmega.data import limits
from rlmega.errors import InputError

LITERAL_LIMIT = 2**20  # characters; Python's parser takes hundreds of bytes of memory for each
_OPENING = re.compile(r"\s*[\[{]")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*"?\{""")
_ROLE = re.compile(
    r"""["'](?:role|from)\\?["']\s*:\s*\\?["'](?:(assistant|gpt)|system|developer|user|human)\\?["']""", re.IGNORECASE
)


def unpack(place: str, key: str, value: Any) -> Any:
    """For a column that never holds plain text. Whatever is not a list or an object in text comes back as it is."""
    if not isinstance(value, str) or not _OPENING.match(value):
        return value
    unpacked = _decode(place, key, value)
    limits.measure(place, key, unpacked)
    return unpacked


def _decode(place: str, key: str, value: str) -> Any:
    try:
        return json.loads(value)
    except RecursionError:
        raise limits.too_deep(f"{place}: {key}") from None
    except ValueError as error:
        reason = getattr(error, "msg", error)
    if len(value) <= LITERAL_LIMIT:
        try:
            with warnings.catch_warnings(action="error"):  # of an unknown escape, which no repr holds
                # pandas reads parquet's lists as numpy arrays, which print with line breaks in place of commas.
                return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            if "too many nested" in str(error):
                raise limits.too_deep(f"{place}: {key}") from None
    raise InputError(
        f"{place}: {key} is text that is not valid JSON ({reason}): {value!r:.80}. "
        "Write it with json.dumps, or save the data as parquet or JSONL."
    )


def unpack_messages(place: str, key: str, value: Any, answer: bool = False) -> Any:
    """For a column of text or messages. Text stays text unless all of it is a list of messages.

    In an `answer` the first of them must be the assistant's.
    """
    if not isinstance(value, str) or not _LIST_OF_OBJECTS.match(value) or not value.rstrip().endswith("]"):
        return value
    role = _ROLE.search(value)
    return unpack(place, key, value) if role and (role[1] or not answer) else value
