"""Runs `rlmega verify` on ranks, and reads its report."""

import json
import os
from pathlib import Path

from ranks import configure, on_ranks
from saving import SCORER
from tiny import prompt_rows, write_jsonl

from rlmega.errors import SharedError
from rlmega.verify.request import Request


def live_settings(folder, model):
    (folder / "reward.py").write_text(SCORER)
    return {
        "model.path": model,
        "data.train_files": write_jsonl(folder / "train.jsonl", prompt_rows(4)),
        "data.prompts_per_step": 2,
        "data.max_prompt_tokens": 112,
        "rollout.backend": "embedded",
        "rollout.samples_per_prompt": 2,
        "rollout.max_response_tokens": 16,
        "rollout.temperature": 0.7,
        "reward.function": f"{folder}/reward.py:score",
    }


def run_verify(folder, settings, ranks=1, before=None, layers=None, timeout=300):
    """The report's checks by name. `before()` runs first on every rank, to inject a fault."""
    request = Request(configure(folder / "run", settings), folder / "report.json", layers)
    raised = on_ranks(ranks, _verify, request, before, timeout=timeout)
    report = json.loads(request.report.read_text())
    checks = {check["check"]: check for check in report["checks"]}
    apart = request.config.rollout_ranks
    assert raised == [bool(failed(checks))] * (ranks - apart) + [False] * apart
    assert report["finished"] and report["ok"] == (not failed(checks))
    return checks


def failed(checks):
    return {name for name, check in checks.items() if check["status"] == "FAILED"}


def assert_all_ok(checks):
    assert not [check for check in checks.values() if check["status"] != "ok"]


def _verify(_placement, request, before):
    from rlmega.verify.entry import verify

    with Path(f"{request.report}.terminal").open("a") as terminal:
        os.dup2(terminal.fileno(), 1)
    if before:
        before()
    try:
        verify(request)
    except SharedError:
        return True
    return False
