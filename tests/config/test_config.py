"""Loading a config, and the messages for one that cannot work."""

import re
from pathlib import Path

import pytest

import rlmega
from rlmega.config import Config
from rlmega.config.load import RECIPES, load_config
from rlmega.config.reference import reference
from rlmega.config.rl_checks import recipe_warnings
from rlmega.config.schema import leaves
from rlmega.errors import InputError

MINIMAL = "model:\n  path: some/model\ndata:\n  train_files: [a.jsonl]\n"


def load(tmp_path, text=MINIMAL, *overrides, name="job.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(tmp_path / name, overrides)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_loads_by_name_and_writes_to_its_own_folder(recipe):
    trainer = "sft" if "sft" in recipe.stem.split("_") else "ppo"
    assert load_config(recipe.stem, trainer=trainer).trainer.output_dir == f"outputs/{recipe.stem}"


def test_defaults_lists_then_the_file_then_overrides(tmp_path):
    (tmp_path / "base.yaml").write_text("actor: {lr: 1e-3, grad_clip: 5}\ntrainer: {seed: 3}")
    text = "defaults: [quickstart, base]\nactor: {lr: 2e-3}\ntrainer: {output_dir: 'out/${trainer.seed}'}"
    config = load(tmp_path, text, "trainer.seed=4", "+reward.kwargs.scale=2", "data.val_files=[a,b]")
    assert (config.actor.lr, config.actor.grad_clip, config.trainer.output_dir) == (2e-3, 5.0, "out/4")
    assert (config.reward.kwargs, config.data.val_files) == ({"scale": 2}, ["a", "b"])
    assert config.model.path == "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "text", [b"\xef\xbb\xbf" + MINIMAL.encode(), MINIMAL.replace("\n", "\r\n"), f"---\n{MINIMAL}actor:\n"]
)
def test_a_file_as_editors_save_it(tmp_path, text):
    assert load(tmp_path, text, name="my job.v2.yml") == load(tmp_path)


def test_a_path_with_characters_that_hydra_reserves(tmp_path):
    assert load(tmp_path, MINIMAL, "trainer.output_dir=runs/lr=1 (é)").trainer.output_dir == "runs/lr=1 (é)"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.lrr=1", "Unknown key actor.lrr in the command line. Did you mean actor.lr?"),
        ("rolout.tp=1", "Did you mean rollout.tp?"),
        ("actor.lr=fast", "actor.lr cannot be 'fast'"),
        ("actor.lr=nan", "must be a finite number"),
        ("actor=3", "is a section"),
        ("trainer.steps", "Write it as key=value"),
        ("trainer.steps=1,2", "several values"),
        ("rollout.temperature=0", "must be above 0"),
        ("algorithm.aggregation=mean", "must be one of: token-mean"),
        ("model.path=''", "model.path is not set"),
        ("data.train_files=[]", "data.train_files is not set"),
        ("rollout.backend=replay", "needs rollout.replay_dir"),
        ("actor.tokens_per_microbatch=100", "Raise that to 1024 or more"),
        ("algorithm.updates_per_step=2000", "each update needs a prompt"),
        ("trainer.critic_warmup=1", "needs a critic"),
        ("data.train_files=[[a]]", "must be a flat list"),
        ("data.val_files=~no_such_user/a.jsonl", "names no user's home"),
    ],
)
def test_a_bad_override_is_named(tmp_path, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, MINIMAL, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "algoritm: {gamma: 1}", "Did you mean algorithm.gamma?"),
        (MINIMAL + "model: {dtype: bf16}", "duplicate key model"),
        ("model:\n\tpath: x", "not valid YAML"),
        ("- model", "not a list"),
        ("defaults: [nothing]", "nothing"),
        (MINIMAL + "actor: {lr: '${nowhere}'}", "actor.lr"),
        (MINIMAL.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, text)


def test_overrides_keep_their_text_and_can_empty_a_list(tmp_path):
    config = load(
        tmp_path, "defaults: [quickstart]", "trainer.output_dir=1.10", "data.val_files=null", "reward.kwargs.a.b=1"
    )
    assert (config.trainer.output_dir, config.data.val_files, config.reward.kwargs) == ("1.10", [], {"a": {"b": 1}})


def test_keys_that_another_setting_turns_off_are_warned_of(tmp_path):
    def warnings(*overrides):
        return " ".join(recipe_warnings(load(tmp_path, MINIMAL, "critic.lr=5", "algorithm.gamma=0.5", *overrides)))

    assert "critic.lr" in warnings() and "algorithm.gamma" in warnings()
    assert warnings("algorithm.advantage=gae") == ""


def test_a_missing_file_lists_the_recipes():
    with pytest.raises(InputError, match=r"Did you mean quickstart\? The recipes are"):
        load_config("quickstrat")


def test_every_key_is_read_beyond_its_own_checks():
    package = Path(rlmega.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py") if path != package / "config/checks.py")
    assert [name for name, spec, _ in leaves(Config()) if not re.search(rf"\.{spec.name}\b", source)] == []


def test_the_docs_list_the_schema():
    assert reference() == (Path(__file__).parents[2] / "docs/keys.md").read_text()
