"""Tries every layout, and ranks those that fit by a rough model of the trainer's time."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlmega.config.budget import AUTO, MOST_TOKENS
from rlmega.config.layout import check_engines, divisors, layout_problem
from rlmega.config.overrides import check_overrides
from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.errors import InputError
from rlmega.plan.engines import SGLANG_PROCESS, engine_memory
from rlmega.plan.model import ModelPlan
from rlmega.plan.phases import USABLE, Estimate, trainer_process
from rlmega.plan.scenario import MIB, Scenario

# Round figures for an H100 node, each a second. Only their ratios matter.
_FLOPS = 500e12  # half of its peak, as the updates in docs/benchmarks.md reach
_MEMORY = 3e12
_NVLINK = 300e9
_NETWORK = 40e9  # bytes
_LAYERS = 500  # that Python can launch, forward and backward
_WAITING = 1.03  # for each axis whose ranks meet in every layer: a guess, which gives a tie to the simpler layout
_MOST_CP = 8
_FRACTIONS = [n / 20 for n in range(2, 19)]  # of rollout.memory_fraction


def candidates(job: Scenario) -> Iterator[Estimate]:
    """Every legal layout at the budgets that `auto` gives it, and again with recomputation if memory is short."""
    config = job.config
    for layout in _layouts(job):
        for recompute in (False, True):
            with contextlib.suppress(InputError):  # the config's transformer_overrides rule this out
                actor, critic = (_tuned(role, recompute) for role in (config.actor, config.critic))
                tuned = replace(config, parallel=layout, actor=actor, critic=critic)
                for name, role in tuned.trained_roles().items():
                    check_overrides(name, role, layout)
                trial = Estimate(replace(job, config=tuned))
                yield trial
                if min(trial.budgets.values()) >= MOST_TOKENS and trial.peak <= USABLE * job.cluster.memory:
                    break


def ranked(estimates: list[Estimate]) -> list[Estimate]:
    """Those that fit with room to spare, the fastest first. Each layout comes once."""
    best: dict[str, Estimate] = {}
    for estimate in sorted((each for each in estimates if not any(each.problems(USABLE))), key=seconds):
        best.setdefault(repr(estimate.job.config.parallel), estimate)
    return list(best.values())


def with_best_engine(job: Scenario) -> Scenario:
    """SGLang on the fewest GPUs whose cache is as large as its weights or holds the whole step, and no more memory
    than that step can use. Failing that, on the most GPUs."""
    if job.backend != "sglang":
        return job
    axes = min(int(math.log2(job.cluster.gpus)), 5)  # the most that the layout, which is not chosen yet, can have
    room = USABLE * job.cluster.memory - trainer_process(axes) - SGLANG_PROCESS
    # A small card has no room for the default bucket beside two sets of weights.
    bucket = min(job.config.rollout.bucket_mib, 2 ** int(math.log2(job.cluster.memory / MIB / 32)))
    for tp in divisors(job.cluster.per_node):
        try:
            check_engines(tp, job.cluster.per_node, job.actor.divisible())
        except InputError:
            continue
        for fraction in _FRACTIONS:
            rollout = replace(job.config.rollout, tp=tp, memory_fraction=fraction, bucket_mib=bucket, offload="auto")
            trial = replace(job, config=replace(job.config, rollout=rollout))
            engine = engine_memory(trial)
            if fraction > _FRACTIONS[0] and fraction * (job.cluster.memory - SGLANG_PROCESS) + engine.scratch > room:
                break
            best = trial
            cache = engine.cache
            if cache >= engine.sequences * job.work.longest * engine.token:
                return best
        if cache >= engine.weights:
            break
    return best


def overrides(estimate: Estimate) -> dict[str, Any]:
    """The settings that turn the config into this estimate's."""
    job = estimate.job
    config = estimate.job.config
    settings = {f"parallel.{name}": size for name, size in vars(config.parallel).items()}
    for name, role in config.trained_roles().items():
        settings |= {f"{name}.tokens_per_microbatch": estimate.budgets[name], f"{name}.recompute": role.recompute}
    if job.backend == "sglang":
        settings |= {f"rollout.{key}": getattr(config.rollout, key) for key in ("tp", "memory_fraction", "bucket_mib")}
    if job.backend == "embedded" and config.rollout.tp > 1:
        settings["rollout.tp"] = 1
    if job.generates:
        settings["rollout.offload"] = "auto" if estimate.stays else "always"
    return settings


