"""An update on agents' episodes, as a trie, with the prompt alone shared, and with sharing off.

python -m benchmarks.workload FOLDER
python -m benchmarks.episodes FOLDER

Each turn reasons and answers, and a tool replies. The history drops the reasoning, so each turn is its own sample.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.timing import time_in_turns
from rlmega.batch import trie
from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.distributed.launch import Placement
from rlmega.distributed.meeting import Meeting
from rlmega.distributed.world import join_world
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Model
from rlmega.models.source import ModelSource

EPISODES = 8
TURNS = 8
PROMPT = 2000
REASONING = 200
ANSWER = 50
TOOL_OUTPUT = 500
MOST_SHARED = {"Trie": 10**9, "Prompt alone": PROMPT, "Sharing off": 0}


def episodes(groups: int, vocabulary: int) -> list[Sample]:
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(vocabulary), k=count)

    def episode(group: int, history: list[int]) -> Sample:
        turns = []
        for _ in range(TURNS):
            answer = ids(ANSWER)
            turns.append(Sample(group, history, ids(REASONING) + answer, 0.0))
            history = history + answer + ids(TOOL_OUTPUT)
        return replace(turns[-1], earlier=tuple(turns[:-1]))

    prompts = [ids(PROMPT) for _ in range(groups)]
    return [episode(group, prompt) for group, prompt in enumerate(prompts) for _ in range(EPISODES)]


def update(actor: Model, batch: Batch, most_shared: int) -> int:
    """Returns the tokens that it computed."""
    shared_length = trie.shared_length

    def capped(one: np.ndarray, other: np.ndarray) -> int:
        return min(shared_length(one, other), most_shared)

    with mock.patch.object(trie, "shared_length", capped):
        return actor.update(
            batch, batch.updates[0], lambda outputs, _: -outputs.logprobs.sum() / batch.size, 0.0
        ).tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--budget", type=int, default=16384, help="tokens of a micro-batch, on every side")
    options = parser.parse_args()
    mesh = Mesh(join_world(Meeting(Placement.from_environment()), torch.device("cuda", 0)), ParallelConfig(), 0)
    source = ModelSource(str(options.folder / "model"))
    role = RoleConfig(tokens_per_microbatch=options.budget, layers="torch")
    actor = Model("actor", source, role, mesh, torch.bfloat16)
    samples = episodes(options.groups, source.hf.vocab_size)
    batch = Batch(samples, plan_updates([each.summary() for each in samples], 1, 1, source.family.flops(), True), 0)
    tokens: dict[str, int] = {}

    def side(name: str) -> Callable[[], None]:
        return lambda: tokens.update({name: update(actor, batch, MOST_SHARED[name])})

    timings = time_in_turns({name: side(name) for name in MOST_SHARED}, rounds=3)
    print("| | Computed tokens | Seconds | Against the trie | Activations, GiB |\n|---|---|---|---|---|")
    for name, (ms, mib) in timings.items():
        print(f"| {name} | {tokens[name]:,} | {ms / 1e3:.2f} | {ms / timings['Trie'].ms:.2f}x | {mib / 1024:.1f} |")


if __name__ == "__main__":
    main()
