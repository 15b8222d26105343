"""`rlmega plan`'s estimates against what runs measured on one GPU.

python -m benchmarks.plan compare RUN... [--gpu-memory GiB]    # finished runs; a config.json in RUN names the model
python -m benchmarks.plan run FOLDER [CASE...]                 # makes short runs from random weights and rollouts
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workload import SHAPES
from rlmega.config.load import load_config
from rlmega.plan.launch import gpu_memory
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Cluster, open_scenario
from rlmega.runs.folder import read_metrics

GRPO = {"algorithm.kl_loss_coef": 0.001}
PPO = {"algorithm.advantage": "gae", "algorithm.kl_reward_coef": 0.001}
LORA = GRPO | {"actor.lora.rank": 32}
# A shape and settings. With `card`, torch may take no more than a GPU of that many GiB has, and `auto` plans for one:
# such a run shows that the budget it chooses fits.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "0.5b-grpo": ("0.5b", GRPO),
    "0.5b-ppo": ("0.5b", PPO),
    "1.5b-lora": ("1.5b", LORA),
    "1.5b-grpo-40gib": ("1.5b", GRPO | {"card": 40}),
    "3b-grpo": ("3b", GRPO),
    "3b-grpo-recompute": ("3b", GRPO | {"actor.recompute": True}),
    "7b-host-optimizer": ("7b", {"actor.offload_optimizer": True}),
    "delta-2b-grpo": ("delta-2b", GRPO),
    "moe-grpo": ("moe", GRPO),
    "tiny": ("tiny", PPO | {"card": 40}),  # only tries this script out; a CPU logs the process's memory
}
TINY = {"num_hidden_layers": 1, "hidden_size": 28, "intermediate_size": 32, "vocab_size": 128}
# About 61,000 tokens: four micro-batches, nearly as full as those of a long step.
PROMPTS = 35
SAMPLES = 8
PROMPT_TOKENS = 256
RESPONSE_TOKENS = 256
STEPS = 2
TOLERANCE = 0.1
_SPAWN = multiprocessing.get_context("spawn")


def compare(folders: list[Path], memory: float) -> None:
    print(
        "| Run | Phase | Estimated, GiB | Measured | Error | Without torch's cache | Error |\n|---|---|" + "---:|" * 5
    )
    errors = []
    times = []
    scratch = tempfile.TemporaryDirectory()
    for folder in folders:
        own_model = [f"model.path={folder}"] if (folder / "config.json").exists() else []
        made_here = (folder / "case.yaml").exists()
        if made_here:  # its rollouts are seeded, so a copy need not bring them
            rollouts = Path(scratch.name) / folder.name
            _write_rollouts(rollouts, AutoConfig.from_pretrained(folder).vocab_size)
            own_model.append(f"rollout.replay_dir={rollouts}")
        config = load_config(folder / "config.yaml", own_model)
        card = CASES[folder.name][1].get("card", 0) * GIB if made_here else 0
        estimate = Estimate(open_scenario(config, "ppo", Cluster(1, 1, card or memory)))
        rows = read_metrics(folder)
        # Adam's moments appear in step 1, and a trainer that stays on the GPU has settled by step 3.
        settled = [row for step, row in rows.items() if step >= min(3 if estimate.stays else 2, max(rows))]
        last = rows[max(rows)]
        times.append(
            f"{folder.name}: {last['timing_s/update_actor']:.1f} s for {last['perf/computed_tokens']:,.0f} tokens"
        )
        for name, phase in estimate.phases().items():
            if name == "save_checkpoint":  # it allocates nothing, and logs the cache that the update left
                continue
            cells = []
            for key in (f"memory/{name}_gib", f"allocated/{name}_gib"):
                measured = max(row.get(key, 0) for row in settled)
                if measured:
                    cells += [f"{measured:.1f}", f"{phase.total / GIB / measured - 1:+.0%}"]
                    errors += [abs(phase.total / GIB / measured - 1)] * key.startswith("memory/")
            if cells:
                print(f"| {folder.name} | {name} | {phase.total / GIB:.1f} | {' | '.join([*cells, '', ''][:4])} |")
    print(f"\n{sum(error <= TOLERANCE for error in errors)} of {len(errors)} phases are within {TOLERANCE:.0%}.")
    print("\nThe last update:", *times, sep="\n")


def run(folder: Path, cases: list[str]) -> list[Path]:
    """Each case has a process of its own, so that it starts with an empty card. Returns the runs that finished."""
    done = []
    turns = [_SPAWN.Event() for _ in cases]
    processes = [
        _SPAWN.Process(target=_run_case, args=(folder, *pair), daemon=True) for pair in zip(cases, turns, strict=True)
    ]
    for process in processes:  # they all import at once
        process.start()
    for case, process, turn in zip(cases, processes, turns, strict=True):
        turn.set()
        process.join()
        if process.exitcode:
            print(f"{case} FAILED: see {folder / case / 'logs'}", flush=True)
        else:
            done.append(folder / case)
    return done


def _run_case(folder: Path, case: str, turn: Any) -> None:
    import rlmega.trainer.job  # noqa: F401
    from rlmega.plan import launch as hook
    from rlmega.runs.metrics import Metrics
    from rlmega.trainer.ppo import train

    if torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0):  # type: ignore[attr-defined]
        print(f"warning: {case} holds GPU memory as it waits, which other cases will count. Run one case at a time.")
    turn.wait()
    shape, settings = CASES[case]
    settings = dict(settings)
    output = folder / case
    shutil.rmtree(output, ignore_errors=True)
    hf = AutoConfig.for_model(**(SHAPES["0.5b"] | TINY if shape == "tiny" else SHAPES[shape]))
    model = folder / "models" / shape
    if not model.exists():
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(hf, dtype=torch.bfloat16).save_pretrained(model)
        gc.collect()
    _write_rollouts(output / "rollouts", hf.vocab_size)
    shutil.copy(model / "config.json", output)
    card = settings.pop("card", None)
    if card:
        hook.gpu_memory = lambda _: card * GIB  # type: ignore[assignment, misc]
    settings |= {"model.path": str(model), "rollout.replay_dir": str(output / "rollouts"), "actor.layers": "torch"}
    settings |= {"trainer.output_dir": str(output), "trainer.save_every": None, "trainer.loggers": []}
    file = output / "case.yaml"
    file.write_text(yaml.safe_dump(settings))
    plain = Metrics.phase

    @contextlib.contextmanager
    def phase(metrics: Metrics, name: str) -> Iterator[None]:
        """A live run empties torch's cache as the engine takes over. A replay has no engine, so this does it."""
        torch.cuda.empty_cache()
        if card and torch.cuda.is_available():
            free, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(min((card * GIB - _outside(free, total)) / total, 1.0))
        with plain(metrics, name):
            yield
        if torch.cuda.is_available():
            peak = _outside(*torch.cuda.mem_get_info()) + torch.cuda.max_memory_allocated()
            metrics.add({f"allocated/{name}_gib": peak / GIB})

    Metrics.phase = phase  # type: ignore[method-assign, assignment]
    train(load_config(file))


