"""`rlmega sft`."""

from typing import Any

from rlmega.commands.ppo import add_trainer


def register(commands: Any) -> None:
    add_trainer(commands, "sft", "fine-tune on given responses", "sums_sft")
