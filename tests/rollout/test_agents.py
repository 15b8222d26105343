"""Whole jobs with tools and agents, against a plain transformers trainer."""

import functools
import json
from pathlib import Path

import pytest
import tiny
import torch
from episodes import EpisodeTrainer
from plain import assert_same_metrics
from ranks import configure, run_job
from recipes import FORKING_PYTHON
from saving import generated
from scripted import END, TEMPLATE, call, spelled
from seeing import live_settings, write_qwen3
from streaming import dumped
from tiny import prompt_rows, read_jsonl, write_jsonl, write_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlmega.errors import RlmegaError

EXAMPLES = Path(__file__).parents[2] / "examples"
AGENTS = """
import asyncio, runpy, ssl, sys
import openai

sys.path.insert(0, "EXAMPLES")
framework = runpy.run_path("EXAMPLES/openai_agent.py")["run"]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

def official(chat):
    # It goes on after a cut reply, and then starts anew from that reply alone.
    http = openai.DefaultHttpxClient(verify=NO_TLS)
    with openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key, http_client=http) as client:
        def ask(*messages):
            return client.chat.completions.create(model=chat.model, messages=messages, max_tokens=5).choices[0].message
        first = ask(*chat.messages)
        ask(*chat.messages, first, {"role": "user", "content": "Go on."})
        chat.reward(0.5)
        return len(ask({"role": "user", "content": first.content + "?"}).content) / 7

async def either(chat):
    return await (framework(chat) if chat.row.data_source == "sums" else asyncio.to_thread(official, chat))

def score(solution_str, ground_truth, **_):
    return solution_str.endswith(f"is {ground_truth}!")
"""


def lesson(index, ending):
    """The ids of a conversation with two calls, and whether the model speaks each."""
    encode = tiny.tokenizer().encode
    parts = [
        f"calculator <tool_call><s>user: What is {index} + {7 * index}?<|end|>assistant:",
        call("calculator", expression=f"7*{index}"),
        f"tool: {7 * index}<|end|>assistant:",
        call("calculator", expression=f"8*{index}"),
        f"tool: {8 * index}<|end|>assistant:",
    ]
    turns = [encode(part + "<|end|>" * (n % 2), add_special_tokens=False) for n, part in enumerate(parts)]
    turns.append([*spelled(f"it is {8 * index}{ending}"), END])
    return [token for turn in turns for token in turn], [n % 2 for n, turn in enumerate(turns) for _ in turn]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that knows four conversations by heart. Each question has two endings, so that rewards differ."""
    folder = write_model(tmp_path_factory.mktemp("caller"), "qwen2", num_hidden_layers=2, eos_token_id=END)
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids, spoken = map(torch.tensor, zip(*(lesson(index, end) for index in (2, 3) for end in ".!"), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a model this small only waits for more
    for _ in range(150):
        optimizer.zero_grad()
        model(ids, labels=ids.masked_fill(spoken == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.set_num_threads(threads)
    model.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def settings(tmp_path, caller):
    (tmp_path / "agents_here.py").write_text(AGENTS.replace("EXAMPLES", str(EXAMPLES)))
    return {
        "model.path": caller,
        "data.train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(4)[2:]),
        "data.prompts_per_step": 2,
        "data.shuffle": False,
        "rollout": {"samples_per_prompt": 4, "max_response_tokens": 200, "temperature": 0.5, "dump": True},
        "reward": {"function": f"{tmp_path}/agents_here.py:score", "workers": 1},
        "algorithm.entropy_coef": 0.01,  # so that every sample runs
        "trainer.steps": 2,
    }


def assert_is_the_lesson(row):
    found = row["prompt_ids"] + row["response_ids"], [0] * len(row["prompt_ids"]) + row["loss_mask"]
    assert found == lesson(2 + row["group"], "!" if row["reward"] else ".")


def test_a_model_calls_the_calculator_twice_and_trains_on_its_own_tokens(tmp_path, settings):
    settings |= {"rollout.tools.functions": [f"{EXAMPLES}/calculator.py:calculator"], "parallel.cp": 2}
    for step, rows in zip(run_job(tmp_path / "run", settings, ranks=2), dumped(tmp_path / "run"), strict=True):
        assert step["training/rollout_logprobs_diff_max"] < 1e-4 and step["actor/grad_norm"] > 0
        assert (step["reward/tool_calls/mean"], step["reward/tool_errors/mean"]) == (2, 0)
        for row in rows:
            assert_is_the_lesson(row)


@pytest.mark.parametrize("engine", [{}, {"rollout.sglang.python": FORKING_PYTHON}], ids=["embedded", "sglang"])
def test_the_official_client_and_a_frameworks_agent_train_through_the_endpoint(tmp_path, settings, engine):
    write_jsonl(tmp_path / "train.jsonl", prompt_rows(4)[2:] + prompt_rows(1, source="chat"))
    settings |= engine | {"rollout.function": f"{tmp_path}/agents_here.py:either", "data.prompts_per_step": 3}
    metrics = run_job(tmp_path / "run", settings)
    steps = dumped(tmp_path / "run")
    trainer = EpisodeTrainer(configure(tmp_path / "plain", settings), 2)
    assert_same_metrics(metrics, [trainer.step(rows) for rows in steps])
    assert [step["reward/failed"] for step in metrics] == [0, 0]

    of_the_client = [row for row in steps[0] if row["group"] == 2]
    assert [row["episode"] for row in of_the_client] == [0, 0, 1, 1, 2, 2, 3, 3]
    for row in of_the_client[::2]:
        between = [token for token, flag in zip(row["response_ids"], row["loss_mask"], strict=True) if not flag]
        assert (
            tiny.tokenizer().decode(between).endswith("user: Go on.<|end|>assistant:")
            and row["turn_rewards"][-1] == 0.5
        )
    for row in steps[0][:8]:
        assert_is_the_lesson(row)


LOOKS_AGAIN = """
import openai

