"""Tool calls and reasoning under published chat templates: what a template writes is read back, and continued."""

import asyncio
import enum
import functools
import importlib.metadata
import json
from pathlib import Path

import pydantic
import pytest
import tiny
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from rlmega.config.schema import DataConfig
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.inference.engine import Completion
from rlmega.rollout import formats
from rlmega.rollout.conversation import Conversation
from rlmega.rollout.endpoint.protocol import read_request
from rlmega.rollout.endpoint.session import Session
from rlmega.rollout.formats import Call, Reply
from rlmega.rollout.history import History
from rlmega.rollout.messages import as_message
from rlmega.rollout.template import Template

PUBLISHED = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
CHATML = ["<|im_end|>"]
GLM = ["<|user|>", "<|observation|>"]
# Each template's format, and the tokens that end its turns.
TEMPLATES = {
    "qwen2_5": (formats.Json, CHATML),
    "qwen3": (formats.Json, CHATML),
    "qwen3_vl": (formats.Json, CHATML),
    "qwen3_coder": (formats.Xml, CHATML),
    "qwen3_5_think": (formats.Xml, CHATML),
    "qwen3_5_nothink": (formats.Xml, CHATML),
    "glm4moe": (formats.Glm, GLM),
    "glm4_7": (formats.Glm, GLM),
    "llama3_1": (formats.Llama, ["<|eot_id|>", "<|eom_id|>"]),
    "llama3_2": (formats.Llama, ["<|eot_id|>", "<|eom_id|>"]),
    "gptoss": (formats.Harmony, ["<|call|>", "<|return|>"]),
    "smollm3": (formats.JsonInContent, CHATML),
}
TYPES = {"text": "string", "digits": "string", "count": "integer", "exact": "boolean", "items": "array"}
PROPERTIES = {name: {"type": kind, "description": "Any."} for name, kind in TYPES.items()}
SCHEMA = {"name": "note", "description": "Notes.", "parameters": {"type": "object", "properties": PROPERTIES}}
VARIABLES = {"tools": [{"type": "function", "function": SCHEMA}]}
TEXT = 'a </tool_call> "b"\n</think> c'
CALL = Call("note", {"text": TEXT, "digits": "007", "count": 7, "exact": True, "items": [1, "é"]})
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Note this."}]


def from_the_hub(model):
    try:
        return Path(hf_hub_download(model, "chat_template.jinja")).read_text()
    except (OSError, HfHubHTTPError) as error:
        pytest.skip(f"{model}'s chat template cannot be downloaded: {type(error).__name__}")


def template_of(name, stops=()):
    words = tiny.tokenizer()
    if name == "smollm3":
        words.chat_template = from_the_hub("HuggingFaceTB/SmolLM3-3B")
    else:
        words.chat_template = (PUBLISHED / f"{name}.jinja").read_text()
    words.add_tokens(list(stops), special_tokens=True)
    return Template(words, DataConfig(), tuple(words.convert_tokens_to_ids(list(stops))))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_back_and_its_result_follows_as_in_the_whole_conversation(name):
    kind, stops = TEMPLATES[name]
    template = template_of(name, stops)
    assert type(template.format) is kind
    call = (
        CALL._replace(arguments=CALL.arguments | {"text": TEXT.replace("</think>", "")}) if name == "smollm3" else CALL
    )
    history = [*OPENING, as_message(Reply(calls=[call]), 0)]
    result = {"role": "tool", "content": "Noted."}
    prompt = template.render(OPENING, VARIABLES)
    whole = template.render([*history, result], VARIABLES)

    thinks = template.opens_reasoning(template.tokenizer.encode(prompt), OPENING)
    start = len(prompt) if whole.startswith(prompt) else prompt.rindex("<think>")  # which history may leave out
    end, stop = min((whole.index(each, start), each) for each in stops if each in whole[start:])
    assert template.format.parse(whole[start:end], thinks, VARIABLES["tools"]) == Reply(calls=[call])

    ids = template.between_turns(template.tokenizer.convert_tokens_to_ids(stop), [result], VARIABLES, history)
    assert template.tokenizer.decode(ids) == whole[end + len(stop) :]


