"""Log-probs over each token's own set of ids, from just those rows of the weight.

A pair is a token with one id of its set. Only the pairs' logits are kept, and they are all that TP ranks exchange
before the gradient of `hidden`.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

_BLOCK_NUMBERS = 2**24  # in the rows that a block of pairs gathers


class SetLogprobs:
    """`ids` holds one set after another, and `sizes` the size of each. A set holds its label once, or is empty.

    The other arguments are those of `linear_logprobs`, with `hidden` as [tokens, H]. Nothing is part of a graph.
    """

    @torch.no_grad()
    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        ids: Tensor,
        sizes: Tensor,
        temperature: float = 1.0,
        tp_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._hidden = hidden
        self._weight = weight
        self._group = tp_group if tp_group is not None and tp_group.size() > 1 else None
        self._tokens = torch.repeat_interleave(sizes, output_size=len(ids))
        own = ids - len(weight) * (self._group.rank() if self._group else 0)
        self._rows = own.clamp(0, len(weight) - 1)
        self._scales = (own == self._rows) / temperature  # 0 where another rank has the row

        def per_token(pairs: Tensor, reduce: str) -> Tensor:
            return torch.segment_reduce(pairs, reduce, lengths=sizes, unsafe=True)  # the check would wait for the GPU

        logits = self._logits()
        below = logits - per_token(logits, "max")[self._tokens]
        logprobs = below - per_token(below.exp(), "sum").log()[self._tokens]
        drawn = (ids == labels[self._tokens]).float()
        self._slopes = drawn - logprobs.exp()  # of a token's log-prob, by each of its logits
        self.logprobs = per_token(logprobs * drawn, "sum")  # 0 for an empty set

    @torch.no_grad()
    def backward(self, d_logprobs: Tensor, weight_grad: Tensor | None) -> Tensor:
        """The gradient of `hidden`, in fp32. The weight's is added to `weight_grad`."""
        d_hidden = torch.zeros_like(self._hidden, dtype=torch.float32)
        d_logits = (d_logprobs[self._tokens] * self._slopes * self._scales)[:, None]
        for block in self._blocks():
            tokens = self._tokens[block]
            rows = self._rows[block]
            d_hidden.index_add_(0, tokens, d_logits[block] * self._weight[rows])
            if weight_grad is not None:
                weight_grad.index_add_(0, rows, (d_logits[block] * self._hidden[tokens]).to(weight_grad.dtype))
        return self._summed(d_hidden)

    def _logits(self) -> Tensor:
        products = torch.empty_like(self._scales)
        for block in self._blocks():
            states = self._hidden[self._tokens[block]].float()
            products[block] = states.mul_(self._weight[self._rows[block]]).sum(1)
        return self._summed(products * self._scales)

    def _blocks(self) -> Iterator[slice]:
        size = max(_BLOCK_NUMBERS // self._weight.shape[1], 1)
        return (slice(start, start + size) for start in range(0, len(self._rows), size))

    def _summed(self, tensor: Tensor) -> Tensor:
        if self._group:
            dist.all_reduce(tensor, group=self._group)
        return tensor
