"""A dense MLP with a gate: SwiGLU or GeGLU."""

from dataclasses import dataclass

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Norms, Pass, Weight, matrix_flops, projection


@dataclass(frozen=True)
class MLP(Block):
    adapts_in_sglang = True

    hidden: int
    width: int
    gelu: bool = False  # with tanh, in the place of SiLU
    norms: Norms = Norms("post_attention_layernorm")

    def weights(self) -> list[Weight]:
        return [*self.norms.weights(self.hidden), *swiglu_weights("mlp", self.hidden, self.width)]

    def splits(self) -> list[Split]:
        return [Split("tp", self.width, "MLP units")]

    def flops(self) -> Flops:
        return Flops(per_token=matrix_flops(self.weights()))

    def footprint(self, run: Pass) -> Footprint:
        stream = self.hidden * run.width * run.own_tokens
        units = self.width / run.tp * run.width
        inner = stream * (self.norms.kept - 1 + run.learns("gate_", "up_"))
        inner += units * (2 + self.gelu + run.learns("down_"))
        return Footprint(kept=stream, scratch=(3 + self.gelu) * units, parts={"mlp": inner})

    def prefill_values(self, tp: int) -> float:
        return 3 * self.width / tp


def swiglu_weights(module: str, hidden: int, width: int) -> list[Weight]:
    return [
        projection(f"{module}.gate_proj", width, hidden),
        projection(f"{module}.up_proj", width, hidden),
        projection(f"{module}.down_proj", hidden, width),
    ]
