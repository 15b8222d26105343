"""What every block says of itself. `plan`, the balancer, LoRA and the layout checks add that up."""

import abc
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split


@dataclass(frozen=True)
class Weight:
    name: str  # as in the published files, after the layer's prefix; {} stands for an expert's number
    shape: tuple[int, ...]  # a matrix's is (outputs, inputs)
    split: Literal["tp", "experts"] | None = None  # over TP, over EP and expert TP, or whole on every rank
    adaptable: bool = False  # by LoRA
    copies: int = 1  # one for each expert
    # Megatron fuses some weights, and orders their rows group by group, so that TP cuts between whole groups of heads.
    groups: int = 1
    sections: tuple[int, ...] = ()  # of its rows, if each of several has its part in every group

    @property
    def size(self) -> int:
        return self.copies * math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


def projection(module: str, outputs: int, inputs: int, split: Literal["tp"] | None = "tp", groups: int = 1) -> Weight:
    """A matrix that LoRA can adapt."""
    return Weight(f"{module}.weight", (outputs, inputs), split, adaptable=True, groups=groups)


def norm(module: str, size: int) -> Weight:
    return Weight(f"{module}.weight", (size,))


@dataclass(frozen=True)
class Norms:
    """A block's RMSNorms on the residual stream, by their modules' names."""

    before: str | None
    after: str | None = None  # on its output, before that is added

    def weights(self, hidden: int) -> list[Weight]:
        return [norm(module, hidden) for module in (self.before, self.after) if module]

    @property
    def kept(self) -> int:
        """The copies of the stream that they keep for the backward pass."""
        return bool(self.before) + bool(self.after)


def matrix_flops(weights: Iterable[Weight]) -> int:
    """Two for each number in the matrices, for a token that passes them all."""
    return 2 * sum(weight.size for weight in weights if len(weight.shape) == 2)


@dataclass(frozen=True)
class Pass:
    """How a micro-batch runs through a block in training."""

    width: int  # bytes of a number
    tp: int = 1
    etp: int = 1
    cp: int = 1
    own_tokens: float = 1  # the share that a TP rank holds between the matrices, under sequence parallelism
    key_copies: float = 1  # keys that attention is handed for each token
    recomputed: Collection[str] = ()  # Megatron's names of the parts that are recomputed selectively
    adapted: Collection[str] | None = None  # under LoRA, the block's modules that have adapters

    def learns(self, *prefixes: str) -> bool:
        """Whether a matrix whose own name starts so needs a gradient. A frozen one does not keep its input."""
        return self.adapted is None or any(name.rpartition(".")[2].startswith(prefixes) for name in self.adapted)


@dataclass(frozen=True)
class Footprint:
    """A block's activations, in bytes for each token, tensor by tensor as rlmega/megatron and the kernels make them."""

    kept: float  # for the backward pass, whatever is recomputed selectively
    scratch: float  # what exists at once while it runs without gradients, and likewise their gradients
    parts: dict[str, float] = field(default_factory=dict)  # kept too unless recomputed, in the order in which they run


class Block(abc.ABC):
    """A part of a layer that reads the residual stream through a norm and adds to it, or a vision tower."""

    needs_sequence_parallel: ClassVar[bool] = False  # under TP
    adapts_in_sglang: ClassVar[bool] = False  # its projections stay linear layers there, which can take LoRA's adapters

    @property
    def needs_gpu_in_sglang(self) -> str:
        """The name of what does, for a message."""
        return ""

    @property
    def runs_in_fp8(self) -> bool:
        """In the engine."""
        return True

    @abc.abstractmethod
    def weights(self) -> list[Weight]:
        """Its parameters, with its norms'."""

    @abc.abstractmethod
    def splits(self) -> list[Split]:
        """The sizes that a layout has to divide."""

    @abc.abstractmethod
    def flops(self) -> Flops:
        """Of a forward pass."""

    @abc.abstractmethod
    def footprint(self, run: Pass) -> Footprint:
        """Its activations in training."""

    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights())

    def cache_values(self, engine: str, tp: int) -> int:
        """The numbers that a rank of `engine`, sglang or embedded, caches for each token."""
        return 0

    def state_values(self, tp: int) -> int:
        """The numbers that such a rank keeps in fp32 for each sequence, whatever its length."""
        return 0

    def prefill_values(self, tp: int) -> float:
        """The numbers that such a rank holds for each token while it reads a prompt, beside the residual stream."""
        return 0

    def gathered_values(self) -> int:
        """The numbers of each token that context parallelism gathers."""
        return 0

    def dispatched_values(self) -> int:
        """The numbers of each token that expert parallelism sends out."""
        return 0

    def unfused_gradient_values(self) -> int:
        """The largest gradient, over all its ranks, that exists whole before it is added to the buffer."""
        return 0
