"""verl launch scripts as configs. bash itself says what a script passes on, with a stand-in for python."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from rlmega.commands.from_verl.reference import reference
from rlmega.commands.from_verl.rules import RULES
from rlmega.commands.from_verl.shell import Shell
from rlmega.commands.from_verl.words import GAP, Scope
from rlmega.commands.main import main
from rlmega.config import Config
from rlmega.config.load import load_config
from rlmega.config.lora import chosen_projections
from rlmega.config.schema import leaves
from rlmega.errors import InputError

PPO = "python3 -m verl.trainer.main_ppo"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Gives the exit code, and all that was printed. The config is left in out.yaml."""
    monkeypatch.chdir(tmp_path)

    def convert(script, *arguments, flags=()):
        Path("run.sh").write_bytes(script if isinstance(script, bytes) else script.encode())
        with pytest.raises(SystemExit) as stop:
            main(["from-verl", *flags, "run.sh", *arguments])
        out, err = capsys.readouterr()
        Path("out.yaml").write_text(out, encoding="utf-8")
        return stop.value.code, out + err

    return convert


def loaded(trainer="ppo"):
    return {name: value for name, _, value in leaves(load_config("out.yaml", trainer=trainer))}


def section(text, name):
    """One of the commented lists, on one line."""
    lines = text.partition(f"# {name}\n")[2].replace("\n#\n", "\n\n").partition("\n\n")[0]
    return " ".join(word for word in lines.split() if word != "#")


