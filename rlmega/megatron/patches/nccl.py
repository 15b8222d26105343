"""Keeps NCCL's buffers out of Megatron's process groups of one rank.

Megatron runs collectives on such groups too, and NCCL gives each of them 390 MiB on a Hopper card, which no offload can
move. With one channel a group takes 11 MiB, and loses nothing, since it sends nothing.
"""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

_create_group = parallel_state.create_group


def install() -> None:
    parallel_state.create_group = _create_lean_group


def _create_lean_group(ranks: list[int], **options: Any) -> dist.ProcessGroup:
    if len(ranks) == 1 and not options.get("backend"):  # Megatron names one only for its gloo groups
        options["pg_options"] = lean = dist.ProcessGroupNCCL.Options()
        lean.config.min_ctas = lean.config.max_ctas = 1
        lean._timeout = options.get("timeout") or lean._timeout  # torch warns if the two differ
    return _create_group(ranks, **options)
