"""GRPO and PPO as a textbook has them: one process, transformers, one sequence at a time, and none of rlmega's maths.

rlmega is compared with this through its public files alone. The rows that it replays carry this trainer's log-probs,
so the gap that it logs to "the engine" is its distance from transformers.
"""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from unittest import mock

import numpy as np
import pytest
import torch
from ranks import configure, run_job
from tiny import write_steps
from transformers import AutoModel, AutoModelForCausalLM

TOLERANCE = 1e-4
# Adam magnifies the rounding of gradients near epsilon, and delta nets have many. At 1e-8, transformers' own step 3 is
# 7e-5 from fp64.
DELTA_NETS = {"actor.adam_eps": 1e-6, "critic.adam_eps": 1e-6}


def assert_trains_like_transformers(folder, steps, settings, ranks=1, before=None, timeout=300, trainer=None):
    """Returns rlmega's metrics. A row's "gap", one number a token, makes its engine differ from the trainer."""
    settings = {"actor.lr": 3e-4, "critic.lr": 3e-4, "rollout.replay_dir": folder / "replay"} | settings
    config = Path(settings["model.path"]) / "config.json"
    if config.exists() and "linear_attention" in config.read_text():
        settings = DELTA_NETS | settings
    steps = copy.deepcopy(steps)
    trainer = (trainer or PlainTrainer)(configure(folder / "run", settings), len(steps))
    expected = [trainer.step(rows) for rows in steps]
    write_steps(folder / "replay", steps)
    found = run_job(folder / "run", settings, ranks, before, timeout)
    assert_same_metrics(found, expected)
    return found


