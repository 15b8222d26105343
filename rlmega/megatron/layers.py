"""The parts of a transformer layer in plain torch, under Transformer Engine's parameter names."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    checkpoint,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules, apply_swiglu_sharded_factory
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from rlmega.kernels.pointwise import geglu, scaled_rms_norm, swiglu
from rlmega.models import blocks


def replicated(config: TransformerConfig, *shape: int) -> torch.nn.Parameter:
    """A weight that every TP rank holds whole."""
    weight = torch.nn.Parameter(torch.ones(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
    # Each TP rank sees only its own tokens here, and this tells Megatron to sum the gradient over them.
    weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return weight


def sharded(config: TransformerConfig, rows: int, *rest: int) -> torch.nn.Parameter:
    """This TP rank's share of a weight's rows."""
    shape = rows // config.tensor_model_parallel_size, *rest
    weight = torch.nn.Parameter(torch.ones(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
    set_tensor_model_parallel_attributes(weight, True, 0, 1)
    return weight


class WithShardedWeights(MegatronModule):
    """Megatron would save a module's own weights as if every TP rank held them whole."""

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        own = dict(self.named_parameters(recurse=False))
        axes = {name: 0 for name, weight in own.items() if getattr(weight, "tensor_model_parallel", False)}
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        return state | make_sharded_tensors_for_checkpoint(own, prefix, axes, sharded_offsets)


def rms_norm(hidden: Tensor, weight: Tensor, config: TransformerConfig) -> Tensor:
    return scaled_rms_norm(hidden, weight, config.layernorm_epsilon, config.layernorm_zero_centered_gamma)


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        """`eps` is the config's, which Megatron passes as well."""
        super().__init__()
        self.config = config
        self.weight = replicated(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.config)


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
        return super().forward(rms_norm(hidden, self.layer_norm_weight, self.config))


class _WithFusedSwiglu(MLP):
    """Megatron's own fused SwiGLU goes through torch.compile, which takes seconds and runs again for new shapes."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


class FusedMLP(MLP):
    def __init__(self, block: blocks.MLP, config: TransformerConfig) -> None:
        modules = Modules.of(config)
        super().__init__(config, MLPSubmodules(linear_fc1=modules.first_linear(block.norms), linear_fc2=modules.row))
        self.post_norm = modules.post_norm(block.norms, config)
        self._activation = geglu if block.gelu else swiglu

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        units = self._activation(self.linear_fc1(hidden)[0])
        return self.post_norm(self.linear_fc2(units)[0]), None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Megatron's MLP takes each of its modules for a linear."""
        state = MegatronModule.sharded_state_dict(self, prefix, sharded_offsets, metadata)
        gate_and_up = f"{prefix}linear_fc1.weight"
        return state | {gate_and_up: apply_swiglu_sharded_factory(state[gate_and_up], sharded_offsets)}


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

    def first_linear(self, norms: blocks.Norms) -> type:
        """A block's, which holds the norm before it."""
        return self.normed_column if norms.before else self.column

    def post_norm(self, norms: blocks.Norms, config: TransformerConfig) -> torch.nn.Module:
        return self.norm(config, config.hidden_size, config.layernorm_epsilon) if norms.after else torch.nn.Identity()


def linear_options(config: TransformerConfig, tp_group: Any, bias: bool) -> dict[str, Any]:
    """What both layer specs' linears take."""
    common = {"config": config, "init_method": config.init_method, "tp_group": tp_group}
    return common | {"bias": bias, "skip_bias_add": False, "is_expert": False}


def recomputed(config: TransformerConfig, core: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The part of a block that Megatron calls `core_attn`. Its arguments must be tensors."""
    if config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules:
        return functools.partial(checkpoint, core, False)
    return core
