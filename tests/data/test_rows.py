"""What the model is given of a row, and from which files, as `rlmega data check` shows it."""

import bz2
import gzip
import json
import re
import resource
import subprocess
import sys

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from tiny import write_jsonl

from rlmega.commands.main import main

# Like Qwen3's: tools, calls, a switch for thinking, and reasoning in the last turn alone.
HERMES = """{% if tools %}tools {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}{{ m.role }}:
{%- if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Like R1's: the prompt opens the reasoning, and every written turn loses it.
R1 = """{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}
{%- if add_generation_prompt %}assistant:<think>{{ '\\n' }}{% endif %}"""
# Like Mistral's: the system message moves into the user's turn, if that is the last message.
MISTRAL = """{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]
{%- if loop.last %}{{ messages[0].content }}|{% endif %}{{ m.content }}[/INST]
{%- else %}{{ m.content }}</s>{% endif %}{% endfor %}"""
SCORED = {"data_source": "sums", "reward_model": {"ground_truth": "4"}}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(name, arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


@pytest.fixture
def check(tmp_path, llama, capsys):
    """Gives all that was printed, or the error. Rows go into a JSONL file."""

    def run(data, *overrides, template=HERMES, trainer="ppo"):
        file = write_jsonl(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        settings = {"model.path": str(llama), "data.train_files": [str(file)], "data.prompts_per_step": 1}
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            settings["data.chat_template"] = str(tmp_path / "chat.jinja")
        (tmp_path / "job.yaml").write_text(json.dumps(settings))
        with pytest.raises(SystemExit) as ended:
            main(["data", "check", "--config", str(tmp_path / "job.yaml"), "--trainer", trainer, *overrides])
        out, err = capsys.readouterr()
        return f"refused: {err}" if ended.value.code else out

    return run


def shown(report):
    assert not report.startswith("refused"), report
    return "\n".join(line[4:] for line in report.splitlines() if line.startswith("  |"))


PROMPTS = {
    "alpaca": (
        {"instruction": "Add.", "input": "2 2"},
        ["data.prompt_key=instruction"],
        "user:Add.\n\n2 2</s>assistant:",
    ),
    "system": ({"system": "Be brief.", "prompt": "a"}, [], "system:Be brief.</s>user:a</s>assistant:"),
    "history": ({"history": [["a", "b"]], "prompt": "c"}, [], "user:a</s>assistant:b</s>user:c</s>assistant:"),
    "tools": ({"prompt": "a", "tools": [ADD]}, [], f"tools {json.dumps([ADD])}</s>user:a</s>assistant:"),
    "thinking": (
        {"prompt": "a", "enable_thinking": False},
        ["data.chat_template_kwargs.enable_thinking=true"],
        "user:a</s>assistant:<think></think>",
    ),
    "arguments as text": (
        {"prompt": [user("a"), calling("add", '{"a": 1}'), {"role": "tool", "content": "2"}]},
        [],
        'user:a</s>assistant:add{"a": 1}</s>tool:2</s>assistant:',
    ),
    "opening words": ({"prompt": [user("a"), assistant("Let me")]}, [], "user:a</s>assistant:Let me"),
    "sharegpt": (
        {"conversations": [{"from": "system", "value": "s"}, {"from": "human", "value": "a"}]},
        ["data.prompt_key=conversations"],
        "system:s</s>user:a</s>assistant:",
    ),
    "an input within a longer number": ({"prompt": "Add 15.", "input": "5"}, [], "user:Add 15.\n\n5</s>assistant:"),
    "an input that is there": ({"prompt": "Add 1 to 5.", "input": "5"}, [], "user:Add 1 to 5.</s>assistant:"),
    "an input beside messages": ({"prompt": [user("-5, 0.5")], "input": 5}, [], "user:-5, 0.5\n\n5</s>assistant:"),
    "instructions": ({"instructions": "Add.", "prompt": "2 2"}, [], "user:Add.\n\n2 2</s>assistant:"),
    "chat_history": ({"chat_history": [user("a")], "prompt": "c"}, [], "user:a</s>user:c</s>assistant:"),
    "messages that say more": (
        {"prompt": "a", "messages": [{"role": "system", "content": "s"}, user("a"), assistant("4")]},
        [],
        "system:s</s>user:a</s>assistant:",
    ),
    "tools in a message": (
        {"prompt": [user("a") | {"tools": [ADD]}], "tool_choice": "auto"},
        [],
        f"tools {json.dumps([ADD])}</s>user:a</s>assistant:",
    ),
    "parts": (
        {"prompt": [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]},
        [],
        "user:ab</s>assistant:",
    ),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_all_of_a_row_reaches_its_prompt(check, name):
    row, overrides, expected = PROMPTS[name]
    assert shown(check([row | SCORED], *overrides)) == expected


EXAMPLES = {
    "alpaca": (
        HERMES,
        {"instruction": "Add.", "input": "2 2", "output": "4"},
        ["data.prompt_key=instruction", "sft.response_key=output"],
        "user:Add.\n\n2 2</s>assistant:[[4</s>]]",
    ),
    **{
        flag: (
            HERMES,
            {"messages": [user("a"), assistant("b", **{flag: 0}), user("c"), assistant("d", **{flag: 1})]},
            [],
            "user:a</s>assistant:b</s>user:c</s>assistant:[[d</s>]]",
        )
        for flag in ("step_loss_mask", "weight", "loss_weight", "loss_scale", "trainable")
    },
    **{
        f"{flag} on a part": (
            HERMES,
            {"messages": [user("a"), assistant([{"type": "text", "text": "b", flag: 0}]), user("c"), assistant("d")]},
            [],
            "user:a</s>assistant:b</s>user:c</s>assistant:[[d</s>]]",
        )
        for flag in ("weight", "train")
    },
    **{
        name: (
            HERMES,
            {"prompt": "a", name: "hm", "response": "b"},
            [],
            "user:a</s>assistant:[[<think>hm</think>b</s>]]",
        )
        for name in ("reasoning", "thinking")
    },
    "a context that only the response quotes": (
        HERMES,
        {"messages": [user("a"), assistant("It says b")], "context": "b"},
        [],
        "user:a\n\nb</s>assistant:[[It says b</s>]]",
    ),
    "tool_calls": (
        HERMES,
        {"prompt": "a", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
        [],
        'user:a</s>assistant:[[add{"a": 1}</s>]]',
    ),
    "sharegpt": (
        HERMES,
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        ["sft.messages_key=conversations"],
        "user:a</s>assistant:[[b</s>]]",
    ),
    "reasoning that the template never writes": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ 'assistant:' * add_generation_prompt }}",
        {"messages": [user("a"), assistant("b", reasoning_content="hm")]},
        [],
        "user:a</s>assistant:[[<think>\nhm\n</think>\n\nb</s>]]",
    ),
    "r1": (
        R1,
        {"messages": [user("a"), assistant("<think>\nhm</think>b"), user("c"), assistant("<think>\nso</think>d")]},
        [],
        "user:a</s>assistant:<think>\n[[hm</think>b</s>]]\n"
        "user:a</s>assistant:b</s>user:c</s>assistant:<think>\n[[so</think>d</s>]]",
    ),
    "mistral": (
        MISTRAL,
        {"messages": [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("d")]},
        [],
        "[INST]s|a[/INST][[b</s>]]\n[INST]a[/INST]b</s>[INST]s|c[/INST][[d</s>]]",
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_turn_trains_whole_after_the_text_that_generation_would_give_it(check, name):
    template, row, overrides, expected = EXAMPLES[name]
    assert shown(check([row], *overrides, template=template, trainer="sft")) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "tools": [ADD]}, "does not use the row's tools"),
        ({"prompt": "a", "enable_thinking": False}, "does not use the row's enable_thinking"),
        ({"prompt": "Which?", "choices": ["this", "that"]}, "the column choices"),
        ({"prompt": [user("a"), calling("add", {"a": 1}), user("b")]}, "leaves out the tool_calls of message 2"),
        ({"prompt": "<s>user: a<|end|>assistant:"}, "would be wrapped in it again"),
        ({"prompt": [user([{"type": "video", "video": "a.mp4"}])]}, "only text, reasoning and images"),
        ({"prompt": "Is 12 or 13 a category?", "choices": ["2", "cat"]}, "the column choices"),
        ({"prompt": [user("15"), assistant("5"), user("b")], "input": "5"}, "the column input"),
        ({"prompt": "a", "messages": [user("b")]}, "the columns prompt and messages"),
        ({"prompt": "a", "tool_calls": [{"name": "add"}]}, "the column tool_calls"),
        ({"prompt": "a", "tool_choice": "required"}, "does not use the row's tool_choice"),
        ({"prompt": "a", "image_url": "data:image/png;base64,AAAA"}, "has images"),
        ({"prompt": [user("")]}, "the prompt is empty"),
        ({"prompt": "a", "extra_info": json.loads('{"a":' * 600 + "1" + "}" * 600)}, "nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_named(check, row, cause):
    assert re.match(f"refused: .*line 1.*{cause}", check([row | SCORED], template=None))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "c", "messages": [user("a"), assistant("b")]}, "the columns prompt and messages"),
        ({"messages": [user("a"), assistant([{"text": "b", "train": False}, {"text": "c"}])]}, "some of its parts"),
        ({"messages": [user("a"), assistant("b", loss_scale=0.5)]}, "loss_scale 0.5"),
        ({"messages": [user("a"), assistant("b", reasoning="so")], "thinking": "hm"}, "one thinking as a column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_sft_cannot_use_is_named(check, row, cause):
    assert re.match(f"refused: .*line 1.*{cause}", check([row], trainer="sft"))


def scores(check, prompt, source, truth, answers, **options):
    row = {"prompt": prompt, "data_source": source, "reward_model": {"ground_truth": truth}}
    report = check([row], *(f"--answer={answer}" for answer in answers), **options)
    return [float(score) for score in re.findall(r"^ +([\d.]+)  ['\"]", report, re.MULTILINE)]


@pytest.mark.parametrize(
    ("source", "truth", "expected"),
    [
        ("math", "64", {"At first I get \\boxed{61}, but that drops a term.\nAnswer: 64": 1, r"\fbox{64}": 1}),
        ("math", "61", {"At first I get \\boxed{61}, but that drops a term.\nAnswer: 64": 0}),
        ("math", r"5\sqrt{2}", {r"Answer: 5\sqrt{2}": 1, "Answer: 5": 0}),
        ("math", "5", {r"Answer: 5\sqrt{2}": 0, r"<think>maybe \boxed{5}, but let me check the": 0}),
        ("math", "(1,6)", {"Answer: (1,6)": 1}),
        ("math", "C", {"Answer: C": 1}),
        ("math", r"\frac{1}{3^{41}}", {r"\boxed{\frac{1}{3^{40}}}": 0, r"\boxed{3^{-41}}": 1}),
        ("math", r"25\%", {r"\boxed{25}": 1}),
        ("math", r"45^\circ", {r"\boxed{45°}": 1}),
        ("gsm8k", "2", {"#### 2. Conclude\nShe has 8.": 0, "<think>#### 2": 0, "<think>a</think>#### 2": 1}),
    ],
)
def test_the_final_answer_is_scored_as_training_would(check, source, truth, expected):
    assert scores(check, "a", source, truth, expected) == list(expected.values())


def test_reasoning_that_the_prompt_opened_is_no_answer(check):
    assert scores(check, "a", "math", "12", [r"maybe \boxed{12}", r"</think>\boxed{12}"], template=R1) == [0, 1]


@pytest.mark.parametrize(
    ("source", "opening", "answers"),
    [("math", r"So \boxed{", ["18} after 2 tries", "19}, not 18"]), ("gsm8k", "####", [" 18", " 19"])],
)
def test_an_answer_goes_on_from_the_opening_words_in_its_prompt(check, source, opening, answers):
    assert scores(check, [user("a"), assistant(opening)], source, "18", answers) == [1, 0]
    assert scores(check, f"a {opening}", source, "18", answers, template="{{ messages[0].content }}") == [1, 0]


@pytest.mark.parametrize("source", ["aime24", "AIME_2025", "numina_olympiads", None])
def test_a_problem_and_its_answer_need_only_their_columns_named(check, source):
    row = {"problem": "a", "answer": r"\frac12"} | ({"data_source": source} if source else {})
    keys = "data.prompt_key=problem", "data.ground_truth_key=answer", "data.data_source=math"
    report = check([row], *keys, "--answer", "Answer: 0.5", "--answer", "Answer: 2")
    assert re.findall(r"(\d)  'Answer", report) == ["1", "0"]


def test_a_sample_longer_than_the_models_positions_is_refused(check):
    row = {"prompt": "?" * 600, "response": "?" * 600} | SCORED
    assert "refused" not in check([row], "data.max_prompt_tokens=700", "rollout.max_response_tokens=300")
    assert re.match("refused: .*1,?024", check([row], "data.max_prompt_tokens=700", "rollout.max_response_tokens=500"))
    assert re.match("refused: .*1,?024", check([row], "sft.max_tokens=2000", trainer="sft"))


def test_parquet_fills_in_no_nulls(check, tmp_path):
    (tmp_path / "mine.py").write_text("def score(extra_info, **_):\n    return len(extra_info)")
    other = {"type": "function", "function": {"name": "say", "parameters": {"properties": {"b": {"type": "string"}}}}}
    result = {"role": "tool", "content": "2"}
    rows = [
        {"prompt": [user("a"), calling("add", {"a": 1}), result], "tools": [ADD], "extra_info": {"x": 1}},
        {"prompt": [user("a"), calling("say", {"b": "c"}), result], "tools": [other], "extra_info": {"y": 1}},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    reports = [check(data, f"reward.function={tmp_path}/mine.py:score") for data in (rows, tmp_path / "rows.parquet")]
    assert shown(reports[0]) == shown(reports[1]) and "null" not in shown(reports[1])
    assert all("1  'I do not know.'" in report for report in reports)


ROWS = [{"prompt": f"Add {index}, then 2"} for index in range(12)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CELLS = "".join(f'"{row["prompt"]}"\n' for row in ROWS)


def write_arrow(path, rows):
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table)


def write_shards(folder):
    for index, row in enumerate(ROWS):
        write_jsonl(folder / f"part-{index}.jsonl", [row])
    (folder / "README.md").write_text("Twelve rows.")


def save_to_disk(folder):
    """The files that the datasets library writes, with a cache that `map` has left there."""
    folder.mkdir()
    write_arrow(folder / "data-00000-of-00001.arrow", ROWS)
    write_arrow(folder / "cache-0123.arrow", ROWS)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (folder / "dataset_info.json").write_text("{}")


def write_maps(path):
    info = pyarrow.array([[("level", "easy")]] * len(ROWS), pyarrow.map_(pyarrow.string(), pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).append_column("extra_info", info), path)


FILES = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES)),
    "a.jsonl.bz2": lambda path: path.write_bytes(bz2.compress(LINES)),
    "a.arrow": lambda path: write_arrow(path, ROWS),
    "a.feather": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), path),
    "shards": write_shards,
    "shards/part-*.jsonl": lambda path: write_shards(path.parent),
    "saved": save_to_disk,
    "maps.parquet": write_maps,
    "one_column.tsv": lambda path: path.write_text("prompt\n" + CELLS.replace('"', "")),
    "upper.csv": lambda path: path.write_text(f"PROMPT\n{CELLS}"),
    "title.csv": lambda path: path.write_text(f"My prompts, March\n\nprompt\n{CELLS}"),
    "declared.csv": lambda path: path.write_text(f"sep=,\nprompt\n{CELLS}"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_usual_files_are_read(check, tmp_path, name):
    (tmp_path / "mine.py").write_text("def score(**_):\n    return 0")
    FILES[name](tmp_path / name)
    report = check(tmp_path / name, f"reward.function={tmp_path}/mine.py:score")
    assert shown(report) == "user:Add 0, then 2</s>assistant:" and "'unknown': 12 row(s)" in report


def test_a_folder_with_a_test_set_is_not_trained_on(check, tmp_path):
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"set/{split}.jsonl", ROWS)
    assert "holds several splits (test, train)" in check(tmp_path / "set")
    assert "holds several splits (test, train)" in check(tmp_path / "set/*.jsonl")
    (tmp_path / "set/train.jsonl").rename(tmp_path / "set/sums.jsonl")
    assert "holds several splits (test, unnamed)" in check(tmp_path / "set")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", f"```csv\nprompt\n{CELLS}```\n", "line 1 is a Markdown code fence"),
        ("a.csv", "Here it is:\n\n```\nprompt,level\na,1\n```\n", "line 3 is a Markdown code fence"),
        ("a.jsonl", f"```json\n{LINES.decode()}```\n", "line 1 is a Markdown code fence"),
        ("a.csv", "| prompt | level |\n|---|---|\n| a | 1 |\n", "line 2 is the rule of a Markdown table"),
    ],
    ids=["one column", "after a remark", "jsonl", "table"],
)
def test_markdown_around_the_rows_is_named(check, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert cause in check(tmp_path / name)


def test_a_small_file_that_unpacks_to_gigabytes_is_refused_in_little_memory(tmp_path, llama):
    cell = pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * 4000, pyarrow.int32()), ["a" * 2**20])
    notes = pyarrow.ListArray.from_arrays([0, 4000], cell)
    table = pyarrow.table({"prompt": ["a"], "notes": notes})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False)
    assert (tmp_path / "a.parquet").stat().st_size < 2**16
    arguments = ["data", "check", "--config", "quickstart", f"model.path={llama}"]
    ended = subprocess.run(
        [sys.executable, "-m", "rlmega", *arguments, f"data.train_files={tmp_path}/a.parquet"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2 and "a.parquet, row 1 is over 32 MiB" in ended.stderr