def _outside(free: int, total: int) -> int:
    """What is taken on the card, and not by torch's allocator."""
    return total - free - torch.cuda.memory_reserved()


def _write_rollouts(folder: Path, vocab_size: int) -> None:
    """Lengths vary, as real ones do: micro-batches of equal size would flatter the allocator."""
    rng = random.Random(0)

    def ids(most: int) -> list[int]:
        return rng.choices(range(vocab_size), k=rng.randint(most // 2, most))

    folder.mkdir(parents=True)
    for step in range(1, STEPS + 1):
        rows = (
            {"group": group, "prompt_ids": prompt, "response_ids": ids(RESPONSE_TOKENS), "reward": rng.random()}
            for group, prompt in enumerate([ids(PROMPT_TOKENS) for _ in range(PROMPTS)])
            for _ in range(SAMPLES)
        )
        (folder / f"step_{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True, dest="command")
    given = commands.add_parser("compare")
    made = commands.add_parser("run")
    given.add_argument("runs", nargs="+", type=Path)
    given.add_argument("--gpu-memory", type=float, metavar="GiB", help="of the runs' card, if it is not this one")
    made.add_argument("folder", type=Path)
    made.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    options = parser.parse_args()
    if options.command == "compare":
        memory = options.gpu_memory * GIB if options.gpu_memory else gpu_memory()
        return compare(options.runs, memory or parser.error("this machine has no GPU: give --gpu-memory"))
    cases = options.cases or [case for case in CASES if case != "tiny"]
    unknown = set(cases) - set(CASES)
    if unknown:
        parser.error(f"no case is called {min(unknown)}")
    runs = run(options.folder.resolve(), cases)
    compare(runs, gpu_memory() or 80 * GIB)
    parser.exit(len(runs) < len(cases))


if __name__ == "__main__":
    main()
