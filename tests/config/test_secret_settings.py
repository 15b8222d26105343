"""Which settings count as secrets, and what a written config holds in their place."""

import json
import pickle
import subprocess
import sys

import pytest

from rlmega.config import load_config
from rlmega.config.write import config_yaml, public_settings
from rlmega.errors import InputError

KEY = "Zq81xKw03mPa"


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
    assert "method: flexible" in written.read_text()
    with pytest.raises(InputError, match=r"in place of a secret\. Give it, as in reward\.kwargs\.password=\.\.\."):
        load_config(written)
    assert load_config(written, [f"reward.kwargs.password={KEY}"]) == config
