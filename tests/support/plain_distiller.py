"""Distillation from whole logits, on top of the plain trainer."""

import torch
from plain import PlainTrainer, _ids, _mask
from transformers import AutoModelForCausalLM


def frozen(path):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def distributions(student, teacher, row, temperature=1.0):
    """At the tokens that carry loss, over the student's ids."""
    start = len(row["prompt_ids"]) - 1
    logits = [model(_ids(row)).logits[0, start:][_mask(row)] / temperature for model in (student, teacher)]
    return [torch.distributions.Categorical(logits=each[:, : student.config.vocab_size]) for each in logits]


def exact_kl(kind, student, teacher):
    pair = (teacher, student) if kind == "forward_kl" else (student, teacher)
    return torch.distributions.kl_divergence(*pair)


class PlainDistiller(PlainTrainer):
    load_teacher = staticmethod(frozen)

    def __init__(self, config, steps):
        super().__init__(config, steps)
        paths = {None: config.teacher.path} | config.teacher.by_source
        self.teachers = {source: path and self.load_teacher(path) for source, path in paths.items()}

    def gain(self, logprobs, old, advantages):
        return 0 * logprobs if self.config.algorithm.loss == "none" else super().gain(logprobs, old, advantages)

    def _policy_losses(self, sample):
        algorithm = self.config.algorithm
        losses = super()._policy_losses(sample)
        teacher = self.teachers.get(sample.get("data_source"), self.teachers[None])
        term = self._distill(sample, teacher) if teacher else 0 * losses["loss"]
        if algorithm.loss == "none":
            del losses["pg_loss"]
        return losses | {"distill_loss": term, "loss": losses["loss"] + algorithm.distill_coef * term}

    def distributions(self, teacher, sample):
        return distributions(self.actor, teacher, sample, self.config.rollout.temperature)

    def _distill(self, sample, teacher):
        kind = self.config.algorithm.distill_loss
        ours, theirs = self.distributions(teacher, sample)
        if kind != "sampled":
            return exact_kl(kind, ours, theirs)
        drawn = torch.tensor(sample["response_ids"])[_mask(sample)]
        ratio = ours.log_prob(drawn).exp() / sample["old"].exp()
        cut = ratio * (2 / ratio.detach()).clamp(max=1)
        return cut * (ours.log_prob(drawn) - theirs.log_prob(drawn)).detach()
