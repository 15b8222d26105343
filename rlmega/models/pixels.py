"""From a sample's images to the tower's input. transformers' processor does the same sums on the host, far slower."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from rlmega.batch.sample import Image


def decode(image: Image) -> np.ndarray:
    """[height, width, 3] bytes."""
    return np.array(PIL.Image.open(io.BytesIO(image.png)))


def patches(pictures: Sequence[np.ndarray], processor: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """[patches, channels x frames x patch x patch] in fp32, and each picture's (frames, rows, columns) of patches.

    The patches that become one token lie together. A picture is a clip whose frames are all the same.
    """
    side = processor.patch_size
    merge = processor.merge_size
    frames = processor.temporal_patch_size
    parts = []
    for picture in pictures:
        pixels = torch.from_numpy(picture).to(device)
        blocks = pixels.view(len(pixels) // (merge * side), merge, side, -1, merge, side, 3)
        parts.append(blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, side * side))
    values = torch.cat(parts) * float(processor.rescale_factor if processor.do_rescale else 1)
    if processor.do_normalize:
        mean, std = (values.new_tensor(each).view(-1, 1, 1) for each in (processor.image_mean, processor.image_std))
        values = (values - mean) / std
    grids = [(1, picture.shape[0] // side, picture.shape[1] // side) for picture in pictures]
    return values.expand(-1, -1, frames, -1).flatten(1), torch.tensor(grids, device=device)


def encode(tower: Any, pixels: Tensor, grids: Tensor) -> Tensor:
    """[tokens, outputs, hidden]: the embeddings, and then what the tower feeds to each of the first layers."""
    result = tower(pixels, grid_thw=grids)
    return torch.stack([result.pooler_output, *(getattr(result, "deepstack_features", None) or ())], dim=1)
