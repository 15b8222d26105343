"""`rlmega verify` passes a healthy job, and fails a faulty one at the lines that the fault affects."""

import datetime
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import planted
import pytest
import seeing
import torch
from faults import patch
from recipes import FORKING_PYTHON, PYTHON, layout, tiny
from tiny import CHATML, chat, uneven_steps, write_jsonl, write_model, write_steps
from verifying import assert_all_ok, failed, live_settings, run_verify

from rlmega.commands.main import main
from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.distributed.watchdog import RankFailure
from rlmega.models.source import ModelSource
from rlmega.plan import parameters
from rlmega.verify import cut

BF16 = {"model.dtype": "bf16"}
LAUNCH = Path(__file__).parents[2] / "launch/verify.py"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def plant(*faults):
    for fault in faults:
        fault()


def replayed(folder, model):
    return {"model.path": model, "rollout.replay_dir": write_steps(folder / "replay", uneven_steps(1))}


def test_a_healthy_layout_passes_in_bf16(tmp_path, moe):
    settings = live_settings(tmp_path, moe) | BF16 | layout(tp=2, ep=2, etp=1)
    settings |= {"rollout.top_p": 0.8, "rollout.top_k": 20, "actor.replay_routing": True}
    checks = run_verify(tmp_path, settings, ranks=2)
    assert_all_ok(checks)
    assert checks["sync"]["numbers"]["engines"] == 2
    for name in ("generation time", "update time", "sync time"):
        assert all(checks[name]["numbers"][key] > 0 for key in ("seconds", "memory_gib", "planned_gib"))


def have_host_memory_for_one_optimizer():
    from rlmega.megatron import host_optimizer
    from rlmega.trainer import room

    alive = weakref.WeakSet()
    build = host_optimizer.HostOptimizer.__init__
    allocate = host_optimizer.host_buffer

    def build_alone(self, *arguments):
        gc.collect()
        assert not alive, "two optimizers' states are on the host"
        build(self, *arguments)

    def allocate_and_note(*arguments):
        buffer = allocate(*arguments)
        alive.add(buffer.untyped_storage())
        return buffer

    def limits():
        yield room.MemoryLimit("host", "", "the machine's memory", 0 if alive else 2**60)

    patch(host_optimizer.HostOptimizer, "__init__", build_alone)
    patch(host_optimizer, "host_buffer", allocate_and_note)
    patch(room, "_memory_limits", limits)


def test_an_optimizer_on_the_host_is_counted_and_held_once(tmp_path, llama):
    settings = replayed(tmp_path, llama) | BF16 | {"actor.offload_optimizer": True, "trainer.save_every": 1}
    checks = run_verify(tmp_path, settings, before=have_host_memory_for_one_optimizer)
    assert not failed(checks) and checks["resume"]["status"] == checks["update time"]["status"] == "ok"


def fail_to_resume():
    from rlmega.verify import resume

    patch(resume, "Model", None)


def test_a_failed_resume_does_not_fail_the_update_of_an_optimizer_on_the_host(tmp_path, llama):
    checks = run_verify(tmp_path, replayed(tmp_path, llama) | {"actor.offload_optimizer": True}, before=fail_to_resume)
    assert failed(checks) == {"resume"} and checks["update time"]["status"] == "skipped"


def move_memory():
    """As on a GPU, a tensor that is offloaded has no storage."""
    from rlmega.trainer import job

    patch(job, "moves_memory", lambda _: True)


def test_adapters_images_and_a_critic_pass_with_a_cut_and_offloading(tmp_path):
    settings = live_settings(tmp_path, seeing.write_qwen3(tmp_path / "model", "qwen3_vl_moe")) | layout(pp=2)
    settings |= {"algorithm.advantage": "gae", "actor.lora.rank": 4, "parallel.first_stage_layers": 1}
    checks = run_verify(tmp_path, settings, ranks=2, before=move_memory, layers=1)
    assert_all_ok(checks)
    assert {"image", "values", "critic gradient", "critic time"} <= checks.keys()
    assert "lora_" in checks["gradient"]["text"]


