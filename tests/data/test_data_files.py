"""Files as people save them, the limits on a row, and rows that stay on disk."""

import csv
import io
import json
import re
import resource
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_jsonl

from rlmega.config import Config
from rlmega.config.rl import RewardConfig
from rlmega.config.schema import DataConfig
from rlmega.data import files, limits, store
from rlmega.data.encoder import Encoder
from rlmega.data.prompts import encode_prompts
from rlmega.data.rows import load_rows
from rlmega.data.transcripts import load_transcripts
from rlmega.errors import InputError
from rlmega.rewards import scorers
from rlmega.rewards.checks import check_scorable

ROWS = [
    {
        "prompt": [
            {"role": "system", "content": 'It\'s "é"; a, b'},
            {"role": "user", "content": f"{index}?\n}}\n {{ \\n 世界"},
        ],
        "data_source": "gsm8k",
        "reward_model": {"ground_truth": f"00{index}"},
        "extra_info": {"split": "train"},
    }
    for index in range(3)
]


def as_text(rows, spell):
    return [{key: value if isinstance(value, str) else spell(value) for key, value in row.items()} for row in rows]


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def flat(row):
    nested = {"reward_model.ground_truth": row["reward_model"]["ground_truth"], "extra_info.split": "train"}
    return {"prompt": json.dumps(row["prompt"]), "data_source": row["data_source"], **nested}


def numpy_repr(value):
    return str(np.array(value)) if isinstance(value, list) else repr(value)


def save(tmp_path, name, data):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(data), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [str(tmp_path / name)]


