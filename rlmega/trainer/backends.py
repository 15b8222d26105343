"""Starts the engine that the config names, with its scheduler and its reward workers."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future

import torch

from rlmega.config import Config
from rlmega.data.rows import Row
from rlmega.distributed.watchdog import Watchdog
from rlmega.distributed.world import World
from rlmega.inference import fp8
from rlmega.inference.adapters import Served, served_adapters
from rlmega.inference.embedded import EmbeddedEngine
from rlmega.inference.engine import Engine
from rlmega.inference.sglang import SGLangEngine
from rlmega.inference.sync import InProcessSync, IpcSync, NamedTensors, WeightSync
from rlmega.models.positions import positions
from rlmega.rewards.pool import RewardPool, no_score
from rlmega.rewards.score import Response, Score
from rlmega.rewards.unscored import goes_unscored
from rlmega.rollout.endpoint.server import Endpoint
from rlmega.rollout.episode import RolloutTask
from rlmega.rollout.function import open_rollout_function
from rlmega.rollout.scheduler import Scheduler
from rlmega.rollout.template import Template
from rlmega.runs.inputs import Inputs
from rlmega.trainer.agreement import PROBE_TOKENS, probe_ids
from rlmega.trainer.handoff import Inference
from rlmega.trainer.preflight import allow_images, image_layout


def open_inference(
    config: Config, inputs: Inputs, task: RolloutTask, world: World, dtype: torch.dtype, stack: contextlib.ExitStack
) -> Inference:
    """SGLang goes on starting after this has returned."""
    served = served_adapters(inputs.policy, config.actor, inputs.backend)
    engine, sync = _open_engine(config, inputs, world, dtype, served, task.stopping)
    stack.callback(engine.close)
    sync.convert = converter(config, inputs)
    scheduler = stack.enter_context(contextlib.closing(Scheduler(engine, task)))
    return Inference(engine, scheduler, sync, probe_of(config, inputs), served)


def converter(config: Config, inputs: Inputs) -> Callable[[NamedTensors], NamedTensors] | None:
    """Into the engine's own number format, if it has one."""
    convert = fp8.rounded if inputs.backend == "embedded" else fp8.quantized
    return functools.partial(convert, family=inputs.policy.family) if config.rollout.quantization else None


def probe_of(config: Config, inputs: Inputs) -> list[int]:
    return probe_ids(inputs.train or inputs.val, min(PROBE_TOKENS, config.context))


def _open_engine(
    config: Config, inputs: Inputs, world: World, dtype: torch.dtype, served: Served, stopping: Callable[[], bool]
) -> tuple[Engine, WeightSync]:
    if inputs.backend == "embedded":
        embedded = EmbeddedEngine(inputs.policy, dtype, config.rollout.embedded_batch, world, served)
        return embedded, InProcessSync(embedded)
    server = SGLangEngine(config, inputs.policy, dtype, world, stopping)
    return server, IpcSync(server, inputs.policy.family, config.rollout.bucket_mib)


def open_task(
    config: Config, inputs: Inputs, watchdog: Watchdog, stack: contextlib.ExitStack, scores: bool
) -> RolloutTask:
    """Only a rank that drives an engine `scores`. The others start no worker and no endpoint."""
    reward = config.reward
    pool = stack.enter_context(contextlib.closing(RewardPool(reward))) if scores else None
    converse, data = open_rollout_function(config)
    own = config.rollout.function and scores

    def score(row: Row, response: Response) -> Future[Score]:
        has_scorer = reward.scores_each and not goes_unscored(row, config)
        return pool.submit(row, response) if pool and has_scorer else no_score(row, response)

    return RolloutTask(
        Template(inputs.tokenizer, data, inputs.policy.stop_ids(inputs.tokenizer), image_layout(config, inputs)),
        converse,
        score,
        config.trainer.seed,
        context=min(config.context, *(positions(source.family.hf) for source in inputs.sources)),
        stopping=lambda: watchdog.terminated,
        timeout_s=config.rollout.function_timeout_s if own else None,
        endpoint=stack.enter_context(contextlib.closing(Endpoint(config.rollout.endpoint))) if own else None,
        score_group=pool.submit_group if pool and reward.group_function else None,
        allow_images=functools.partial(allow_images, config, inputs),
    )
