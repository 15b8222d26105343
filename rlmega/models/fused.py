"""A layer's experts as one tensor, as some files and transformers' modules hold them. rlmega names each by itself.

| Form | `gate_up_proj` | `down_proj` |
|---|---|---|
| plain | [experts, gate then up, hidden] | [experts, hidden, units] |
| transposed | [experts, hidden, gate then up] | [experts, units, hidden] |
| interleaved | As transposed, with gate and up taking turns | As transposed |

An interleaved layer also has `gate_up_proj_bias` and `down_proj_bias`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rlmega.models.blocks import Experts
from rlmega.models.families import Family

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors = Iterable[tuple[str, "Tensor"]]
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")
_SINGLE = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


class Member(NamedTuple):
    """One expert's part of a fused tensor."""

    expert: int
    projection: str  # gate, up or down

    def view(self, own: "Tensor", form: str) -> "Tensor":
        """Within `own`, which is the fused tensor at this expert."""
        rows = own if form == "plain" else own.t()
        if self.projection == "down":
            return rows
        half = int(self.projection == "up")
        return rows[half::2] if form == "interleaved" else rows.chunk(2)[half]


def is_fused(name: str) -> bool:
    return _FUSED.fullmatch(name) is not None


def members(fused: str, experts: int) -> Iterator[tuple[str, Member]]:
    """With their own names."""
    match = _FUSED.fullmatch(fused)
    assert match
    for expert in range(experts):
        for projection in match[2].split("_"):
            yield (
                f"{match[1]}.{expert}.{projection}_proj.{'bias' if match[3] else 'weight'}",
                Member(expert, projection),
            )


def module_form(family: Family) -> str:
    """In transformers' model."""
    return "interleaved" if family.fused_experts == "interleaved" else "plain"


def stored_form(family: Family, fused: str, shape: list[int]) -> str:
    """As transformers decides it: a family that was published transposed is so unless its shape says otherwise."""
    hidden_axis = 2 if fused.endswith("gate_up_proj") else 1
    if family.fused_experts == "transposed" and shape[hidden_axis] != family.hf.hidden_size:
        return "transposed"
    return module_form(family)


def published(tensors: NamedTensors, family: Family, form: str | None) -> Iterator[tuple[str, "Tensor"]]:
    """Under the family's published names, with the experts in that form or else one by one."""
    tensors = _fuse(tensors, family, form) if form else tensors
    return ((family.published_name(name), tensor) for name, tensor in tensors)


def _fuse(tensors: NamedTensors, family: Family, form: str) -> Iterator[tuple[str, "Tensor"]]:
    """A fused tensor is yielded when its last member has come."""
    count = next((block.count for block in family.kinds if isinstance(block, Experts)), 0)
    unfinished: dict[str, tuple[Tensor, int]] = {}  # each with the members that it still lacks
    for name, tensor in tensors:
        match = _SINGLE.fullmatch(name)
        if not match:
            yield name, tensor
            continue
        member = Member(int(match[2]), match[3])
        parts = 1 if member.projection == "down" else 2
        fused = f"{match[1]}.{'down' if parts == 1 else 'gate_up'}_proj{'_bias' if match[4] == 'bias' else ''}"
        shape = parts * len(tensor), *tensor.shape[1:]
        own = "plain" if form == "transposed" and shape == shape[::-1] else form  # as `stored_form` will read it
        if fused not in unfinished:
            unfinished[fused] = tensor.new_empty(count, *(shape if own == "plain" else shape[::-1])), parts * count
        whole, missing = unfinished.pop(fused)
        member.view(whole[member.expert], own).copy_(tensor)
        if missing > 1:
            unfinished[fused] = whole, missing - 1
        else:
            yield fused, whole
    assert not unfinished, f"some experts of {min(unfinished)} never came"
