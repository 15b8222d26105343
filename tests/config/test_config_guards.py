"""Configs that would train wrongly, exhaust the machine or show a secret, through the commands."""

import resource
import subprocess
import sys

import pytest
from saving import command, generated, overrides
from tiny import read_jsonl

from rlmega.config.load import load_config

HEAD = "defaults: [quickstart]\nreward:\n  kwargs:\n"
KEY = "c2VjcmV0LTQy9Zq"


def refusal(tmp_path, text, *words):
    """The message of a command that has 512 MiB and 20 seconds of processor time."""
    (tmp_path / "job.yaml").write_text(text)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    arguments = [sys.executable, "-m", "rlmega", "ppo", "--config", "job.yaml", *words]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, preexec_fn=cap)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and len(result.stderr) < 600, result.stderr[-999:]
    return result.stderr


def chain(first, link, length=40):
    return f"    a0: {first}\n" + "".join(f"    a{n}: {link.format(n=n, m=n - 1)}\n" for n in range(1, length))


ALIASES = chain("&a0 [x, x]", "&a{n} [*a{m}, *a{m}, *a{m}]", 20)
TOO_LARGE = {
    "aliases": (ALIASES, "job.yaml, line 12: the config passes its limit of 20,000 values"),
    "merged aliases": (chain("&a0 {x: 1}", "&a{n} {{<<: [*a{m}, *a{m}]}}"), "job.yaml, line"),
    "an alias in itself": ("    a: &a [*a]\n", "line 4: the config passes its limit of 32 levels"),
    "aliases of a long text": (f"    a: &a {'x' * 50000}\n    b: [{'*a,' * 50}]\n", "1,048,576 characters"),
    "a text that doubles": (chain("xx", "'${{.a{m}}}${{.a{m}}}'"), "At ${.a"),
    "a list that doubles": (chain("[x]", "['${{..a{m}}}', '${{..a{m}}}']"), "2,000 references"),
    "a resolver that doubles": (chain("xx", "'${{oc.select:.a{m}}}${{oc.select:.a{m}}}'"), "2,000 references"),
    "references to a long text": (f"    a: {'x' * 500000}\n    b: '{'${.a}' * 1500}'\n", "1,048,576 characters"),
    "deep lists": (f"    a: {'[' * 600}{']' * 600}\n", "line 4: the config passes its limit of 32 levels"),
    "deep sections": ("".join(f"{'  ' * n}a:\n" for n in range(2, 600)), "32 levels"),
    "deep references": (f"    a: '{'${' * 600}b{'}' * 600}'\n", "32 levels"),
    "nesting by references": (chain("[x]", "['${{..a{m}}}']"), "reward.kwargs: the config passes its limit of 32"),
    "a large file": (f"    a: {'x' * 2**21}\n", "1,048,576 characters"),
}


@pytest.mark.parametrize(("text", "message"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_config_that_would_exhaust_the_machine_is_refused(tmp_path, text, message):
    assert message in refusal(tmp_path, HEAD + text)


def test_the_limits_hold_for_a_file_in_the_defaults_list(tmp_path):
    (tmp_path / "base.yaml").write_text(HEAD + ALIASES)
    assert "base.yaml, line 12" in refusal(tmp_path, "defaults: [base]")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"reward.kwargs.a={'[' * 600}{']' * 600}"], "reward.kwargs.a: the config passes its limit of 32 levels"),
        ([f"reward.kwargs{'.a' * 600}=1"], "32 levels"),
        (["rollout.samples_per_prompt=1000000000"], "samples_per_prompt is 1000000000; it must be at most 4096"),
        (["rollout.val.samples_per_prompt=1000000000"], "at most 4096"),
        (["reward.workers=1000000"], "at most 1024"),
        (["rollout.samples_per_prompt=4096", "data.prompts_per_step=1024"], "at most 1,048,576 samples"),
        (["rollout.samples_per_prompt=1"], "grpo compares the samples of a prompt, so with one it has no baseline"),
        (["rollout.samples_per_prompt=1", "algorithm.advantage=rloo"], "no baseline"),
        (["rollout.sglang.args.mem_fraction_static=0.9"], "Use rollout.memory_fraction"),
        (["rollout.sglang.args.mem-fraction=0.9"], "Use rollout.memory_fraction"),
        (["rollout.sglang.args.tp=2"], "Use rollout.tp"),
        (["rollout.sglang.args.enable_memory_saver=false"], "give all its memory back"),
        (["rollout.sglang.args.preferred_sampling_params={top_k: 2}"], "rollout.top_k"),
        (["rollout.sglang.args.speculative_algorithm=NGRAM"], "changes what is sampled"),
        (["rollout.sglang.args.enable_deterministic_inference=true"], "all samples of a group are the same"),
        (["rollout.sglang.args.host=0.0.0.0"], "keeps it on loopback"),
        (["rollout.sglang.args.log_level=[info,--port,'1']"], "holds another flag"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, list) else "",
)
def test_an_override_that_cannot_work_is_refused(tmp_path, words, message):
    assert message in refusal(tmp_path, HEAD, *words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD, [f"reward.kwargs.api_key={KEY},x"]),
        (HEAD, [f"reward.kwarg.api_key={KEY}=="]),
        (HEAD, [f"reward.kwargs=[{KEY}]"]),
        (HEAD + f"    api_key: 'x${{{KEY}!'\n", []),
        (HEAD + f"    api_key: {KEY}: x\n", []),
    ],
)
def test_a_secret_that_cannot_be_read_is_not_quoted(tmp_path, text, words):
    assert KEY not in refusal(tmp_path, text, *words)


def test_a_key_in_base64_is_read_as_it_is_typed():
    assert load_config("quickstart", [f"reward.kwargs.api_key={KEY}=="]).reward.kwargs == {"api_key": f"{KEY}=="}


def test_an_override_may_be_json():
    config = load_config("quickstart", ['data.weights={"openai/gsm8k": 3, "my own": 1}'])
    assert config.data.weights == {"openai/gsm8k": 3, "my own": 1}


def test_ordinary_aliases_references_and_flags_load(tmp_path):
    text = HEAD + "    a: &a {x: [1, 2]}\n    b: {<<: *a, y: '${actor.lr}'}\n    c: ${.b}\n"
    (tmp_path / "job.yaml").write_text(text)
    flags = "rollout.sglang.args={attention_backend: triton, ep_size: 2, disable_prefill_cuda_graph: true}"
    config = load_config(tmp_path / "job.yaml", [flags, "actor.lr=0.5"])
    assert config.reward.kwargs["c"] == {"x": [1, 2], "y": 0.5} and len(config.rollout.sglang.args) == 3


def test_the_default_group_is_a_baseline_so_a_constant_reward_moves_nothing(tmp_path, llama):
    settings = generated(tmp_path, llama) | {"trainer.steps": 1, "rollout.dump": True, "data.val_files": []}
    del settings["rollout.samples_per_prompt"]
    (tmp_path / "reward.py").write_text("def score(**_):\n    return 1.0\n")
    assert command(*overrides(tmp_path / "run", settings)).code == 0
    assert len(read_jsonl(tmp_path / "run/rollouts/step_1.jsonl")) == 2 * 8
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["actor/grad_norm"] == 0


@pytest.mark.parametrize(("advantage", "size"), [("grpo", 8), ("rloo", 8), ("gae", 1), ("remax", 1)])
def test_a_null_group_size_follows_the_advantage(advantage, size):
    config = load_config("quickstart", ["rollout.samples_per_prompt=null", f"algorithm.advantage={advantage}"])
    assert config.rollout.samples_per_prompt == size
