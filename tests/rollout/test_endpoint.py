"""The endpoint, through the official client, on a scripted engine: what is recorded, and what is refused."""

import asyncio
import contextlib
import http.client
import json
import socket
import ssl
import time
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from scripted import END, TEMPLATE, WORDS, Scripted, call, drawn_text

from rlmega.config.rl import EndpointConfig
from rlmega.inference.engine import Sampling
from rlmega.rewards.score import Score
from rlmega.rollout.endpoint import server
from rlmega.rollout.metrics import validation_metrics

USER = {"role": "user", "content": "What is 6 x 7?"}
TOOLS = [{"type": "function", "function": {"name": "times", "parameters": {"type": "object", "properties": {}}}}]
KEEPS_REASONING = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
DROPS_REASONING = KEEPS_REASONING.replace("m.reasoning_content", "m.reasoning_content if loop.last")
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the certificates takes longer than a test


def client(chat, **options):
    options = {"api_key": chat.api_key, "max_retries": 0} | options
    return openai.AsyncOpenAI(
        base_url=chat.base_url, http_client=openai.DefaultAsyncHttpxClient(verify=NO_TLS), **options
    )


async def ask(chat, *messages, **options):
    async with client(chat) as own:
        return await own.chat.completions.create(model=chat.model, messages=messages, **options)


def said(reply):
    return reply.choices[0].message.model_dump()


def user(text):
    return {"role": "user", "content": text}


def episode(agent, turns, **options):
    engine = Scripted(agent, [turns], timeout_s=60, **options)
    (sample,) = engine.samples()
    assert not sample.error
    return sample


def whole(sample):
    return WORDS.decode(sample.prompt_ids + sample.response_ids)


def test_a_conversation_that_goes_on_is_one_sample_of_the_engines_own_ids():
    async def agent(chat):
        first = await ask(chat, USER, tools=TOOLS, temperature=0, max_tokens=10**6)
        (called,) = first.choices[0].message.tool_calls
        assert (called.function.name, json.loads(called.function.arguments)) == ("times", {"a": 6, "b": 7})
        assert (first.choices[0].finish_reason, said(first)["content"]) == ("tool_calls", "So:")
        turn = said(first)
        turn["tool_calls"][0]["function"]["arguments"] = '{"b":7,"a":6}'
        messages = [USER, turn, {"role": "tool", "tool_call_id": called.id, "content": "42<|end|>"}]

        second = await ask(chat, *messages, tools=TOOLS, max_completion_tokens=4)
        assert (second.choices[0].finish_reason, said(second)["content"]) == ("length", "abcd")
        messages += [said(second), user([{"type": "text", "text": "More."}])]
        third = await ask(chat, *messages, tools=TOOLS, stop="END")
        assert (third.choices[0].finish_reason, said(third)["content"]) == ("stop", " 42 ")
        chat.extras |= {"drawn": sum(each.usage.completion_tokens for each in (first, second, third))}
        chat.extras |= {"total": third.usage.total_tokens}

    engine = Scripted(agent, [["So: " + call("times", a=6, b=7), "abcdefgh", " 42 END and more"]], timeout_s=60)
    (sample,) = engine.samples()
    assert not sample.error and not sample.earlier and not sample.truncated
    assert drawn_text(sample) == f"So: {call('times', a=6, b=7)}<|end|>abcd 42 END"
    assert whole(sample).endswith(
        "<|end|>tool: 42<|end|><|end|>assistant:abcd<|end|>user: More.<|end|>assistant: 42 END"
    )
    ids = sample.prompt_ids + sample.response_ids
    assert ids.count(2) == 5  # the tool's own is text
    assert all(ids[: len(asked)] == asked for asked, *_ in engine.requests)
    assert sample.extras == {"drawn": sample.loss_tokens, "total": len(ids)}


def test_rewritten_history_and_branches_are_further_samples_in_which_each_drawn_token_trains_once():
    async def agent(chat):
        first = said(await ask(chat, USER))
        await ask(chat, USER, first, user("a"))
        chat.reward(3)
        await ask(chat, USER, first, user("b"))
        await ask(chat, user("A summary."))
        await ask(chat, USER, {"role": "assistant", "content": "edited"}, user("c"))
        return 1

    sample = episode(agent, ["one", "two", "three", "four", "five"])
    assert [drawn_text(each).replace("<|end|>", " ") for each in sample.episode] == [
        "one two ",
        "three ",
        "four ",
        "five ",
    ]
    main, branch, _, edited = sample.episode
    shared = len(main.prompt_ids) + len("one") + 1
    assert branch.prompt_ids[:shared] == (main.prompt_ids + main.response_ids)[:shared]
    assert "assistant: edited<|end|>user: c" in whole(edited)
    assert (sample.reward, main.turn_rewards[-1], sample.summary().loss_tokens) == (4, 3, 24)


