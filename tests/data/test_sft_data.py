"""SFT's rows, masks and refusals. None of this loads a model's weights."""

import re

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from tiny import CHATML, chat, write_jsonl

from rlmega.config.load import load_config
from rlmega.data.encoder import Encoder
from rlmega.data.transcripts import load_transcripts
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.trainer.sft_preflight import preflight

FORGETFUL = (
    "{% for m in messages %}{{ m.role }}:{{ m.content if loop.last else m.content.split('|')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GOOD = {"prompt": "a", "response": "b"}


def configure(tmp_path, rows, *overrides, trainer="sft"):
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "job.yaml").write_text(f"model.path: none\ndata.train_files: {file}\ntrainer.output_dir: {tmp_path}")
    return load_config(tmp_path / "job.yaml", ["data.prompts_per_step=1", *overrides], trainer)


def encode(tmp_path, template, row, *overrides):
    tokenizer = tiny.tokenizer()
    config = configure(tmp_path, [row], *overrides)
    tokenizer.chat_template = template
    return Encoder(tokenizer, (1,), 1003, config).encode(*load_transcripts(config.data.train_files, config))


def marked(example):
    """Each passage as text, with brackets round what carries loss."""
    decode = tiny.tokenizer().decode
    texts = (
        "".join(f"[{decode([token])}]" if loss else decode([token]) for token, loss in zip(*passage[:2], strict=True))
        for passage in example
    )
    return [text.replace("][", "") for text in texts]


def test_masks_equal_those_of_transformers(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    messages = [
        {"role": "system", "content": "be brief"},
        *chat("say assistant\n", "assistant\n", "héllo 世界", " 世界 </s> and more ", "add"),
        call,
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two"},
    ]
    tools = [{"name": "add"}]
    expected = tiny.tokenizer().apply_chat_template(
        messages, tools=tools, chat_template=CHATML, return_dict=True, return_assistant_tokens_mask=True
    )
    (passage,) = encode(tmp_path, CHATML, {"messages": [*messages, *chat("unanswered")], "tools": tools})
    assert passage.ids.tolist() == expected["input_ids"][:-1]  # all but the last line break
    assert passage.mask.tolist() == expected["assistant_masks"][:-1]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            CHATML,
            {"prompt": chat("a", "b", "c"), "response": "d"},
            ["<s>user\na</s>\nassistant\nb</s>\nuser\nc</s>\nassistant\n[d</s>]"],
        ),
        (tiny.TEMPLATE, GOOD, ["<s>user: a<|end|>assistant:[ b<|end|></s>]"]),
        (None, GOOD, ["<s>a[b</s>]"]),
        (
            FORGETFUL,
            {"messages": chat("a", "hm|b", "c", "d", "e", "so|f")},
            [
                "user:a</s>assistant:[hm|b</s>]",
                "user:a</s>assistant:b</s>user:c</s>assistant:[d</s>]user:e</s>assistant:[so|f</s>]",
            ],
        ),
    ],
    ids=["turns in the prompt", "a turn's end that stops nothing", "no template", "earlier turns rewritten"],
)
def test_what_carries_loss(tmp_path, template, row, expected):
    assert marked(encode(tmp_path, template, row)) == expected


def test_nested_columns_of_a_parquet_file(tmp_path):
    file = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "no", "extra": {"q": "x", "a": "y"}}]), file)
    keys = f"data.train_files={file}", "data.prompt_key=extra.q", "sft.response_key=extra.a"
    assert marked(encode(tmp_path, None, {}, *keys)) == ["<s>x[y</s>]"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "extra": {"answer": "b"}}, " has no 'response'. It has: prompt, extra.answer."),
        ({"question": "a", "response": "b"}, " has no 'prompt'"),
        (GOOD | {"response": " "}, ": 'response' must be some text"),
        (
            GOOD | {"response": {"text": "b"}},
            ": 'response' must be some text or a list of messages, not {'text': 'b'}. "
            "Name a key inside it, such as response.text.",
        ),
        ({"messages": "hello"}, ": 'messages' must be a list of messages"),
        ({"messages": [{"speaker": "human", "text": "a"}]}, ": message 1 must be"),
        ({"messages": chat("a")}, ' has no message of the role "assistant"'),
        ({"messages": chat("a", "b")[1:]}, " starts with the assistant's message"),
        (GOOD | {"response": "\ud83d"}, " has half a character"),
        (GOOD | {"response": "? " * 40}, " has 97 tokens, and sft.max_tokens is 40."),
    ],
)
def test_a_bad_row_is_named(tmp_path, llama, row, message):
    config = configure(tmp_path, [GOOD, row], f"model.path={llama}", "sft.max_tokens=40")
    with pytest.raises(InputError, match=re.escape(f"rows.jsonl, line 2{message}")):
        preflight(config, Placement())


def test_a_template_whose_generation_prompt_no_turn_follows(tmp_path):
    with pytest.raises(InputError, match="does not write message 2 after its own generation prompt"):
        encode(tmp_path, tiny.TEMPLATE.replace("assistant:", "bot:"), GOOD)


@pytest.mark.parametrize(
    ("trainer", "override", "message"),
    [
        ("sft", "rollout.temperature=0.5", "SFT does not use rollout.temperature"),
        ("sft", "algorithm.advantage=gae", "SFT does not use algorithm.advantage"),
        ("sft", "data.max_prompt_tokens=9", "sft.max_tokens limits"),
        ("sft", "actor.tokens_per_microbatch=100", "sft.max_tokens is 1024 tokens, which does not fit"),
        ("ppo", "sft.max_tokens=9", "rlmega sft"),
    ],
)
def test_a_key_of_the_other_trainer_is_refused(tmp_path, trainer, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        configure(tmp_path, [GOOD], override, trainer=trainer)
