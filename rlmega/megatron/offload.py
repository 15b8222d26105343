"""Takes tensors off the GPU and brings them back, in place.

Only the storage under a tensor is freed and allocated again, so every view of it that Megatron holds stays valid.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rlmega.megatron.optimizer import Optimizer
from rlmega.megatron.pinned import host_buffer


class OffloadBuffer:
    """Tensors that leave the device together. With `keep=False` their contents are dropped, not copied."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: bool = True) -> None:
        self._tensors = tensors
        self._keep = keep
        self._away: dict[torch.UntypedStorage, int] = {}  # with the bytes that each had
        self._host: dict[torch.UntypedStorage, Tensor] = {}
        self.changed = True  # since the host's copy was made

    def offload(self) -> None:
        if self._away:
            return
        # Scalars, such as Adam's step counts, are not worth a copy each.
        self._away = {
            tensor.untyped_storage(): tensor.untyped_storage().nbytes() for tensor in self._tensors() if tensor.dim()
        }
        if self._keep and self.changed:
            # Adam's moments appear with its first step, and then get a buffer of their own.
            new = {storage: size for storage, size in self._away.items() if storage not in self._host}
            if new:
                buffer = host_buffer(sum(new.values()), pinned=next(iter(new)).device.type == "cuda")
                self._host |= dict(zip(new, buffer.split(list(new.values())), strict=True))
            for storage in self._away:
                self._host[storage].copy_(_bytes(storage), non_blocking=True)
            self.changed = False
        for storage in self._away:  # the allocator reuses the memory only after the copies queued above
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._away.items():
            storage.resize_(size)
            if self._keep:
                _bytes(storage).copy_(self._host[storage], non_blocking=True)
        self._away = {}


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Residency:
    """Which of a model's tensors are on the device."""

    def __init__(self, chunks: Sequence[torch.nn.Module], optimizer: Optimizer | None) -> None:
        parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
        self.frozen = OffloadBuffer(lambda: (each for each in parameters if not each.requires_grad))  # copied once
        self.trained = OffloadBuffer(lambda: (each for each in parameters if each.requires_grad))
        self.gradients = OffloadBuffer(optimizer.gradients if optimizer else list, keep=False)
        self.optimizer_state = OffloadBuffer(optimizer.state if optimizer else list)

    def offload_optimizer(self) -> None:
        self.gradients.offload()
        self.optimizer_state.offload()

    def offload(self) -> None:
        self.offload_optimizer()
        self.trained.offload()
        self.frozen.offload()

    def restore_weights(self) -> None:
        self.frozen.restore()
        self.trained.restore()

    def restore_for_update(self) -> None:
        self.frozen.restore()
        for buffer in (self.trained, self.gradients, self.optimizer_state):
            buffer.restore()
            buffer.changed = True
