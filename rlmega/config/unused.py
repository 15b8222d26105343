"""The keys that a run does not read, because another setting turns them off."""

from rlmega.config.rl import ADVANTAGE_NAMES, LOSS_NAMES
from rlmega.config.schema import Config
from rlmega.config.sft import RL_ONLY

_GENERATION = (
    *("rollout.samples_per_prompt", "rollout.top_", "rollout.function", "rollout.tools.", "rollout.val."),
    "algorithm.refill_rounds",
)


def unused_keys(config: Config, trainer: str) -> tuple[str, ...]:
    """By prefix. An advantage or a loss of the user's own may read any key of `algorithm`."""
    algorithm = config.algorithm
    rules: list[tuple[bool, tuple[str, ...]]] = [
        (trainer == "sft", RL_ONLY),
        (trainer != "sft", ("sft.",)),
        (config.replays, ("data.", "reward.", *_GENERATION)),
        (not config.has_critic, ("critic.",)),
        (not config.reward.model.path, ("reward.model.",)),
        (not config.rollout.tools.functions, ("rollout.tools.max_", "rollout.tools.timeout_s")),
        (not config.rollout.val.temperature, ("rollout.val.top_",)),
    ]
    if algorithm.advantage in ADVANTAGE_NAMES and algorithm.loss in LOSS_NAMES:
        rules += [
            (not config.has_critic, ("algorithm.lam", "algorithm.value_clip")),
            (algorithm.advantage not in ("gae", "reinforce++"), ("algorithm.gamma",)),
            (algorithm.advantage != "grpo", ("algorithm.normalize_std",)),
            (algorithm.loss != "ppo", ("algorithm.dual_clip",)),
            (not algorithm.kl_loss_coef, ("algorithm.kl_loss_estimator",)),
            (not algorithm.kl_reward_coef, ("algorithm.kl_reward_estimator",)),
            (algorithm.kl_target is None, ("algorithm.kl_horizon",)),
            (not algorithm.overlong_buffer, ("algorithm.overlong_penalty",)),
            (
                algorithm.importance.mode == "none",
                ("algorithm.importance.level", "algorithm.importance.low", "algorithm.importance.high"),
            ),
        ]
    for name, role in config.trained_roles().items():
        rules.append((role.lr_schedule == "constant", (f"{name}.min_lr",)))
        rules.append((not role.lora.rank, (f"{name}.lora.alpha", f"{name}.lora.targets", f"{name}.lora.exclude")))
    return tuple(prefix for applies, prefixes in rules if applies for prefix in prefixes)
