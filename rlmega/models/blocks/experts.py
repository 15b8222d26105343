"""A mixture of experts, in the place of an MLP."""

from dataclasses import dataclass

import numpy as np

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Norms, Pass, Weight, matrix_flops
from rlmega.models.blocks.mlp import swiglu_weights


@dataclass(frozen=True)
class Routing:
    """The shape of a model's routes."""

    layers: tuple[int, ...]  # that have experts
    experts: int
    per_token: int

    @property
    def dtype(self) -> str:
        return "uint8" if self.experts <= 256 else "int16"

    def allows(self, routes: np.ndarray) -> bool:
        """Whether each token goes to different experts of this model, given in ascending order."""
        if routes.shape[1:] != (len(self.layers), self.per_token):
            return False
        return bool(
            routes.min() >= 0 and int(routes.max()) < self.experts and (routes[..., 1:] > routes[..., :-1]).all()
        )


@dataclass(frozen=True)
class Experts(Block):
    needs_sequence_parallel = True

    hidden: int
    count: int
    per_token: int
    width: int
    normalize: bool  # the weights of a token's experts add up to 1, before `scale`
    scale: float = 1.0
    sigmoid: bool = False  # in the place of softmax, with a fixed bias that steers the choice and not the weights
    groups: int = 1  # a token chooses within its best `top_groups` groups of experts
    top_groups: int = 1
    shared_width: int = 0  # of an expert that every token passes
    shared_gate: bool = False
    biases: bool = False  # on the router and the experts' matrices
    clamp: float | None = None  # with it the activation is gpt-oss's, whose inputs are cut there
    norms: Norms = Norms("post_attention_layernorm")
    # Names in the published files.
    module: str = "mlp"
    router: str = "gate"
    shared_module: str = "shared_experts"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def needs_gpu_in_sglang(self) -> str:
        return "a shared expert with a gate" if self.shared_gate else ""

    @property
    def runs_in_fp8(self) -> bool:
        return not self.biases

    def weights(self) -> list[Weight]:
        shapes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        routed = [
            Weight(f"{self.module}.experts.{{}}.{matrix}.weight", shape, "experts", True, self.count)
            for matrix, shape in zip(self.matrices, shapes, strict=True)
        ]
        if self.biases:
            routed += [Weight(f"{each.module}.bias", each.shape[:1], "experts", copies=self.count) for each in routed]
        return [*self.norms.weights(self.hidden), *self._met_by_every_token(), *routed]

    def splits(self) -> list[Split]:
        splits = [Split("ep", self.count, "experts"), Split("etp", self.width, "units")]
        if self.shared_width:
            splits.append(Split("tp", self.shared_width, "shared-expert units"))
        return splits

    def flops(self) -> Flops:
        routed = 2 * self.per_token * 3 * self.width * self.hidden
        return Flops(per_token=matrix_flops(self._met_by_every_token()) + routed)

    def footprint(self, run: Pass) -> Footprint:
        """With the experts evenly loaded."""
        hidden = self.hidden * run.width
        stream = hidden * run.own_tokens
        shared = self.shared_width / run.tp * run.width
        rows = self.per_token * run.etp / run.tp
        units = self.width / run.etp * run.width

        # The router's scores three times in fp32 and twice as a mask, and each row's units.
        routed = 14 * self.count / run.tp + rows * 3 * units
        if self.clamp:
            routed += rows * 3 * units
        if run.adapted is None:  # the router's input is copied to fp32
            routed += 4 * self.hidden * (run.width < 4) / run.tp
        if run.adapted is None or any("{}" in module for module in run.adapted):  # the inputs of the matrices
            routed += rows * (hidden + units)
        if self.biases:  # the output's, which the router's weights multiply
            routed += rows * hidden
        parts = {"shared_experts": shared * (2 + run.learns("down_")) + stream * self.shared_gate, "moe": routed}
        again = "moe" in run.recomputed
        if again:
            parts = {"moe": sum(parts.values())}
        keeps_normed = again or run.width == 4 or bool(shared and run.learns("gate_", "up_"))
        # A row is copied as it is permuted, sent and sorted, and likewise on its way back.
        scratch = rows * (4 * hidden + 5 * units) + 3 * shared
        return Footprint(stream * (self.norms.kept + keeps_normed), scratch, parts)

    def prefill_values(self, tp: int) -> float:
        return max(self.per_token * (3 * self.width / tp + self.hidden), 3 * self.shared_width / tp)

    def dispatched_values(self) -> int:
        return self.per_token * self.hidden

    def unfused_gradient_values(self) -> int:
        return 2 * self.count * self.width * self.hidden

    def _met_by_every_token(self) -> list[Weight]:
        weights = [Weight(f"{self.module}.{self.router}.weight", (self.count, self.hidden))]
        if self.biases:
            weights.append(Weight(f"{self.module}.{self.router}.bias", (self.count,)))
        if self.shared_width:
            weights += swiglu_weights(f"{self.module}.{self.shared_module}", self.hidden, self.shared_width)
        if self.shared_gate:
            weights.append(Weight(f"{self.module}.shared_expert_gate.weight", (1, self.hidden)))
        return weights
