"""The router and the experts inside Megatron's MoE layer, which carries the tokens between them."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from rlmega.kernels.pointwise import swiglu
from rlmega.megatron.layers import replicated
from rlmega.models.blocks import Experts


class Router(torch.nn.Module):
    """Chooses as transformers does, in fp32. It adds no loss, drops no token, and never moves its bias."""

    expert_bias: Tensor | None

    def __init__(self, experts: Experts, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.experts = experts
        self.weight = replicated(config, experts.count, config.hidden_size)
        self.register_buffer("expert_bias", torch.zeros(experts.count) if experts.sigmoid else None)

    def set_layer_number(self, _: int) -> None:
        """Megatron's routers log their losses under it."""

    def forward(self, hidden: Tensor, _padding: None = None) -> tuple[Tensor, Tensor]:
        """[tokens, experts] twice: the weights, and whether the token goes there."""
        experts = self.experts
        logits = F.linear(hidden.flatten(0, 1).float(), self.weight.float())
        scores = logits.sigmoid() if experts.sigmoid else logits.softmax(-1)
        merit = scores.detach() if self.expert_bias is None else scores.detach() + self.expert_bias
        if experts.top_groups < experts.groups:  # a group is as good as its two best experts
            grouped = merit.unflatten(1, (experts.groups, -1))
            open_groups = _best(grouped.topk(2).values.sum(-1), experts.top_groups)
            merit = grouped.masked_fill(~open_groups[..., None], -torch.inf).flatten(1)
        chosen = _best(merit, experts.per_token)
        weights = scores * chosen
        if experts.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * experts.scale, chosen


def _best(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


class _GroupedLinear(torch.nn.Module):
    """weight: [this rank's experts, out, in]. Expert TP cuts each expert's matrix along `axis`."""

    def __init__(self, config: TransformerConfig, shape: tuple[int, int, int], axis: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(
            torch.zeros(shape, dtype=config.params_dtype, device=torch.cuda.current_device())
        )
        set_tensor_model_parallel_attributes(self.weight, True, axis, 1)
        # Sums the gradient over the ranks that hold the same experts, not over the data-parallel ones. The two differ
        # under EP, and also when expert TP differs from TP, which Megatron's own experts overlook.
        self.weight.allreduce = False  # type: ignore[attr-defined]

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        if not len(rows):  # no token came to this rank; the backward pass must still reach the weight and the rows
            return F.linear(rows, self.weight[0])
        return F.grouped_mm(rows, self.weight.mT, offs=ends)


class GroupedExperts(torch.nn.Module):
    """SwiGLU for all of a rank's experts, in two grouped matrix products."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any) -> None:
        super().__init__()
        self._groups = pg_collection
        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.linear_fc1 = _GroupedLinear(config, (count, 2 * width, hidden), axis=0)
        self.linear_fc2 = _GroupedLinear(config, (count, hidden, width), axis=1)

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """rows: [routed tokens, hidden], expert by expert; counts: rows of each expert; weights: [routed tokens]."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        return self.linear_fc2((swiglu(self.linear_fc1(rows, ends)) * weights[:, None]).to(rows.dtype), ends), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        """Under the keys and shapes of Megatron's own experts: [all experts, out, in], with gate above up."""
        return {
            f"{prefix}{name}": self._sharded(f"{prefix}experts.{name}", weight, sharded_offsets, halves, axis)
            for name, weight, halves, axis in (
                ("linear_fc1.weight", self.linear_fc1.weight, 2, 0),
                ("linear_fc2.weight", self.linear_fc2.weight, 1, 1),
            )
        }

    def _sharded(self, key: str, weight: Tensor, outer: tuple[Any, ...], halves: int, axis: int) -> Any:
        """A factory, so that the optimizer can cut its own tensors of this shape in the same way."""
        ep = self._groups.ep
        tp = self._groups.expt_tp
        count = len(weight)

        def cut(key: str, stack: Tensor, replica_id: Any, _flattened_range: None) -> list[ShardedTensor]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    piece,
                    *outer,
                    (len(outer), ep.rank() * count + expert, ep.size() * count),
                    (len(outer) + 1 + axis, half * tp.size() + tp.rank(), halves * tp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=len(outer) + 1,
                )
                for expert, matrix in enumerate(stack.detach())
                for half, piece in enumerate(matrix.chunk(halves))
            ]

        def join(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).unflatten(0, (count, -1))

        return ShardedTensorFactory(key, weight, cut, join, (0, 0, self._groups.expt_dp.rank()))
