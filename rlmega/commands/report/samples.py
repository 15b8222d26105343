"""The best and the worst samples of one step: of its dump, or else of the few that were kept."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from rlmega.commands.report.runs import RunRecord
from rlmega.errors import InputError
from rlmega.models.checkpoint.manifest import HF_FILES
from rlmega.rollout.dumps import FORMAT, step_file
from rlmega.runs.samples import DUMPED, KEPT, read_kept
from rlmega.support.terminal import abridged

_SHOWN = 3
_CHARACTERS = 4000  # of a prompt or a response
_TOKENIZER = "tokenizer.json"
_IMAGE = re.compile(r"(<\|\w+\|>)\1{3,}")  # its place in a prompt is one special token, many times


class Shown(NamedTuple):
    reward: float
    group: int
    tokens: int
    truncated: bool
    prompt: str | None  # None without a tokenizer
    response: str | None
    origin: str  # its data source, file and row
    details: list[tuple[str, str]]  # its ground truth, the reward's parts, and the scorer's strings


class Samples(NamedTuple):
    step: int
    scored: int
    unscored: int
    groups: int
    level_groups: int  # whose scored samples all have one reward
    best: list[Shown]
    worst: list[Shown]
    whole: bool = True  # else the counts are of the kept samples alone


class _Entry(NamedTuple):
    reward: float  # NaN if scoring failed
    group: int
    offset: int  # in the file: a step can hold gigabytes, so only the chosen rows are kept
    tokens: int


def steps_with_samples(run: RunRecord) -> list[int]:
    """A resumed run may not yet have come back to the last samples that it kept."""
    kept = {step for step in _steps_in(run.folder / KEPT) if step <= max(run.steps, default=0)}
    return sorted(_steps_in(run.folder / DUMPED) | kept)


def read_samples(run: RunRecord, step: int) -> Samples:
    """Raises InputError if the file is damaged."""
    path = step_file(run.folder / DUMPED, step)
    return _read_dump(run, step, path) if path.exists() else _read_kept(run, step)


def _steps_in(folder: Path) -> set[int]:
    names = (re.fullmatch(r"step_([1-9]\d*)\.jsonl", path.name) for path in folder.glob("*"))
    return {int(name[1]) for name in names if name}


def _read_kept(run: RunRecord, step: int) -> Samples:
    try:
        shown = [_shown(row, row["tokens"], row["prompt"], row["response"]) for row in read_kept(run.folder, step)]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{KEPT}/step_{step}.jsonl is damaged. Choose another --step.") from None
    ranked = sorted(shown, key=lambda each: math.inf if math.isnan(each.reward) else -each.reward)
    is_level = len({each.reward for each in ranked}) <= 1
    better = len(ranked) if is_level else math.ceil(len(ranked) / 2)
    return Samples(step, len(ranked), 0, 0, 0, ranked[:better], ranked[better:][::-1], whole=False)


def _read_dump(run: RunRecord, step: int, path: Path) -> Samples:
    try:
        with path.open("rb") as file:
            entries = list(_index(file, path.name))
            scored = sorted(entry for entry in entries if math.isfinite(entry.reward))
            best = _pick(reversed(scored))
            if scored and scored[0].reward < scored[-1].reward:  # neither side is padded with the other's reward
                best = [entry for entry in best if entry.reward > scored[0].reward]
                worst = _pick(entry for entry in scored if entry.reward < best[-1].reward)
            else:
                worst = []
            tokenizer = _tokenizer(run)
            sides = [[_show(file, entry, tokenizer) for entry in side] for side in (best, worst)]
    except OSError as error:
        raise InputError(f"Cannot read {path.name}: {error.strerror}.") from None
    rewards = defaultdict(set)
    for entry in scored:
        rewards[entry.group].add(entry.reward)
    level = sum(len(distinct) == 1 for distinct in rewards.values())
    return Samples(step, len(scored), len(entries) - len(scored), len(rewards), level, sides[0], sides[1])


def _index(file: BinaryIO, name: str) -> Iterable[_Entry]:
    """The last row of each episode stands for it, as in the kept samples."""
    offset = 0
    episodes: dict[object, _Entry] = {}
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                row = json.loads(line)
                reward = math.nan if row["reward"] is None else float(row["reward"])
                whole = isinstance(row["prompt_ids"], list) and isinstance(row["response_ids"], list)
                entry = _Entry(reward, int(row["group"]), offset, len(row["response_ids"]))
            except (ValueError, LookupError, TypeError, OverflowError):
                whole = False
            if not whole or row.get("format", FORMAT) != FORMAT:
                raise InputError(f"Line {number} of {name} is not a sample of format {FORMAT}. Choose another --step.")
            episode = (entry.group, row["episode"]) if type(row.get("episode")) is int else number
            earlier = episodes[episode].tokens if episode in episodes else 0
            episodes[episode] = entry._replace(tokens=earlier + entry.tokens)
        offset += len(line)
    return episodes.values()


def _pick(ranked: Iterable[_Entry]) -> list[_Entry]:
    """The first few, each for a different prompt."""
    firsts: dict[int, _Entry] = {}
    for entry in ranked:
        firsts.setdefault(entry.group, entry)
    return list(firsts.values())[:_SHOWN]


def _tokenizer(run: RunRecord) -> Any:
    """From the run's checkpoints, the model's folder or the hub's cache. A report downloads nothing."""
    model = str(run.settings.get("model.path", ""))
    files = [*run.folder.glob(f"global_step_*/actor/{HF_FILES}/{_TOKENIZER}")]
    if model:
        for inside in ("", f"{HF_FILES}/", f"actor/{HF_FILES}/", f"global_step_*/actor/{HF_FILES}/"):
            files += Path(model).expanduser().glob(inside + _TOKENIZER)
        with contextlib.suppress(ValueError):  # not a hub name
            cached = try_to_load_from_cache(model, _TOKENIZER)
            if isinstance(cached, str):
                files.append(Path(cached))
    for file in files:
        with contextlib.suppress(Exception):  # the library raises bare ones; the run may be removing this checkpoint
            return Tokenizer.from_file(str(file))
    return None


