"""Reads a model's gradient off its ranks, as whole tensors under the names that transformers and PEFT give them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from rlmega.megatron.model import Model
from rlmega.megatron.state import model_pieces
from rlmega.megatron.weights import Weights
from rlmega.models.bridge import HEAD, VALUE_BIAS
from rlmega.models.pairs import DOWN, UP, is_routed
from rlmega.verify.rounding import bound

_VALUE_HEAD = {HEAD: "score.weight", VALUE_BIAS: "score.bias"}
Named = dict[str, Tensor]


def added_weights(model: Model) -> Named:
    """The adapters and the value head, on the first rank's host."""
    return _on_first_rank(model, dict(_added(model, Tensor.detach)))


def read_gradient(model: Model) -> tuple[Named, list[str]]:
    """The last update's, on the first rank's host, and the names of the tensors whose copies differ between ranks."""
    world = model.mesh.world
    if model.chunks[0].adapters is not None:
        own = dict(_added(model, lambda parameter: _summed_gradient(model, parameter)))
        norms = {name: _norm(tensor) for name, tensor in own.items()}
        return _on_first_rank(model, own), _unequal(world.gather(norms), model.dtype)
    gradient = {}
    norms = {}
    weights = Weights(model.chunks, model.source, critic=model.head == "values")
    for name, tensor in weights.export(lambda parameter: _summed_gradient(model, parameter)):
        norms[name] = _norm(tensor)
        if world.rank == 0:
            gradient[name] = tensor.to("cpu", copy=True)
    return gradient, _unequal(world.gather(norms), model.dtype)


def _summed_gradient(model: Model, parameter: Tensor) -> Tensor:
    """Of this rank's shard. Each data-parallel rank holds the sum only for the range that it updates."""
    assert model.optimizer
    if not parameter.requires_grad:
        return torch.zeros_like(parameter)
    gradient = parameter.main_grad.view(-1)  # type: ignore[attr-defined]
    whole = torch.zeros_like(gradient)
    share = model.optimizer.shares.get(parameter)
    if share:
        span = slice(share.first, share.first + len(share.master))
        whole[span] = gradient[span]
    if getattr(parameter, "allreduce", True):
        dist.all_reduce(whole, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    else:
        dist.all_reduce(whole, group=parallel_state.get_expert_data_parallel_group())
    return whole.view_as(parameter).to(parameter.dtype)


def _added(model: Model, read: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """What `read` gives for this rank's adapters and value head. Each of those is whole, an expert's too."""
    flat: dict[Tensor, Tensor] = {}
    for parameter, piece, _ in model_pieces(model.chunks):
        name = piece.key
        if not (name.endswith((DOWN, UP)) or (model.head == "values" and name in _VALUE_HEAD)):
            continue
        if parameter not in flat:
            flat[parameter] = read(parameter).reshape(-1)
        start = int(piece.data.storage_offset() - parameter.storage_offset())
        tensor = flat[parameter][start : start + piece.data.numel()].view_as(piece.data).to("cpu", copy=True)
        yield (name.format(piece.offset[0]), tensor[0]) if is_routed(name) else (_VALUE_HEAD.get(name, name), tensor)


def _on_first_rank(model: Model, own: Named) -> Named:
    """From the first rank that holds each."""
    world = model.mesh.world
    earlier = {name for names in world.gather(list(own))[: world.rank] for name in names}
    new = {name: tensor for name, tensor in own.items() if name not in earlier}
    received = world.all_to_all([new if rank == 0 else {} for rank in range(world.size)])
    return {name: tensor for of_rank in received for name, tensor in of_rank.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float32))


def _unequal(of_ranks: list[dict[str, float]], dtype: torch.dtype) -> list[str]:
    """Copies that have been reduced together are the same, and those that each rank computes nearly so."""
    norms = defaultdict(list)
    for own in of_ranks:
        for name, norm in own.items():
            norms[name].append(norm)
    tolerance = bound(torch.finfo(dtype).eps)
    finite = {name: each for name, each in norms.items() if math.isfinite(sum(each))}
    return [name for name, each in finite.items() if max(each) - min(each) > tolerance * max(each)]
