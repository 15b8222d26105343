"""`rlmega plan`, and what a launch takes from the estimate. test_plan_sizes.py checks the sizes themselves."""

import json
import re
import shlex
from pathlib import Path

import pytest
from faults import patch
from ranks import run_job, terminal_of
from recipes import tiny
from tiny import uneven_steps, write_steps

from rlmega.commands.main import main
from rlmega.config.budget import CPU_TOKENS, MOST_TOKENS
from rlmega.config.load import load_config
from rlmega.plan.launch import launch_warnings, settle_budgets
from rlmega.plan.phases import USABLE, Estimate
from rlmega.plan.scenario import GIB, Cluster, open_scenario
from rlmega.support import fla

ROOT = Path(__file__).parents[2]
QWEN = f"model.path={ROOT}/docs/shapes/Qwen2-7B"
AUTO = "actor.tokens_per_microbatch=auto"


def plan(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["plan", "--config", *arguments])
    return stop.value.code, "".join(capsys.readouterr())


def scenario(recipe, gpus, memory, *overrides):
    return open_scenario(load_config(recipe, [QWEN, *overrides]), "ppo", Cluster(gpus, min(gpus, 8), memory * GIB))


def test_the_docs_show_what_their_commands_print(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(
        r"```console\n\$ rlmega plan --config (.*?[^\\])\n(.*?)```", Path("docs/planning.md").read_text(), re.S
    )
    assert len(examples) == 2
    for command, shown in examples:
        assert plan(capsys, *shlex.split(command.replace("\\\n", "")))[1] == shown


@pytest.mark.parametrize(
    "job",
    [
        "gsm8k_ppo_qwen2_7b --gpus 4 --gpu-memory 80 parallel.tp=1 parallel.pp=2 parallel.vpp=2 rollout.tp=3",
        f"gsm8k_grpo_lora_qwen2_7b --gpus 2 --gpu-memory 24 reward.{QWEN}",
        "gsm8k_grpo_qwen2_7b --gpus 4 --gpu-memory 48 rollout.backend=embedded",
        "gsm8k_grpo_qwen2_7b --gpus 8 --gpu-memory 80 rollout.backend=embedded rollout.tp=2",
        "gsm8k_grpo_qwen2_7b --gpus 8 --gpu-memory 80 parallel.tp=8 actor.recompute=true "
        "actor.transformer_overrides.recompute_method=block",
        "gsm8k_sft_qwen25_05b --gpus 8 --gpu-memory 40 --trainer sft sft.max_tokens=32768",
    ],
)
def test_the_overrides_turn_a_job_that_does_not_fit_into_the_best_one(capsys, job):
    code, text = plan(capsys, *job.split(), QWEN)
    assert code == 1 and re.search("It does not fit|it cannot start", text)
    best = re.search(r"The best: (.*?)\n\nIts overrides, for \d+ GPU\(s\):\n(.*)", text, re.S)
    code, again = plan(capsys, *job.split(), QWEN, *best[2].split())
    assert code == 0 and f"As configured: {best[1].replace(' (auto)', '')}\n" in again


def test_it_says_when_nothing_fits(capsys):
    code, text = plan(capsys, "gsm8k_grpo_qwen2_7b", QWEN, "parallel.tp=1", "--gpus", "1", "--gpu-memory", "80")
    assert code == 1 and "No layout fits" in text and "overrides" not in text
    # 18 bytes for each of 7.6 billion parameters
    assert re.search(r"update_actor +127\.7 ", text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 0", "--gpus is 0"),
        ("--gpus 12", "Give --gpus-per-node"),
        ("--gpu-memory 81920", "give it in GiB"),
        ("--gpu-memory nan", "give it in GiB"),
        ("actor.lora.rank=8 actor.lora.targets=[qproj]", "Did you mean q_proj?"),
        ("actor.tokens_per_microbatch=most", "must be auto or a whole number"),
        ("critic.tokens_per_microbatch=0.5", "must be auto or a whole number"),
        ("algorithm.advantage=gea", "Did you mean gae?"),
        ("sft.max_tokens=99", "add --trainer sft"),
        ("model.path=./nowhere", "is not a folder"),
    ],
)
def test_bad_input_is_named(capsys, arguments, message):
    code, text = plan(capsys, "gsm8k_grpo_qwen2_7b", QWEN, *arguments.split())
    assert code == 2 and message in text


def test_auto_is_the_largest_budget_that_fits():
    def estimate(memory, *overrides):
        return Estimate(scenario("gsm8k_grpo_lora_qwen2_7b", 1, memory, AUTO, *overrides))

    for memory in (32, 48, 80):
        chosen = estimate(memory)
        budget = chosen.budgets["actor"]
        larger = estimate(memory, f"actor.tokens_per_microbatch={budget + 512}")
        assert chosen.needs["update_actor"].total <= USABLE * memory * GIB < larger.needs["update_actor"].total
    assert estimate(400).budgets["actor"] == MOST_TOKENS
    # A sample is never cut, whatever the card.
    assert estimate(16).budgets["actor"] == 1024
    assert estimate(400, "rollout.max_response_tokens=30000").budgets["actor"] == 30512


