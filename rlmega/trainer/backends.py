"""Starts the rollout backend that the config names, with its reward workers."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future

import torch

from rlmega.config import Config
from rlmega.data.rows import Row
from rlmega.distributed.watchdog import Watchdog
from rlmega.distributed.world import World
from rlmega.inference.embedded import EmbeddedRollout
from rlmega.inference.sglang import SGLangRollout
from rlmega.rewards.pool import RewardPool, no_score
from rlmega.rewards.score import Response, Score
from rlmega.rollout.function import open_rollout_function
from rlmega.rollout.replay import ReplayRollout
from rlmega.rollout.request import Rollout
from rlmega.rollout.scheduler import Task
from rlmega.rollout.template import Template
from rlmega.runs.folder import replay_folder, run_folder
from rlmega.trainer.preflight import Inputs


def open_rollout(
    config: Config, inputs: Inputs, world: World, dtype: torch.dtype, watch: Watchdog, stack: contextlib.ExitStack
) -> Rollout:
    policy = inputs.policy
    settings = config.rollout
    if inputs.backend == "replay":
        return ReplayRollout(replay_folder(config), policy.hf.vocab_size, world.rank)
    score: Callable[[Row, Response], Future[Score]] = no_score
    if not config.reward.model.alone:
        score = stack.enter_context(contextlib.closing(RewardPool(config.reward))).submit
    converse, data = open_rollout_function(config)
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