@pytest.mark.parametrize(
    ("template", "sends_it", "samples"),
    [(KEEPS_REASONING, True, 1), (KEEPS_REASONING, False, 2), (DROPS_REASONING, True, 2), (TEMPLATE, True, 1)],
)
def test_reasoning_that_the_history_drops_is_not_shown_again(template, sends_it, samples):
    async def agent(chat):
        first = said(await ask(chat, USER))
        assert (first["reasoning_content"], first["content"]) == ("hmm", "42, hmm")
        await ask(chat, USER, first if sends_it else {"role": "assistant", "content": "42, hmm"}, user("Sure?"))

    sample = episode(agent, ["<think>hmm</think>\n42, hmm", "yes"], template=template)
    assert len(sample.episode) == samples and ("<think>hmm" in whole(sample)) == (samples == 1)


def test_the_rest_of_a_cut_reply_can_be_asked_for():
    async def agent(chat):
        start = said(await ask(chat, USER, max_tokens=2))
        rest = said(await ask(chat, USER, start))
        await ask(chat, USER, {"role": "assistant", "content": start["content"] + rest["content"]}, user("a"))

    sample = episode(agent, ["abc", "cd", "e"])
    assert sample.response == "abcd\ne"
    assert not sample.earlier and whole(sample).endswith("assistant:abcd<|end|>user: a<|end|>assistant:e<|end|>")


def test_a_stream_gives_the_same_reply():
    async def agent(chat):
        async with client(chat) as own:
            assert [model.id async for model in own.models.list()] == [chat.model]
            options = {"tools": TOOLS, "stream_options": {"include_usage": True}, "stream": True}
            chunks = [each async for each in await own.chat.completions.create(model="any", messages=[USER], **options)]
        deltas = [each.choices[0].delta for each in chunks[:-1]]
        assert "".join(each.content or "" for each in deltas) == "x" * 150
        assert [called.function.arguments for each in deltas for called in each.tool_calls or ()] == ['{"a": 1}', "{}"]
        assert chunks[-2].choices[0].finish_reason == "tool_calls"
        return chunks[-1].usage.completion_tokens

    sample = episode(agent, ["<think>a</think>" + "x" * 150 + call("times", a=1) + call("times")])
    assert sample.reward == len(sample.response_ids)


def post(chat, body, key=None, path="/v1/chat/completions", length=None):
    address = urlsplit(chat.base_url)
    with contextlib.closing(http.client.HTTPConnection(address.hostname, address.port, timeout=20)) as connection:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key or chat.api_key}", "Content-Length": str(length or len(body))}
        connection.request("POST", path, body, headers)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read()).get("error")


MALFORMED = [
    b"{",
    b"\xff",
    b"[" * 10**5,
    [],
    {},
    {"messages": []},
    *({"messages": [item]} for item in ("hi", {"role": "king", "content": "a"}, {"role": "user"}, user(3), user([3]))),
    *({"messages": [user([{"type": "image_url", "image_url": {"url": url}}])]} for url in ("a.png", "data:,AAAA", 3)),
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]},
    *({"messages": [USER]} | more for more in ({"max_tokens": 0}, {"max_tokens": "3"}, {"n": 2}, {"stop": [1]})),
    *({"messages": [USER]} | more for more in ({"tools": [{}]}, {"tools": "a"}, {"stream": "yes"})),
]


def test_what_is_refused_ends_nothing():
    keys = []

    def agent(chat):
        assert urlsplit(chat.base_url).hostname == "127.0.0.1"
        assert [post(chat, {"messages": [USER]}, key)[0] for key in ("wrong", *keys)] == [401] * (1 + len(keys))
        assert [post(chat, body)[0] for body in MALFORMED] == [400] * len(MALFORMED)
        assert post(chat, b"", length=server.MOST_BODY_BYTES + 1)[0] == 413
        assert post(chat, {}, path="/v1/responses")[0] == 404
        for size in (200, 10**7):
            status, error = post(chat, {"messages": [user("." * size)]})
            assert (status, error["code"]) == (400, "context_length_exceeded") and "is 100 tokens" in error["message"]
        assert post(chat, {"messages": [user("half \ud800")]}) == (200, None)
        assert "max_requests" in post(chat, {"messages": [USER]})[1]["message"]
        keys.append(chat.api_key)

    async def one_after_another(chat):
        while chat.row.place == "row 1" and not keys:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.2 * len(keys))  # for the first episode to end
        await asyncio.to_thread(agent, chat)

    samples = Scripted(
        one_after_another, [["ok"]] * 2, timeout_s=60, context=100, endpoint={"max_requests": 4}
    ).samples()
    assert [(sample.error, drawn_text(sample)) for sample in samples] == [(None, "ok<|end|>")] * 2
    assert keys[0] != keys[1]