@pytest.mark.parametrize(
    "script",
    [
        r"""a=1; b="two  words"; python3 $a "$b" $b '$a' "\$a \q" \$a x\ y "" '' a"b"'c' $'t\tb' a#b # no""",
        'python3 one \\\n  two\\\n  th\\\nree "fo\\\nur" 2>&1 >/dev/null | cat',
        """E=; python3 ${U:-a b} "${U:-"a b"}" ${E-no} ${E:-yes} ${GIVEN:-no} ${GIVEN:+on} ${U:+off} ${N:=5} $N""",
        """p=/a/b.c.d; python3 ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p/./_} ${p//\\//-} ${p^^} ${#p} ${p:1:3}""",
        """A=(x "y z" # note\n  k=v); A+=(w); B=(); python3 "${A[@]}" ${A[@]} "${A[*]}" "${B[@]}" ${A[1]} ${#A[@]}""",
        """n=3; m=$((n * 1024)); python3 $((m + $n)) $(( (n + 1) / 3 )) $((-7 / 2)) $((2 ** n)) $((7 % n))""",
        """first=$1; shift; python3 $first "$@" $@ $# "${@:2}" "${9:-none}" "$*" """,
        """if [ "$GIVEN" = no ]; then x=1; elif [[ $GIVEN == g* && -z $U ]]; then x=2; else x=3; fi; python3 $x""",
        """[ $# -lt 2 ] || x=a; [[ "$GIVEN" == "g*" ]] && x=b; ! test -n "$U" && y=c; (( 2 > 1 )) && python3 $x $y""",
        """case $GIVEN in\n a|b) x=1;;\n (giv*) x=2\n ;;\n *) x=3;;\nesac\npython3 $x""",
        """while [[ $# -gt 0 ]]; do case "$1" in --lr) lr=$2; shift 2;; *) shift;; esac; done; python3 "$lr" """,
        """for lr in 1 2 3 4; do [ $lr = 2 ] && continue; [ $lr = 4 ] && break; python3 lr=$lr; done""",
        """x=out; f() { local x=$1; python3 $x "$@" $y; return; python3 no; }; y=1 f in; (x=sub); python3 $x""",
        """cat >/dev/null <<'END'\npython3 it's not run\nEND\nC="python3 a"; C+=" 'b c'"; $C; eval "$C" """,
        """export X=1 Y="a b"; unset X; bash -c "python3 '$Y' ${X:-gone}"; python3 last; exit 0; python3 no""",
    ],
)
def test_words_are_those_that_bash_passes(script, tmp_path):
    (tmp_path / "python3").write_text("#!/bin/sh\nfor a; do printf '%s\\0' \"$a\"; done >>log; echo >>log\n")
    (tmp_path / "python3").chmod(0o755)
    arguments = ["one", "--lr", "2 e"]
    environment = {"GIVEN": "given", "PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["bash", "-c", script, "run.sh", *arguments], env=environment, cwd=tmp_path, check=True)
    shell = Shell(Scope("run.sh", arguments, environment), lambda _: True)
    shell.read(script)
    ours = [list(words[1:]) for _, words in shell.commands if words[0] == "python3"]
    assert ours == [line.split("\0")[:-1] for line in (tmp_path / "log").read_text().splitlines()]
    assert not any(GAP.search(word) for words in ours for word in words)


GRPO = f"""#!/usr/bin/env bash
set -euo pipefail
export NCCL_DEBUG=WARN
longest=$((1024 * 2))  # it's the response's
DATA=(data.train_files="['${{ROOT:-/data}}/a.parquet', '/b c.parquet']" data.val_files=/v.parquet
      data.train_batch_size=96 data.max_response_length=$longest data.filter_overlong_prompts=True)
layout={ACTOR}.megatron
ray job submit --no-wait -- {PPO} --config-name ppo_megatron_trainer.yaml "${{DATA[@]}}" \\
    actor_rollout_ref.model.path=org/model algorithm.adv_estimator=grpo {ROLLOUT}.n=8 {ROLLOUT}.name=vllm \\
    {ACTOR}.ppo_mini_batch_size=32 {ACTOR}.ppo_micro_batch_size_per_gpu=2 {ACTOR}.use_kl_loss=True \\
    {ACTOR}.kl_loss_type=mse {ACTOR}.clip_ratio=0.5 {ACTOR}.clip_ratio_high=0.28 {ACTOR}.optim.lr=1e-6 \\
    {ACTOR}.optim.lr_warmup_steps_ratio=0.1 trainer.total_training_steps=205 \\
    $layout.tensor_model_parallel_size=2 $layout.context_parallel_size=2 $layout.param_offload=True \\
    ++$layout.override_transformer_config.recompute_granularity=full \\
    +$layout.override_transformer_config.num_layers=2 \\
    actor_rollout_ref.model.lora.rank=8 actor_rollout_ref.model.lora.target_modules=[linear_qkv] \\
    +{ROLLOUT}.engine_kwargs.sglang.attention_backend=triton '+data.apply_chat_template_kwargs={{think:false}}' \\
    reward_model.reward_manager=dapo +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True \\
    +reward_model.reward_kwargs.overlong_buffer_cfg.len=256 custom_reward_function.path=score.py \\
    algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=0.5_4.0 \\
    algorithm.kl_ctrl.kl_coef=0.3 trainer.logger=['console','mlflow','tensorboard'] trainer.nnodes=2 \\
    trainer.val_before_train=False trainer.test_freqq=3 "$@"
"""


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_script_becomes_the_config_that_it_means(convert, encode):
    code, text = convert(encode(GRPO), f"{ACTOR}.optim.lr=3e-6")
    changed = {name: value for name, value in loaded().items() if (name, value) not in DEFAULTS}
    assert code == 0
    assert changed == {
        "trainer.validate_first": False,
        "model.path": "org/model",
        "data.train_files": ["/data/a.parquet", "/b c.parquet"],
        "data.val_files": ["/v.parquet"],
        "data.prompts_per_step": 96,
        "data.overlong": "drop",
        "data.chat_template_kwargs": {"think": False},
        "rollout.backend": "sglang",
        "rollout.samples_per_prompt": 8,
        "rollout.max_response_tokens": 2048,
        "rollout.tp": 2,
        "rollout.sglang.args": {"attention_backend": "triton"},
        "reward.function": "score.py:compute_score",
        "algorithm.clip_high": 0.28,
        "algorithm.kl_loss_coef": 0.001,
        "algorithm.kl_loss_estimator": "k2",
        "algorithm.updates_per_step": 3,
        "algorithm.overlong_buffer": 256,
        "algorithm.importance.mode": "mask",
        "algorithm.importance.low": 0.5,
        "algorithm.importance.high": 4.0,
        "parallel.tp": 2,
        "parallel.cp": 2,
        "actor.lr": 3e-6,
        "actor.lr_warmup_steps": 20,
        "actor.tokens_per_microbatch": 2 * (512 + 2048) // 2,
        "actor.recompute": True,
        "actor.lora.rank": 8,
        "actor.lora.alpha": 32,
        "actor.lora.targets": ["q_proj", "k_proj", "v_proj"],
        "trainer.steps": 205,
        "trainer.output_dir": "checkpoints/verl_examples/gsm8k",
        "trainer.save_every": None,
        "trainer.project": "verl_examples",
    }
    assert "rlmega ray ppo --workers 16" in text and "NCCL_DEBUG" in section(text, "NOTES")
    for named in ("mlflow", "num_layers=2", "(is trainer.test_freq meant?)"):
        assert named in section(text, "UNSUPPORTED")
    for named in ("param_offload=True", "kl_ctrl.kl_coef=0.3", "optim.lr=1e-06"):
        assert named in section(text, "UNNEEDED")


DEFAULTS = [(name, value) for name, _, value in leaves(Config())]


@pytest.mark.parametrize("entry", ["main_ppo", "sft_trainer"])
@pytest.mark.parametrize("value", ["2", "null", "$(x)"])
def test_no_setting_is_dropped_whatever_its_value(convert, entry, value):
    keys = {key.replace("*", "any") for rule in RULES for key in rule.theirs.split()} | {"no.such", "ref.any"}
    _, text = convert(f"python -m verl.trainer.{entry} " + " ".join(f"{key}={value}" for key in sorted(keys)))
    assert [key for key in keys if f" {key}=" not in text] == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("trainer.v1.trainer_mode=sync trainer.v1.sampler.max_off_policy_threshold=3", (0, "auto", None)),
        ("trainer.v1.trainer_mode=colocate_async", (7, "trainer", None)),
        (
            "trainer.v1.trainer_mode=colocate_async trainer.v1.sampler.max_off_policy_threshold=3 "
            "algorithm.rollout_correction.bypass_mode=True algorithm.rollout_correction.rollout_is=token",
            (2, "rollout", None),
        ),
        ("trainer.v1.trainer_mode=separate_async", (7, "trainer", None)),
        (f"+{ROLLOUT}.quantization=fp8", (0, "auto", "fp8")),
    ],
)
def test_asynchronous_modes_and_fp8_carry_over(convert, given, expected):
    code, text = convert(f"{PPO} {given}")
    names = ("rollout.max_staleness", "algorithm.old_logprobs", "rollout.quantization")
    assert code == 0 and tuple(loaded()[name] for name in names) == expected
    assert "UNSUPPORTED" not in text


