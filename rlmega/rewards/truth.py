"""A row's ground truth as a user's function gets it.

Whether 42 arrives as a number or as text is an accident of the file's format, and a response is always text. Turning
the number into text would break functions that compute with it, so it stays a number and also equals its text.
"""

import re
from decimal import Decimal
from typing import Any

_NUMERAL = re.compile(r"[-+]?(\d+(\.\d+)?|\.\d+)([eE][-+]?\d{1,3})?")


def for_function(ground_truth: Any) -> Any:
    """The ground truth itself, except that a number also equals any text that spells it: `"42" == 42.0`."""
    if type(ground_truth) is int:
        return _Integer(ground_truth)
    if type(ground_truth) is float:
        return _Float(ground_truth)
    return ground_truth


class _EqualsItsText:
    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return bool(_NUMERAL.fullmatch(other)) and Decimal(other) == Decimal(repr(self))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


class _Integer(_EqualsItsText, int):
    pass


class _Float(_EqualsItsText, float):
    pass
