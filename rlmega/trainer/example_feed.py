"""Gives a run its batches from SFT's examples, and validates it."""

from collections.abc import Mapping, Sequence

import torch

from rlmega.batch.batch import Batch
from rlmega.config.unused import unused_key_warnings
from rlmega.data.order import PromptStream
from rlmega.data.transcripts import Example
from rlmega.runs.inputs import SFTInputs
from rlmega.runs.resume import Start
from rlmega.trainer.batches import new_batch, plan_for
from rlmega.trainer.parts import Parts
from rlmega.trainer.teachers import Teachers


class ExampleFeed:
    """Every rank has all the data, so no tokens travel."""

    def __init__(self, parts: Parts, inputs: SFTInputs, start: Start, teachers: Teachers | None) -> None:
        self._parts = parts
        self._teachers = teachers
        self._val = inputs.val_examples
        self._stream = PromptStream(
            inputs.examples, parts.config.data, parts.config.trainer.seed, inputs.census, start.earlier_mixes
        )
        for warning in unused_key_warnings(parts.config) if parts.config.loop.trains else ():
            parts.display.say(f"warning: {warning}")

    def collect(self, step: int) -> Batch:
        examples = self._stream.batch(step)
        tokens = sum(len(passage.ids) for example in examples for passage in example)
        self._parts.metrics.add({"perf/total_num_tokens": tokens})
        return self._batch(examples, self._parts.config.algorithm.updates_per_step)

    def validate(self, step: int) -> Mapping[str, float]:
        """The mean over all tokens that carry loss. A step's rows run at a time, so it needs no more memory."""
        parts = self._parts
        size = parts.config.data.prompts_per_step
        total = 0.0
        tokens = 0
        kl = 0.0
        taught = 0
        parts.handoff.make_room_for(parts.actor)
        with parts.metrics.phase("testing"):
            for start in range(0, len(self._val), size):
                batch = self._batch(self._val[start : start + size], updates=1)
                if parts.config.algorithm.loss != "none" or not self._teachers:
                    total -= float(parts.mesh.total(parts.actor.forward(batch).logprobs.double().sum()))
                    tokens += batch.total_tokens
                if self._teachers:
                    kl += self._teachers.total_kl(batch)
                    own = [
                        each.loss_tokens for each in batch.samples if parts.config.teacher.path_for(each.data_source)
                    ]
                    taught += int(parts.mesh.total(torch.tensor(sum(own), device=batch.device)))
        sums = {"val/loss": (total, tokens), "val/distill_loss": (kl, taught)}
        return {name: value / count for name, (value, count) in sums.items() if count}

    def position(self) -> None:
        return None

    def _batch(self, examples: Sequence[Example], updates: int) -> Batch:
        parts = self._parts
        passages = [passage for example in examples for passage in example]
        samples = [passage.sample(group) for group, passage in enumerate(passages)]
        plan = plan_for(parts.actor, [sample.summary() for sample in samples], updates)
        batch = new_batch(samples, plan, parts.mesh, parts.lockstep)
        with parts.mesh.world.together("loading images"):
            for sample in batch.samples:  # only this replica's
                sample.images = passages[sample.group].images()
        return batch
