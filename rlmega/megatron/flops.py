"""The work that an update has really done."""

from collections.abc import Sequence

from rlmega.batch.balance import Flops
from rlmega.batch.pack import Pack


def update_flops(cost: Flops, packs: Sequence[Pack], targets: int, lora: bool, tower_trains: bool) -> float:
    """Forward and backward. A frozen weight gets no gradient, and the adapters' own work is not counted."""
    tokens = sum(item.tokens for item in packs)
    pairs = sum(item.pairs for item in packs)
    flops = 3 * cost.of(tokens, pairs, targets)
    if lora:
        flops -= cost.of(tokens, 0, targets)
    image_tokens = sum(sum({image.png: image.tokens for image in item.images}.values()) for item in packs)
    tower_passes = 1 + tower_trains * (1 if lora else 2)
    return flops + image_tokens * cost.per_image_token * tower_passes