def test_faults_in_the_gradient_the_sync_and_the_save_each_fail_their_own_line(tmp_path, moe):
    """In bf16, where the log-probs of one expert's tokens are lost in the others' rounding."""
    faults = planted.skip_the_tp_reduction, planted.drop_an_expert_silently, planted.lose_a_moment_in_the_save
    settings = live_settings(tmp_path, moe) | BF16 | layout(tp=2)
    checks = run_verify(tmp_path, settings, ranks=2, before=functools.partial(plant, *faults))
    assert failed(checks) == {"gradient", "sync", "engine", "resume"}
    assert "reduction over TP" in checks["gradient"]["cause"]
    assert f"write {planted.EXPERT} in engine 0, 1" in checks["sync"]["text"]
    assert checks["resume"]["text"].endswith("optimizer state: exp_avg_sq of decoder.final_layernorm.weight")


FAULTS = {  # the lines that fail, and words of the first
    planted.leave_out_a_norm: (["sync", "engine", "sync time"], planted.NORM),
    planted.drop_a_norm_silently: (["sync", "engine"], planted.NORM),
    planted.swap_two_tensors: (["sync", "engine"], ", ".join(planted.SWAPPED)),
    planted.give_the_engine_another_rope_base: (["engine"], "RoPE"),
    planted.fail_the_first_request: (["engine"], "fell off the bus"),
    planted.scale_the_trainers_rope: (["log-probs", "gradient", "engine"], "another forward pass"),
    planted.halve_one_gradient: (["gradient"], "Not so model.norm.weight."),
    planted.save_no_moments: (["resume"], "lacks optimizer.state.exp_avg"),
    planted.lose_the_count_of_steps: (["resume"], "next update"),
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_fails_only_the_lines_that_it_affects(tmp_path, llama, fault):
    lines, words = FAULTS[fault]
    checks = run_verify(tmp_path, live_settings(tmp_path, llama), before=fault)
    assert failed(checks) == set(lines)
    assert words in f"{checks[lines[0]]['text']} {checks[lines[0]]['cause']}"
    assert "sync time" in checks


def test_engines_on_ranks_of_their_own_pass(tmp_path, moe):
    settings = live_settings(tmp_path, moe) | BF16 | layout(tp=2) | {"rollout.gpus": 2, "rollout.max_staleness": 1}
    checks = run_verify(tmp_path, settings | {"actor.replay_routing": True}, ranks=4, before=move_memory)
    assert_all_ok(checks)
    assert checks["engine start"]["text"] == "2 x embedded, on 2 rank(s) of their own"
    assert "2 engine(s) hold the same numbers" in checks["sync"]["text"]
    assert all(checks[name]["numbers"]["memory_gib"] > 0 for name in ("generation time", "sync time"))


def on_rank(rank, fault):
    if os.environ["RANK"] == str(rank):
        fault()


@pytest.mark.parametrize(
    ("rank", "fault"),
    [(0, planted.leave_out_a_norm), (2, planted.drop_a_norm_silently), (2, planted.swap_two_tensors)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_fault_on_the_way_to_an_engine_on_its_own_rank_fails_the_same_lines(tmp_path, llama, rank, fault):
    lines, words = FAULTS[fault]
    settings = live_settings(tmp_path, llama) | {"rollout.gpus": 2}
    checks = run_verify(tmp_path, settings, ranks=3, before=functools.partial(on_rank, rank, fault))
    assert failed(checks) == set(lines) and words in checks["sync"]["text"]
    assert not rank or checks["sync"]["text"].endswith("in engine 1")


def double_the_sets_gradient():
    from rlmega.kernels.sets import SetLogprobs

    backward = SetLogprobs.backward
    patch(SetLogprobs, "backward", lambda self, upstream, buffer: backward(self, 2 * upstream, buffer))


def test_sharp_sampling_hides_no_fault_and_no_scorer_runs(tmp_path, llama):
    (tmp_path / "judge.py").write_text("def judge(**_):\n    open(__file__ + '.ran', 'w')\n")
    settings = live_settings(tmp_path, llama) | {
        "rollout.top_k": 1,
        "reward.group_function": f"{tmp_path}/judge.py:judge",
    }
    faults = planted.give_the_engine_another_rope_base, double_the_sets_gradient
    checks = run_verify(tmp_path, settings, before=functools.partial(plant, *faults))
    assert failed(checks) == {"gradient", "engine"} and "RoPE" in checks["engine"]["cause"]
    assert not (tmp_path / "judge.py.ran").exists()


def test_an_engine_that_sees_otherwise_fails_the_image_alone(tmp_path):
    settings = live_settings(tmp_path, seeing.write_model(tmp_path / "model", "qwen2_5_vl"))
    assert failed(run_verify(tmp_path, settings, before=planted.mirror_the_engines_images)) == {"image"}


@pytest.mark.parametrize("apart", [0, 1])
def test_sglang_follows_and_shows_the_expert_and_the_adapter_that_were_dropped(tmp_path, moe, apart):
    """The sync is checked twice: as it is, and then with the fault."""
    assert PYTHON.exists(), "run `make test`, or name SGLang's interpreter in RLMEGA_TEST_SGLANG_PYTHON"
    settings = live_settings(tmp_path, moe) | {"rollout.backend": "sglang", "rollout.sglang.python": FORKING_PYTHON}
    settings |= {"actor.lora.rank": 4, "rollout.top_k": 20, "rollout.gpus": apart}
    checks = run_verify(tmp_path, settings, 1 + apart, functools.partial(check_the_sync_again_with_a_fault, tmp_path))
    assert failed(checks) == {"faulty sync", "faulty engine"}
    assert checks["sync"]["status"] == checks["engine"]["status"] == "ok"
    dropped = "model.layers.3.mlp.experts.w13_weight, model.layers.0.self_attn.qkv_proj.lora_B"
    assert f"write {dropped} in engine 0" in checks["faulty sync"]["text"]


def check_the_sync_again_with_a_fault(folder):
    """On the same server, since a start is slow."""
    from dataclasses import replace

    from rlmega.verify.runner import Runner

    run = Runner.run
    planted.drop_an_expert_and_an_adapter_silently(once=folder / "faulty")

    def and_again(self, names, check):
        ended = run(self, names, check)
        if "sync" in names:
            (folder / "faulty").touch()
            faulty = [f"faulty {name}" for name in names]
            run(self, faulty, lambda: (replace(each, check=f"faulty {each.check}") for each in check()))
        return ended

    patch(Runner, "run", and_again)


@pytest.mark.parametrize("apart", [0, 2])
def test_the_trainers_checks_go_on_if_the_engine_does_not_start(tmp_path, llama, apart):
    """The server's interpreter is a stand-in, which passes for SGLang's and then exits."""
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$2" = -c ] || { read flags; echo "Error: no such card"; exit 3; }\n')
    python.chmod(0o755)
    settings = {"rollout.backend": "sglang", "rollout.sglang.python": python, "rollout.tp": 2, "rollout.gpus": apart}
    checks = run_verify(tmp_path, live_settings(tmp_path, llama) | settings, ranks=3 if apart else 2, timeout=60)
    assert failed(checks) == {"engine start"}
    assert "the report's sglang_0.log" in checks["engine start"]["cause"]
    assert "no such card" in json.loads((tmp_path / "report.json").read_text())["logs"]["sglang_0.log"]
    assert checks["sync"]["status"] == "skipped" and checks["resume"]["status"] == "ok"


def test_a_replay_has_no_engine_and_is_cut_to_fit(tmp_path):
    """The padding token is in the text too, and transformers would give its embedding no gradient."""
    token = uneven_steps(1)[0][0]["response_ids"][0]
    model = write_model(tmp_path / "model", num_hidden_layers=6, pad_token_id=token)
    room = 32 * parameters.total(ModelSource(str(model)).family) - 1
    checks = run_verify(tmp_path, replayed(tmp_path, model), before=functools.partial(leave_free, room))
    assert not failed(checks)
    assert "4 of 6 layers" in checks["log-probs"]["text"]
    assert checks["sync"]["status"] == "skipped" and checks["sync"]["text"] == "a replay has no engine"
    assert checks["resume"]["status"] == checks["update time"]["status"] == "ok"


def leave_free(size):
    patch(cut, "free_memory", lambda _: size)


@pytest.mark.parametrize(
    ("parallel", "layers"),
    [({}, 3), ({"pp": 2}, 4), ({"pp": 3, "vpp": 2}, 6), ({"pp": 4, "last_stage_layers": 0}, 3), ({"pp": 16}, 12)],
)
def test_a_cut_holds_every_kind_of_layer_and_fills_the_stages(tmp_path, parallel, layers):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "deepseek_v3", "num_hidden_layers": 12, "first_k_dense_replace": 2})
    )
    assert cut.fewest_layers(ModelSource(str(tmp_path)), ParallelConfig(**parallel), RoleConfig()) == layers


