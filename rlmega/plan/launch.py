"""The estimate at the start of a run: it warns of what cannot fit, and settles `tokens_per_microbatch: auto`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import psutil

from rlmega.config.budget import AUTO, CPU_TOKENS, least_budget
from rlmega.models.blocks import DeltaNet
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Scenario
from rlmega.support.fla import FLA_VERSION, has_fla


def gpu_memory(local_rank: int = 0) -> int:
    """0 without a GPU. The whole card and not what is free, so that the same command comes to the same budget."""
    import torch

    return torch.cuda.get_device_properties(local_rank).total_memory if local_rank < torch.cuda.device_count() else 0


def launch_warnings(job: Scenario) -> Iterator[str]:
    if not job.cluster.memory:
        return
    if any(isinstance(block, DeltaNet) for block in job.actor.kinds) and not has_fla():
        yield (
            f"warning: without fla-core {FLA_VERSION}, the delta nets run in plain torch, which is slower and takes "
            "more memory than is estimated. Install rlmega's `fla` extra."
        )
    estimate = Estimate(job)
    start = "warning: this job is unlikely to fit:"
    problems = list(estimate.problems())
    if problems:
        yield f"{start} {', and '.join(problems)}. `rlmega plan` looks for settings that do."
    host = max(map(estimate.host, estimate.needs))
    installed = psutil.virtual_memory().total
    if host > installed:
        yield f"{start} it keeps {host / GIB:.0f} GiB in a node's {installed / GIB:.0f}. Use more nodes, or LoRA."


def settle_budgets(job: Scenario, gather: Callable[[float], list[float]]) -> list[str]:
    """Writes numbers over the config's `auto`s, where the models read them, and returns what to tell the user.

    All ranks must cut the same micro-batches, so all plan for the smallest of their cards.
    """
    config = job.config
    memory = min(gather(job.cluster.memory))
    roles = {name: role for name, role in config.trained_roles().items() if role.tokens_per_microbatch == AUTO}
    if memory:
        budgets = Estimate(replace(job, cluster=replace(job.cluster, memory=memory))).budgets
    else:
        least = least_budget(job.work.longest, config.parallel.tp, config.parallel.cp)
        budgets = dict.fromkeys(roles, max(CPU_TOKENS, least))
    for name, role in roles.items():
        role.tokens_per_microbatch = budgets[name]
    return [f"auto     {name}.tokens_per_microbatch={budgets[name]}" for name in roles if memory]
