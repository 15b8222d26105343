"""The router and the experts inside Megatron's MoE layer, which carries the tokens between them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from rlmega.kernels.pointwise import clamped_swiglu, swiglu
from rlmega.kernels.rows import repeat_rows
from rlmega.megatron.layers import replicated
from rlmega.models.blocks import Experts


class Router(torch.nn.Module):
    """Chooses as transformers does, in fp32. It adds no loss, drops no token, and never moves its bias."""

    expert_bias: Tensor | None

    def __init__(self, experts: Experts, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.experts = experts
        self.weight = replicated(config, experts.count, config.hidden_size)
        self.bias = replicated(config, experts.count) if experts.biases else None
        self.register_buffer("expert_bias", torch.zeros(experts.count) if experts.sigmoid else None)

    def set_layer_number(self, _: int) -> None:
        """Megatron's routers log their losses under it."""

    def forward(self, hidden: Tensor, replayed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[tokens, experts] twice: the weights, and whether the token goes there.

        `replayed` is [tokens, 1, experts], and makes the choice for each token that has any.
        """
        experts = self.experts
        logits = F.linear(hidden.flatten(0, 1).float(), self.weight.float())
        logits = logits if self.bias is None else logits + self.bias
        scores = logits.sigmoid() if experts.sigmoid else logits.softmax(-1)
        merit = scores.detach() if self.expert_bias is None else scores.detach() + self.expert_bias
        if experts.top_groups < experts.groups:  # a group is as good as its two best experts
            grouped = merit.unflatten(1, (experts.groups, -1))
            open_groups = _best(grouped.topk(2).values.sum(-1), experts.top_groups)
            merit = grouped.masked_fill(~open_groups[..., None], -torch.inf).flatten(1)
        chosen = _best(merit, experts.per_token)
        if replayed is not None:
            chosen = torch.where(replayed.any(-1), replayed[:, 0], chosen)
        weights = scores * chosen
        if experts.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * experts.scale, chosen


def _best(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


def expert_stack(config: TransformerConfig, shape: tuple[int, ...], axis: int | None) -> torch.nn.Parameter:
    """[this rank's experts, ...]. Expert TP cuts each expert's tensor along `axis`, if there is one."""
    stack = torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
    if axis is not None:
        set_tensor_model_parallel_attributes(stack, True, axis, 1)
    # Sums the gradient over the ranks that hold the same experts, not over the data-parallel ones. The two differ
    # under EP, and also when expert TP differs from TP, which Megatron's own experts overlook.
    stack.allreduce = False  # type: ignore[attr-defined]
    return stack


def grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows, which stop at its end, with its [out, in] matrix."""
    if not len(rows):  # no token came to this rank; the backward pass must still reach the stack and the rows
        return F.linear(rows, stack[0])
    return F.grouped_mm(rows, stack.mT, offs=ends)


class GroupedLinear(torch.nn.Module):
    adapted_product: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # LoRA's, in the place of the plain one

    def __init__(self, config: TransformerConfig, shape: tuple[int, int, int], axis: int, bias: bool) -> None:
        super().__init__()
        self.weight = expert_stack(config, shape, axis)
        self.bias = expert_stack(config, shape[:2], 0 if axis == 0 else None) if bias else None

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Without the bias."""
        return (self.adapted_product or grouped_product)(rows, self.weight, ends)


class GroupedExperts(torch.nn.Module):
    """All of a rank's experts, in two grouped matrix products."""

    def __init__(self, block: Experts, count: int, config: TransformerConfig, pg_collection: Any) -> None:
        super().__init__()
        self._groups = pg_collection
        width = block.width // pg_collection.expt_tp.size()
        self.linear_fc1 = GroupedLinear(config, (count, 2 * width, block.hidden), 0, block.biases)
        self.linear_fc2 = GroupedLinear(config, (count, block.hidden, width), 1, block.biases)
        self._activation = functools.partial(clamped_swiglu, limit=block.clamp) if block.clamp else swiglu

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """rows: [routed tokens, hidden], expert by expert; counts: rows of each expert; weights: [routed tokens]."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        both = self.linear_fc1(rows, ends)
        if self.linear_fc1.bias is not None:
            owners = torch.searchsorted(ends, torch.arange(len(rows), dtype=ends.dtype, device=ends.device), right=True)
            both = both + repeat_rows(self.linear_fc1.bias, owners)
        output = self.linear_fc2((self._activation(both) * weights[:, None]).to(rows.dtype), ends)
        if self.linear_fc2.bias is not None:  # each expert-TP rank holds it whole, and their outputs are summed
            tp = self._groups.expt_tp
            share = copy_to_tensor_model_parallel_region(self.linear_fc2.bias, tp) / tp.size()
            output = (output + repeat_rows(share, owners) * weights[:, None]).to(rows.dtype)
        return output, None

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        """Under the keys and shapes of Megatron's own experts: [all experts, out, in], with gate above up."""
        return {
            f"{prefix}{name}": sharded_stack(
                f"{prefix}experts.{name}", stack, self._groups, sharded_offsets, halves=2 if "fc1" in name else 1
            )
            for name, stack in self.named_parameters()
        }


def sharded_stack(key: str, stack: Any, groups: Any, outer: tuple[Any, ...] = (), halves: int = 1) -> Any:
    """An `expert_stack` for a checkpoint. It is a factory, so that the optimizer can cut its own tensors alike."""
    ep = groups.ep
    tp = groups.expt_tp
    count = len(stack)
    is_cut = getattr(stack, "tensor_model_parallel", False)

    def place(half: int) -> list[tuple[int, int, int]]:
        return (
            [(len(outer) + 1 + stack.partition_dim, half * tp.size() + tp.rank(), halves * tp.size())] if is_cut else []
        )

    def cut(key: str, tensor: Tensor, replica_id: Any, _flattened_range: None) -> list[ShardedTensor]:
        return [
            ShardedTensor.from_rank_offsets(
                key,
                piece,
                *outer,
                (len(outer), ep.rank() * count + expert, ep.size() * count),
                *place(half),
                replica_id=replica_id,
                prepend_axis_num=len(outer) + 1,
            )
            for expert, own in enumerate(tensor.detach())
            for half, piece in enumerate(own.chunk(halves))
        ]

    def join(pieces: list[Tensor]) -> Tensor:
        return torch.cat(pieces).unflatten(0, (count, -1))

    return ShardedTensorFactory(key, stack, cut, join, (0, 0 if is_cut else tp.rank(), groups.expt_dp.rank()))
