"""What the merger and trainer.save_hf write behaves as what was trained, and holds nothing but the model."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
from huggingface_hub import HfApi
from saving import assert_identical, command, hf_tensors, merge, overrides, replayed, saved_tensors
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Qwen2VLProcessor

RELEASED = Path(__file__).parents[1] / "data/format_1_bf16"
OWN_TEMPLATE = f"!{tiny.TEMPLATE}"
EOS_ID = 1
END_ID = 2
HUB_TOKEN = "hf_of-the-hub"
STRAYS = ["hf_token.txt", "train.py", "train_data.json", "license_key.txt", "additional_chat_templates/notes.txt"]
CODE = {
    "modeling_own.py": "from .layers.norm import Norm\nfrom . import rope\n",
    "layers/norm.py": "from ..rope import turn\n",
    "rope.py": "VOCAB_FILES_NAMES = {'vocab_file': 'own.tiktoken'}\n",
    "own.tiktoken": "",
    "LICENSE": "",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def add_other_templates(folder):
    edit(folder / "tokenizer_config.json", chat_template="old")
    write(folder, {"chat_template.json": '{"chat_template": "old"}', "additional_chat_templates/tool_use.jinja": "old"})
    write(folder, {"processor_config.json": '{"chat_template": "old"}'})


def assert_every_loader_gets(template, folder):
    assert AutoTokenizer.from_pretrained(folder).chat_template == template
    assert Qwen2VLProcessor.get_processor_dict(folder)[0]["chat_template"] == template
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert json.loads((folder / name).read_text())["chat_template"] == template


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    """A small LoRA update in bf16, to a model whose tokenizer ends turns with an id that its configs do not name."""
    folder = tmp_path_factory.mktemp("exports")
    model = shutil.copytree(llama, folder / "model")
    write(model, CODE | dict.fromkeys(STRAYS, "private"))
    edit(model / "config.json", auto_map={"AutoModel": "modeling_own.Own", "AutoConfig": "team/other--train.Config"})
    edit(model / "tokenizer_config.json", eos_token=tiny.END, use_auth_token=HUB_TOKEN, token=HUB_TOKEN)
    edit(model / "config.json", use_auth_token=HUB_TOKEN)
    add_other_templates(model)
    (folder / "own.jinja").write_text(OWN_TEMPLATE)
    settings = replayed(folder, model, 1) | {"model.dtype": "bf16", "actor.lora.rank": 4, "actor.lr": 2e-5}
    settings |= {"trainer.save_every": 0, "trainer.save_hf": True, "data.chat_template": folder / "own.jinja"}
    outcome = command(*overrides(folder / "run", settings))
    assert outcome.code == 0, outcome.err
    actor = folder / "run/global_step_1/actor"
    exports = {"save_hf": actor / "huggingface", "merged": merge(actor, folder / "merged")}
    return SimpleNamespace(actor=actor, exports=exports | {"adapter": merge(actor, folder / "peft", "--lora_adapter")})


@pytest.mark.parametrize("export", ["save_hf", "merged"])
def test_generate_stops_where_training_ended_a_response(trained, export):
    model = AutoModelForCausalLM.from_pretrained(trained.exports[export])
    for token in (EOS_ID, END_ID):
        ids = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, sequence_bias={(token,): 100.0})
        assert ids.tolist() == [[5, 6, token]]


@pytest.mark.parametrize("export", ["save_hf", "merged", "adapter"])
def test_an_export_has_the_runs_template_and_only_the_models_files(trained, export):
    folder = trained.exports[export]
    assert not names(folder) & set(STRAYS)
    assert not [name for name in names(folder) if HUB_TOKEN.encode() in (folder / name).read_bytes()]
    assert names(folder) >= CODE.keys() - ({*CODE} - {"LICENSE"} if export == "adapter" else set())
    assert_every_loader_gets(OWN_TEMPLATE, folder)
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [EOS_ID, END_ID]


@pytest.mark.parametrize("export", ["save_hf", "merged"])
def test_a_small_lora_update_survives_the_merge(trained, llama, export):
    loaded = AutoModelForCausalLM.from_pretrained(trained.exports[export]).state_dict()
    pairs = saved_tensors(trained.actor)
    base = hf_tensors(llama)
    adapted = [name for name in base if name.endswith("_proj.weight")]
    assert len(adapted) == 28
    for name in adapted:
        down, up = (pairs[name.replace("weight", f"lora_{side}.weight")].double() for side in "AB")
        update = 16 / 4 * up @ down
        kept = loaded[name].double() - base[name].bfloat16().double()
        assert (kept - update).norm() < 1e-3 * update.norm()


def test_an_earlier_checkpoint_merges_without_its_strays_and_its_stale_templates(tmp_path):
    checkpoint = shutil.copytree(RELEASED / "sft/global_step_2", tmp_path / "global_step_2")
    files = checkpoint / "actor/huggingface"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["run"]["config"]["data.chat_template"] = "own.jinja"
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    write(files, dict.fromkeys([*STRAYS, "adapter_config.json"], "{}"))
    add_other_templates(files)
    edit(files / "config.json", eos_token_id=0, transformers_weights="gone.safetensors")
    merged = merge(checkpoint, tmp_path / "merged")
    assert not names(merged) & {*STRAYS, "adapter_config.json"}
    assert_every_loader_gets((files / "chat_template.jinja").read_text(), merged)
    assert AutoModelForCausalLM.from_pretrained(merged).generation_config.eos_token_id == [0, 1]


def serve_from(hub):
    """A repository is a folder, and a private one holds a file of that name."""

    def create_repo(_, name, private, exist_ok):
        if not (hub / name).exists():
            (hub / name).mkdir()
            write(hub / name, {"private": ""} if private else {})
        return SimpleNamespace(repo_id=name)

    def repo_info(_, name):
        siblings = [SimpleNamespace(rfilename=file) for file in names(hub / name)]
        return SimpleNamespace(private=(hub / name / "private").exists(), siblings=siblings)

    def upload_folder(_, repo_id, folder_path):
        shutil.copytree(folder_path, hub / repo_id, dirs_exist_ok=True)

    mock.patch.multiple(HfApi, create_repo=create_repo, repo_info=repo_info, upload_folder=upload_folder).start()


@pytest.mark.parametrize(
    ("existing", "flags", "outcome"),
    [
        (None, [], "private"),
        (None, ["--private"], "private"),
        (None, ["--public"], "public"),
        ([], ["--public"], "public"),
        ([], [], "is public"),
        ([], ["--private"], "is public"),
        (["private", "adapter_config.json"], [], "holds adapter_config.json"),
    ],
)
def test_an_upload_is_private_unless_the_user_says_public(tmp_path, trained, existing, flags, outcome):
    repository = tmp_path / "repository"
    if existing is not None:
        repository.mkdir()
        write(repository, dict.fromkeys(existing, ""))
    arguments = "--local_dir", trained.actor, "--target_dir", tmp_path / "merged", "--hf_upload_path", repository.name
    result = command("merger", "merge", *arguments, *flags, before=partial(serve_from, tmp_path))
    if outcome in ("private", "public"):
        assert result.code == 0, result.err
        assert (repository / "private").exists() == (outcome == "private")
        assert_identical(hf_tensors(repository), hf_tensors(trained.exports["merged"]))
        assert not names(repository) & set(STRAYS)
    else:
        assert result.code == 2 and outcome in result.err, result
        assert names(repository) == set(existing)
