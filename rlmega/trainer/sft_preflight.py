"""Reads and checks everything that SFT needs, cheapest first, before any process group or model exists."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.layout import check_layout
from rlmega.data.conversations import Conversation, Encoder, Example, load_conversations
from rlmega.launch import Placement
from rlmega.trainer.folder import check_folder
from rlmega.trainer.preflight import Inputs, check_enough, check_weights, open_models


@dataclass
class SFTInputs(Inputs):
    trainer = "sft"
    rows: list[Conversation] = field(default_factory=list)  # those of `examples`
    examples: list[Example] = field(default_factory=list)
    val_examples: list[Example] = field(default_factory=list)

    def contents(self) -> Iterator[Any]:
        return ((row.messages, row.taught, row.tools) for row in self.rows)


def preflight(config: Config, placement: Placement) -> SFTInputs:
    """Raises InputError."""
    check_layout(config.parallel, placement.ranks)
    check_folder(config)
    data, limit = config.data, f"sft.max_tokens ({config.sft.max_tokens})"
    train_rows, val_rows = load_conversations(data.train_files, config), load_conversations(data.val_files, config)
    check_enough(config, train_rows, "rows")

    policy = open_models(config, placement).policy
    policy.check_supported(config.sft.max_tokens)
    inputs = SFTInputs(policy, None, tokenizer=policy.tokenizer(config.model.trust_remote_code))
    encode = Encoder(inputs.tokenizer, policy.stop_ids(inputs.tokenizer), policy.hf.vocab_size, config).encode
    for row in train_rows:
        if example := encode(row):
            inputs.rows.append(row)
            inputs.examples.append(example)
    inputs.val_examples = list(filter(None, map(encode, val_rows)))
    inputs.dropped = len(train_rows) + len(val_rows) - len(inputs.examples) - len(inputs.val_examples)
    check_enough(config, inputs.examples, f"rows within {limit}")
    require(bool(inputs.val_examples) or not val_rows, f"Every row in data.val_files is over {limit}. Raise that.")
    inputs.steps = config.trainer.steps or data.epochs * len(inputs.examples) // data.prompts_per_step
    check_weights(config, inputs)
    return inputs
