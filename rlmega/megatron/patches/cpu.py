"""Lets megatron-core run on CPUs over gloo. It asks torch.cuda for things that it does not need a GPU for."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


@functools.cache
def install() -> None:
    """Call before building any Megatron object, and only when training on CPUs."""
    from megatron.core.tensor_parallel import random as megatron_rng
    from megatron.core.transformer.moe import token_dispatcher

    cpu_tensor_type = torch.Tensor.type

    def tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = cpu_tensor_type(self, *args, **kwargs)
        asked_by_optimizer = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core.optimizer")
        return f"torch.cuda.{result[6:]}" if asked_by_optimizer and isinstance(result, str) else result

    patches: list[tuple[Any, str, Any]] = [
        # Parameters and buffers are placed with these.
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        (torch.Tensor, "cuda", lambda self, *_, **__: self),
        (torch, "zeros", _without_cuda(torch.zeros)),
        (torch, "tensor", _without_cuda(torch.tensor)),
        # The optimizer sorts parameters by comparing type() with "torch.cuda.FloatTensor" and the like.
        (torch.Tensor, "type", tensor_type),
        # CPU work is done when the call returns, so there is nothing to wait for.
        (torch.cuda, "synchronize", lambda *_, **__: None),
        (torch.cuda, "Stream", _IdleStream),
        (torch.cuda, "current_stream", _IdleStream),
        # The RNG tracker and activation recomputation save and restore the GPU's generator; the CPU's stands in.
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (megatron_rng, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
        (megatron_rng, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        # The MoE dispatcher turns its split sizes into numbers only as it copies them from a GPU.
        (token_dispatcher, "maybe_move_tensor_to_cpu", _host_value),
        # Expert TP gathers a different number of tokens from each rank, which gloo refuses.
        (dist, "all_gather", _uneven(dist.all_gather)),
        # Megatron's small fusions go through torch.compile, which on a CPU wants a C++ compiler and many seconds.
        (torch._dynamo.config, "disable", True),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # With one generator in both parts, the tracker warns on every use that "the CPU's" has moved.
    logging.getLogger(megatron_rng.__name__).setLevel(logging.ERROR)


class _IdleStream:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def wait_stream(self, _: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self) -> "_IdleStream":
        return self


def _host_value(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _uneven(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    def gather(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        if all(part.shape == own.shape for part in parts):
            return all_gather(parts, own, group, async_op)
        parts[group.rank()].copy_(own)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    return gather


def _without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make
