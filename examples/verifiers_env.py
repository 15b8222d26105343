"""Trains on an environment of the `verifiers` library, as it is. It needs `pip install verifiers==0.4.0`.

`run` is for `rollout.function`. As a script, this prints the rows for `data.train_files`. See docs/agents.md.
"""

import json
import os
import uuid

import verifiers.v1 as vf

from rlmega.rollout.conversation import Conversation

CONFIG = vf.resolve_env_config(
    {
        "taskset": {"id": "higher_lower"},  # a module: this file's neighbour, or an installed one
        "agent": {"runtime": {"type": "subprocess"}},  # the default is a hosted sandbox, reached through a tunnel
    }
)
TASKS = list(vf.load_taskset(CONFIG.taskset))
SAMPLING = vf.Sampling(max_tokens=8)  # for each turn


async def run(chat: Conversation) -> dict[str, float]:
    """verifiers plays the row's task against the endpoint, and scores it."""
    task = TASKS[chat.row.extra_info["task"]]
    env = vf.load_environment(CONFIG)  # one that all episodes shared would keep a client for each key
    variable = f"RLMEGA_API_KEY_{uuid.uuid4().hex}"  # verifiers takes a key only from a variable
    client = vf.EvalClientConfig(base_url=chat.base_url, api_key_var=variable)
    os.environ[variable] = chat.api_key
    try:
        async with env.serving():
            episode = await env.run_episode(task, vf.ModelContext(chat.model, client, SAMPLING))
    finally:
        del os.environ[variable]
    if not episode.ok:
        errors = [error for each in (episode, *episode.traces) for error in each.errors]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
    (trace,) = episode.traces
    return {name: part.score for name, part in trace.rewards.items() if part} | {"score": trace.reward}


if __name__ == "__main__":
    for number, task in enumerate(TASKS):
        print(json.dumps({"prompt": task.data.prompt_text, "extra_info": {"task": number}}))