def _show(file: BinaryIO, entry: _Entry, tokenizer: Any) -> Shown:
    def decode(ids: list[int]) -> str | None:
        with contextlib.suppress(TypeError, OverflowError):  # not token ids
            return tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else None
        return None

    file.seek(entry.offset)
    row = json.loads(file.readline())
    ids = row["response_ids"]
    text = row.get("response")
    if not isinstance(text, str):
        text = decode(ids)
    elif row.get("loss_mask"):  # a conversation: only the ids hold every turn
        text = decode(ids) or text
    prompt = decode(row["prompt_ids"])
    if prompt:
        prompt = _IMAGE.sub(lambda match: f"[{len(match[0]) // len(match[1]):,} x {match[1]}]", prompt)
    return _shown(row, entry.tokens, prompt, text)


def _shown(row: dict[str, Any], tokens: int, prompt: str | None, response: str | None) -> Shown:
    entries = {"ground truth": row.get("ground_truth"), "error": row.get("error")}
    for name in ("extras", "notes"):
        entries |= row[name] if isinstance(row.get(name), dict) else {}
    details = [(name, _as_text(value)) for name, value in entries.items() if value is not None]
    origin = ", ".join(row[name] for name in ("data_source", "source") if isinstance(row.get(name), str))
    reward = math.nan if row["reward"] is None else float(row["reward"])
    texts = [text and abridged(text, _CHARACTERS) for text in (prompt, response)]
    return Shown(reward, int(row["group"]), tokens, bool(row.get("truncated")), texts[0], texts[1], origin, details)


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return abridged(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _CHARACTERS)
