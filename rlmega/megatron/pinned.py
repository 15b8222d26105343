"""Host memory that a GPU copies to and from at full speed."""

import mmap
import weakref

import torch
from torch import Tensor


def host_buffer(size: int, pinned: bool) -> Tensor:
    """Bytes, all zero. Pinned by hand, because torch's own pinned allocator rounds every size up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # pinning takes whole pages, which no other buffer may share
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    if pinned:
        pages.madvise(mmap.MADV_HUGEPAGE)  # most of the time of pinning goes to page faults
        buffer[:: mmap.PAGESIZE].zero_()  # torch's threads share them, where the driver would take them one by one
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)))
        # On the storage, since a view in another dtype does not keep this tensor alive.
        weakref.finalize(buffer.untyped_storage(), _unpin, buffer.data_ptr(), pages).atexit = False
    return buffer


def _unpin(address: int, _pages: mmap.mmap) -> None:
    """Holds the pages until no copy is in flight."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
