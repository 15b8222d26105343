"""AdamW whose master weights and moments live in host memory.

The arithmetic stays on the device, which is far faster than the host even with the copies: the state comes over a slice
at a time. Megatron's own offloading steps on the CPU, and takes only CUDA parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from torch import Tensor
from torch.optim.adamw import adamw

from rlmega.config.schema import RoleConfig
from rlmega.megatron.gpt import Chunk
from rlmega.megatron.optimizer import MASTER, MOMENTS, Optimizer
from rlmega.megatron.pinned import host_buffer

SLICE = 2**25  # numbers, of 12 bytes each on the device


class HostOptimizer(Optimizer):
    """Megatron's masters stay as tensors without storage, through which it finds the gradients' norm."""

    on_host = True

    def __init__(self, chunks: Sequence[Chunk], role: RoleConfig) -> None:
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._role = role
        self._updates = 0
        self.wait_for_readers: Callable[[], None] = lambda: None  # a checkpoint is written from the state itself
        super().__init__(chunks, role)
        for parameter, share in self.shares.items():
            names = [*MOMENTS, *([MASTER] if parameter.dtype != share.master.dtype else [])]
            rows = (
                host_buffer(len(names) * share.master.nbytes, parameter.is_cuda).view(torch.float32).chunk(len(names))
            )
            self._state[parameter] = dict(zip(names, rows, strict=True))
            if MASTER in names:
                self._state[parameter][MASTER].copy_(share.master)
                share.master.untyped_storage().resize_(0)
        for gradients, size in self._set_aside:
            gradients.untyped_storage().resize_(size)

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        return self._state[parameter]

    @property
    def has_state(self) -> bool:
        return len(self._state) == len(self.shares)

    def drop_state(self) -> None:
        """It cannot step until `take_state`."""
        self._state = {}

    def take_state(self, other: "HostOptimizer") -> None:
        """Of another copy of the model, which has had as many updates."""
        self._state = dict(zip(self.shares, other._state.values(), strict=True))

    def resume(self, updates: int) -> None:
        self._updates = updates

    def state(self) -> Iterator[Tensor]:
        return iter(())

    def _build(self, settings: OptimizerConfig) -> Any:
        """Megatron makes all masters on the device, where they need not fit beside the gradients."""
        self._set_aside = [(gradients, gradients.untyped_storage().nbytes()) for gradients in self.gradients()]
        for gradients, _ in self._set_aside:
            gradients.untyped_storage().resize_(0)
        return super()._build(settings)

    def _apply(self) -> None:
        self.wait_for_readers()
        for parameter, share in self.shares.items():
            assert share.master.grad is not None
            weights = parameter.detach().view(-1)[share.first : share.first + len(share.master)]
            for start in range(0, len(weights), SLICE):
                span = slice(start, start + SLICE)
                state = {name: tensor[span] for name, tensor in self._state[parameter].items()}
                self._step_slice(weights[span], share.master.grad[span], state, share.group)
        self._updates += 1
        for model in self.models:
            model.start_param_sync()
        if any(parameter.is_cuda for parameter in self.shares):
            torch.cuda.synchronize()  # the host may read the state from here on

    def _step_slice(self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        device = weights.device
        here = {name: tensor.to(device, non_blocking=True, copy=True) for name, tensor in state.items()}
        master = here.get(MASTER, weights)
        first, second = (here[name] for name in MOMENTS)
        adamw(
            [master],
            [gradient],
            [first],
            [second],
            [],
            [torch.full((), self._updates, dtype=torch.float32, device=device)],
            fused=True,
            amsgrad=False,
            beta1=self._role.adam_beta1,
            beta2=self._role.adam_beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self._role.adam_eps,
            maximize=False,
        )
        weights.copy_(master)
        for name, tensor in state.items():
            tensor.copy_(here[name], non_blocking=True)
