"""A checksum of every byte of a model's weights, which the ranks compute together.

A model's fingerprint only samples its files, and misses a change to a few tensors.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rlmega.distributed.world import World
from rlmega.models.source import ModelSource
from rlmega.runs.origins import with_bases

_BLOCK = 2**24


def weight_files(source: ModelSource) -> list[Path]:
    """With those of the models under it, if it is adapters."""
    files: list[Path] = []
    for model in with_bases(source):
        files += model.weight_files()
    return files


def stamp(files: Sequence[Path]) -> str:
    """The same on all nodes that mount these very files, until one is written to. A copy has a change time of its own,
    which no tool carries over."""
    statuses = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)]
    return hashlib.sha256(repr(statuses).encode()).hexdigest()


def checksums(files: Sequence[Path], stamps: Sequence[str], world: World) -> list[str]:
    """Of each rank's files. Ranks of one stamp take turns, so each copy is read once. All must call it together."""
    readers = [rank for rank, other in enumerate(stamps) if other == stamps[world.rank]]
    parts = world.gather(_partial_sum(files, readers.index(world.rank), len(readers)))
    totals: dict[str, int] = defaultdict(int)
    for of_rank, part in zip(stamps, parts, strict=True):
        totals[of_rank] += part
    return [f"{totals[of_rank] % 2**256:064x}" for of_rank in stamps]


def _partial_sum(files: Sequence[Path], turn: int, readers: int) -> int:
    """The sum of the hashes of every `readers`th block. The turns' total does not depend on `readers`."""
    blocks = [(file, offset) for file in files for offset in range(0, file.stat().st_size, _BLOCK)]
    total = 0
    for index in range(turn, len(blocks), readers):
        file, offset = blocks[index]
        digest = hashlib.sha256(index.to_bytes(8))
        with file.open("rb") as stream:
            stream.seek(offset)
            digest.update(stream.read(_BLOCK))
        total += int.from_bytes(digest.digest())
    return total
