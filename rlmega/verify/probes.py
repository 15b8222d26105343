"""The prompts and samples that the checks run on: pieces of the job's own text, the same on every rank."""

import io
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import PIL.Image

from rlmega.batch.sample import Sample
from rlmega.batch.sets import SamplingSets
from rlmega.config import Config
from rlmega.data.images import ImageSpan, load_images
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.models.blocks import Tower
from rlmega.rollout.dumps import read_step
from rlmega.runs.inputs import Inputs, SFTInputs

_TEXT = 4096  # tokens
_SET = 7  # ids
_GRID = (2, 3)  # an image's rows and columns of tokens. They differ, so that a mix-up of the two shows
IMAGE_TOKENS = _GRID[0] * _GRID[1] + 2  # with its marks


class Probes:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        tower = inputs.policy.family.tower
        reserved = (*tower.marks, tower.video_token) if tower else ()
        tokens = (token for ids in _passages(config, inputs) for token in ids if token not in reserved)
        self._text = list(itertools.islice(tokens, _TEXT))
        self._random = random.Random(config.trainer.seed)

    def text(self, length: int) -> list[int]:
        start = self._random.randrange(len(self._text))
        return list(itertools.islice(itertools.cycle(self._text), start, start + length))

    def prompt(self, length: int, tower: Tower | None = None) -> Prompt:
        """With a tower, an image of noise lies in the middle of its `length` tokens of text."""
        ids = self.text(length)
        if not tower:
            return Prompt(ids, Row("verify's probe", "", "verify", None, {}))
        rows, columns = _GRID
        before, pad, after = tower.marks
        middle = length // 2
        ids[middle:middle] = [before, *[pad] * (rows * columns), after]
        row = Row("verify's probe", "", "verify", None, {}, (self._noise(rows * tower.side, columns * tower.side),))
        span = ImageSpan(middle + 1, rows, columns, tower.side, PIL.Image.Resampling.BICUBIC, digest="")
        return Prompt(ids, row, [span], reserved=(pad, tower.video_token))

    def group(self, number: int, prompt: Prompt, lengths: Iterable[int]) -> list[Sample]:
        """With responses of those lengths."""
        images = load_images(prompt.row.place, prompt.row.images, prompt.image_spans)
        return [Sample(number, prompt.ids, self.text(length), reward=0.0, images=images) for length in lengths]

    def uneven_group(self, number: int, longest: int, tower: Tower | None) -> list[Sample]:
        """Three samples that share a prompt, of which one is `longest` tokens long."""
        prompt = self.prompt(self._random.randint(1, longest // 4), tower)
        room = longest - len(prompt.ids)
        return self.group(number, prompt, [room, self._random.randint(1, room), self._random.randint(1, room)])

    def with_sets(self, sample: Sample, vocabulary: int) -> Sample:
        """Each holds its token, and a few others from all over the vocabulary."""
        sets = [list({token, *self._random.sample(range(vocabulary), _SET)}) for token in sample.response_ids]
        return replace(sample, sampling_sets=SamplingSets.of(sets))

    def _noise(self, height: int, width: int) -> bytes:
        pixels = np.random.default_rng(self._random.getrandbits(32)).integers(0, 256, (height, width, 3), np.uint8)
        png = io.BytesIO()
        PIL.Image.fromarray(pixels).save(png, "PNG")
        return png.getvalue()


def _passages(config: Config, inputs: Inputs) -> Iterable[Sequence[int]]:
    if isinstance(inputs, SFTInputs):
        return (passage.ids.tolist() for example in inputs.examples for passage in example)
    if config.replays:
        samples = read_step(config.replay_folder, 1, inputs.policy.hf.vocab_size)
        return (sample.prompt_ids + sample.response_ids for sample in samples)
    return (prompt.ids for prompt in inputs.train)
