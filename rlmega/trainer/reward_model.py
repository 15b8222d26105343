"""Runs the reward model on Megatron, under the job's own layout."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config import Config
from rlmega.config.budget import least_budget
from rlmega.config.schema import RoleConfig
from rlmega.data.prompts import Prompt
from rlmega.errors import InputError
from rlmega.megatron.model import Model
from rlmega.rewards.model import Classifier
from rlmega.trainer.batches import all_to_all, plan_for


class RewardModel:
    """It is on the GPUs only while it scores. All ranks must call it together."""

    def __init__(self, config: Config, classifier: Classifier, actor: Model, offloads: bool) -> None:
        self._settings = config.reward.model
        self._offloads = offloads
        self._classifier = classifier
        self._actor = config.actor
        role = RoleConfig(layers=config.actor.layers, share_prompts=False)
        self._model = Model("reward", classifier.source, role, actor.mesh, actor.dtype, head="values", trains=False)
        self._leave()

    def _leave(self) -> None:
        if self._offloads:
            self._model.residency.offload()

    def score(self, samples: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Sample]:
        """This rank's samples, with the model's score added to the reward that they have."""
        mesh = self._model.mesh
        limit = self._classifier.max_tokens
        named = {index * mesh.world.size + mesh.world.rank: sample for index, sample in enumerate(samples)}
        bound = "reward.model.max_tokens" if limit == self._settings.max_tokens else "all the positions that it has"
        asked = []
        causes = {}  # of the samples that the model gives no score
        for name, sample in named.items():
            if sample.reward is None:
                continue
            try:
                ids = self._classifier.encode(prompts[sample.group].row, sample.response or "")
            except InputError as error:  # its template has passed this row with another response
                causes[name] = str(error).removeprefix(f"{prompts[sample.group].row.place}: ")
                continue
            if len(ids) > limit:
                causes[name] = f"the reward model reads at most {limit} tokens ({bound})"
            else:  # with a response of one token, the only target lies at the last token of the text
                asked.append(Sample(name, ids, [0], 0.0))
        scores = self._run(asked)

        def scored(name: int, sample: Sample) -> Sample:
            if sample.reward is None:
                return sample
            score = scores.get(name, math.nan)
            if math.isfinite(score):
                return replace(
                    sample.with_bonus(self._settings.weight * score), extras=sample.extras | {"model": score}
                )
            cause = causes.get(name, f"the reward model gave {score}")
            return replace(sample, reward=None, error=cause, source=prompts[sample.group].row.place)

        return [scored(name, sample) for name, sample in named.items()]

    def _run(self, asked: list[Sample]) -> dict[int, float]:
        """The scores of all ranks' texts, by their groups."""
        mesh = self._model.mesh
        summaries = [item for part in mesh.world.gather([each.summary() for each in asked]) for item in part]
        plan = plan_for(self._model, summaries, updates=1)
        if not plan:
            return {}
        # Only now, since the actor's may have been `auto` while the models loaded.
        least = least_budget(self._classifier.max_tokens, mesh.parallel.tp, cp=1)
        self._model.role.tokens_per_microbatch = max(self._actor.tokens_per_microbatch, least)
        batch = Batch(all_to_all(asked, plan, mesh), plan, mesh.replica)
        values = self._model.forward(batch).values.tolist()
        self._leave()
        own = {sample.group: value for sample, value in zip(batch.samples, values, strict=True)}
        return {group: value for part in mesh.world.gather(own) for group, value in part.items()}
