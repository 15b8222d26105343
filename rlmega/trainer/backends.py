"""Starts the rollout backend that the config names, with its reward workers."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future

import torch

from rlmega.config import Config
from rlmega.data.rows import Row
from rlmega.rewards.pool import RewardPool, no_score
from rlmega.rewards.score import Response, Score
from rlmega.rollout.dialogue import open_dialogue
from rlmega.rollout.embedded import EmbeddedRollout
from rlmega.rollout.live import Task
from rlmega.rollout.protocol import Rollout
from rlmega.rollout.replay import ReplayRollout
from rlmega.rollout.sglang import SGLangRollout
from rlmega.rollout.template import Template
from rlmega.trainer.folder import replay_folder, run_folder
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.watch import Watch
from rlmega.world import World


def open_rollout(
    config: Config, inputs: Inputs, world: World, dtype: torch.dtype, watch: Watch, stack: contextlib.ExitStack
) -> Rollout:
    policy, settings = inputs.policy, config.rollout
    if inputs.backend == "replay":
        return ReplayRollout(replay_folder(config), policy.hf.vocab_size, world.rank)
    score: Callable[[Row, Response], Future[Score]] = no_score
    if not config.reward.model.alone:
        score = stack.enter_context(contextlib.closing(RewardPool(config.reward))).submit
    converse, data = open_dialogue(config)
    template = Template(inputs.tokenizer, data)
    task = Task(
        template,
        policy.stop_ids(inputs.tokenizer),
        converse,
        score,
        config.trainer.seed,
        lambda: watch.terminated,
        settings.function_timeout_s if settings.function else None,
    )
    rollout: Rollout
    if inputs.backend == "sglang":
        rollout = SGLangRollout(settings, policy, dtype, config.context, task, world, run_folder(config) / "logs")
    else:
        rollout = EmbeddedRollout(policy.hf, dtype, settings.embedded_batch, task, world)
    stack.callback(rollout.close)
    return rollout
