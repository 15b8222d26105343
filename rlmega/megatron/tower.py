"""transformers' own vision tower, whole on every rank of the first stage.

The TP x CP ranks of a replica share out a micro-batch's images, and exchange what the tower makes of them.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.initialization import no_init_weights

from rlmega.batch.images import share_out
from rlmega.batch.pack import Pack
from rlmega.kernels.rows import repeat_rows
from rlmega.megatron.layers import Adaptable
from rlmega.models.blocks import Tower
from rlmega.models.pixels import decode, encode, patches

# With "flash" in the name, transformers hands over all windows at once. Otherwise it makes a call for each.
_ATTENTION = "rlmega_flash"


def build_tower(tower: Tower, config: TransformerConfig) -> torch.nn.Module:
    """With weights not yet set."""
    with torch.device(torch.cuda.current_device()), no_init_weights():
        model = tower.build(config.params_dtype)
    AttentionInterface.register(_ATTENTION, _attend)
    model.config._attn_implementation = _ATTENTION
    model.patch_embed.proj = _PatchProduct(model.patch_embed.proj)
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
    for parameter in model.parameters():  # each TP rank sees its own images, so Megatron must sum the gradients
        parameter.sequence_parallel = config.sequence_parallel
    # Always. Kept whole, its blocks would take 7 MB for each image token at the published sizes, and short responses
    # can leave a micro-batch nearly all images.
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # which that turned on, and which would keep a frozen tower's graph
    return model


@dataclass
class ImageBatch:
    """This rank's part in a micro-batch's images."""

    pictures: list[Future[np.ndarray]]  # those that it encodes
    size: int  # rows that each rank adds to the exchange
    places: Tensor  # among this rank's rows of embeddings
    sources: Tensor  # for each of those, its row in the exchange
    last: bool  # of an update's micro-batches


class ImageEncoder:
    def __init__(self, chunk: Any, tower: Tower, processor: Any, device: torch.device) -> None:
        self._chunk = chunk
        self._feeds = tower.feeds
        self._processor = processor
        self._device = device
        self._tp = chunk.pg_collection.tp
        self._team = chunk.pg_collection.tp_cp
        self._decoder = ThreadPoolExecutor(4)  # runs ahead of the micro-batches

    def prepare(self, item: Pack, last: bool) -> ImageBatch:
        shares, size, sources = share_out(item.images, self._team.size())
        places = item.image_rows
        if self._chunk.config.sequence_parallel:
            rows = len(item.ids) // self._tp.size()
            places = np.where(places // rows == self._tp.rank(), places % rows, -1)
        mine = (torch.from_numpy(array[places >= 0]).to(self._device) for array in (places, sources))
        pictures = [self._decoder.submit(decode, image) for image in shares[self._team.rank()]]
        return ImageBatch(pictures, size, next(mine), next(mine), last)

    def insert(self, embeddings: Tensor, batch: ImageBatch, trains: bool) -> Tensor:
        """[rows, 1, hidden], with the tower's output in the place of the image tokens' embeddings.

        What it feeds to later layers follows along the second axis, where FedLayer finds it.
        """
        trains = trains and torch.is_grad_enabled()
        pictures = [future.result() for future in batch.pictures]
        batch.pictures = []
        blank = not pictures and trains and batch.last
        if blank:
            # In the last backward pass DDP waits to hear of every weight, and sends its buckets as they fill. So there
            # every rank runs the tower, and all send in the same order.
            side = self._processor.patch_size * self._processor.merge_size
            pictures = [np.zeros((side, side, 3), np.uint8)]
        if pictures:
            pixels, grids = patches(pictures, self._processor, self._device)
            features = encode(self._chunk.visual, pixels, grids)[: 0 if blank else None]
        elif batch.size:  # this rank still has its part in the exchange, in both directions
            features = embeddings.new_zeros(0, 1 + self._feeds, embeddings.shape[-1], requires_grad=trains)
        else:
            return embeddings
        if batch.size and self._team.size() > 1:
            features = F.pad(features, (0, 0, 0, 0, 0, batch.size - len(features)))
            features = gather_from_sequence_parallel_region(features, group=self._team)
        embeddings = F.pad(embeddings, (0, 0, 0, self._feeds)) if self._feeds else embeddings
        return embeddings.index_copy(0, batch.places, repeat_rows(features, batch.sources))


class FedLayer(TransformerLayer):
    """Adds to its output the next of the tower's further outputs, and passes the rest on.

    They travel beside the residual stream, in Megatron's batch axis, and so cross pipeline stages and recomputation.
    """

    def forward(self, hidden_states: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if hidden_states.shape[1] == 1:
            return super().forward(hidden_states, **options)
        stream, fed, later = hidden_states.tensor_split([1, 2], dim=1)
        stream, context = super().forward(stream.contiguous(), **options)
        return torch.cat([stream + fed, later], dim=1), context


class _Linear(Adaptable, torch.nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        if self.adapted_product:
            return self.adapted_product(hidden[:, None], self.weight, self.bias)[:, 0]
        return super().forward(hidden)


class _PatchProduct(torch.nn.Module):
    """A convolution whose kernel covers its whole input is a matrix product, which needs no cuDNN and no TF32."""

    def __init__(self, convolution: torch.nn.Conv3d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        return F.linear(pixels.flatten(1), self.weight.flatten(1), self.bias)


def _attend(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *, scaling: float, cu_seq_lens_q: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """From [1, heads, patches, dim] to [patches, heads, dim]. A patch sees all of its window, and nothing else."""
    edges = cu_seq_lens_q
    if query.is_cuda and query.dtype != torch.float32:
        query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
        longest = int(options["max_length_q"])
        edges = edges.int()
        out = varlen_attn(query, key, value, edges, edges, longest, longest, scale=scaling)
        assert isinstance(out, Tensor)
        return out, None
    lengths: Sequence[int] = edges.diff().tolist()
    windows = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outs = [F.scaled_dot_product_attention(q, k, v, scale=scaling) for q, k, v in windows]
    return torch.cat(outs, dim=2)[0].transpose(0, 1), None