@pytest.mark.parametrize("name", ["deepseekv3", "mistral", "gemma3", "smollm2", "olmo3_instruct"])
def test_another_syntax_is_not_taken_for_a_known_one(name):
    assert not template_of(name).format.example


ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (formats.Format, " as it is\n", Reply(" as it is\n")),
        (formats.Format, "<think>\nhm\n</think>\n\nSo.", Reply("So.", "hm")),
        (formats.Json, '<tool_call>{"name": "note"}', Reply(calls=[Call("note", {})])),
        (formats.Json, "<tool_call>{</tool_call>!", Reply("<tool_call>{</tool_call>!", calls=[None])),
        (
            formats.Xml,
            "<tool_call><function=note><parameter=a>1",
            Reply("<tool_call><function=note><parameter=a>1", calls=[None]),
        ),
        (formats.Glm, "<think>hm</think>So.<tool_call>note</tool_call>", Reply("So.", "hm", [Call("note", {})])),
        (formats.Llama, '<|python_tag|>{"name": "note", "parameters": {}}', Reply(calls=[Call("note", {})])),
        (formats.Llama, '{"answer": 3}', Reply('{"answer": 3}')),
        (formats.Harmony, f"{ANALYSIS}<|channel|>final<|message|>So.", Reply("So.", "hm")),
        (formats.Harmony, f"{ANALYSIS}<|channel|>comm", Reply("", "hm")),
        (
            formats.Harmony,
            f'{ANALYSIS}<|channel|>commentary to=functions.note <|constrain|>json<|message|>{{"count": 1}}',
            Reply("", "hm", [Call("note", {"count": 1})]),
        ),
    ],
)
def test_what_models_write_and_templates_do_not(kind, text, expected):
    assert kind().parse(text, tools=VARIABLES["tools"]) == expected


@pytest.mark.parametrize(
    ("name", "stop", "follows"),
    [("llama3_1", "<|eom_id|>", "<|start_header_id|>user"), ("gptoss", "<|return|>", "<|start|>user")],
)
def test_a_familys_other_ending_stands_for_the_templates(name, stop, follows):
    template = template_of(name, [*TEMPLATES[name][1], "<|end|>"])
    ids = template.between_turns(template.tokenizer.convert_tokens_to_ids(stop), OPENING[1:])
    assert template.tokenizer.decode(ids).startswith(follows)


def test_gpt_oss_is_told_of_a_broken_call():
    template = template_of("gptoss", TEMPLATES["gptoss"][1])
    encode = functools.partial(template.tokenizer.encode, add_special_tokens=False)

    async def request(ask):
        return Completion(encode("<|channel|>commentary to=functions.note<|message|>{<|call|>"))

    prompt = Prompt([5], Row("row 1", OPENING, "", "", {}, variables=VARIABLES))
    chat = Conversation(prompt, (), History(template, 999, 999, request))
    asyncio.run(chat.generate())
    assert chat.reply.calls == [None]
    chat.add({"role": "tool", "content": "Error"})
    asyncio.run(chat.generate())
    assert '"Error"<|end|><|start|>assistant' in template.tokenizer.decode(chat.sample(0).response_ids)


def test_an_argument_keeps_the_type_that_pydantic_describes():
    class Level(enum.StrEnum):
        LOW = "1"

    class Node(pydantic.BaseModel):
        child: "Node | None"

    class Arguments(pydantic.BaseModel):
        level: Level
        maybe: Level | None
        none: Level | None
        node: Node
        count: int

    tools = [{"type": "function", "function": {"name": "set", "parameters": Arguments.model_json_schema()}}]
    written = {"level": "1", "maybe": "1", "none": "null", "node": '{"child": null}', "count": "1"}
    pairs = "".join(f"<parameter={name}>{text}</parameter>" for name, text in written.items())
    (call,) = formats.Xml().parse(f"<tool_call><function=set>{pairs}</function></tool_call>", tools=tools).calls
    assert call.arguments == {"level": "1", "maybe": "1", "none": None, "node": {"child": None}, "count": 1}