def test_the_jobs_limit_holds_over_all_turns():
    async def agent(chat):
        first = await ask(chat, USER, max_tokens=500)
        assert first.choices[0].finish_reason == "length"
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await ask(chat, USER, said(first), user("a"))

    sample = episode(agent, ["a" * 50], budget=10)
    assert (len(sample.response_ids), sample.truncated) == (10, True)


async def in_a_task_group(call):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(call)


async def as_a_cause(call):
    try:
        await call
    except openai.BadRequestError as error:
        raise RuntimeError("the model call failed") from error


@pytest.mark.parametrize("through", [asyncio.ensure_future, in_a_task_group, as_a_cause])
def test_an_agent_that_lets_the_limits_error_through_is_truncated_and_has_not_failed(through):
    async def agent(chat):
        first = said(await ask(chat, USER))
        await through(ask(chat, USER, first, user("a" * 50)))

    sample = episode(agent, ["abc"], budget=10)
    assert (sample.reward, sample.truncated) == (3, True)


def test_a_request_beside_one_that_is_too_long_does_not_make_that_a_failure():
    async def agent(chat):
        first = said(await ask(chat, USER))
        try:
            await ask(chat, USER, first, user("a" * 50))
        finally:
            await ask(chat, user("Meanwhile?"))

    sample = episode(agent, ["abc", "de"], budget=10)
    assert (sample.reward, sample.truncated) == (6, True)


def test_a_finished_reply_as_the_last_message_asks_for_another_turn():
    openings = []

    async def agent(chat):
        await ask(chat, USER, said(await ask(chat, USER)))
        openings.extend(turn.opening for turn in chat.response().turns)

    assert whole(episode(agent, ["42", "so"])).endswith("assistant:42<|end|>assistant:so<|end|>")
    assert openings == ["", ""]