def fail_on_the_second_rank():
    from rlmega.verify import layout, runner

    patch(runner, "PATIENCE", datetime.timedelta(seconds=1))
    if os.environ["RANK"] == "1":
        patch(layout, "read_gradient", lambda _: 1 / 0)


def test_a_rank_that_fails_alone_ends_the_job(tmp_path, llama):
    with pytest.raises(RankFailure, match=r"Rank 1 failed alone in the check log-probs.*ZeroDivisionError"):
        run_verify(tmp_path, replayed(tmp_path, llama), ranks=2, before=fail_on_the_second_rank, timeout=60)
    assert not json.loads((tmp_path / "report.json").read_text())["ok"]


def test_the_script_exits_with_1_and_leaves_only_a_report_without_secrets(tmp_path, qwen2):
    """SFT, from a run's folder whose checkpoint could not be resumed."""
    work = tmp_path / "work"
    (work / "run/global_step_3").mkdir(parents=True)
    (work / "chat.jinja").write_text(CHATML)
    write_jsonl(work / "train.jsonl", [{"messages": chat("What is 3 + 4?", "It is 7.")}] * 2)
    data = {"train_files": "train.jsonl", "prompts_per_step": 2, "chat_template": "chat.jinja"}
    data["chat_template_kwargs"] = {"api_key": "sk-0123456789abcdef"}
    trainer = {"output_dir": "run", "loggers": ["wandb"]}
    config = {"model": {"path": str(qwen2)}, "data": data, "trainer": trainer, "sft": {"max_tokens": 64}}
    (work / "sft.yaml").write_text(json.dumps(config))
    before = set(work.rglob("*"))

    script = f"import planted, runpy; planted.halve_one_gradient(); runpy.run_path('{LAUNCH}', run_name='__main__')"
    with tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
        environment = os.environ | {"TMPDIR": scratch, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", script, "--config", "sft.yaml", "--trainer", "sft"]
        result = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert not list(Path(scratch).glob("rlmega*"))
    assert result.returncode == 1 and "1 check(s) FAILED: gradient." in result.stderr
    assert set(work.rglob("*")) - before == {work / "rlmega-verify.json"}
    report = (work / "rlmega-verify.json").read_text()
    assert "0123456789abcdef" not in report and "api_key" in report
    checks = json.loads(report)["checks"]
    lines = result.stdout.splitlines()[-1 - len(checks) : -1]
    assert [line.split()[0] for line in lines] == [check["status"] for check in checks]
    assert any(line.startswith("skipped") and "SFT has no engine" in line for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "--layers", "0"], "--layers is 0"),
        (["verify", "--json", "missing/report.json"], "Cannot write the report"),
        (["verify", "trainer.output_dir=."], "lies in trainer.output_dir"),
        (["verify", "--nproc", "3", "parallel.tp=2"], "multiple of 2 ranks"),
        (["ray", "verify", "--workers", "1", "--layers", "0"], "--layers is 0"),
        (["ray", "ppo", "--workers", "1", "--layers", "2"], "for `rlmega ray verify` alone"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--config", "quickstart"])
    assert message in capsys.readouterr().err


def test_the_report_replaces_no_other_file(tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("model: {}")
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "--config", "quickstart", "--json", str(tmp_path / "job.yaml")])
    assert "is not an earlier report" in capsys.readouterr().err


def test_a_flip_moves_every_number_and_a_second_undoes_it():
    from rlmega.verify.rounding import flip_bit

    for dtype in (torch.float32, torch.bfloat16):
        weights = torch.randn(1000).to(dtype)
        moved = weights.clone()
        flip_bit([moved], 4)
        change = (moved.double() / weights.double() - 1).abs()
        assert change.min() >= 1 / 32 and change.max() <= 1 / 16
        flip_bit([moved], 4)
        assert moved.equal(weights)