def test_verls_defaults_carry_over(convert):
    assert convert(f"{PPO} trainer.critic_warmup=3 trainer.save_freq=5 data.max_response_length=20000")[0] == 0
    expected = {
        "algorithm.advantage": "gae",
        "algorithm.updates_per_step": 4,
        "actor.recompute": True,
        "actor.tokens_per_microbatch": 20512,
        "critic.tokens_per_microbatch": 32768,
        "trainer.critic_warmup": 2,  # verl's actor trains from step 3
        "trainer.loggers": ["wandb"],
    }
    assert expected.items() <= loaded().items() and loaded()["trainer.keep_checkpoints"] > 1000


def test_a_reward_model_replaces_the_scorer(convert):
    convert(f"{PPO} reward_model.enable=True reward_model.model.path=org/rm data.max_prompt_length=8000")
    expected = {"reward.model.path": "org/rm", "reward.model.alone": True, "reward.model.max_tokens": 8512}
    assert expected.items() <= loaded().items()


def test_both_of_verls_sft_trainers(convert):
    old = """torchrun --nproc_per_node=$1 -m verl.trainer.fsdp_sft_trainer model.partial_pretrain=m \\
        data.prompt_key=info data.prompt_dict_keys=['q'] ulysses_sequence_parallel_size=2 model.lora_rank=4"""
    code, text = convert(old, "4")
    expected = {"model.path": "m", "data.prompt_key": "info.q", "sft.response_key": "answer", "parallel.cp": 2}
    expected |= {"actor.lora.rank": 4, "actor.lr": 1e-5, "actor.adam_beta2": 0.95, "actor.lr_schedule": "cosine"}
    assert code == 0 and expected.items() <= loaded("sft").items()
    assert "rlmega sft --nproc 4" in text and "0.1 x rows" in section(text, "UNSUPPORTED")

    convert(
        "torchrun --nproc-per-node 2 -m verl.trainer.sft_trainer engine=megatron engine.tensor_model_parallel_size=2"
    )
    expected = {"parallel.tp": 2, "actor.lr": 1e-3, "actor.recompute": False, "trainer.save_every": 0}
    assert expected.items() <= loaded("sft").items()


