"""Checks the samples that a loop makes itself, before they run."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from rlmega.batch.sample import Sample
from rlmega.batch.sets import SamplingSets
from rlmega.errors import UsageError
from rlmega.megatron.model import Model
from rlmega.models.positions import positions


def checked(samples: Sequence[Sample], models: Sequence[Model]) -> list[Sample]:
    """Copies that every model can run. One without a reward gets 0. Raises UsageError."""
    vocabulary = min(model.source.hf.vocab_size for model in models)
    longest = min(min(model.capacity + 1, positions(model.source.family.hf)) for model in models)
    copies = []
    for number, sample in enumerate(samples):
        if not isinstance(sample, Sample):
            raise UsageError(
                f"make_batch takes a list of rlmega.Sample, and item {number} is a {type(sample).__name__}."
            )
        problem = next(filter(None, (_problem(each, vocabulary, longest) for each in sample.episode)), None)
        if problem:
            raise UsageError(f"make_batch cannot take sample {number}: {problem}.")
        copies.append(
            replace(
                sample,
                prompt_ids=list(map(int, sample.prompt_ids)),
                response_ids=list(map(int, sample.response_ids)),
                reward=float(sample.reward or 0),
                versions=None if sample.logprobs is None else sample.versions,
            )
        )
    return copies


def digest(samples: Sequence[Sample]) -> str:
    """Short, and the same on ranks that hold the same samples."""
    fields = [(each.group, each.prompt_ids, each.response_ids, each.loss_mask, each.reward) for each in samples]
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:8]


def _problem(sample: Sample, vocabulary: int, longest: int) -> str | None:
    for name, ids in (("prompt_ids", sample.prompt_ids), ("response_ids", sample.response_ids)):
        if not len(ids) or not all(isinstance(token, Integral) and 0 <= int(token) < vocabulary for token in ids):
            return f"its {name} must be a list of one or more token ids below {vocabulary}"
    for name in ("loss_mask", "logprobs", "turn_rewards"):
        values = getattr(sample, name)
        if values is not None and len(values) != len(sample.response_ids):
            return f"its {name} has {len(values)} values, and its response {len(sample.response_ids)} tokens"
    if sample.logprobs is not None and sample.versions is not None and len(sample.versions) != len(sample.logprobs):
        return f"its versions has {len(sample.versions)} values, and its logprobs {len(sample.logprobs)}"
    if sample.sampling_sets is not None and not _sets_fit(sample):
        return "its sampling_sets are not those of its response. Set them to None"
    if sample.routes is not None and len(sample.routes) != len(sample.prompt_ids) + len(sample.response_ids) - 1:
        return "its routes are not those of its tokens. Set them to None"
    if any(flag not in (0, 1) for flag in sample.loss_mask or ()):
        return "its loss_mask must hold 0s and 1s"
    if not isinstance(sample.group, Integral) or not math.isfinite(sample.reward or 0):
        return "its group must be an integer, and its reward finite"
    length = len(sample.prompt_ids) + len(sample.response_ids)
    if length > longest:
        return (
            f"it has {length} tokens, and the models' positions and micro-batches hold {longest}. "
            "Shorten it, or raise tokens_per_microbatch"
        )
    return None


def _sets_fit(sample: Sample) -> bool:
    """A loop may have changed the tokens of a sample that it collected."""
    sets = sample.sampling_sets
    if not isinstance(sets, SamplingSets) or len(sets) != len(sample.response_ids):
        return False
    return bool((sets.ids == np.repeat(sample.response_ids, sets.sizes)).sum() == np.count_nonzero(sets.sizes))
