"""`rlmega data check`, and that it sees what training sees."""

import re
import shutil

import pytest
from tiny import prompt_rows, tokenizer, write_jsonl

from rlmega.commands.main import main
from rlmega.config.load import load_config
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.trainer import preflight, sft_preflight

# The tiny tokenizer spends a token on each "?", and FRAME on the template around them.
FRAME = len(tokenizer().encode("user: <|end|>assistant:"))
ROWS = [row | {"prompt": "?" * size, "response": "!"} for size, row in enumerate(prompt_rows(10), 1)]


@pytest.fixture
def job(tmp_path, llama):
    def write(rows):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        data = f"data: {{train_files: {file}, prompts_per_step: 2}}"
        (tmp_path / "job.yaml").write_text(f"model.path: {llama}\n{data}\ntrainer.output_dir: {tmp_path}/run")
        return str(tmp_path / "job.yaml")

    return write


@pytest.fixture
def check(job, capsys):
    def run(rows, *arguments):
        with pytest.raises(SystemExit) as ended:
            main(["data", "check", "--config", job(rows), *arguments])
        out, err = capsys.readouterr()
        return ended.value.code, re.sub(" +", " ", out), err

    return run


def test_the_report_needs_no_weights_and_no_ranks(check, tmp_path, llama):
    shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = f"model.path={tmp_path / 'bare'}", "parallel.tp=8", f"data.max_prompt_tokens={FRAME + 8}"
    code, out, _ = check(ROWS, *settings, "data.overlong=drop", "data.epochs=3")
    assert code == 0 and not (tmp_path / "run").exists() and "warning" not in out
    assert f"train 8 2 {' '.join(str(FRAME + size) for size in (1, 5, 9, 10, 10))}\n" in out
    assert re.findall(r"line (\d+): the prompt has (\d+) tokens", out) == [(f"{n}", f"{FRAME + n}") for n in (9, 10)]
    assert "12 step(s) of 2 rows" in out and "| <s>user: ?<|end|>assistant:\n" in out
    assert "'sums': 8 row(s)" in out and " 1 '0' (correct 1, brief 1)" in out and " 0 'I do not know.'" in out


@pytest.mark.parametrize(
    ("trainer", "rows", "overrides"),
    [
        ("ppo", ROWS, [f"data.max_prompt_tokens={FRAME + 8}"]),
        ("ppo", ROWS, ["data.max_prompt_tokens=2"]),
        ("ppo", ROWS, ["data.max_prompt_tokens=2", "data.overlong=drop"]),
        ("ppo", [*ROWS, ROWS[0] | {"data_source": "sum"}], []),
        ("sft", ROWS, [f"sft.max_tokens={FRAME + 8}"]),
        ("sft", [*ROWS, {"prompt": "a"}], []),
    ],
)
def test_it_fails_with_the_message_of_training(check, job, trainer, rows, overrides):
    with pytest.raises(InputError) as error:
        config = load_config(job(rows), overrides, trainer)
        (sft_preflight if trainer == "sft" else preflight).preflight(config, Placement())
    code, out, err = check(rows, "--trainer", trainer, *overrides)
    assert (code, err) == (2, f"rlmega: {error.value}\n")
    assert ("too long" in out) == bool(overrides)


def test_sft_shows_what_carries_loss_and_a_mistyped_role(check):
    turns = [{"role": role, "content": "a"} for role in ("narrator", "assistant")]
    code, out, _ = check([{"prompt": "\x1b[2J", "response": "b"}, {"messages": turns}], "--trainer", "sft")
    assert code == 0 and "| <s>user: \\x1b[2J<|end|>assistant:[[ b<|end|></s>]]\n" in out
    assert "line 2 has the role 'narrator'" in out


@pytest.mark.parametrize(
    ("body", "arguments", "code", "expected"),
    [
        ("solution_str == ground_truth", [], 0, " 1 '4'\n"),
        ("0", [], 0, "every answer got the same score"),
        ("int(solution_str)", ["--answer", "31", "--answer", "x"], 0, "31 '31'\n failed 'x' ValueError"),
        ("extra_info['tests']", [], 2, "failed on every answer: KeyError: 'tests'"),
    ],
)
def test_the_users_reward_function_is_tried(check, tmp_path, body, arguments, code, expected):
    (tmp_path / "mine.py").write_text(f"def score(solution_str, ground_truth, extra_info, **_):\n    return {body}")
    rows = [row | {"reward_model": {"ground_truth": 4}} for row in ROWS]
    found, out, err = check(rows, f"reward.function={tmp_path}/mine.py:score", *arguments)
    assert found == code and expected in out + err


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"reward_model": {"ground_truth": "4"}}, None),
        ({"extra_info": {"tests": []}}, None),
        ({"reward_model": {"ground_truth": 4.0}}, None),
        ({"answer": "4"}, "no row has reward_model.ground_truth"),
    ],
)
def test_training_warns_of_a_truth_that_the_users_function_may_miss(job, capsys, columns, warning):
    file = job([{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"} | columns])
    preflight.read_data(load_config(file, ["reward.function=mine.py:score"]))
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_the_math_scorer_is_quiet(job, capfd):
    with pytest.raises(SystemExit):
        main(["data", "check", "--config", job(prompt_rows(2, "math")), "--answer", "$0$"])
    out, err = capfd.readouterr()
    assert " 1  '$0$'" in out and not err


def test_the_hash_covers_the_kept_rows_as_the_file_has_them(job):
    rows = [row | {"reward_model": {"ground_truth": truth}} for row, truth in zip(ROWS, ["1", 2, 3.0], strict=False)]
    file = job([rows[0], ROWS[0] | {"prompt": "?" * 2000}, *rows[1:]])
    drop = ["data.overlong=drop"]
    found = list(preflight.preflight(load_config(file, drop), Placement()).contents())
    assert repr(found) == repr([("?" * (i + 1), "sums", truth, {"index": i}) for i, truth in enumerate(["1", 2, 3.0])])
    found = list(sft_preflight.preflight(load_config(file, drop, "sft"), Placement()).contents())
    answer = {"role": "assistant", "content": "!"}
    assert found == [([{"role": "user", "content": "?" * size}, answer], [1], None) for size in (1, 2, 3)]