def assert_same_metrics(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if "actor/grad_norm" in theirs and "training/rollout_logprobs_diff_max" not in theirs:
            assert ours["training/rollout_logprobs_diff_max"] < TOLERANCE
        for name, value in theirs.items():
            margin = 0 if name.endswith(("grad_norm", "lr")) else TOLERANCE
            assert ours[name] == pytest.approx(value, rel=TOLERANCE, abs=margin), f"{name} in step {ours['step']}"


class Critic(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.body = AutoModel.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        self.score = torch.nn.Linear(self.body.config.hidden_size, 1)
        torch.nn.init.zeros_(self.score.weight)
        torch.nn.init.zeros_(self.score.bias)

    def forward(self, row):
        return _at_loss_tokens(self.score(self.body(_ids(row)).last_hidden_state)[0, :, 0], row)


class PlainTrainer:
    def __init__(self, config, steps):
        self.config = config
        self.steps = steps
        self.done = 0
        self.actor = AutoModelForCausalLM.from_pretrained(
            config.model.path, dtype=torch.float32, attn_implementation="eager"
        )
        self.reference = copy.deepcopy(self.actor)
        self.optimizers = {"actor": _adamw(self.actor, config.actor)}
        self.critic = None
        if config.algorithm.advantage == "gae":
            self.critic = Critic(config.critic.path or config.model.path)
            self.optimizers["critic"] = _adamw(self.critic, config.critic)
        self.kl_coef = config.algorithm.kl_reward_coef

    def distribution(self, model, row, whole=False):
        """The log-prob of every response token, and the entropy there. The actor's follow the row's sets and routes."""
        acts = model is not self.reference
        with _held_to(row["routes"], model) if acts and self.config.actor.replay_routing else contextlib.nullcontext():
            logits = model(_ids(row)).logits[0, len(row["prompt_ids"]) - 1 :] / self.config.rollout.temperature
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        if acts and not whole and row.get("sampling_sets"):
            shut = torch.ones_like(logits, dtype=torch.bool)
            for place, ids in enumerate(row["sampling_sets"]):
                shut[place, ids or slice(None)] = False
            logits = logits.masked_fill(shut, -math.inf)
        return torch.distributions.Categorical(logits=logits).log_prob(torch.tensor(row["response_ids"])), entropy

    def _for_kl(self, row, logprobs):
        """Over the whole vocabulary."""
        return self.distribution(self.actor, row, whole=True)[0][_mask(row)] if row.get("sampling_sets") else logprobs

    def step(self, rows):
        """Writes its log-probs into the rows, and returns the metrics."""
        algorithm = self.config.algorithm
        metrics = {}
        self.done += 1
        order = sorted({row["group"] for row in rows})
        samples = []
        with torch.no_grad():
            for row in rows:
                old = self.distribution(self.actor, row)[0]
                row["logprobs"] = (old - torch.tensor(row.get("gap", 0.0))).tolist()
                if row["reward"] is not None and _mask(row).any():
                    ref = self.distribution(self.reference, row)[0]
                    samples.append(row | {"old": old[_mask(row)], "ref": ref[_mask(row)]})
                    samples[-1]["values"] = self.critic(row) if self.critic else None
                    samples[-1]["had_peers"] = [other["group"] for other in rows].count(row["group"]) > 1

        gaps = [torch.tensor(sample["gap"])[_mask(sample)] for sample in samples if "gap" in sample]
        if gaps:
            metrics["training/rollout_logprobs_diff_max"] = torch.cat(gaps).abs().max().item()
        with torch.no_grad():
            penalties = [
                _kl(algorithm.kl_reward_estimator, self._for_kl(s, s["old"]), s["ref"]).double() for s in samples
            ]
        for sample, penalty in zip(samples, penalties, strict=True):
            sample["rewards"] = -self.kl_coef * penalty
            by_turn = torch.tensor(sample.get("turn_rewards", [0] * len(sample["response_ids"])), dtype=torch.float64)
            sample["rewards"] += by_turn[_mask(sample)]
            sample["rewards"][-1] += sample["reward"] - by_turn.sum()
            free = self.config.rollout.max_response_tokens - algorithm.overlong_buffer
            excess = len(sample["response_ids"]) - free
            if algorithm.overlong_buffer and excess > 0:
                sample["rewards"][-1] -= algorithm.overlong_penalty * min(excess / algorithm.overlong_buffer, 1)
        if algorithm.kl_reward_coef:
            kl = fmean(penalty.mean().item() for penalty in penalties)
            metrics |= {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": self.kl_coef}
            if algorithm.kl_target:
                error = np.clip(kl / algorithm.kl_target - 1, -0.2, 0.2).item()
                self.kl_coef *= 1 + error * len(samples) / algorithm.kl_horizon

        parts = np.array_split(order, algorithm.updates_per_step)
        batches = [[sample for sample in samples if sample["group"] in part] for part in parts] * algorithm.epochs
        if self.critic:
            metrics["critic/vf_explained_var"] = self._gae(samples)
            metrics |= self._train("critic", self.done, self.steps, batches, self._value_losses)
        else:
            others = {"rloo": self._rloo, "reinforce++": self._reinforce, "remax": self._remax}
            others.get(algorithm.advantage, self._grpo)(samples)
        warmup = self.config.trainer.critic_warmup
        if self.done > warmup:
            metrics |= self._train("actor", self.done - warmup, self.steps - warmup, batches, self._policy_losses)
        return metrics

    def _grpo(self, samples):
        for sample in samples:
            scores = [other["rewards"].sum().item() for other in samples if other["group"] == sample["group"]]
            advantage = sample["rewards"].sum().item()
            if len(scores) > 1:
                advantage -= fmean(scores)
                advantage /= stdev(scores) + 1e-6 if self.config.algorithm.normalize_std else 1
            elif sample["had_peers"]:
                advantage = 0
            sample["advantages"] = torch.full_like(sample["old"], advantage)

    def _rloo(self, samples):
        for sample in samples:
            rest = [s["rewards"].sum().item() for s in samples if s["group"] == sample["group"] and s is not sample]
            sample["advantages"] = torch.full_like(sample["old"], sample["rewards"].sum().item() - fmean(rest or [0]))

    def _reinforce(self, samples):
        returns = [_to_come(sample["rewards"], self.config.algorithm.gamma) for sample in samples]
        every = torch.cat(returns)
        for sample, own in zip(samples, returns, strict=True):
            sample["advantages"] = (own - every.mean()) / (every.var() + 1e-8).sqrt()

    def _remax(self, samples):
        for sample in samples:
            sample["advantages"] = _to_come(sample["rewards"], 1) - sample["baseline"]

    def _gae(self, samples):
        gamma = self.config.algorithm.gamma
        lam = self.config.algorithm.lam
        for sample in samples:
            values = [*sample["values"].tolist(), 0.0]
            advantages = [0.0]
            for t in reversed(range(len(values) - 1)):
                surprise = sample["rewards"][t].item() + gamma * values[t + 1] - values[t]
                advantages.insert(0, surprise + gamma * lam * advantages[0])
            sample["advantages"] = torch.tensor(advantages[:-1])
            sample["returns"] = sample["advantages"] + sample["values"]
        raw, returns = (torch.cat([sample[name] for sample in samples]) for name in ("advantages", "returns"))
        for sample in samples:
            sample["advantages"] = (sample["advantages"] - raw.mean()) / (raw.var() + 1e-8).sqrt()
        return (1 - raw.var() / (returns.var() + 1e-5)).item()

    def gain(self, logprobs, old, advantages):
        algorithm = self.config.algorithm
        ratio = (logprobs - old).mean().exp() if algorithm.loss == "gspo" else (logprobs - old).exp()
        clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
        if algorithm.loss == "cispo":
            return clipped.detach() * advantages * logprobs
        gain = torch.min(ratio * advantages, clipped * advantages)
        if algorithm.loss == "gspo":
            return gain
        return torch.where(advantages < 0, torch.max(gain, algorithm.dual_clip * advantages), gain)

    def _importance(self, sample):
        rule = self.config.algorithm.importance
        ratios = sample["old"].exp() / torch.tensor(sample["logprobs"])[_mask(sample)].exp()
        ratios = ratios.prod() if rule.level == "sequence" else ratios
        cut = ratios.clamp(rule.low, rule.high)
        return {"none": 1, "truncate": cut, "mask": ratios * (cut == ratios)}[rule.mode]

    def _policy_losses(self, sample):
        algorithm = self.config.algorithm
        logprobs, entropy = (tensor[_mask(sample)] for tensor in self.distribution(self.actor, sample))
        gain = self.gain(logprobs, sample["old"], sample["advantages"]) * self._importance(sample)
        kl = _kl(algorithm.kl_loss_estimator, self._for_kl(sample, logprobs), sample["ref"])
        losses = {"pg_loss": -gain, "entropy": entropy} | ({"kl_loss": kl} if algorithm.kl_loss_coef else {})
        return losses | {"loss": -gain - algorithm.entropy_coef * entropy + algorithm.kl_loss_coef * kl}

    def _value_losses(self, sample):
        values = self.critic(sample)
        clip = self.config.algorithm.value_clip
        held = sample["values"] + (values - sample["values"]).clamp(-clip, clip)
        loss = torch.max((values - sample["returns"]) ** 2, (held - sample["returns"]) ** 2) / 2
        return {"vf_loss": loss, "loss": loss}

    def _train(self, name, step, steps, batches, losses_of):
        role = getattr(self.config, name)
        optimizer = self.optimizers[name]
        history = defaultdict(list)
        lr = role.lr
        if step <= role.lr_warmup_steps:
            lr *= step / role.lr_warmup_steps
        elif role.lr_schedule == "cosine":
            angle = math.pi * (step - role.lr_warmup_steps - 1) / (steps - role.lr_warmup_steps)
            lr = role.min_lr + (lr - role.min_lr) * math.cos(angle / 2) ** 2
        for batch in filter(None, batches):
            terms = [losses_of(sample) for sample in batch]
            losses = {key: self._aggregate([term[key] for term in terms]) for key in terms[0]}
            optimizer.zero_grad(set_to_none=False)  # momentum moves a tower in a step without images too
            losses["loss"].backward()
            parameters = list(itertools.chain(*(group["params"] for group in optimizer.param_groups)))
            losses["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, role.grad_clip or math.inf)
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            for key, value in losses.items():
                history[key].append(value.item())
        return {f"{name}/{key}": fmean(values) for key, values in history.items()} | {f"{name}/lr": lr}

    def _aggregate(self, sequences):
        sums = torch.stack([sequence.sum() for sequence in sequences])
        return {
            "token-mean": torch.cat(sequences).mean(),
            "seq-mean-token-sum": sums.mean(),
            "seq-mean-token-mean": torch.stack([sequence.mean() for sequence in sequences]).mean(),
            "seq-mean-token-sum-norm": sums.mean() / self.config.rollout.max_response_tokens,
        }[self.config.algorithm.aggregation]


def _held_to(routes, model):
    """Every router of transformers ends in a `torch.topk` over its experts, and takes the weights at the result."""
    layers = iter(torch.tensor(routes).unbind(1))
    experts = next(len(tensor) for name, tensor in model.named_parameters() if name.endswith("experts.down_proj"))
    topk = torch.topk

    def chosen(scores, *arguments, **options):
        if scores.shape[-1] != experts:  # it chooses among groups of them
            return topk(scores, *arguments, **options)
        indices = next(layers)
        return scores.gather(-1, indices), indices

    return mock.patch("torch.topk", chosen)


def _adamw(model, role):
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": role.weight_decay}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, betas=(role.adam_beta1, role.adam_beta2), eps=role.adam_eps)


def _kl(estimator, logprobs, ref):
    gap = logprobs - ref
    return {"k1": gap, "abs": gap.abs(), "k2": gap**2 / 2, "k3": (-gap).exp() + gap - 1}[estimator]


def _to_come(rewards, gamma):
    rewards = rewards.tolist()
    return torch.tensor([sum(gamma**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))])


def _ids(row):
    return torch.tensor([row["prompt_ids"] + row["response_ids"][:-1]])


def _mask(row):
    return torch.tensor(row.get("loss_mask") or [1] * len(row["response_ids"]), dtype=torch.bool)


def _at_loss_tokens(tensor, row):
    return tensor[len(row["prompt_ids"]) - 1 :][_mask(row)]
