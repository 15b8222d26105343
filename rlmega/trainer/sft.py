"""Supervised fine-tuning, on the calls that any loop may make. Every rank runs this same function."""

from torch import Tensor

import rlmega
from rlmega import Config, Span


def sft_loss(span: Span) -> Tensor:
    return -span.logprobs


def train(config: Config) -> None:
    with rlmega.open_run(config, models=["actor"], data="examples") as run:
        for _ in run.steps():
            batch = run.collect()
            metrics = run.actor.update(batch, sft_loss)
            run.log({"train/loss": metrics["loss"], "train/loss_tokens": batch.total_tokens})
