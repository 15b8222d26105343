"""Which settings count as secrets, and what a written config holds in their place."""

import json
import pickle
import subprocess
import sys

import pytest

from rlmega.config.load import load_config
from rlmega.config.write import config_yaml, public_settings
from rlmega.errors import InputError
from rlmega.runs.prepared import prepared_file
from rlmega.support import secrets

KEY = "Zq81xKw03mPa"
WORD = "swordfish"  # nothing in its look gives it away


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


def load(tmp_path, kwargs, *overrides):
    (tmp_path / "job.yaml").write_text(json.dumps({"defaults": ["quickstart"], "reward": {"kwargs": kwargs}}))
    return load_config(tmp_path / "job.yaml", overrides)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": KEY},
        {"apiKey": KEY},
        {"judge_token": KEY},
        {"OPENAI_API_KEYS": [KEY, "other1"]},
        {"headers": {"X-Api-Key": KEY}},
        {"credentials": {"judge": KEY}},
        {"header": f"Bearer {KEY}"},
        {"url": f"https://me:{KEY}@judge.example/v1"},
        {"url": f"https://judge.example/v1?a=1&key={KEY}"},
        {"judge": "${oc.env:JUDGE}"},
        {"judge": f"${{oc.env:UNSET,{KEY}}}"},
        {"password": KEY, "login": "me/${.password}"},
    ],
    ids=json.dumps,
)
def test_a_secret_reaches_the_config_and_nothing_that_is_written(tmp_path, monkeypatch, kwargs):
    monkeypatch.setenv("JUDGE", KEY)
    config = load(tmp_path, kwargs)
    assert KEY in json.dumps(config.reward.kwargs)
    assert KEY not in config_yaml(config) + json.dumps(public_settings(config))
    rank = "import pickle, sys, rlmega.support.terminal as t\n"
    rank += "pickle.load(sys.stdin.buffer); print(t.printable(sys.argv[1]))"
    shown = subprocess.check_output([sys.executable, "-c", rank, f"bad key {KEY}"], input=pickle.dumps(config))
    assert shown == b"bad key ***\n"


def test_a_written_config_loads_as_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE", KEY)
    monkeypatch.setenv("METHOD", "flexible")
    ordinary = {
        "answer_key": "gold",
        "stop_token": "</a>",
        "max_tokens": 9,
        "small": "1e-5",
        "text": "\\${a} \\\\\\${b}",
    }
    config = load(tmp_path, ordinary | {"method": "${oc.env:METHOD}", "api_key": "${oc.env:JUDGE}", "password": KEY})
    written = tmp_path / "config.yaml"
    written.write_text(config_yaml(config))
    assert "method: ${oc.env:METHOD}" in written.read_text()
    with pytest.raises(InputError, match=r"in place of a secret\. Give it, as in reward\.kwargs\.password=\.\.\."):
        load_config(written)
    assert load_config(written, [f"reward.kwargs.password={KEY}"]) == config


@pytest.mark.parametrize(
    ("kwargs", "secret"),
    [
        ({"headers": [["Authorization", f"Token {WORD}"]]}, WORD),
        ({"headers": ["Accept", "text/plain", "X-Api-Key", WORD]}, WORD),
        ({"headers": [{"name": "Authorization", "value": WORD}]}, WORD),
        ({"headers": [f"Authorization: Bearer {WORD}"]}, WORD),
        ({"database": f"host=db user=me password={WORD} port=1"}, WORD),
        ({"database": f"Server=db;Pwd={WORD};"}, WORD),
        ({"client": json.dumps({"model": "a", "auth": {"api_key": WORD}})}, WORD),
        ({"command": ["judge", "--api-key", WORD, "--fast"]}, WORD),
        ({"command": ["judge", f"--api-key={WORD}"]}, WORD),
        ({"command": f"judge --token {WORD} --fast"}, WORD),
        *(({name: WORD}, WORD) for name in ("key_openai", "token_judge", "openaikey", "judge_key")),
        ({"judge_key": f"-{WORD}"}, f"-{WORD}"),
        ({"judge_token": 80417265}, "80417265"),
        ({"api_key": 80417265}, "80417265"),
        ({"anything": KEY}, KEY),
        ({"judge": "${oc.env:JUDGE}"}, WORD),
        ({"judge": "${oc.env:JUDGE,other}"}, WORD),
        ({"login": "me/${custom.word}"}, WORD),
        ({"judge": "${oc.decode:${oc.env:TREE}}"}, WORD),
    ],
    ids=json.dumps,
)
def test_a_secret_needs_no_telling_look(tmp_path, monkeypatch, kwargs, secret):
    monkeypatch.setenv("JUDGE", WORD)
    monkeypatch.setenv("TREE", f"{{user: {WORD}}}")
    config = load(tmp_path, kwargs, *["custom.word=${oc.env:JUDGE}"] * ("login" in kwargs))
    assert secret in json.dumps(secrets.revealed(config.reward.kwargs))
    written = [config_yaml(config), public_settings(config), secrets.comparable(config.reward.kwargs)]
    assert secret not in json.dumps(written)
    sent = pickle.dumps(config)
    secrets._known.clear()
    pickle.loads(sent)
    assert secrets.hide(f"refused {secret}.") == "refused ***."