def test_on_a_cpu_auto_is_fixed_but_holds_the_longest_sample():
    for response, expected in ((512, CPU_TOKENS), (9489, 5002)):
        settings = AUTO, "parallel.cp=2", f"rollout.max_response_tokens={response}"
        job = scenario("gsm8k_ppo_qwen2_7b", 4, 0, *settings)
        assert settle_budgets(job, lambda memory: [memory]) == list(launch_warnings(job)) == []
        assert (job.config.actor.tokens_per_microbatch, job.config.critic.tokens_per_microbatch) == (expected, 8192)


def test_delta_nets_without_their_release_of_fla_are_warned_of(monkeypatch, tmp_path):
    delta_nets = f"model.path={tiny(tmp_path, 'qwen3_5_text')}"

    def warned(*overrides):
        job = scenario("gsm8k_grpo_qwen25_05b", 1, 80, *overrides)
        return any("fla-core" in warning for warning in launch_warnings(job))

    assert not warned(delta_nets)
    monkeypatch.setattr(fla, "FLA_VERSION", "0.5.2")
    monkeypatch.setattr("rlmega.plan.launch.has_fla", fla.has_fla.__wrapped__)
    assert warned(delta_nets)
    assert not warned()


def test_a_launch_that_cannot_fit_is_warned_of(monkeypatch):
    def warnings(*arguments):
        return "\n".join(launch_warnings(scenario("gsm8k_grpo_qwen2_7b", *arguments)))

    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 1024 * GIB}))
    assert warnings(8, 80) == ""
    assert "update_actor needs" in warnings(2, 80)
    assert "leaves no cache for a sample" in warnings(8, 80, "rollout.memory_fraction=0.15")
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 128 * GIB}))
    assert "in a node's 128" in warnings(8, 80)


def _uneven_cards():
    """Rank 1's card cannot hold even the trainer's process."""
    from rlmega.megatron.model import Model
    from rlmega.plan import launch

    def packs(model, *arguments, real=Model._packs):
        assert model.role.tokens_per_microbatch == 47, model.role.tokens_per_microbatch
        return real(model, *arguments)

    patch(launch, "gpu_memory", lambda rank: (80, 1)[rank] * GIB)
    patch(Model, "_packs", packs)


def test_all_ranks_and_a_resumed_run_take_the_budget_of_the_smallest_card(tmp_path, llama):
    steps = uneven_steps(steps=2)
    for rows in steps:
        rows.append({"group": 9, "prompt_ids": [5] * 17, "response_ids": [6] * 30, "reward": 1.0})
    settings = {"model.path": llama, "rollout.replay_dir": write_steps(tmp_path / "replay", steps), "parallel.pp": 2}
    for last in (1, 2):
        rows = run_job(tmp_path / "run", settings | {"trainer.steps": last, "trainer.save_every": 1}, 2, _uneven_cards)
    assert [row["step"] for row in rows] == [1, 2]
    assert terminal_of(tmp_path / "run").count("auto     actor.tokens_per_microbatch=47\n") == 2
    assert load_config(tmp_path / "run/config.yaml").actor.tokens_per_microbatch == "auto"


def test_short_responses_do_not_take_a_vision_model_past_its_estimate(tmp_path):
    """They let a micro-batch of the same budget hold more images."""
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    shape = json.loads((ROOT / "docs/shapes/Qwen2-7B/config.json").read_text())
    shape |= {"model_type": "qwen2_5_vl", "vision_config": tower}
    shape["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    (tmp_path / "config.json").write_text(json.dumps(shape))

    def activations(response):
        settings = f"model.path={tmp_path}", f"rollout.max_response_tokens={response}"
        return Estimate(scenario("geo3k_grpo_qwen25_vl_3b", 8, 80, *settings)).needs["update_actor"].activations

    assert activations(8) < 1.05 * activations(2048)  # the rest is attention's copies of the shared prompts' keys


def test_a_teacher_has_a_phase_of_its_own_and_leaves_its_head_and_its_states():
    def estimate(*overrides):
        return Estimate(scenario("gsm8k_grpo_qwen2_7b", 8, 80, "algorithm.kl_loss_coef=0", *overrides))

    teacher = f"teacher.path={ROOT}/docs/shapes/Qwen2-7B", "algorithm.distill_coef=1"
    alone, sampled, exact = estimate(), estimate(*teacher, "algorithm.distill_loss=sampled"), estimate(*teacher)
    assert exact.needs["teacher"].state == pytest.approx(7.62e9, rel=0.01)  # half of it in bf16, under TP 2
    assert sampled.needs["update_actor"] == alone.needs["update_actor"] and "teacher" not in alone.needs
    head = 152064 / 2 * 3584 * 2
    assert head < exact.needs["update_actor"].activations - alone.needs["update_actor"].activations < 1.5 * head
    assert exact.host("gen") - sampled.host("gen") == 5120 * 1024 * 3584 * 2


def test_the_recipe_for_long_responses_fits_its_32_gpus():
    config = load_config("math_dapo_qwen3_30b_a3b", [f"model.path={ROOT}/docs/shapes/Qwen3-30B-A3B"])
    estimate = Estimate(open_scenario(config, "ppo", Cluster(32, 8, 79.6 * GIB)))
    assert not list(estimate.problems(USABLE)) and estimate.peak / GIB == pytest.approx(73, abs=1)
