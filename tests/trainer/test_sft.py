"""SFT against a plain loop over transformers and peft, its resuming, and the commands in its page of the manual."""

import itertools
import json
import os
import random
import re
import runpy
import shlex
import signal
from pathlib import Path

import pytest
import torch
from faults import patch
from peft import LoraConfig, get_peft_model
from ranks import on_ranks, terminal_of
from saving import checkpoints, learned, replayed
from tiny import CHATML, FAMILIES, chat, read_jsonl, tokenizer, write_jsonl, write_model
from transformers import AutoModelForCausalLM

from rlmega.commands.main import main
from rlmega.config.load import load_config
from rlmega.data import sums
from rlmega.data.order import PromptStream
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.megatron.lora import initial_down
from rlmega.runs.resume import find_start
from rlmega.trainer import preflight, sft_preflight

ROOT = Path(__file__).parents[2]
STEPS = 6
BATCH = 3


def conversations(count, seed):
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(("ab", "cd", "efg", "1234"), k=rng.choice((1, 3, 11))))

    return [chat(*(text() for _ in range(rng.choice((2, 4))))) for _ in range(count)]


TRAIN = conversations(7, 0)
VAL = conversations(4, 1)  # step 3 spans the end of an epoch


@pytest.fixture(scope="module")
def settings(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("sft")
    (folder / "chat.jinja").write_text(CHATML)
    rows = [{"messages": messages} for messages in TRAIN]
    return {
        "model.path": llama,
        "data.train_files": write_jsonl(folder / "train.jsonl", [*rows, {"prompt": "? " * 99, "response": "no"}]),
        "data.val_files": write_jsonl(folder / "val.jsonl", [{"messages": messages} for messages in VAL]),
        "data": {"prompts_per_step": BATCH, "shuffle": False, "overlong": "drop"},
        "data.chat_template": folder / "chat.jinja",
        "sft.max_tokens": 160,
        "actor": {"lr": 1e-3, "tokens_per_microbatch": 160},
        "trainer": {"steps": STEPS, "validate_every": 2, "save_every": None, "loggers": []},
    }


def configure(folder, settings, trainer="sft"):
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps(settings | {"trainer.output_dir": folder}, default=str))
    return load_config(file, trainer=trainer)


def run_sft(folder, settings, ranks=1, terminate_in=None):
    on_ranks(ranks, _train, configure(folder, settings), terminate_in)
    return read_jsonl(folder / "metrics.jsonl")


def _train(placement, config, terminate_in):
    from rlmega.distributed.watchdog import Terminated
    from rlmega.trainer.role import Role
    from rlmega.trainer.sft import train

    def update(self, batch, loss, original=Role.update, **options):
        if self._parts.step == terminate_in:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, batch, loss, **options)

    patch(Role, "update", update)
    with Path(f"{config.trainer.output_dir}.terminal").open("a") as terminal:
        os.dup2(terminal.fileno(), 1)
    try:
        train(config)
    except Terminated:
        assert terminate_in


def assert_follows(rows, model, lr):
    """A padded batch, transformers' own masks and loss, and torch's AdamW."""

    def loss(batch):
        inputs = tokenizer().apply_chat_template(
            batch, chat_template=CHATML, padding=True, return_tensors="pt", return_assistant_tokens_mask=True
        )
        labels = inputs.input_ids.masked_fill(inputs.pop("assistant_masks") == 0, -100)
        return model(**inputs, labels=labels).loss

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [parameter], "weight_decay": 0.01 * (parameter.dim() > 1)} for parameter in trained]
    optimizer = torch.optim.AdamW(groups, lr)
    stream = itertools.cycle(TRAIN)
    assert [row["step"] for row in rows] == list(range(STEPS + 1))
    for row in rows:
        expected = {}
        if row["step"]:
            value = loss(list(itertools.islice(stream, BATCH)))
            value.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            expected = {"train/loss": value.item(), "actor/grad_norm": norm.item()}
            optimizer.step()
            optimizer.zero_grad()
        if row["step"] % 2 == 0:
            expected["val/loss"] = loss(VAL).item()
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4), f"step {row['step']}"
    assert rows[-1]["val/loss"] < 0.95 * rows[0]["val/loss"]  # else a model that stood still would pass