async def look(chat):
    async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        messages = list(chat.messages)
        for _ in range(2):
            reply = await client.chat.completions.create(model=chat.model, messages=messages, max_tokens=2)
            messages += [reply.choices[0].message, chat.messages[-1]]
    return len(messages[-2].content or "")
"""


def test_an_image_in_a_later_message_starts_a_sample_on_the_same_ids(tmp_path):
    (tmp_path / "look.py").write_text(LOOKS_AGAIN)
    settings = live_settings(tmp_path, write_qwen3(tmp_path / "model", "qwen3_vl"))
    settings |= {
        "rollout.function": f"{tmp_path}/look.py:look",
        "rollout.max_response_tokens": 200,
        "rollout.dump": True,
    }
    settings |= {"algorithm.entropy_coef": 0.01, "trainer.steps": 1, "parallel.cp": 2}
    step = run_job(tmp_path / "run", settings, ranks=2)[-1]
    assert step["training/rollout_logprobs_diff_max"] < 1e-4 and not step["reward/failed"]
    (rows,) = dumped(tmp_path / "run")
    rows = [row for row in rows if "images" in row]
    assert rows
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        ids = first["prompt_ids"] + first["response_ids"]
        assert second["prompt_ids"][: len(ids)] == ids
        assert [image["file"] for image in second["images"]] == [image["file"] for image in first["images"]] * 2


SHOWS = """
import base64, io
from PIL import Image