@pytest.mark.parametrize(
    "before, argument, key, cause",
    [
        ("", "data.train_batch_size=$(touch ran)", "data.prompts_per_step", "$(touch ran)"),
        ("", "data.train_files=`touch ran`/a.parquet", "data.train_files", "`touch ran`"),
        ("", "data.train_files=[$NO_SUCH/a.parquet]", "data.train_files", "$NO_SUCH, which is not set"),
        ("n=${COUNT:-$(nproc)}", f"{ROLLOUT}.n=$n", "rollout.samples_per_prompt", "or set COUNT"),
        ("n=1; if [ -f x ]; then n=2; fi", f"{ROLLOUT}.n=$n", "rollout.samples_per_prompt", "branch at line 1"),
        ("A=(a.b=1); touch ran && A+=(data.seed=2)", '"${A[@]}"', "trainer.seed", "`touch`"),
        ("A=; case $(id) in a) A='a.b=0 data.seed=1';; esac", "$A", "trainer.seed", "$(id)"),
        ("n=1; ((n++))", "data.seed=$n", "trainer.seed", "((n++))"),
        ("", "'data.seed=${oc.env:HOME}'", "trainer.seed", "oc.env:HOME"),
        ("", "'data.seed=${data.seed}'", "trainer.seed", "refers to itself"),
        ("", "data.seed=1,2", "trainer.seed", "sweep"),
    ],
)
def test_what_only_running_could_tell_is_named_and_left_open(convert, before, argument, key, cause):
    code, text = convert(f"{before}\n{PPO} {argument}")
    assert code == 1 and cause in section(text, "CHECK") and not Path("ran").exists()
    with pytest.raises(InputError, match=key):
        loaded()


@pytest.mark.parametrize(
    "argument", ["algorithm.adv_estimator=opo", f"{ACTOR}.kl_loss_type=k3+", f"{ROLLOUT}.multi_turn.enable=True"]
)
def test_another_algorithm_is_never_put_in_its_place(convert, argument):
    code, text = convert(f"{PPO} {ACTOR}.use_kl_loss=True {argument}")
    assert code == 1 and argument in section(text, "UNSUPPORTED")
    with pytest.raises(InputError, match="no usable value"):
        loaded()


@pytest.mark.parametrize(
    "script, doubt",
    [
        (f"{PPO} a.b=1 \\\n  # data.seed=1 \\\n  data.seed=2 \\\n  data.shuffle=0", "out: data.seed, data.shuffle."),
        (f"{PPO} a.b=1 \\\n  # data.seed=1 \\\n  $NO_SUCH data.seed=2", "out: ..., data.seed."),
        (f"source env.sh\n{PPO}", "env.sh is not read"),
        (f"{PPO} $(cat more)", "$(cat more)"),
        (f"{PPO} --config-name=mine", "--config-name mine"),
        (f"{PPO} ~data.seed", "~data.seed"),
        (f"{PPO} trainer.experiment_name=run_$(date +%s)", "x stands for $(date +%s)"),
        (f"[ $# = 0 ] && exit 1\n{PPO}", "would exit"),
        (f"if [ -d x ]; then {PPO}; fi", "stands under the branch"),
        (f"python -m my.main {ROLLOUT}.n=2", "my.main is not verl's own"),
        (f"while true; do {PPO} && break; done", "first 200 rounds"),
    ],
)
def test_doubts_are_named(convert, script, doubt):
    code, text = convert(script)
    assert code == 0 and doubt in section(text, "CHECK")


def test_an_argument_that_the_script_does_not_pass_on_is_named(convert):
    arguments = "8", "data.seed=3", "+data.apply_chat_template_kwargs={a:1}"
    assert "left out: data.seed, data.apply_chat" in section(
        convert(f"{PPO} trainer.nnodes=$1", *arguments)[1], "CHECK"
    )
    assert "# CHECK" not in convert(f"n=$1; shift; {PPO} trainer.nnodes=$n $@ | tee logs/main_ppo", *arguments)[1]


@pytest.mark.parametrize("pattern", [".*visual.*", r".*\.1\..*", ".*q_proj"])
def test_a_plain_regex_for_lora_leaves_out_what_it_matches(convert, pattern):
    code, _ = convert(f"{PPO} actor_rollout_ref.model.lora_rank=8 actor_rollout_ref.model.exclude_modules='{pattern}'")
    names = {f"model.layers.{layer}.self_attn.{kind}_proj" for layer in (1, 11) for kind in "qk"}
    names.add("visual.blocks.0.attn.qkv")
    lora = load_config("out.yaml").actor.lora
    chosen = chosen_projections("actor", lora.targets, lora.exclude, names, names)
    assert code == 0 and chosen == {name for name in names if not re.fullmatch(pattern, name)}


