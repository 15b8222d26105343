"""Grouped-query attention."""

from dataclasses import dataclass

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Pass, Weight, matrix_flops, norm, projection


@dataclass(frozen=True)
class Attention(Block):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    head_norms: bool = False  # each query and key head passes an RMSNorm

    def weights(self) -> list[Weight]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        sizes = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        weights = [norm("input_layernorm", self.hidden), projection("self_attn.o_proj", self.hidden, queries)]
        weights += [projection(module, size, self.hidden) for module, size in sizes.items()]
        if self.qkv_bias:
            weights += [Weight(f"{module}.bias", (size,), "tp") for module, size in sizes.items()]
        if self.head_norms:
            weights += [norm("self_attn.q_norm", self.head_dim), norm("self_attn.k_norm", self.head_dim)]
        return weights

    def splits(self) -> list[Split]:
        return [Split("tp", self.heads, "attention heads"), Split("tp", self.kv_heads, "KV heads", replicable=True)]

    def flops(self) -> Flops:
        # A query meets a key once for the score, and once more to weigh the value.
        return Flops(per_token=matrix_flops(self.weights()), per_pair=4 * self.heads * self.head_dim)

    def footprint(self, run: Pass) -> Footprint:
        query = self.heads / run.tp * self.head_dim * run.width
        key = self.kv_heads / run.tp * self.head_dim * run.width
        projected = query + 2 * key
        again = "core_attn" in run.recomputed

        kept = self.hidden * run.width * run.own_tokens * (1 + run.learns("q_", "k_", "v_"))  # around the norm
        # Keys and values are views of the fused projection, so whatever keeps one keeps all of it.
        # Queries are copied out of it, unless the rank has one KV head and they lie together already.
        keeps_projection = self.head_norms or again
        if keeps_projection:
            kept += projected + query * (self.kv_heads > run.tp)
        if again:
            kept += (query + key) * self.head_norms + query * run.learns("o_")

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
