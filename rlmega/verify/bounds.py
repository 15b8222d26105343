"""A gradient's errors, tensor by tensor, and the bounds that they must keep."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rlmega.verify.rounding import bound

Sizes = dict[str, float]


def sizes(tensors: Iterable[tuple[str, Tensor]]) -> Sizes:
    """Their norms. A layer's experts count as one tensor, since in bf16 transformers reroutes some tokens."""
    squares: Sizes = defaultdict(float)
    for name, tensor in tensors:
        norm = float(torch.linalg.vector_norm(tensor, dtype=torch.float32))
        squares[re.sub(r"(?<=\.experts\.)\d+", "*", name)] += math.inf if math.isnan(norm) else norm**2
    return {name: math.sqrt(square) for name, square in squares.items()}


def errors(found: Iterable[tuple[str, Tensor]], exact: Mapping[str, Tensor]) -> Sizes:
    return sizes((name, tensor - exact[name]) for name, tensor in found if name in exact)


def bounds(exact: Sizes, rounding: Sizes) -> Sizes:
    """A small tensor's own rounding can be next to nothing by chance. So each is allowed the largest relative error
    of its kind in any layer, and at least that of the median tensor."""
    relative = {name: rounding[name] / size for name, size in exact.items() if size}
    median = sorted(relative.values())[len(relative) // 2]
    of_kind: Sizes = defaultdict(lambda: median)
    for name, error in relative.items():
        of_kind[_kind(name)] = max(of_kind[_kind(name)], error)
    return {name: bound(max(rounding[name], of_kind[_kind(name)] * size), size) for name, size in exact.items()}


def _kind(name: str) -> str:
    return re.sub(r"(layers|blocks)\.\d+", r"\1", name)
