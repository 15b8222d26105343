"""What only the ranks together can find out before the first step: that they run the same job, and can save it."""

import hashlib
import itertools
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.paths import PATH_KEYS, PLUGIN_KEYS, map_texts, plugin_file, texts
from rlmega.config.unused import unused_keys
from rlmega.errors import InputError
from rlmega.models.manifest import SHARDS
from rlmega.models.source import ModelSource
from rlmega.trainer.folder import run_folder
from rlmega.trainer.identity import CONTENTS, Identity
from rlmega.trainer.origins import with_bases
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.resume import Start
from rlmega.trainer.room import check_disk, check_memory
from rlmega.world import World

# Each node may keep its files where it likes, and suit these to its size.
_PER_NODE = (*PATH_KEYS, "reward.workers", "reward.concurrency", "trainer.loggers", "trainer.project")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "generation_config.json", "*processor*")
_BLOCK = 2**24
_APPEAR_S = 3  # for a new file to show on another node
_SAME = "Give every node the same command and the same files."


def check_job(config: Config, inputs: Inputs, start: Start, world: World) -> None:
    """All ranks must call it together, and all raise the same InputError."""
    saves = config.trainer.save_every is not None
    if world.size > 1:
        _check_alike(world.gather(_settings(config, inputs, start.identity)), quoted=True)
        if saves:
            _check_shared(run_folder(config), world)
        _check_alike(world.gather(_contents(inputs, start)), quoted=False)
        _check_weights(inputs, world)
    if saves:
        check_disk(config, inputs, start, world)
        check_memory(config, inputs, world)


def _settings(config: Config, inputs: Inputs, identity: Identity) -> dict[str, Any]:
    skipped = (*_PER_NODE, *unused_keys(config, inputs.trainer))
    settings = {name: value for name, value in identity["config"].items() if not name.startswith(skipped)}
    for name in settings.keys() & PLUGIN_KEYS:  # their files are compared by content
        settings[name] = map_texts(settings[name], lambda text: text.rpartition(":")[2])
    return settings


def _contents(inputs: Inputs, start: Start) -> dict[str, Any]:
    identity = start.identity
    contents = {difference.text: identity.get(name) for name, difference in CONTENTS.items()}
    contents["the training data (data.train_files) or its chat template"] = contents.pop(CONTENTS["data_sha256"].text)
    contents["the validation data (data.val_files)"] = contents.pop(CONTENTS["validation"].text)
    for name in PLUGIN_KEYS:
        value = identity["config"][name]
        hashes = map_texts(value, lambda text: identity["plugins"].get(plugin_file(text), ""))
        contents[f"the code that {name} names"] = hashes if any(texts(hashes)) else None
    for source in _sources(inputs):
        files = sorted({path for pattern in _TOKENIZER_FILES for path in source.folder.glob(pattern) if path.is_file()})
        hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        contents[f"the tokenizer or the generation config of {source.key}"] = hashes
    contents["the number of steps"] = inputs.steps
    contents["the checkpoint in trainer.output_dir"] = start.step, start.logged
    return contents


def _check_alike(of_ranks: Sequence[dict[str, Any]], quoted: bool) -> None:
    problems = []
    for name in dict.fromkeys(itertools.chain(*of_ranks)):
        holders = defaultdict(list)
        for rank, found in enumerate(of_ranks):
            holders[json.dumps(found.get(name), sort_keys=True)].append(rank)
        if len(holders) == 1:
            continue
        if quoted:
            problems.append(f"{name} is {', and '.join(f'{v} on {_named(r)}' for v, r in holders.items())}")
        else:
            problems.append(f"{name} differs between {' and '.join(map(_named, holders.values()))}")
    require(not problems, f"The ranks do not run the same job: {'; '.join(problems)}. {_SAME}")


def _check_shared(folder: Path, world: World) -> None:
    """The first rank makes a file of a new name, and the others look for it."""
    name = f".shared_{uuid.uuid4().hex}"
    problem = None
    if world.rank == 0:
        try:
            (folder / name).touch()
        except OSError as error:
            problem = error.strerror
    name, problem = world.gather((name, problem))[0]
    require(not problem, f"trainer.output_dir: cannot write to {folder}: {problem}. Make room, or choose another.")
    deadline = time.monotonic() + _APPEAR_S
    while not (folder / name).exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    sights = world.gather(((folder / name).exists(), folder))
    if world.rank == 0:
        (folder / name).unlink()
    blind = [rank for rank, (seen, _) in enumerate(sights) if not seen]
    if blind:
        raise InputError(
            f"trainer.output_dir is not shared: what rank 0 writes to {sights[0][1]} does not appear in "
            f"{sights[blind[0]][1]} on {_named(blind)}, so no checkpoint could be saved. Choose a folder on a file "
            "system that all nodes share."
        )


def _check_weights(inputs: Inputs, world: World) -> None:
    """Ranks that see the very same files read nothing. Else each copy is read once, whole, by its ranks in turn."""
    for source in _sources(inputs):
        files = [file for model in with_bases(source) for file in _weight_files(model)]
        stamps = world.gather(tuple(map(_stamp, files)))
        if len(set(stamps)) == 1:
            continue
        readers = [rank for rank, stamp in enumerate(stamps) if stamp == stamps[world.rank]]
        sums: dict[Any, int] = defaultdict(int)
        parts = world.gather(_partial_sum(files, readers.index(world.rank), len(readers)))
        for stamp, part in zip(stamps, parts, strict=True):
            sums[stamp] += part
        _check_alike([{f"the content of the weights ({source.key})": sums[stamp]} for stamp in stamps], quoted=False)


def _sources(inputs: Inputs) -> list[ModelSource]:
    reward = inputs.reward_model.source if inputs.reward_model else None
    return list(dict.fromkeys(filter(None, (inputs.policy, inputs.critic, reward))))


def _weight_files(source: ModelSource) -> list[Path]:
    return sorted((source.saved / SHARDS).glob("*.distcp") if source.saved else set(source.tensors.values()))


def _stamp(file: Path) -> tuple[int, ...]:
    """Equal on all nodes that mount one file. A copy has a change time of its own, which no tool carries over."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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


def _named(ranks: Sequence[int]) -> str:
    """As in `rank 3` or `ranks 0-7, 16`."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"