@pytest.mark.parametrize(
    "argument",
    [
        "trainer.v1.sampler.custom_sampler.path=mine.py",
        "reward_model.reward_loop_module_path=mine.py",
        "data.enable_thinking_key=think",
        f"+{ACTOR}.megatron.override_transformer_config.moe_enable_deepep=True",
        "actor_rollout_ref.model.exclude_modules=.*.[0-3].mlp.*",
    ],
)
def test_what_changes_the_result_is_not_called_unneeded(convert, argument):
    assert argument.lstrip("+") in section(convert(f"{PPO} '{argument}'")[1], "UNSUPPORTED")


def test_one_of_several_commands_is_picked(convert):
    sweep = f"for seed in 5 6; do {PPO} data.seed=$seed; done"
    assert "2 verl commands" in convert(sweep)[1] and loaded()["trainer.seed"] == 5
    assert convert(sweep, flags=["--command", "2"])[0] == 0 and loaded()["trainer.seed"] == 6
    assert convert(sweep, flags=["--command", "3"])[0] == 2


@pytest.mark.parametrize(
    "name", ["a: b # c", "1e-6", "no", "1:30", "x\nactor:\n  lr: 9", "é\u2028\x85\x1b[0m", "${oc.env:HOME}"]
)
def test_text_stays_text(convert, name):
    quoted = "'" + name.replace("${", "\\${") + "'"  # as Hydra takes literal text
    code, text = convert(
        f'{PPO} "$@"', f"trainer.project_name={quoted}", f"no.such={quoted}", f"data.val_files=[{quoted}]"
    )
    config = loaded()
    assert code == 0 and "\x1b" not in text
    assert (config["trainer.project"], config["data.val_files"], config["actor.lr"]) == (name, [name], 1e-6)


