"""The time and the memory of a step's phases, beside `plan`'s estimate."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from rlmega.batch.outputs import Outputs
from rlmega.batch.sample import Sample
from rlmega.data.order import PromptStream
from rlmega.errors import RunError
from rlmega.megatron.model import Model
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Scenario
from rlmega.rollout.request import training_sampling
from rlmega.runs.inputs import Inputs
from rlmega.runs.metrics import Metrics
from rlmega.trainer.handoff import Handoff
from rlmega.verify import passes
from rlmega.verify.engines import Engines
from rlmega.verify.finding import Finding, judged
from rlmega.verify.probes import Probes

_RESPONSES = 256  # at one engine
_RESPONSE_TOKENS = 256
_ASSUMED_CARD = 80 * GIB  # as `rlmega plan` assumes without a GPU


class Timing:
    """Each phase runs on a part of a step, which is enough to fill the memory."""

    def __init__(self, job: Scenario, actor: Model, handoff: Handoff, metrics: Metrics, probes: Probes) -> None:
        self._job = job
        self._actor = actor
        self._handoff = handoff
        self._metrics = metrics
        self._probes = probes
        self._world = actor.mesh.world

    def generation(self, engines: Engines, inputs: Inputs) -> Iterator[Finding]:
        """Of the first step's prompts, as the job samples them."""
        config = self._job.config
        rollout = config.rollout
        group = min(rollout.samples_per_prompt, _RESPONSES)
        most = min(_RESPONSES, engines.capacity)
        count = max(min(math.ceil(config.data.prompts_per_step / engines.count), most // group), 1)
        stream = PromptStream(inputs.train, config.data, config.trainer.seed, inputs.census)
        prompts = [stream.at(place) for place in range(count * engines.count)]
        limit = min(rollout.max_response_tokens, _RESPONSE_TOKENS)
        engines.sync(afresh=True)
        self._metrics.take()
        with self._metrics.phase("gen"):
            drawn = engines.generate(lambda n: prompts[n :: engines.count], group, training_sampling(config, limit))
        if elsewhere := engines.own_memory():
            self._metrics.add({"memory/gen_gib": elsewhere / GIB})
        lengths = [len(sample.response_ids) for own in drawn.values() for sample in own]
        yield self._finding("generation time", "gen", f"{len(lengths):,} responses", sum(lengths))

    def update(self, name: str, model: Model) -> Iterator[Finding]:
        """With a learning rate of 0."""
        samples = self._full_microbatches(model)
        batch = passes.batch_of(model, samples)

        def loss(outputs: Outputs, _slots: Tensor) -> Tensor:
            return outputs.main.sum() / batch.total_tokens

        phase = f"update_{model.name}"
        self._handoff.make_room_for(model)
        self._actor.residency.restore_weights()  # in a step they wait out the critic's turn
        model.residency.restore_for_update()
        self._metrics.take()
        with self._metrics.phase(phase):
            result = model.update(batch, range(len(batch.samples)), loss, 0.0, self._job.config.rollout.temperature)
        tokens = sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples)
        cause = None if math.isfinite(result.grad_norm) else "the gradient is not finite on the job's longest samples"
        yield self._finding(name, phase, f"{len(samples):,} of the longest samples", tokens, cause)

    def sync(self, engines: Engines) -> Iterator[Finding]:
        self._handoff.to_trainer()
        self._metrics.take()
        error = engines.sync(afresh=False).error
        if error:
            raise RunError(error)
        yield self._finding("sync time", "update_weights", f"the weights to {engines.count} engine(s)")

    def _full_microbatches(self, model: Model) -> list[Sample]:
        """Two for each pipeline stage of each replica, unless a step has fewer."""
        work = self._job.work
        wanted = 2 * model.mesh.parallel.pp * model.capacity
        prompt = min(work.prompt_tokens, work.longest - 1)
        response = work.longest - prompt
        size = min(work.group, math.ceil(wanted / response))
        groups = min(work.prompts, math.ceil(wanted / (prompt + size * response)) * model.mesh.replicas)
        probes = self._probes
        return [each for n in range(groups) for each in probes.group(n, probes.prompt(prompt), [response] * size)]

    def _finding(self, name: str, phase: str, what: str, tokens: int = 0, cause: str | None = None) -> Finding:
        """Of the slowest rank, and of the fullest."""
        of_ranks = self._world.gather(self._metrics.take())
        seconds = max(each[f"timing_s/{phase}"] for each in of_ranks)
        memory = max(each[f"memory/{phase}_gib"] for each in of_ranks)
        job = self._job
        cluster = replace(job.cluster, memory=job.cluster.memory or _ASSUMED_CARD)
        planned = Estimate(replace(job, cluster=cluster)).needs[phase].total / GIB
        speed = f", {tokens / seconds:,.0f} tokens/s" if tokens else ""
        used = f"{memory:.1f} GiB of the GPU, and plan estimates {planned:.1f}"
        if not job.cluster.memory:
            used = f"{memory:.1f} GiB in a rank's process, and plan estimates {planned:.1f} on a GPU"
        text = f"{seconds:.3g} s for {what}{speed}; {used}"
        return judged(name, text, cause, seconds=seconds, tokens=tokens, memory_gib=memory, planned_gib=planned)
