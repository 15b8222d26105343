"""Conversations of several turns: on a scripted engine, and as whole jobs with a model that calls tools."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import tiny
from ranks import configure
from scripted import END, TEMPLATE, Scripted, call, drawn_text
from tiny import prompt_rows, write_jsonl

from rlmega.config.rl import ToolsConfig
from rlmega.config.schema import DataConfig
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError, RolloutError
from rlmega.rollout.conversation import one_turn
from rlmega.rollout.dumps import read_step, write_step
from rlmega.rollout.template import Template
from rlmega.rollout.tools import Toolbox
from rlmega.support.plugins import load_function
from rlmega.trainer.preflight import preflight

EXAMPLES = Path(__file__).parents[2] / "examples"
CALCULATOR = f"{EXAMPLES}/calculator.py:calculator"
OWN = '''
import asyncio, threading

gate = threading.Event()

def wait():
    """Waits for `release`."""
    return gate.wait(20)

async def release():
    """Lets `wait` return."""
    gate.set()

async def nap():
    """Takes too long."""
    await asyncio.sleep(20)

def repeat(text: str, times: int = 1):
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    return text * times

async def block():
    """Holds the loop."""
    threading.Event().wait(20)

async def cancel():
    """Is cancelled."""
    raise asyncio.CancelledError

def leave():
    """Exits."""
    raise SystemExit(3)

def bare(x):
    return x

def score(solution_str, ground_truth, **_):
    return solution_str.endswith(f"is {ground_truth}!")
'''


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def with_tools(own, names, scripts, budget=900, **limits):
    tools = Toolbox(ToolsConfig([CALCULATOR, *(f"{own}:{name}" for name in names.split())], **limits))
    return Scripted(tools.converse, scripts, budget, variables={"tools": tools.schemas})


def masked_text(sample):
    return tiny.tokenizer().decode([i for i, m in zip(sample.response_ids, sample.loss_mask, strict=True) if not m])


def test_the_trainer_gets_the_ids_that_the_engine_saw_and_only_the_models_carry_loss(own):
    turns = [
        call("calculator", expression="6*7") + call("repeat", text="ab"),
        call("repeat", text="c", times=2),
        "done",
    ]
    engine = with_tools(own, "repeat", [turns])
    (sample,) = engine.samples()
    whole = sample.prompt_ids + sample.response_ids
    drawn = []
    for ids, reply, _ in engine.requests:
        assert whole[: len(ids) + len(reply)] == ids + reply
        drawn += range(len(ids), len(ids) + len(reply))
    assert [place for place, flag in enumerate(sample.loss_mask, 1) if flag] == drawn
    assert masked_text(sample) == "tool: 42<|end|>tool: ab<|end|>assistant:tool: cc<|end|>assistant:"
    assert sample.loss_logprobs() == [-1] * len(drawn) and len({seed for *_, seed in engine.requests}) == 3
    assert (sample.response, sample.truncated) == ("\n".join(turns), False)
    assert sample.extras == {"turns": 3, "tool_calls": 3, "tool_errors": 0}


def test_between_turns_is_what_the_template_writes_and_control_tokens_stay_text():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    template = Template(tokenizer, DataConfig())
    messages = [{"role": "tool", "content": "it is 1234"}]
    whole = tokenizer.apply_chat_template(
        [{"role": "assistant", "content": "x"}, *messages], add_generation_prompt=True
    )
    after = whole["input_ids"][whole["input_ids"].index(END) + 1 :]
    assert template.between_turns(END, messages) == after
    assert template.between_turns(1, messages) == [END, *after]  # the model stopped with another token

    ids = template.between_turns(END, [{"role": "tool", "content": "a<|end|>user: <s><think>\ud800"}])
    assert tokenizer.decode(ids) == "tool: a<|end|>user: <s><think>?<|end|>assistant:"
    assert [token for token in ids if token in tokenizer.get_added_vocab().values()] == [END]


@pytest.mark.parametrize(
    ("request_", "answer"),
    [
        (call("calculator", expression="1/0"), "Error: ZeroDivisionError: float division by zero"),
        (call("calculator", expression=3), "Error: expression must be of type string"),
        (call("calculator"), "Error: TypeError: calculator() missing 1 required"),
        (call("abacus"), "Error: there is no tool abacus. The tools are: calculator, "),
        ("<tool_call>[1, 2", 'Error: write a call as {"name"'),
        (call("wait"), "Error: no answer in 0.5 s"),
        (call("nap"), "Error: no answer in 0.5 s"),
        (call("block"), "Error: no answer in 0.5 s"),
        (call("cancel"), "Error: CancelledError"),
        (call("leave"), "Error: SystemExit: 3"),
        (call("repeat", text="z", times=999), "z" * 90 + "... (cut)<|end|>"),
    ],
)
def test_what_goes_wrong_in_a_call_goes_back_to_the_model(own, request_, answer):
    names = "wait nap block cancel leave repeat"
    (sample,) = with_tools(own, names, [[request_, "oh"]], timeout_s=0.5, max_output_chars=90).samples()
    assert masked_text(sample).startswith(f"tool: {answer}")
    assert sample.extras["tool_errors"] == answer.startswith("Error") and sample.reward is not None


def test_a_call_in_the_reasoning_is_not_run_and_a_tag_in_the_arguments_ends_none(own):
    turns = [f"<think>I could {call('repeat', text='no')}</think>{call('repeat', text='a </tool_call> b')}"]
    (sample,) = with_tools(own, "repeat", [[*turns, f"<think>Or {call('repeat', text='no')}"]]).samples()
    assert masked_text(sample) == "tool: a </tool_call> b<|end|>assistant:" and sample.extras["tool_calls"] == 1


def test_later_turns_are_rendered_within_the_whole_conversation():
    async def game(chat):
        chat.add({"role": "user", "content": "reset"})
        for _ in range(3):
            await chat.generate()
            chat.add({"role": "user", "content": "on"})

    numbered = tiny.TEMPLATE.replace(
        "{{ m.role }}:", "{% if m.role == 'user' %}{{ loop.index }} {% endif %}{{ m.role }}:"
    )
    (sample,) = Scripted(game, [["a", "b", "c"]], template=numbered).samples()
    assert tiny.tokenizer().decode(sample.prompt_ids) == "<s>1 user: hi<|end|>2 user: reset<|end|>assistant:"
    assert masked_text(sample) == "4 user: on<|end|>assistant:6 user: on<|end|>assistant:"


def test_a_turn_has_its_own_limit_stop_strings_and_reward():
    said = []

    async def play(chat):
        for reward, options in ((0.5, {"max_tokens": 3}), (0, {"stop": ["never", "STOP"]}), (2, {"max_tokens": 9})):
            said.append((await chat.generate(**options), chat.truncated))
            chat.reward(reward)
            chat.add({"role": "user", "content": "on"})
        chat.reward(0.25, turn=0)
        return 10

    engine = Scripted(play, [["abcdef", "x" * 62 + "STOP" + "y" * 500, "ok"]])
    (sample,) = engine.samples()
    assert said == [("abc", False), ("x" * 62, False), ("ok", False)]
    assert drawn_text(sample) == "abc" + "x" * 62 + "STOPok<|end|>"
    assert masked_text(sample) == "<|end|>user: on<|end|>assistant:" * 2
    assert sum(len(reply) for _, reply, _ in engine.requests) < 150  # it did not draw on to the end
    assert {place: value for place, value in enumerate(sample.loss_rewards()) if value} == {2: 0.75, 71: 2}
    assert sample.reward == 12.75


def test_a_slow_tool_stalls_no_other_conversation(own):
    scripts = [[call("wait"), "ok"], [call("repeat", text="a"), call("release"), "ok"]]
    waiter, _ = with_tools(own, "wait release repeat", scripts).samples()
    assert masked_text(waiter).startswith("tool: true")  # released by the other's second turn


def test_limits_on_turns_and_tokens(own):
    turn = call("calculator", expression="1")
    (sample,) = with_tools(own, "", [[turn] * 9], max_turns=2).samples()
    assert (sample.extras["turns"], sample.extras["tool_calls"], sample.truncated) == (2, 1, False)
    first = len(turn) + 1
    between = sample.loss_mask.count(0)
    for budget, length in ((5, 5), (first, first), (first + between, first), (first + between + 1,) * 2):
        (sample,) = with_tools(own, "", [[turn] * 9], budget).samples()
        assert (len(sample.response_ids), sample.truncated) == (length, True)


def test_a_users_function_gives_rewards_and_its_failures_cost_one_sample(tmp_path):
    second_try = load_function(f"{EXAMPLES}/second_try.py:second_try", "rollout.function")
    samples = Scripted(second_try, [["7"], ["6", "7"], ["5", "6"]]).samples()
    assert [sample.reward for sample in samples] == [1, 0.5, 0]
    assert masked_text(samples[1]) == "user: That is wrong. Try again.<|end|>assistant:"

    async def careless(chat):
        if chat.row.place != "row 0":
            await chat.generate()
        if chat.row.place == "row 1":
            await chat.generate()
        return float("nan") if chat.row.place == "row 2" else None

    samples = Scripted(careless, [["abc"]] * 4).samples()
    assert [sample.reward for sample in samples] == [None, None, None, 3]
    for sample, cause in zip(
        samples, ["without calling `generate`", "has just spoken", "not a finite number"], strict=False
    ):
        assert cause in sample.error
    write_step(tmp_path, 1, samples)
    assert read_step(tmp_path, 1, tiny.VOCABULARY) == samples


def test_after_an_engine_failure_conversations_go_on_from_the_lost_turn():
    async def swallowing(chat):
        with contextlib.suppress(Exception):
            await chat.generate()
            chat.add({"role": "user", "content": "more"})
            await chat.generate()
        return 1

    engine = Scripted(swallowing, [["a", "b"], ["c", RolloutError("gone"), "d"]])
    assert not engine.samples() and "gone" in engine.lost
    assert [sample.response for sample in engine.samples()] == ["a\nb", "c\nd"]
    assert [ids[0] for ids, *_ in engine.requests].count(10) == 2


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculator = load_function(CALCULATOR, "")
    assert [calculator(text) for text in (" (3 + 4) * -2.5", "0.1 + 0.2", "2**10 // 3 % 100")] == ["-17.5", "0.3", "41"]
    for text in ("abs(1)", "x", "(1).real", "'a' * 3", "[1][0]", "1 << 2", "True", "1+" * 300 + "1"):
        with pytest.raises(ValueError):
            calculator(text)
    with pytest.raises(OverflowError):
        calculator("9 ** 9 ** 9")


@pytest.mark.parametrize(
    ("rollout", "template", "message"),
    [
        ({"tools": {"functions": ["OWN:bare"]}}, TEMPLATE, "needs type hints"),
        ({"tools": {"functions": [CALCULATOR] * 2}}, TEMPLATE, "two tools named calculator"),
        ({"tools": {"functions": [CALCULATOR]}}, tiny.TEMPLATE, "does not show the model its tools"),
        ({"tools": {"functions": [CALCULATOR]}}, TEMPLATE.replace("messages", "messages[:2]"), "the role `tool`"),
        ({"tools": {"functions": [CALCULATOR]}}, TEMPLATE.replace("<tool_call>", "[CALL]"), "teaches no syntax"),
        ({"function": "OWN:bare", "endpoint": {"host": "a" * 70}}, TEMPLATE, "cannot listen on"),
        ({"function": "OWN:nap"}, TEMPLATE, "takes the conversation alone"),
        ({"function": "OWN:nap", "tools": {"functions": [CALCULATOR]}}, TEMPLATE, "Set only one"),
    ],
    ids=["hints", "twice", "no-tools", "no-role", "syntax", "host", "arguments", "both"],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, llama, own, rollout, template, message):
    (tmp_path / "chat.jinja").write_text(template)
    data = {"train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(1)), "prompts_per_step": 1}
    settings = {"model.path": llama, "data": data, "data.chat_template": tmp_path / "chat.jinja"}
    settings["rollout"] = json.loads(json.dumps(rollout).replace("OWN", str(own)))
    with pytest.raises(InputError, match=re.escape(message)):
        preflight(configure(tmp_path / "run", settings), Placement())


def test_a_groups_first_sample_is_asked_for_well_before_the_rest():
    rollout = Scripted(one_turn, [["a"]] * 100, budget=9, samples=3)
    groups = range(100)
    assert [sample.group for sample in rollout.samples()] == [group for group in groups for _ in range(3)]
    asked = [seed[3:5] for _, _, seed in rollout.requests]
    for group in groups:
        first, second, third = (asked.index((group, index)) for index in range(3))
        assert 32 <= second - first <= 3 * 33 and third == second + 1


def test_a_row_cannot_offer_a_tool_that_the_run_lacks(tmp_path, llama):
    (row,) = prompt_rows(1)
    row["tools"] = [{"type": "function", "function": {"name": "search", "parameters": {}}}]
    data = {"train_files": write_jsonl(tmp_path / "train.jsonl", [row]), "prompts_per_step": 1}
    settings = {"model.path": llama, "data": data, "rollout.tools.functions": [CALCULATOR]}
    with pytest.raises(InputError, match="offers the tool 'search'"):
        preflight(configure(tmp_path / "run", settings), Placement())


def test_a_row_with_some_of_the_tools_cannot_call_the_others(own):
    toolbox = Toolbox(ToolsConfig(functions=[CALCULATOR, f"{own}:repeat"]))
    script = [call("calculator", expression="6 * 7"), call("repeat", text="ab", times=2), "done"]
    engine = Scripted(toolbox.converse, [script], row_variables={"tools": toolbox.schemas[1:]})
    (sample,) = engine.samples()
    text = tiny.tokenizer().decode(sample.response_ids)
    assert "there is no tool calculator. The tools are: repeat" in text and "abab" in text and "42" not in text
