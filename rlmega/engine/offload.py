"""Takes tensors off the GPU and brings them back, in place.

Only the storage under a tensor is freed and allocated again, so every view of it that Megatron holds stays valid.
"""

import mmap
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Stash:
    """Tensors that leave the device together. With `keep=False` their contents are dropped, not copied."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], keep: bool = True) -> None:
        self._tensors, self._keep = tensors, keep
        self._away: list[tuple[torch.UntypedStorage, int]] = []
        self._host = torch.empty(0, dtype=torch.uint8)
        self.changed = True  # since the host's copy was made

    def offload(self) -> None:
        if self._away:
            return
        # Scalars, such as Adam's step counts, are not worth a copy each.
        unique = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in self._tensors() if tensor.dim()
        }
        self._away = [(storage, storage.nbytes()) for storage in unique.values()]
        if self._away and self._keep and self.changed:
            size = sum(size for _, size in self._away)
            if size != len(self._host):  # the optimizer's state appears with its first step
                self._host = _host_buffer(size, pinned=self._away[0][0].device.type == "cuda")
            for on_device, on_host in self._pairs():
                on_host.copy_(on_device, non_blocking=True)
            self.changed = False
        for storage, _ in self._away:  # the allocator reuses the memory only after the copies queued above
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._away:
            storage.resize_(size)
        if self._away and self._keep:
            for on_device, on_host in self._pairs():
                on_device.copy_(on_host, non_blocking=True)
        self._away = []

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        views = (torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage, _ in self._away)
        return zip(views, self._host.split([size for _, size in self._away]), strict=True)


def _host_buffer(size: int, pinned: bool) -> Tensor:
    """Pinned by hand, because torch's own pinned allocator rounds every size up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # pinning takes whole pages, which no other buffer may share
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    if pinned:
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)))
        weakref.finalize(buffer, _unpin, buffer.data_ptr(), pages).atexit = False
    return buffer


def _unpin(address: int, _pages: mmap.mmap) -> None:
    """Holds the pages until no copy is in flight."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