def seconds(estimate: Estimate) -> float:
    """For one update of each model that trains."""
    return sum(_update_seconds(estimate.models[name], budget) for name, budget in estimate.budgets.items())


def _update_seconds(model: ModelPlan, budget: int) -> float:
    job = model.job
    parallel = model.parallel
    family = model.family
    batches = model.batches(budget)
    tp = parallel.tp
    pp = parallel.pp
    cp = parallel.cp
    hf = family.hf
    cost = family.flops()
    tokens = batches.work / batches.number
    hidden = hf.hidden_size * job.width
    passes = 4 if model.settings.get("recompute_granularity") == "full" else 3  # the backward pass counts as two

    def link(ranks: int) -> float:
        """For a group that spans this many consecutive ranks."""
        return _NVLINK if ranks <= job.cluster.per_node else _NETWORK

    # A token in one layer. TP gathers and scatters it twice in a pass, CP gathers its key and value, and EP sends it
    # to its experts and back.
    compute = cost.of(1, job.work.longest // 2, 0) / hf.num_hidden_layers / tp / _FLOPS
    gathered = max(block.gathered_values() for block in family.kinds) * job.width
    dispatched = max(block.dispatched_values() for block in family.kinds) * job.width
    away = (parallel.ep - 1) / parallel.ep + (parallel.etp or tp) - 1
    traffic = 4 * hidden * (tp - 1) / tp / link(tp)
    traffic += gathered * (cp - 1) / tp / link(tp * cp)
    traffic += 2 * dispatched * away / tp / link(model.expert_ranks)
    layer = max(tokens * (passes * compute + (passes - 1) * traffic), passes / 3 / _LAYERS)

    times = []
    for stage, (chunks, state) in enumerate(zip(model.stages, model.states, strict=True)):
        head = 3 * tokens * cost.of(0, 0, 1) / tp / _FLOPS if stage == pp - 1 and not model.scores else 0
        # However few its tokens, a micro-batch reads the weights in each pass, and adds to every gradient.
        sweep = (passes * state.weights + 2 * state.gradients) / _MEMORY
        times.append(sum(map(len, chunks)) * layer + head + sweep + (pp > 1) * 2 * tokens * hidden / tp / _NETWORK)
    pipeline = sum(times) + (batches.number - 1) * max(times)
    copies = job.replicas * cp  # which reduce their gradients, and gather the new weights
    reduction = 1.5 * max(state.gradients for state in model.states) * (copies - 1) / copies
    waiting = _WAITING ** sum(size > 1 for size in (tp, cp, parallel.ep))
    return pipeline * waiting + reduction / link(job.cluster.gpus // pp)


def _layouts(job: Scenario) -> Iterator[ParallelConfig]:
    gpus = job.cluster.gpus
    sizes = divisors(job.cluster.gpus)
    models = [family.divisible() for family in (job.actor, job.critic, job.reward) if family]
    mixture = any(model.has_experts for model in models)
    contexts = [size for size in sizes if size <= _MOST_CP]
    for tp, pp, cp in itertools.product(divisors(job.cluster.per_node), sizes, contexts):
        for ep, etp in itertools.product(sizes if mixture else [1], [None, 1] if mixture and tp > 1 else [None]):
            layout = ParallelConfig(tp=tp, pp=pp, cp=cp, ep=ep, etp=etp)
            if pp <= min(model.layers for model in models) and not layout_problem(layout, gpus, models):
                yield layout


def _tuned(role: RoleConfig, recompute: bool) -> Any:
    return replace(role, tokens_per_microbatch=AUTO, recompute=recompute)