def test_a_slow_reply_outlasts_the_clients_time_limit(monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_S", 0.1)

    async def agent(chat):
        return float(said(await ask(chat, USER, timeout=2))["content"])

    assert episode(agent, [3.0]).reward == 3


def test_a_slow_request_that_outlives_its_episode_gets_no_reply(monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_S", 0.1)
    left = []

    def agent(chat):
        if chat.row.place == "row 0":
            post(chat, {"messages": [USER]})
            left.append(ThreadPoolExecutor().submit(post, chat, {"messages": [user("a")]}))
            time.sleep(1)
            return 1
        return isinstance(wait_for(left).exception(), http.client.IncompleteRead)

    def wait_for(items):
        while not items:
            time.sleep(0.05)
        return items[0]

    async def in_a_thread(chat):
        if chat.row.place == "row 1":
            await chat.generate()
        return await asyncio.to_thread(agent, chat)

    first, second = Scripted(in_a_thread, [["ok", 9.0], ["ok"]], timeout_s=60).samples()
    assert (drawn_text(first), second.reward) == ("ok<|end|>", 1)


def test_the_jobs_sampling_holds_whatever_a_client_asks_for():
    async def agent(chat):
        await ask(chat, USER, temperature=0, top_p=0.1, max_tokens=10**6, extra_body={"top_k": 1})

    engine = Scripted(agent, [["ok"]], budget=7, timeout_s=60)
    engine.samples()
    assert engine.samplings == [Sampling(7, stop_ids=(1, END))]


def test_it_listens_where_the_user_says():
    async def agent(chat):
        await ask(chat, USER)
        listening = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        port = urlsplit(chat.base_url).port
        assert {each.ip for each in listening if each.port == port} == {"127.0.0.2"}

    assert drawn_text(episode(agent, ["ok"], endpoint={"host": "127.0.0.2"})) == "ok<|end|>"


def test_a_client_is_handed_the_tools_of_its_row():
    async def agent(chat):
        assert chat.tools == TOOLS
        reply = await ask(chat, USER, tools=chat.tools)
        return len(reply.choices[0].message.tool_calls)

    sample = episode(agent, [call("times")], row_variables={"tools": [TOOLS[0]["function"]]})
    assert sample.reward == 1 and whole(sample).startswith("times <tool_call>")


def test_a_task_groups_failure_is_named_by_its_cause():
    async def agent(chat):
        await in_a_task_group(asyncio.to_thread(int, "six"))

    (sample,) = Scripted(agent, [["abc"]], timeout_s=60).samples()
    assert "ValueError" in sample.error and "'six'" in sample.error


def test_a_reply_goes_on_from_the_assistants_words_and_the_scorer_is_told_of_them():
    openings = []

    async def agent(chat):
        first = said(await ask(chat, USER))
        await ask(chat, USER, first, user("So?"), {"role": "assistant", "content": "It is"})
        await ask(chat, USER, {"role": "assistant", "content": "#### "})
        openings.extend(turn.opening for turn in chat.response().turns)

    known, new = map(whole, episode(agent, ["a", " 42", "42"]).episode)
    assert known.endswith("assistant:It is 42<|end|>") and new.endswith("assistant:#### 42<|end|>")
    assert [opening.strip() for opening in openings] == ["", "It is", "####"]


def test_a_proxy_gets_no_request(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # which never answers
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "localhost")
        server.bypass_proxies(EndpointConfig())

        async def agent(chat):
            await ask(chat, USER, timeout=5)

        assert drawn_text(episode(agent, ["ok"])) == "ok<|end|>"


def test_a_group_function_replaces_the_score_and_not_the_turns_rewards():
    def judge(row, samples):
        future = Future()
        future.set_result(Score(None, members=[Score(10 * each.reward) for each in samples]))
        return future

    async def agent(chat):
        await chat.generate()
        chat.reward(0.5)
        return 2

    assert episode(agent, ["ok"], score_group=judge).reward == 20.5


@pytest.mark.parametrize(("score", "by_turn", "passes"), [(1, -0.01, True), (0, 2, False)])
def test_the_turns_rewards_do_not_decide_whether_an_episode_passes(score, by_turn, passes):
    async def agent(chat):
        await chat.generate()
        chat.reward(by_turn)
        return score

    summary = episode(agent, ["ok"]).summary()._replace(data_source="game")
    metrics = validation_metrics([summary], 0, 1)
    assert (metrics["val-core/game/reward/mean@1"], metrics["val-core/game/reward/pass@1"]) == (score + by_turn, passes)


def test_a_reply_that_never_arrived_does_not_train():
    async def agent(chat):
        async with client(chat, timeout=0.5, max_retries=1) as own:  # the first try is too slow
            await own.chat.completions.create(model="", messages=[USER])
            stream = await own.chat.completions.create(model="", messages=[user("a")], stream=True)
            await anext(stream)
            await stream.close()
            await own.chat.completions.create(model="", messages=[user("b")])  # as if it were lost on its way
            await own.chat.completions.create(
                model="", messages=[user("b")], extra_headers={"x-stainless-retry-count": "1"}
            )
            await asyncio.sleep(1)
            return chat.turns

    sample = episode(agent, [1.0, "kept", 0.5, "lost", "again"])
    assert [drawn_text(each) for each in sample.episode] == ["kept<|end|>", "again<|end|>"] and sample.reward == 2


def test_a_request_ends_with_its_episode():
    left = []

    async def agent(chat):
        await ask(chat, USER)
        address = urlsplit(chat.base_url)
        body = json.dumps({"messages": [user("a")]})
        left.append(socket.create_connection((address.hostname, address.port), timeout=10))
        head = f"Host: a\r\nAuthorization: Bearer {chat.api_key}\r\nContent-Length: {len(body)}"
        left[0].sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        await asyncio.sleep(0.3)

    async def outlast(chat):
        await (agent(chat) if chat.row.place == "row 0" else chat.generate())

    first, _ = Scripted(outlast, [["ok", 5.0], [2.0]], timeout_s=60).samples()
    with left[0]:
        assert left[0].recv(100).startswith(b"HTTP/1.1 401") and len(first.episode) == 1


def test_a_blocking_client_in_an_async_function_is_told_so(monkeypatch):
    monkeypatch.setattr(server, "_BLOCKED_S", 0.3)

    async def agent(chat):
        return {"score": post(chat, {"messages": [USER]})[1]["message"]}

    (sample,) = Scripted(agent, [["ok"]], timeout_s=60).samples()
    assert "is `async` and waits for this reply without `await`" in sample.error


def test_no_port_opens_unless_a_function_asks_for_it():
    async def agent(chat):
        await chat.generate()
        return sum(each.status == "LISTEN" for each in psutil.Process().net_connections()) - before

    before = sum(each.status == "LISTEN" for each in psutil.Process().net_connections())
    assert episode(agent, ["ok"]).reward == 0
