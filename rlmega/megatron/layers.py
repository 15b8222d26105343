"""The parts of a transformer layer in plain torch, under Transformer Engine's parameter names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from rlmega.kernels.attention import Runs, packed_attention
from rlmega.kernels.pointwise import rotate, swiglu


@dataclass
class TokenLayout:
    """Travels to every layer in the place of Megatron's PackedSeqParams, which cannot describe a shared prompt."""

    runs: Runs
    cos: Tensor
    sin: Tensor
    qkv_format: str = "thd"  # the one field that Megatron's attention reads: there is no batch axis


def replicated(config: TransformerConfig, *shape: int) -> torch.nn.Parameter:
    """A weight that every TP rank holds whole."""
    weight = torch.nn.Parameter(torch.ones(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
    # Each TP rank sees only its own tokens here, and this tells Megatron to sum the gradient over them.
    weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return weight


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = replicated(config, hidden_size)
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class Adaptable:
    """A linear whose product LoRA can take over. Megatron's linears call `_forward_impl` for that product."""

    weight: Tensor
    adapted_product: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if self.adapted_product:
            return self.adapted_product(input, weight, bias)
        return super()._forward_impl(input, weight, bias=bias, **options)  # type: ignore[misc]


class ColumnLinear(Adaptable, ColumnParallelLinear):
    pass


class RowLinear(Adaptable, RowParallelLinear):
    pass


class NormedColumnLinear(ColumnLinear):
    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **options: Any) -> None:
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = replicated(config, input_size)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = self.layer_norm_weight
        return super().forward(F.rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon))


class _WithFusedSwiglu(MLP):
    """Megatron's own fused SwiGLU goes through torch.compile, which takes seconds and runs again for new shapes."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


class FusedMLP(_WithFusedSwiglu):
    def __init__(self, config: TransformerConfig) -> None:
        modules = Modules.of(config)
        super().__init__(config, MLPSubmodules(linear_fc1=modules.normed_column, linear_fc2=modules.row))


class FusedSharedExpert(SharedExpertMLP, _WithFusedSwiglu):
    """Megatron's class gates the result of the forward pass that follows it among the bases."""


@dataclass(frozen=True)
class Modules:
    """The classes that a layer spec supplies."""

    norm: type = RMSNorm
    column: type = ColumnLinear
    normed_column: type = NormedColumnLinear
    row: type = RowLinear

    @classmethod
    def of(cls, config: TransformerConfig) -> "Modules":
        if config.transformer_impl != "transformer_engine":
            return cls()
        return cls(te.TENorm, te.TEColumnParallelLinear, te.TELayerNormColumnParallelLinear, te.TERowParallelLinear)


class PackedAttention(torch.nn.Module):
    """RoPE and attention. Under CP each rank keeps its queries and gathers all keys, so any head count works."""

    def __init__(self, *, pg_collection: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: TokenLayout, **_: Any
    ) -> Tensor:
        layout = packed_seq_params
        query = rotate(query, layout.cos, layout.sin)
        key = rotate(key, layout.cos, layout.sin)
        return self.attend(query, key, value, layout.runs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
        if self.cp_group.size() > 1:  # its backward is a reduce-scatter, which returns each key's gradient to its owner
            both = gather_from_sequence_parallel_region(torch.cat([key, value], dim=-1), group=self.cp_group)
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return packed_attention(query, key, value, runs, self.scale)