def test_a_columns_name_is_not_hidden_in_messages(tmp_path):
    config = load(tmp_path, {"api_key": KEY}, "data.prompt_key=dialogue")
    prepared_file(config)
    assert secrets.hide(f"your messages in dialogue have {KEY}") == "your messages in dialogue have ***"


def test_a_templates_variable_from_the_environment_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE", WORD)
    config = load(tmp_path, {}, "data.chat_template_kwargs.user=${oc.env:JUDGE}")
    (tmp_path / "config.yaml").write_text(config_yaml(config))
    assert WORD not in config_yaml(config) + json.dumps(public_settings(config))
    assert load_config(tmp_path / "config.yaml").data.chat_template_kwargs == {"user": WORD}


def test_ordinary_settings_are_written_and_compared_as_they_are(tmp_path):
    kwargs = {
        "model": "Qwen/Qwen2.5-Math-7B-Instruct",
        "head": "Qwen2ForSequenceClassification",
        "revision": "a09a35458c702b33eeacc393d103063234e8bc28",
        "url": "http://localhost:8000/v1?model=judge",
        "rubric": "Basic arithmetic. The key: be strict.\nPass: 1 if right, and max_tokens=300.",
        "subject": "Basic arithmetic",
        "keywords": ["token", "therefore", "hence"],
        "max_total_tokens": 1000000,
        "token_budget": 32768,
        "difficulty_key": "extra_info.level",
        "close_token": "</answer>",
        "key": "answer",
        "grading": 'Grade the answer. Reply as JSON {"key": "value"}',
        "metric_key": "exactness",
        "token": "<eos>",
        "tokens": 512,
        "completion_tokens": 16384,
        "overlong_buffer_tokens": 20480,
        "all_pass": 1,
        "api_key_env": "OPENAI_API_KEY",
        "tools": [{"parameters": {"properties": {"password": {"type": "string"}}, "required": ["password", "user"]}}],
    }
    config = load(tmp_path, kwargs)
    assert public_settings(config)["reward"]["kwargs"] == secrets.comparable(config.reward.kwargs) == kwargs


@pytest.mark.parametrize(
    ("name", "variable", "values", "same_run"),
    [
        ("style", "STYLE", ("lenient", "harsh"), False),
        ("model", "JUDGE", ("gpt-4o", "gpt-4o-mini"), False),
        ("judge", "JUDGE_KEY", ("lenient", "harsh"), True),
        ("password", "STYLE", ("lenient", "harsh"), True),
    ],
)
def test_a_setting_from_the_environment_tells_runs_apart(tmp_path, monkeypatch, name, variable, values, same_run):
    records = []
    for value in values:
        monkeypatch.setenv(variable, value)
        records.append(secrets.comparable(load(tmp_path, {name: f"${{oc.env:{variable}}}"}).reward.kwargs))
    assert (records[0] == records[1]) == same_run
    assert secrets.comparable(records[1]) == secrets.comparable({name: values[1]}) == records[1]  # as read back
