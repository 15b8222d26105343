"""Images in a run of tokens: their positions, and which rank encodes which."""

import itertools
from collections.abc import Sequence

import numpy as np

from rlmega.batch.balance import partition
from rlmega.batch.sample import Image


def place_images(positions: np.ndarray, images: Sequence[Image]) -> None:
    """Turns the [3, tokens] positions of a prompt, and of all that continues it, from plain text's into mRoPE's.

    An image's tokens share one time, and count their row and column from there. Text goes on after its longer side.
    """
    for image in images:
        stop = image.start + image.tokens
        grid = np.indices((1, image.rows, image.columns)).reshape(3, -1)
        positions[:, image.start : stop] = positions[0, image.start] + grid
        positions[:, stop:] += max(image.rows, image.columns) - image.tokens


def share_out(images: Sequence[Image], ranks: int) -> tuple[list[list[Image]], int, np.ndarray]:
    """The distinct images that each rank encodes, the rows to which every rank pads its output, and the row of each
    token of `images` once those outputs are concatenated."""
    distinct = list({image.png: image for image in images}.values())
    shares = [[distinct[index] for index in part] for part in partition([image.tokens for image in distinct], ranks)]
    size = max(sum(image.tokens for image in share) for share in shares)
    first: dict[bytes, int] = {}
    for rank, share in enumerate(shares):
        starts = itertools.accumulate((image.tokens for image in share), initial=rank * size)
        first |= dict(zip((image.png for image in share), starts, strict=False))
    rows = [first[image.png] + np.arange(image.tokens) for image in images]
    return shares, size, np.concatenate([np.empty(0, np.int64), *rows])