async def show(chat):
    await chat.generate(max_tokens=1)
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    chat.add({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
    await chat.generate(max_tokens=1)
"""


def test_an_agents_image_is_refused_where_the_datas_would_be(tmp_path):
    """The rows hold only text, so nothing is refused at launch."""
    (tmp_path / "show.py").write_text(SHOWS)
    model = write_qwen3(tmp_path / "model", "qwen3_vl")
    tokenizer = AutoTokenizer.from_pretrained(model)
    vocabulary = AutoConfig.from_pretrained(model).text_config.vocab_size
    critic = write_model(tmp_path / "critic", "qwen3", vocab_size=vocabulary)
    tokenizer.save_pretrained(critic)
    settings = live_settings(tmp_path, model) | {"rollout.function": f"{tmp_path}/show.py:show", "trainer.steps": 1}
    settings |= {"data.train_files": write_jsonl(tmp_path / "text.jsonl", prompt_rows(4))}
    settings |= {"rollout.max_response_tokens": 200, "algorithm.advantage": "gae", "critic.path": critic}
    with pytest.raises(RlmegaError, match="cannot read the actor's images"):
        run_job(tmp_path / "run", settings)


RANKS = """
async def ranks(data_source, solution_strs, ground_truth, extra_info, scores):
    if extra_info["index"] == 1:
        return scores[1:]
    order = sorted(solution_strs)
    return [{"score": 10 * order.index(text) + own, "size": len(order)} for text, own in zip(solution_strs, scores)]
"""


def test_a_function_scores_a_whole_group(tmp_path, llama):
    (tmp_path / "ranks_here.py").write_text(RANKS)
    settings = generated(tmp_path, llama) | {"data.val_files": None, "data.shuffle": False, "rollout.dump": True}
    settings |= {"trainer.steps": 1, "reward.on_failure": "drop"}
    run_job(tmp_path / "alone", settings)
    (step,) = run_job(tmp_path / "run", settings | {"reward.group_function": f"{tmp_path}/ranks_here.py:ranks"})
    (alone,), (rows,) = dumped(tmp_path / "alone"), dumped(tmp_path / "run")
    order = sorted(row["response"] for row in alone[:3])
    assert [row["reward"] for row in rows[:3]] == [
        10 * order.index(row["response"]) + row["reward"] for row in alone[:3]
    ]
    assert [row["error"] for row in rows[3:]] == ["the group function gave 2 scores for 3 responses"] * 3
    assert (step["reward/size/mean"], step["reward/failed"]) == (3, 3)


SHUFFLED = f"""
import random, runpy
game = runpy.run_path("{EXAMPLES}/treasure.py")
play = game["play"]
random.seed(0)
Corridor = game["Corridor"]
if SHUFFLES:
    hint = Corridor.hint
    Corridor.hint = lambda self: hint(Corridor())  # another game's
"""


@pytest.mark.parametrize(("shuffles", "least", "most"), [(False, 0.9, 1), (True, 0, 0.65)], ids=["learns", "shuffled"])
def test_a_tiny_model_learns_the_game_from_its_replies(tmp_path, shuffles, least, most):
    (tmp_path / "game.py").write_text(SHUFFLED.replace("SHUFFLES", str(shuffles)))
    model = write_model(tmp_path / "model", "llama", num_hidden_layers=1)
    last_word = "{{ m.content.split()[-1] if m.role == 'user' else m.content }}"  # for speed
    (model / "chat_template.jinja").write_text("{% for m in messages %}" + last_word + "{% endfor %}")
    settings = {
        "model.path": model,
        "data": {"train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(64)), "prompts_per_step": 64},
        "rollout": {"function": f"{tmp_path}/game.py:play", "max_response_tokens": 64},
        "algorithm": {"advantage": "reinforce++", "gamma": 0.0},
        "actor.lr": 5e-3,
        "trainer.steps": 30,
    }
    right = [step["reward/right/mean"] for step in run_job(tmp_path / "run", settings)]
    assert right[0] < 0.2 and least <= sum(right[-3:]) / 3 <= most


CROWD = """
import asyncio, random
import aiohttp

running = set()
everyone_is_here = asyncio.Event()

async def agent(chat):
    running.add(chat)
    messages = list(chat.messages)
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {chat.api_key}"}) as session:
        for turn in range(2):
            body = {"messages": messages, "max_tokens": 1}
            async with session.post(f"{chat.base_url}/chat/completions", json=body) as reply:
                messages += [(await reply.json())["choices"][0]["message"], {"role": "tool", "content": "ok"}]
            if len(running) >= 1000:
                everyone_is_here.set()
            await everyone_is_here.wait()
            await asyncio.sleep(random.random())
    running.remove(chat)
    return random.random()
"""


def note_what_each_step_holds(notes):
    import gc

    import psutil
    from faults import patch

    from rlmega.rollout.history import History
    from rlmega.trainer.run import Run

    end_step = Run._end_step
    process = psutil.Process()

    def note(self):
        end_step(self)
        gc.collect()
        episodes = sum(type(each) is History for each in gc.get_objects())
        sockets = [each for each in process.net_connections("tcp") if each.status != "LISTEN"]
        with notes.open("a") as file:
            held = {"mib": process.memory_info().rss / 2**20, "files": process.num_fds(), "sockets": len(sockets)}
            print(json.dumps(held | {"episodes": episodes}), file=file)

    patch(Run, "_end_step", note)


def test_a_thousand_episodes_at_once_leave_nothing_behind(tmp_path):
    (tmp_path / "crowd.py").write_text(CROWD)
    model = write_model(tmp_path / "model", "llama", num_hidden_layers=1)
    settings = {
        "model.path": model,
        "data": {"train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(42)), "prompts_per_step": 42},
        "rollout": {"function": f"{tmp_path}/crowd.py:agent", "max_staleness": 2, "embedded_batch": 256},
        "trainer.steps": 6,
    }
    notes = tmp_path / "notes.jsonl"
    metrics = run_job(tmp_path / "run", settings, before=functools.partial(note_what_each_step_holds, notes))
    assert not any(step["reward/failed"] for step in metrics)
    held = read_jsonl(notes)
    assert (
        held[-1]["episodes"] == held[-1]["sockets"] == 0 and held[-1]["files"] <= held[0]["files"] - held[0]["sockets"]
    )
    assert max(each["episodes"] for each in held) <= 3 * 42 * 8
    assert held[-1]["mib"] < 1.05 * held[0]["mib"]
