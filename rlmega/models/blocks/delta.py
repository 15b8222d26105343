"""A gated delta net, in the place of attention: a short convolution, then a recurrence on a matrix for each head."""

from dataclasses import dataclass, replace

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Norms, Pass, Weight, matrix_flops, norm, projection

_CHUNK = 64  # the tokens that the kernels solve together


@dataclass(frozen=True)
class DeltaNet(Block):
    needs_sequence_parallel = True
    needs_gpu_in_sglang = "delta nets"

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # the tokens that the convolution spans
    norms: Norms = Norms("input_layernorm")

    @property
    def runs_in_fp8(self) -> bool:
        return False

    @property
    def sections(self) -> tuple[int, int, int]:
        """The convolution's channels: queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def weights(self) -> list[Weight]:
        channels = sum(self.sections)
        values = self.value_heads * self.value_dim
        groups = self.key_heads
        mixed = projection("linear_attn.in_proj_qkv", channels, self.hidden, groups=groups)
        return [
            *self.norms.weights(self.hidden),
            replace(mixed, sections=self.sections),
            projection("linear_attn.in_proj_z", values, self.hidden, groups=groups),
            projection("linear_attn.in_proj_b", self.value_heads, self.hidden, groups=groups),
            projection("linear_attn.in_proj_a", self.value_heads, self.hidden, groups=groups),
            Weight(
                "linear_attn.conv1d.weight", (channels, 1, self.kernel), "tp", groups=groups, sections=self.sections
            ),
            Weight("linear_attn.A_log", (self.value_heads,), "tp"),
            Weight("linear_attn.dt_bias", (self.value_heads,), "tp"),
            norm("linear_attn.norm", self.value_dim),
            projection("linear_attn.out_proj", self.hidden, values),
        ]

    def splits(self) -> list[Split]:
        return [Split("tp", self.key_heads, "delta-net key heads", of_heads=True)]

    def flops(self) -> Flops:
        """With the recurrence as token by token: the state is read with the key, written, and read with the query."""
        recurrence = 6 * self.value_heads * self.key_dim * self.value_dim
        return Flops(per_token=matrix_flops(self.weights()) + 2 * sum(self.sections) * self.kernel + recurrence)

    def footprint(self, run: Pass) -> Footprint:
        """With fla's kernels, which keep their inputs and a chunk's inverse, and compute the states again."""
        channels = sum(self.sections) / run.tp * run.width
        heads = self.value_heads / run.tp
        values = heads * self.value_dim * run.width
        kept = self.hidden * run.width * run.own_tokens * (self.norms.kept + run.learns("in_proj_"))
        kept += channels + values  # the fused projection, of which the gate is a view
        kept += values * (3 + run.learns("out_"))  # around the gated norm
        # Every CP rank runs all tokens through these: the convolution and the kernel.
        core = run.cp * (2 * channels + heads * (_CHUNK * run.width + 16))
        states = run.cp * heads * self.key_dim * self.value_dim * run.width / _CHUNK
        return Footprint(kept, scratch=core + 3 * states + 3 * run.cp * values, parts={"core_attn": core})

    def state_values(self, tp: int) -> int:
        return (self.value_heads * self.key_dim * self.value_dim + sum(self.sections) * self.kernel) // tp

    def prefill_values(self, tp: int) -> float:
        return 3 * sum(self.sections) / tp

    def gathered_values(self) -> int:
        return sum(self.sections) + 2 * self.value_heads
