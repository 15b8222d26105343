"""A dense MLP with SwiGLU."""

from dataclasses import dataclass

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Pass, Weight, matrix_flops, norm, projection


@dataclass(frozen=True)
class MLP(Block):
    hidden: int
    width: int

    def weights(self) -> list[Weight]:
        return [norm("post_attention_layernorm", self.hidden), *swiglu_weights("mlp", self.hidden, self.width)]

    def splits(self) -> list[Split]:
        return [Split("tp", self.width, "MLP units")]

    def flops(self) -> Flops:
        return Flops(per_token=matrix_flops(self.weights()))

    def footprint(self, run: Pass) -> Footprint:
        stream = self.hidden * run.width * run.own_tokens
        units = self.width / run.tp * run.width
        inner = stream * run.learns("gate_", "up_") + units * (2 + run.learns("down_"))
        return Footprint(kept=stream, scratch=3 * units, parts={"mlp": inner})

    def prefill_values(self, tp: int) -> float:
        return 3 * self.width / tp


def swiglu_weights(module: str, hidden: int, width: int) -> list[Weight]:
    return [
        projection(f"{module}.gate_proj", width, hidden),
        projection(f"{module}.up_proj", width, hidden),
        projection(f"{module}.down_proj", hidden, width),
    ]
