"""Changes to a model's weights that are the same on all ranks which hold a weight, and that are undone afterwards."""

import contextlib
import gc
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from rlmega.megatron.model import Model
from rlmega.megatron.offload import OffloadBuffer
from rlmega.megatron.state import model_pieces
from rlmega.megatron.weights import global_name
from rlmega.models.bridge import HEAD, VALUE_BIAS
from rlmega.models.pairs import UP
from rlmega.verify.rounding import flip_bit

_FILL = 0.2  # with it, an adapter adds about a tenth to its matrix


def own_tensors(model: Model) -> dict[Tensor, str]:
    """This rank's parameters and routers' biases, on the device, with their names in Megatron."""
    model.residency.restore_weights()
    return {
        tensor: global_name(chunk, name)
        for chunk in model.chunks
        for name, tensor in chunk.state_dict(keep_vars=True).items()
        if tensor is not None and not name.endswith("_extra_state")
    }


@contextlib.contextmanager
def flipped(model: Model, bit: int | None) -> Iterator[None]:
    """With that bit of every weight flipped: see `flip_bit`."""

    def flip() -> None:
        flip_bit(own_tensors(model), bit)
        _note_change(model)

    flip()
    try:
        yield
    finally:
        flip()


@contextlib.contextmanager
def zeros_filled(model: Model) -> Iterator[None]:
    """A new adapter's B and a new value head are 0, which would hide all that lies before them."""
    model.residency.restore_weights()
    lora = model.role.lora
    filled = []
    for _, piece, _ in model_pieces(model.chunks):
        is_adapter = piece.key.endswith(UP)
        is_head = model.head == "values" and piece.key in (HEAD, VALUE_BIAS)
        if (is_adapter or is_head) and not piece.data.any():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{piece.key} {piece.offset}".encode()))
            spread = _FILL / piece.data.shape[-1] ** 0.5 * (lora.rank / lora.alpha if is_adapter else 1)
            piece.data.copy_(spread * torch.randn(piece.data.shape, generator=generator))
            filled.append(piece.data)
    _note_change(model)
    try:
        yield
    finally:
        model.residency.restore_weights()
        for tensor in filled:
            tensor.zero_()
        _note_change(model)


@contextlib.contextmanager
def discarding(model: Model) -> Iterator[Model]:
    """Frees the model's memory afterwards. Megatron's hooks keep its tensors alive."""
    try:
        yield model
    finally:
        assert model.optimizer
        tensors = [*own_tensors(model), *model.optimizer.gradients(), *model.optimizer.state()]
        OffloadBuffer(lambda: tensors, keep=False).offload()
        gc.collect()
        torch.cuda.empty_cache()


def _note_change(model: Model) -> None:
    """Or an offload would keep the host's older copy."""
    model.residency.frozen.changed = True
    model.residency.trained.changed = True