def test_an_answers_first_words_follow_the_reasoning_as_in_transformers():
    template = template_of("qwen3_5_think", CHATML)
    messages = [*OPENING, {"role": "assistant", "content": '{"answer":'}]
    expected = template.tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    ids = template.whole(messages, {})
    assert template.tokenizer.decode(ids) == expected and not template.opens_reasoning(ids, messages)


class Served:
    """An episode of the endpoint under a published template, whose model says these parts, one for each request."""

    def __init__(self, name, *parts):
        self.template = template_of(name, TEMPLATES[name][1])
        parts = iter(parts)

        async def request(_):
            ids = self.template.tokenizer.encode(next(parts), add_special_tokens=False)
            return Completion(ids, [0.0] * len(ids), [0] * len(ids))

        self.history = History(self.template, 9999, 9999, request)
        self.session = Session(self.history, {}, 9)

    def ask(self, *messages, is_retry=False, **options):
        async def answer():
            body = json.dumps({"messages": [*OPENING, *messages], "max_tokens": 999} | VARIABLES | options)
            return await self.session.complete(await self.session.prepare(read_request(body.encode()), is_retry))

        return asyncio.run(answer()).message


@pytest.mark.parametrize(
    ("name", "start", "rest", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Let me",
            " see.<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
            Reply("42", " see."),
        ),
        ("qwen3_5_think", "Let me", " see.\n</think>\n\n42<|im_end|>", Reply("42", " see.")),
        ("qwen3", "<think>hm</think>It is ", "42<|im_end|>", Reply(" 42")),
        (
            "qwen2_5",
            'So: <tool_call>\n{"name": "no',
            'te", "arguments": {"count": 1}}\n</tool_call><|im_end|>',
            Reply(calls=[Call("note", {"count": 1})]),
        ),
        ("qwen2_5", " So it", ' is<tool_call>{"name": "note"}<|im_end|>', Reply(" is", calls=[Call("note", {})])),
    ],
    ids=["channel", "reasoning", "answer", "call", "leading-space"],
)
def test_the_rest_of_a_cut_reply_is_read_with_its_start(name, start, rest, expected):
    served = Served(name, start, rest)
    assert served.ask(served.ask()) == as_message(expected, 2)
    assert served.template.tokenizer.decode(served.history.sample(0).response_ids) == start + rest


def test_the_rest_of_a_reply_does_not_repeat_the_call_that_it_stopped_at():
    served = Served("qwen2_5", '<tool_call>{"name": "note"}</tool_call>', "ok<|im_end|>")
    start = served.ask(stop="</tool_call>")
    assert len(start["tool_calls"]) == 1
    assert served.ask(start) == {"role": "assistant", "content": "ok"}


def test_a_retry_does_not_go_on_from_lost_reasoning():
    served = Served("qwen3_5_think", "a", " lost", " b", " c")
    start = served.ask()
    served.ask(start)
    served.ask(start, is_retry=True)
    served.ask(start)
    (sample,) = served.history.sample(0).episode
    assert served.template.tokenizer.decode(sample.response_ids) == "a b c"


def test_gpt_oss_goes_on_from_an_answers_first_words_in_its_final_channel():
    served = Served("gptoss", " 42<|return|>")
    words = {"role": "assistant", "content": "It is"}
    assert served.ask(words)["content"] == " 42"
    tokenizer = served.template.tokenizer
    expected = tokenizer.apply_chat_template(
        [*OPENING, words], tokenize=False, continue_final_message=True, **VARIABLES
    )
    assert tokenizer.decode(served.history.sample(0).prompt_ids) == expected