@pytest.fixture(scope="module")
def whole(tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("whole") / "run"
    return folder, run_sft(folder, settings | {"trainer.save_every": 0})


def test_full_sft_follows_transformers(whole, llama):
    assert_follows(whole[1], AutoModelForCausalLM.from_pretrained(llama), 1e-3)
    shown = terminal_of(whole[0])
    assert "7 training and 4 validation rows; 1 over 160 tokens dropped" in shown
    assert f"step 6/6  loss {whole[1][6]['train/loss']:.4f}" in shown
    assert f"validation after step 6: loss {whole[1][6]['val/loss']:.3f}" in shown


def test_lora_with_cp_follows_peft(tmp_path, settings, llama):
    """The longest rows fit a micro-batch only across both ranks."""
    lora = {"actor": {"lr": 1e-2, "tokens_per_microbatch": 64, "lora": {"rank": 4, "alpha": 12}}, "parallel.cp": 2}
    rows = run_sft(tmp_path / "run", settings | lora | {"sft.max_tokens": 128}, ranks=2)
    assert max(len(tokenizer().apply_chat_template(row, chat_template=CHATML).input_ids) for row in TRAIN) > 66
    model = AutoModelForCausalLM.from_pretrained(llama)
    get_peft_model(model, LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if name.endswith(".lora_A.default.weight"):  # only their random start is taken from rlmega
            parameter.data = initial_down(0, name.partition(".lora_A")[0], *parameter.shape)
    assert_follows(rows, model, 1e-2)


def test_a_run_stopped_by_sigterm_resumes_under_another_layout(tmp_path, settings, whole):
    """Validation's last batch has one row, so one of the two replicas has none."""
    settings = settings | {"trainer.save_every": 0}
    run_sft(tmp_path / "run", settings, terminate_in=2)
    assert checkpoints(tmp_path / "run") == ["2"]
    rows = run_sft(tmp_path / "run", settings | {"parallel.pp": 2}, ranks=4)
    assert learned(rows) == [pytest.approx(row, rel=1e-4) for row in learned(whole[1])]


def test_the_checkpoint_with_the_lowest_loss_is_kept(tmp_path, settings):
    """The rate rises until it does harm."""
    keys = {"trainer.save_every": 1, "trainer.validate_every": 1, "trainer.keep_checkpoints": 1, "trainer.steps": 3}
    rows = run_sft(tmp_path / "run", settings | keys | {"actor.lr": 10, "actor.lr_warmup_steps": 100})
    losses = {row["step"]: row["val/loss"] for row in rows[1:]}
    assert losses[2] < losses[3] < losses[1]
    assert checkpoints(tmp_path / "run") == ["2", "3"]


def test_sft_and_rl_never_resume_one_another(tmp_path, settings, whole, llama):
    config = configure(whole[0], replayed(tmp_path, llama, 1), "ppo")
    with pytest.raises(InputError, match="holds a run of `rlmega sft`"):
        find_start(config, preflight.preflight(config, Placement()))
    config = configure(tmp_path / "rl", settings)
    config.trainer.output_dir = str(ROOT / "tests/data/format_1_bf16/grpo")
    with pytest.raises(InputError, match="holds a run of `rlmega ppo`"):
        find_start(config, sft_preflight.preflight(config, Placement()))


def test_other_responses_make_another_run(tmp_path, settings, whole):
    rows = [{"messages": [*messages[:-1], messages[-1] | {"content": "no"}]} for messages in TRAIN]
    config = configure(whole[0], settings | {"data.train_files": write_jsonl(tmp_path / "other.jsonl", rows)})
    with pytest.raises(InputError, match="What differs: the training data"):
        find_start(config, sft_preflight.preflight(config, Placement()))


def test_new_weights_hold_at_once_in_smaller_steps(tmp_path, settings, whole):
    rows = [{"messages": messages, "data_source": "ab"[number % 2]} for number, messages in enumerate(TRAIN)]
    changes = {"data.train_files": write_jsonl(tmp_path / "two.jsonl", rows), "trainer.accept_changes": True}
    config = configure(whole[0], settings | changes | {"data.weights": {"a": 0, "b": 1}, "data.prompts_per_step": 2})
    inputs = sft_preflight.preflight(config, Placement())
    start = find_start(config, inputs)
    stream = PromptStream(inputs.rows, config.data, 0, inputs.census, start.earlier_mixes)
    assert {row.data_source for step in (1, 2, 3) for row in stream.batch(start.step + step)} == {"b"}


def command(folder, words):
    on_ranks(1, _command, folder, words)


def _command(placement, folder, words):
    """In a process that has imported everything already."""
    os.chdir(folder)
    with open("terminal", "w") as terminal:
        os.dup2(terminal.fileno(), 1)
    if words[0] == "python":
        runpy.run_path(words[1])
        return print(end="", flush=True)
    with pytest.raises(SystemExit) as stop:
        main(words[1:])
    assert stop.value.code == 0


def test_the_manuals_commands_lead_from_sft_to_a_model_that_generates(tmp_path, llama):
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/sft.md").read_text(), re.S)[1].replace("\\\n", "")
    lines, script = block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)).split("python - <<'EOF'\n")
    (tmp_path / "ask.py").write_text(script.removesuffix("EOF\n"))
    for line in [*lines.splitlines(), "python ask.py"]:
        command(tmp_path, shlex.split(line))
    assert (tmp_path / "terminal").read_text().endswith("\n")

    # The merged model has what SFT taught: one step of GRPO at 1e-5 leaves the loss about where SFT left it.
    before, after = (
        row["val/loss"] for row in read_jsonl(tmp_path / "outputs/sums_sft/metrics.jsonl") if "val/loss" in row
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "sums-model")
    total = []
    words = tokenizer()
    for row in sums.test_rows():
        prompt = words.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
        answer = words.encode(f" {row['reward_model']['ground_truth']}<|end|></s>", add_special_tokens=False)
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
    assert sum(total) / len(total) == pytest.approx(after, abs=(before - after) / 3)


def test_experts_on_an_interleaved_pipeline_follow_transformers(tmp_path, settings):
    model = write_model(tmp_path / "model", "mixtral", **FAMILIES["mixtral"])
    rows = run_sft(
        tmp_path / "run", settings | {"model.path": model, "parallel": {"pp": 2, "vpp": 2, "ep": 2}}, ranks=4
    )
    assert_follows(rows, AutoModelForCausalLM.from_pretrained(model), 1e-3)
