"""Grouped-query attention."""

from dataclasses import dataclass
from typing import Literal

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Norms, Pass, Weight, matrix_flops, norm, projection

ALL_LAYERS = ""  # the name of the RoPE table of a model that has one


@dataclass(frozen=True)
class Attention(Block):
    adapts_in_sglang = True

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: Literal["head", "whole"] | None = None  # an RMSNorm on each query and key head, or over all of them
    rope: str | None = ALL_LAYERS  # the name of its table
    window: int | None = None  # a query sees this many keys, its own among them
    scale: float | None = None  # of the scores, if not head_dim ** -0.5
    sinks: bool = False  # each head has a learned score that takes a share of the softmax and adds nothing
    gated: bool = False  # q_proj also gives each head a gate for its output
    norms: Norms = Norms("input_layernorm")

    @property
    def needs_gpu_in_sglang(self) -> str:
        return "attention sinks" if self.sinks else ""

    def weights(self) -> list[Weight]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        sizes = {"self_attn.q_proj": queries * (1 + self.gated), "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        weights = [*self.norms.weights(self.hidden), projection("self_attn.o_proj", self.hidden, queries)]
        weights += [projection(module, size, self.hidden, groups=self.kv_heads) for module, size in sizes.items()]
        if self.qkv_bias:
            weights += [Weight(f"{module}.bias", (size,), "tp", groups=self.kv_heads) for module, size in sizes.items()]
        if self.output_bias:
            weights.append(Weight("self_attn.o_proj.bias", (self.hidden,)))
        if self.qk_norms == "head":
            weights += [norm("self_attn.q_norm", self.head_dim), norm("self_attn.k_norm", self.head_dim)]
        if self.qk_norms == "whole":
            weights.append(Weight("self_attn.q_norm.weight", (queries,), "tp"))
            weights.append(Weight("self_attn.k_norm.weight", (keys,), "tp"))
        if self.sinks:
            weights.append(Weight("self_attn.sinks", (self.heads,), "tp"))
        return weights

    def splits(self) -> list[Split]:
        return [
            Split("tp", self.heads, "attention heads", of_heads=True),
            Split("tp", self.kv_heads, "KV heads", of_heads=True, replicable=True),
        ]

    def flops(self) -> Flops:
        # A query meets a key once for the score, and once more to weigh the value.
        return Flops(per_token=matrix_flops(self.weights()), per_pair=4 * self.heads * self.head_dim)

    def footprint(self, run: Pass) -> Footprint:
        query = self.heads / run.tp * self.head_dim * run.width
        key = self.kv_heads / run.tp * self.head_dim * run.width
        projected = query * (1 + self.gated) + 2 * key
        again = "core_attn" in run.recomputed

        kept = self.hidden * run.width * run.own_tokens * (self.norms.kept + run.learns("q_", "k_", "v_"))
        # Keys and values are views of the fused projection, so whatever keeps one keeps all of it.
        # A norm takes a copy of the queries, unless the rank has one KV head and they lie together already.
        keeps_projection = bool(self.qk_norms) or again
        if keeps_projection:
            kept += projected + query * (bool(self.qk_norms) and self.kv_heads > run.tp)
        if self.qk_norms == "whole":
            kept += query + key  # normed, and not yet scaled
        if self.gated or self.sinks:
            kept += query * (self.gated + run.learns("o_"))
        if again:
            kept += (query + key) * bool(self.qk_norms) + query * run.learns("o_")

        if run.key_copies > 1:
            kernel = 2 * query + 2 * key * run.key_copies
        else:
            kernel = 2 * query + key + projected * (not keeps_projection)
        return attention_footprint(run, self.heads, kept, kernel, query, projected)

    def cache_values(self, engine: str, tp: int) -> int:
        return 2 * max(self.kv_heads // tp, 1) * self.head_dim

    def gathered_values(self) -> int:
        return 2 * self.kv_heads * self.head_dim


def attention_footprint(run: Pass, heads: int, kept: float, kernel: float, query: float, projected: float) -> Footprint:
    """Adds what every attention kernel keeps. The arguments are bytes: outside the kernel, within it in bf16, of the
    queries, and of the projections that feed it."""
    if run.width == 4:  # the fp32 kernel wants keys and values for every head, and its runs are joined afterwards
        kernel = max(kernel, query * (3 + 2 * run.key_copies))
    kernel += 4 * heads / run.tp  # the softmax's denominators
    return Footprint(kept, scratch=kernel + projected + query, parts={"core_attn": kernel})
