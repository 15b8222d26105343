"""What an estimate starts from: the GPUs, the models' shapes, and the size of a step."""

from dataclasses import dataclass

from rlmega.batch.work import Work
from rlmega.config import Config
from rlmega.config.checks import check_fits
from rlmega.config.rl_checks import check_recipe
from rlmega.models.families import Family
from rlmega.models.source import ModelSource
from rlmega.rollout.dumps import count_steps, read_step

GIB = 2**30
MIB = 2**20


@dataclass(frozen=True)
class Cluster:
    gpus: int
    per_node: int
    memory: float  # of each GPU


@dataclass(frozen=True)
class Scenario:
    config: Config
    cluster: Cluster
    work: Work
    backend: str | None  # of the rollouts; SFT has none
    actor: Family
    critic: Family | None = None
    reward: Family | None = None

    @property
    def width(self) -> int:
        """Bytes of a weight or an activation."""
        return 4 if self.config.model.dtype == "fp32" else 2

    @property
    def generates(self) -> bool:
        return self.backend in ("sglang", "embedded")

    @property
    def replicas(self) -> int:
        parallel = self.config.parallel
        return self.cluster.gpus // (parallel.tp * parallel.pp * parallel.cp)


def largest_step(config: Config, vocab_size: int) -> Work:
    """The largest that the config allows, or that its replay files hold."""
    data = config.data
    rollout = config.rollout
    if config.loop.data != "prompts":
        return Work(data.prompts_per_step, 1, 1, config.sft.max_tokens - 1, config.sft.max_tokens)
    if not config.replays:
        lengths = data.max_prompt_tokens, rollout.max_response_tokens, config.context
        return Work(data.prompts_per_step, rollout.samples_per_prompt, *lengths)
    work = Work()
    available = count_steps(config.replay_folder)
    for step in range(1, min(config.trainer.steps or available, available) + 1):
        work = work.holding(read_step(config.replay_folder, step, vocab_size))
    return work


def open_scenario(config: Config, trainer: str, cluster: Cluster) -> Scenario:
    """For a machine other than this one: it reads no weights or data, and takes SGLang to be installed there."""
    if trainer == "ppo":
        check_recipe(config)
    backend = "replay" if config.replays else config.rollout.backend.replace("auto", "sglang")
    actor = ModelSource(config.model.path)
    critic = actor.critic(config)
    reward = None
    if config.reward.model.path and not config.replays:
        reward = ModelSource(config.reward.model.path, "reward.model.path").family
    work = largest_step(config, actor.hf.vocab_size)
    check_fits(config, work.longest, "The longest sample")
    for name, source in (("actor", actor), ("critic", critic)):
        if source:
            source.check_supported(work.longest)
            lora = getattr(config, name).lora
            if lora.rank:
                source.family.adapted(name, lora)  # refuses targets that name nothing
    families = actor.family, critic.family if critic else None, reward
    return Scenario(config, cluster, work, backend if trainer == "ppo" else None, *families)