def test_secrets_are_not_copied(convert, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    _, text = convert(f"export WANDB_API_KEY=$KEY\nwandb login $KEY\n{PPO} +ray_kwargs.runtime_env.env_vars.K=$KEY")
    assert "hunter2" not in text and "env_vars.K" in text


def test_a_secret_of_the_reward_function_is_left_open(convert):
    function = "custom_reward_function"
    code, text = convert(f"{PPO} {function}.path=a.py +{function}.reward_kwargs={{api_key:hunter2,max_tokens:3}}")
    assert code == 1 and "hunter2" not in text and "reward.kwargs.api_key" in text.splitlines()[-1]
    assert yaml.safe_load(Path("out.yaml").read_text())["reward"]["kwargs"] == {"api_key": "???", "max_tokens": 3}


def test_a_config_with_secrets_left_open_loads_once_they_are_given(convert):
    given = "data.train_files=a.parquet actor_rollout_ref.model.path=m custom_reward_function.path=a.py"
    kwargs = "+custom_reward_function.reward_kwargs.judge={api_key:hunter2,flags:[--token,hunter3],tries:3}"
    _, text = convert(f"{PPO} {given} '{kwargs}'")
    assert "hunter" not in text
    config = load_config("out.yaml", ["reward.kwargs.judge.api_key=a", "reward.kwargs.judge.flags=[b]"])
    assert config.reward.kwargs == {"judge": {"api_key": "a", "flags": ["b"], "tries": 3}}


@pytest.mark.parametrize("word", ['"[0.8,0.95]"', "'\"[0.8,0.95]\"'", "\"'[0.8, 0.95]'\"", r"\[0.8,0.95\]"])
def test_a_quoted_list_is_one_value(convert, word):
    for script in (f"{PPO} {ACTOR}.optim.betas={word}", f'A=({ACTOR}.optim.betas={word}); {PPO} "${{A[@]}}"'):
        assert convert(script)[0] == 0
        assert (loaded()["actor.adam_beta1"], loaded()["actor.adam_beta2"]) == (0.8, 0.95)


@pytest.mark.parametrize(
    ("more", "scale"),
    [
        ("data.train_files=/data/dapo-math-17k.parquet", 0.5),
        ("data.train_files=/data/train.parquet", 0.5),
        ("data.train_files=/dapo/runs/gsm8k/train.parquet", 1),
        ("data.train_files=/data/dapo-math-17k.parquet custom_reward_function.path=mine.py", 1),
    ],
)
def test_penalties_keep_their_balance_with_the_score(convert, more, scale):
    overlong = "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,len:64,penalty_factor:3}"
    kl = "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.5"
    assert convert(f"{PPO} reward_model.reward_manager=dapo '{overlong}' {kl} {more}")[0] == 0
    assert (loaded()["algorithm.overlong_penalty"], loaded()["algorithm.kl_reward_coef"]) == (3 * scale, scale / 2)


def test_groups_keep_the_size_that_verl_gives_them(convert):
    code, text = convert(f"{PPO} algorithm.adv_estimator=grpo")
    assert code == 1 and "has no baseline" in text and loaded()["rollout.samples_per_prompt"] == 1


LONG = "x=a; for i in " + "1 " * 16 + "; do x=$x$x; done"


@pytest.mark.parametrize(
    "script, message",
    [
        (f"echo {PPO}", "reaches no verl command"),
        (f"\n{PPO} a='b", "line 2: a quote or bracket is never closed"),
        (f"if true; then\n{PPO}", "expected `fi`"),
        (PPO.encode("utf-16"), "not UTF-8"),
        ("f() { f; }; f", "nests"),
        ("x=a; while true; do x=$x$x; done", "grows past"),
        (f"{LONG}; y=${{x//a/$x}}", "grows past"),
        (f"{LONG}; while true; do A+=($x); A+=($x); done", "grow past"),
        (f"{PPO} model.path='{'${a}' * 999}' a='{'${b}' * 999}' b='{'${c}' * 999}' c={'x' * 999}", "grow past"),
        (f"python -m verl.trainer.main_generation_server {ROLLOUT}.n=2", "neither PPO, GRPO nor SFT"),
        ("python -m verl.trainer.main_eval data.path=a", "neither PPO, GRPO nor SFT"),
        (f"python -m recipe.gkd.main_gkd {ROLLOUT}.n=2", "neither PPO, GRPO nor SFT"),
    ],
)
def test_a_script_that_cannot_be_read_is_refused(convert, script, message):
    code, text = convert(script)
    assert code == 2 and message in text


def test_separate_gpus_a_profile_and_a_validation_alone(convert):
    script = f"{PPO} trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=2 trainer.n_gpus_per_node=4"
    code, text = convert(f"{script} trainer.val_before_train=False global_profiler.steps=[3]")
    assert code == 0 and "rlmega ray ppo --workers 12 " in text and "# UNSUPPORTED" not in text
    assert [loaded()[key] for key in ("rollout.gpus", "trainer.validate_first", "trainer.profile_step")] == [
        8,
        False,
        3,
    ]
    assert "Run: rlmega eval --nproc 8 " in convert(f"{PPO} trainer.val_only=True")[1]


def test_a_distillation_keeps_its_teachers(convert):
    def converted(*settings):
        words = " ".join(f"+distillation.{setting}" for setting in ("enabled=True", *settings))
        code, text = convert(f"{PPO} algorithm.adv_estimator=grpo {ROLLOUT}.n=4 {words}")
        assert code == 0 and "# UNSUPPORTED" not in text, text
        keys = "teacher.path", "teacher.by_source", "algorithm.distill_coef", "algorithm.distill_loss", "algorithm.loss"
        return [loaded()[key] for key in keys]

    lone = "teacher_models.teacher_model.model_path=big", "distillation_loss.distillation_loss_coef=0.5"
    assert converted(*lone, "nnodes=1") == ["big", {}, 0.5, "reverse_kl", "ppo"]
    several = [
        f"teacher_models.{each}" for each in ("a.key=openai/gsm8k", "a.model_path=m", "b.key=x", "b.model_path=n")
    ]
    alone = "distillation_loss.use_task_rewards=False", "distillation_loss.loss_mode=forward_kl_topk"
    assert converted(*lone, *several, *alone) == [None, {"openai/gsm8k": "m", "x": "n"}, 1.0, "forward_kl", "none"]
    assert "Fill in each ???: teacher.path" in convert(f"{PPO} distillation.enabled=True")[1]


def test_a_config_that_would_be_refused_says_so(convert):
    code, text = convert(f"{PPO} {ACTOR}.megatron.tensor_model_parallel_size=3")
    assert code == 1 and "multiple of 3 ranks" in text


def test_the_docs_hold_the_mapping_and_it_names_real_keys():
    assert (Path(__file__).parents[2] / "docs/from-verl.md").read_text().endswith(reference())
    for rule in RULES:
        assert rule.ours.split("overrides.")[0] in {name.removesuffix("overrides") for name, _ in DEFAULTS}
