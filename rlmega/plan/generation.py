"""How long the engines take for a step's responses."""

from rlmega.models.blocks import Experts
from rlmega.plan import hardware, parameters
from rlmega.plan.engines import engine_memory
from rlmega.plan.scenario import Scenario

_SLICES = 48  # of the longest response


class Generation:
    """Of one engine, which has its share of the responses."""

    def __init__(self, job: Scenario) -> None:
        self._job = job
        self._shape = job.engine_shape
        self._memory = engine_memory(job)
        self._lengths = job.lengths
        self._cost = job.actor.flops()
        self._responses = job.work.prompts * job.work.group / job.engines
        self._speed = hardware.memory_speed(job.cluster)
        self._experts = next((block for block in job.actor.kinds if isinstance(block, Experts)), None)
        routed = sum(parameters.count(layer).routed for layer in job.actor.layers)
        self._routed_share = routed / self._shape.tp / parameters.in_engine(job.actor, self._shape)

    def seconds(self, staleness: int, rereads: bool = False) -> float:
        """With responses that may last that many further steps. `rereads` is for an engine that sleeps in between."""
        work = self._job.work
        prompts = self._reading(self._responses / work.group * work.prompt_tokens)
        synchronous = prompts + self._until_the_last_ends()
        if not staleness:
            return synchronous
        position = self._lengths.mean_position
        tokens = self._responses * self._lengths.mean
        passes = self._lengths.longest_of(work.prompts * work.group) / (staleness + 1)  # at least, in each step
        room = min(self._memory.sequences, self._responses * (staleness + 1), self._cached(position))
        batch = max(min(room, tokens / passes), 1)
        decoding = max(tokens / batch, passes) * self.decoding(batch, work.prompt_tokens + position)
        again = self._reading(batch * (work.prompt_tokens / work.group + position)) if rereads else 0
        return min(synchronous, prompts + again + decoding)

    def decoding(self, batch: float, context: float) -> float:
        """Seconds for one token of each of `batch` responses, which have that many tokens before it."""
        job = self._job
        shape = self._shape
        layers = len(job.actor.layers)
        unread = (1 - self._experts.per_token / self._experts.count) ** batch if self._experts else 0
        weights = self._memory.weights * (1 - self._routed_share * unread) / self._speed
        products = batch * self._cost.of(1, 0, 1) / shape.tp / hardware.FLOPS
        requests = max(batch / shape.dp, 1) * (context * self._memory.token / self._speed + hardware.REQUEST_S)
        hidden = batch * job.actor.hf.hidden_size * job.width
        meetings = 2 * layers * hardware.all_reduce_seconds(job.cluster, shape.tp, hidden)
        return layers * hardware.LAYER_S + max(weights, products) + requests + meetings

    def _until_the_last_ends(self) -> float:
        """Those that the cache cannot hold at a length wait for another turn."""
        work = self._job.work
        width = self._lengths.longest_of(work.prompts * work.group) / _SLICES
        seconds = 0.0
        for part in range(_SLICES):
            position = (part + 0.5) * width
            running = max(self._responses * self._lengths.still_running(position), 1)
            batch = max(min(running, self._cached(position)), 1)
            seconds += width * running / batch * self.decoding(batch, work.prompt_tokens + position)
        return seconds

    def _cached(self, position: float) -> float:
        """The responses of that length that an engine holds at once."""
        job = self._job
        if job.backend != "sglang":
            return job.config.rollout.embedded_batch
        return self._memory.cached_tokens / (job.work.prompt_tokens / job.work.group + position)

    def _reading(self, tokens: float) -> float:
        return tokens * self._cost.of(1, self._job.work.prompt_tokens / 2, 0) / self._shape.tp / hardware.FLOPS