SAVED = {
    "array.json": json.dumps(ROWS),
    "windows.json": "\ufeff\r\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS),
    "strings.jsonl": "\n".join(map(json.dumps, as_text(ROWS, json.dumps))),
    "pandas.csv": as_csv([{"": index} | row for index, row in enumerate(as_text(ROWS, repr))], lineterminator="\n"),
    "pandas_from_parquet.csv": as_csv(as_text(ROWS, numpy_repr)),
    "excel.CSV": "\ufeff" + as_csv([flat(row) for row in ROWS]) + ",,,\r\n\r\n",
    "excel_in_europe.csv": as_csv([flat(row) for row in ROWS], delimiter=";"),
    "tabs.tsv": as_csv([flat(row) for row in ROWS], delimiter="\t"),
    "strings.parquet": as_text(ROWS, json.dumps),
    "json_feature.parquet": [row | {"prompt": list(map(json.dumps, row["prompt"]))} for row in ROWS],
    "index.parquet": [row | {"__index_level_0__": 7, "images": []} for row in ROWS],
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    rows = load_rows(save(tmp_path, name, SAVED[name]), DataConfig())
    found = [(row.prompt, row.data_source, {"ground_truth": row.ground_truth}, row.extra_info) for row in rows]
    assert found == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("spell", [json.dumps, repr, numpy_repr])
def test_sft_rows_in_a_csv_file(tmp_path, spell):
    asked = ROWS[0]["prompt"]
    answer = [{"role": "assistant", "content": "7"}]
    tools = [{"name": "add"}]
    empty = dict.fromkeys(["prompt", "response", "messages", "tools"], "")
    rows = [{"messages": asked + answer}, {"prompt": asked, "response": answer}, {"prompt": asked, "response": "7"}]
    file = save(tmp_path, "a.csv", as_csv(as_text([empty | row | {"tools": tools} for row in rows], spell)))
    file += save(tmp_path, "b.jsonl", json.dumps({"prompt": asked, "response": 7, "tools": tools}))
    found = [(row.messages, row.taught, row.variables["tools"]) for row in load_transcripts(file, Config())]
    assert found == [(asked + answer, [2], tools)] * 4


def test_text_that_only_resembles_messages_stays_text(tmp_path):
    chat = '[{"role": "user", "content": "hi"}]'
    texts = ["[1, 2]", '[{"role": "manager"}]', f"{chat} Sum that up.", "{'a': 1}"]
    file = save(tmp_path, "a.parquet", [{"prompt": text, "response": chat} for text in texts])
    assert [row.prompt for row in load_rows(file, DataConfig())] == texts
    assert load_transcripts(file, Config())[0].messages[1] == {"role": "assistant", "content": chat}


def test_spaces_and_line_ends_in_csv_cells(tmp_path):
    file = save(tmp_path, "a.csv", 'data_source,prompt\r\nx," a\r\nb"\r\nx, c\r\n')
    file += save(tmp_path, "b.csv", 'data_source, prompt\nx, "d, e"\n')
    assert [row.prompt for row in load_rows(file, DataConfig())] == [" a\nb", " c", "d, e"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 40), st.booleans())
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path_factory, rows, chunk, indent):
    (name,) = save(tmp_path_factory.getbasetemp(), "chunks.json", json.dumps(rows, indent=indent or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", chunk)
        assert [row for _, row in files.read_rows(name)] == rows


HEADER = "prompt,data_source,reward_model.ground_truth\n"
BAD = [
    ("a.json", '[{"prompt": "a"}, {"prompt": "b', "item 2 is not valid JSON (Unterminated"),
    ("a.json", '[{"prompt": "a"}', "ends before its array does"),
    ("a.json", '[{"prompt": "a"} {"prompt": "b"}]', "item 1 has no comma"),
    ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "goes on after its array ends"),
    ("a.json", '["a"]', "item 1 is not an object"),
    ("a.json", '{"prompt": {"0": "a", "1": "b"}}', "to_json(orient='records')"),
    ("a.csv", "prompt\né".encode("cp1252"), '"CSV UTF-8"'),
    ("a.csv", HEADER + "a, b,gsm8k,1", "row 2 has 4 cell(s)"),
    ("a.csv", HEADER + 'a,gsm8k,1\n"b,gsm8k,1\nc,gsm8k,1', "row 3 is not valid CSV"),
    ("a.csv", "prompt,prompt\na,b", "the column 'prompt' twice"),
    ("a.csv", HEADER, "has no rows"),
    ("a.csv", HEADER + "a" * 32767 + ",gsm8k,1", "where Excel cuts a cell off"),
    ("a.csv", HEADER.replace(",", ";") + "a;gsm8k;1,250", "either of two numbers"),
    ("a.csv", HEADER + 'a,gsm8k,"1,200"\na,gsm8k,"2,5"', "row 3: the ground truth '2,5' has a comma"),
    ("a.csv", "prompt,answer\na,4", "row 2 has no data_source"),
    ("a.csv", HEADER + "a,gsm8k,", "row 2 has no reward_model.ground_truth"),
    ("a.csv", "prompt\n\"[{'role': 'user', 'content': str(1)}]\"", "row 2: prompt is text that is not valid JSON"),
    ("a.parquet", [{"prompt": "a", "data_source": "math", "reward_model": {"ground_truth": np.nan}}], "row 1 has no"),
    ("a.parquet", [{"prompt": "a", "data_source": "math", "reward_model": {"ground_truth": ["2"]}}], "is a list"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, data, message):
    with pytest.raises(InputError, match=f"{name}.*{re.escape(message)}"):
        check_scorable(load_rows(save(tmp_path, name, data), DataConfig()), RewardConfig())


@pytest.mark.parametrize(("truth", "text"), [(42, "42"), (42.0, "42"), (0, "0"), (1e-5, "0.00001")])
def test_a_numeric_ground_truth_scores_as_its_text_does(tmp_path, truth, text):
    file = save(tmp_path, "a.parquet", [ROWS[0] | {"reward_model": {"ground_truth": truth}}])
    rows = load_rows(file, DataConfig())
    check_scorable(rows, RewardConfig())
    for answer, score in ((text, 1), ("5", 0)):
        assert scorers.gsm8k(f"#### {answer}", rows[0].ground_truth)["score"] == score
        assert scorers.math(f"\\boxed{{{answer}}}", rows[0].ground_truth) == score


LARGE = [{"prompt": "a"}, {"prompt": "b" * 1500}, {"prompt": "c"}]
OVER = [
    ("a.jsonl", "\n".join(map(json.dumps, LARGE)), "line 2"),
    ("a.json", json.dumps(LARGE), "item 2"),
    ("a.csv", as_csv(LARGE), "line 3"),
    ("lines.csv", as_csv([{"prompt": "b\n" * 750}]), "row 2"),
    ("a.parquet", LARGE, "row 2"),
    ("footer.parquet", [{"prompt": letter * 1500} for letter in "ab"], "one of rows 1 to 2"),
]


@pytest.mark.parametrize(("name", "data", "place"), OVER, ids=[name for name, *_ in OVER])
def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch, name, data, place):
    file = save(tmp_path, name, data)
    assert max(len(row.prompt) for row in load_rows(file, DataConfig())) == 1500
    monkeypatch.setattr(limits, "ROW_LIMIT", 1000)
    monkeypatch.setattr(files, "_CHUNK", 100)
    with pytest.raises(InputError, match=f"{name}, {place} is over .* the limit for one row"):
        load_rows(file, DataConfig())


def test_text_that_cannot_fit_never_reaches_the_tokenizer(tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    seen = []
    call = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *args, **kw: seen.append(args[1]) or call(*args, **kw))
    densest = tiny.END * 400  # the longest token: many characters, and still within the limit
    rows = [{"prompt": text, "response": "b"} for text in (densest, "huge" * 10_000)]
    file = [str(write_jsonl(tmp_path / "a.jsonl", rows))]
    prompts, lengths = encode_prompts(load_rows(file, DataConfig()), tokenizer, DataConfig(overlong="drop"), 1003)
    assert [prompt.row.prompt for prompt in prompts] == [densest] and lengths.dropped == 1
    with pytest.raises(InputError, match=r"line 2 has 40,0\d\d characters, and sft.max_tokens is 1024"):
        list(map(Encoder(tokenizer, (1,), 1003, Config()).encode, load_transcripts(file, Config())))
    assert tiny.END * 400 in str(seen) and "huge" not in str(seen)


def test_rows_stay_on_disk_and_outlive_their_file(tmp_path):
    rows = [{"prompt": f"row {index}", "extra_info": {"blob": bytes([index]) * 2**18}} for index in range(200)]
    file = save(tmp_path, "a.parquet", rows)
    tokenizer = tiny.tokenizer()
    encode_prompts(load_rows(["builtin:sums/test"], DataConfig()), tokenizer, DataConfig(), 1003)  # its imports
    tracemalloc.start()
    prompts, _ = encode_prompts(load_rows(file, DataConfig()), tokenizer, DataConfig(), 1003)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**20 and peak < 25 * 2**20  # of 50 MiB
    (tmp_path / "a.parquet").unlink()
    assert [prompt.row.extra_info for prompt in prompts] == [row["extra_info"] for row in rows]
    assert [prompts[-1].row.prompt, prompts[5:9][1].row.prompt] == ["row 199", "row 6"]


def test_the_working_copy_has_no_name_and_running_out_of_room_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rows = load_rows(["builtin:sums/test"], DataConfig())
    assert len(rows) == 48 and not list(tmp_path.iterdir())
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=f"{tmp_path}: File too large. Set TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))  # a short write, then an error, as on a full disk
        try:
            load_rows(["builtin:sums/test"], DataConfig())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_slow_file_shows_progress_on_the_first_rank_alone(tmp_path, monkeypatch, capsys):
    file = save(tmp_path, "a.parquet", ROWS)
    for every, rank, shown in ((5, "0", False), (0, "1", False), (0, "0", True)):
        monkeypatch.setattr(store, "PROGRESS_EVERY_S", every)
        monkeypatch.setenv("RANK", rank)
        load_rows(file, DataConfig())
        said = capsys.readouterr().err
        assert all(f"reading {file[0]}" in said and f"{done}/3" in said for done in (1, 2, 3)) if shown else not said
