"""The generating half of a step: from prompts to each replica's scored samples, and validation."""

from collections import Counter

from rlmega.batch.balance import plan_updates
from rlmega.batch.sample import Sample, Summary
from rlmega.batch.shard import Shard
from rlmega.config import Config
from rlmega.data.prompts import PromptStream
from rlmega.engine.mesh import Mesh
from rlmega.errors import RolloutError, RunError
from rlmega.rollout.dumps import write_step
from rlmega.rollout.protocol import Harvest, Order, Rollout, Sampling
from rlmega.trainer.display import Display
from rlmega.trainer.folder import run_folder
from rlmega.trainer.handoff import Handoff
from rlmega.trainer.meter import Meter
from rlmega.trainer.metrics import rollout_metrics, validation_metrics
from rlmega.trainer.preflight import Inputs


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        rollout: Rollout,
        handoff: Handoff,
        mesh: Mesh,
        meter: Meter,
        display: Display,
    ) -> None:
        self._config, self._inputs, self._rollout = config, inputs, rollout
        self._handoff, self._mesh, self._meter, self._display = handoff, mesh, meter, display
        self._stream = PromptStream(inputs.train, config.data, config.trainer.seed)

    def generate(self, step: int) -> Shard:
        """Every rank learns all lengths and scores. Tokens go only to the replica that trains on them."""
        config, settings = self._config, self._config.rollout
        prompts = [] if config.replays else self._stream.batch(step)
        sampling = Sampling(settings.max_response_tokens, settings.temperature, settings.top_p, settings.top_k)
        harvest, summaries = self._collect(Order(step, prompts, settings.samples_per_prompt, sampling), "gen")
        self._meter.metrics["timing_s/gen"] -= harvest.reward_wait
        if settings.dump:
            self._dump(step, harvest.samples)
        self._check_scores(summaries, f"step {step}")
        self._meter.add(rollout_metrics(summaries) | {"timing_s/reward": harvest.reward_wait})

        mesh, flops = self._mesh, self._inputs.policy.family.flops()
        plan = plan_updates(
            summaries, config.algorithm.updates_per_step, mesh.replicas, flops, config.actor.share_prompts
        )
        self._meter.add({"perf/dp_imbalance": max((update.imbalance for update in plan), default=1.0)})
        home = {group: replica for update in plan for replica, groups in enumerate(update.groups) for group in groups}
        parcels: list[list[Sample]] = [[] for _ in range(mesh.replicas)]
        for sample in harvest.samples:
            if sample.group in home:
                parcels[home[sample.group]].append(sample)
        received = mesh.world.exchange([parcels[replica] for replica in mesh.replica_of_rank])
        return Shard((sample for parcel in received for sample in parcel), plan, mesh.replica)

    def validate(self, step: int) -> None:
        prompts, settings = self._inputs.val, self._config.rollout.val
        sampling = Sampling(
            self._config.rollout.max_response_tokens, settings.temperature, settings.top_p, settings.top_k
        )
        order = Order(step, prompts, settings.samples_per_prompt, sampling, validation=True)
        _, summaries = self._collect(order, "testing")
        self._check_scores(summaries, "validation")
        self._meter.add(validation_metrics(summaries, prompts, settings.samples_per_prompt))

    def _collect(self, order: Order, phase: str) -> tuple[Harvest, list[Summary]]:
        """This rank's samples, and the summaries of all ranks'. Engines that fail are started again."""
        restarts = 0
        while True:
            with self._meter.phase(phase):
                harvest = self._rollout.collect(order)
                parts = self._mesh.world.gather((harvest.failure, [sample.summary() for sample in harvest.samples]))
            failure = next((failure for failure, _ in parts if failure), None)
            if failure is None:
                return harvest, [summary for _, part in parts for summary in part]
            if restarts == self._config.rollout.sglang.restarts:
                self._handoff.to_trainer()  # the save that follows needs the GPUs
                raise RolloutError(f"After {restarts} restart(s) (rollout.sglang.restarts): {failure}")
            restarts += 1
            self._meter.metrics["rollout/restarts"] += 1
            self._display.say(f"warning: starting the engine again. {failure}")
            self._handoff.recover()

    def _check_scores(self, summaries: list[Summary], when: str) -> None:
        if errors := Counter(summary.error for summary in summaries if summary.reward is None):
            cause = f"{errors.most_common(1)[0][0]}. Tracebacks are in {run_folder(self._config) / 'logs'}."
            if errors.total() == len(summaries):
                raise RunError(f"In {when}, none of the {len(summaries)} responses could be scored: {cause}")
            self._display.say(
                f"warning: in {when}, {errors.total()} of {len(summaries)} responses could not be scored: {cause}"
            )

    def _dump(self, step: int, samples: list[Sample]) -> None:
        world = self._mesh.world
        parts = world.exchange([samples if rank == 0 else [] for rank in range(world.size)])
        if world.rank == 0:
            ordered = sorted((sample for part in parts for sample in part), key=lambda sample: sample.group)
            write_step(run_folder(self._config) / "rollouts", step, ordered)
