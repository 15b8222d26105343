"""Jobs whose responses outlast a step, and the plain trainer that they are compared with."""

import copy
import json
import shutil
import time

import pytest
import torch
from faults import patch
from plain import TOLERANCE, PlainTrainer
from ranks import configure
from saving import SCORER
from tiny import prompt_rows, read_jsonl, write_jsonl


def long_tailed(folder, model, prompts=40):
    """About one token in twelve ends a response. No prompt comes twice."""
    model = shutil.copytree(model, folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(900, 980)]}))
    (folder / "reward.py").write_text(SCORER)
    return {
        "model.path": model,
        "data.train_files": write_jsonl(folder / "train.jsonl", prompt_rows(prompts)),
        "data.prompts_per_step": 2,
        "data.max_prompt_tokens": 48,
        "rollout.backend": "embedded",
        "rollout.samples_per_prompt": 3,
        "rollout.max_response_tokens": 40,
        "rollout.max_staleness": 2,
        "rollout.dump": True,
        "reward.function": f"{folder}/reward.py:score",
        "reward.workers": 1,
        "actor.lr": 3e-4,
        "critic.lr": 3e-4,
        "trainer.steps": 5,
    }


def draw_slowly():
    """So that a step has its groups while others are still being drawn, as with a model of a real size."""
    from rlmega.inference.embedded import EmbeddedEngine

    decode = EmbeddedEngine._decode

    def slowly(*arguments):
        for _ in decode(*arguments):
            for _ in range(20):  # the scheduler goes on meanwhile
                time.sleep(0.001)
                yield

    patch(EmbeddedEngine, "_decode", slowly)


def dumped(run):
    """The rows of each step."""
    count = len(list(run.glob("rollouts/step_*.jsonl")))
    return [read_jsonl(run / f"rollouts/step_{step}.jsonl") for step in range(1, count + 1)]


def prompts_of(steps):
    """One for each group."""
    return [prompt for rows in steps for prompt in {row["group"]: tuple(row["prompt_ids"]) for row in rows}.values()]


def drawn(row, name):
    """A row's values at the tokens that the model drew."""
    return [value for value, flag in zip(row[name], row.get("loss_mask") or [1] * len(row[name]), strict=True) if flag]


def spans_versions(row):
    return len(set(drawn(row, "versions"))) > 1


class StaleTrainer(PlainTrainer):
    """It keeps every version of its weights. The ratio is against a row's own log-probs, unless the job says not."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.versions = []

    def step(self, rows):
        self.versions.append(copy.deepcopy(self.actor))
        with torch.no_grad():
            gaps = [self.distribution(self.actor, row)[0] - torch.tensor(row["logprobs"]) for row in rows]
        metrics = super().step([row | {"gap": gap.tolist()} for row, gap in zip(rows, gaps, strict=True)])
        del metrics["training/rollout_logprobs_diff_max"]
        if not self.config.algorithm.kl_loss_coef:  # its mean then leaves out samples whose advantage happens to be 0
            del metrics["actor/entropy"]
        return metrics

    @torch.no_grad()
    def named_logprobs(self, row):
        """Each token's, under the version that it names."""
        under = {each: self.distribution(self.versions[each], row)[0] for each in set(drawn(row, "versions"))}
        return [under[each][place].item() if each in under else None for place, each in enumerate(row["versions"])]

    def _policy_losses(self, sample):
        if self.config.algorithm.old_logprobs != "trainer":
            sample = sample | {"old": torch.tensor(drawn(sample, "logprobs"))}
        return super()._policy_losses(sample)


def assert_stream_follows_transformers(run, settings, metrics, in_place=False, trainer=StaleTrainer):
    """Returns the dump. In place, a response goes on from the old weights' cache, so only its start can be checked."""
    steps = dumped(run)
    trainer = trainer(configure(run.with_name("plain"), settings), len(steps))
    logged = {row["step"]: row for row in metrics}
    for step, rows in enumerate(steps, 1):
        for name, value in trainer.step(rows).items():
            margin = 0 if name.endswith(("grad_norm", "lr")) else TOLERANCE
            assert logged[step][name] == pytest.approx(value, rel=TOLERANCE, abs=margin), f"{name} in step {step}"

        oldest = {}
        for row in rows:
            versions = drawn(row, "versions")
            assert versions == sorted(versions) and versions[-1] < step
            assert len(row["response_ids"]) <= settings["rollout.max_response_tokens"]
            oldest[row["group"]] = min(oldest.get(row["group"], step), versions[0])
            checked = versions.count(versions[0]) if in_place else len(versions)
            expected = drawn(row | {"named": trainer.named_logprobs(row)}, "named")
            assert drawn(row, "logprobs")[:checked] == pytest.approx(expected[:checked], abs=TOLERANCE)
        staleness = [step - 1 - version for version in oldest.values()]
        assert len(staleness) == settings["data.prompts_per_step"]
        assert logged[step]["rollout/staleness/max"] == max(staleness) <= settings["rollout.max_staleness"]
        assert logged[step]["rollout/staleness/mean"] == pytest.approx(sum(staleness) / len(staleness))
    return steps
