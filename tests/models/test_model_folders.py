"""A folder trains as the model that transformers loads from it, with the ids of its own tokenizer, or is refused."""

import json
import shutil
from functools import partial
from unittest import mock

import huggingface_hub
import pytest
import tiny
import torch
from faults import patch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from saving import assert_identical, command, generated, hf_tensors, merge, overrides, replayed
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, dynamic_module_utils

from rlmega.models.source import ModelSource

IDS = torch.arange(5, 900, 37)
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def model(tmp_path, llama):
    return shutil.copytree(llama, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train(folder, settings):
    return command(*overrides(folder, {"model.dtype": "fp32"} | settings))


def assert_refused(outcome, *words):
    assert outcome.code == 2 and "Traceback" not in outcome.err, outcome
    assert all(str(word) in outcome.err for word in words), outcome.err


def assert_trains_as_transformers_loads_it(folder, model):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(IDS[None]).logits[0, :-1]
    row = {"group": 0, "prompt_ids": IDS[:1].tolist(), "response_ids": IDS[1:].tolist()}
    row["logprobs"] = logits.log_softmax(-1).gather(1, IDS[1:, None])[:, 0].tolist()
    replay = tiny.write_steps(folder / "replay", [[row | {"reward": 0.0}, row | {"reward": 1.0}]])
    outcome = train(folder / "run", {"model.path": model, "rollout.replay_dir": replay, "trainer.save_every": 0})
    assert outcome.code == 0, outcome.err
    (metrics,) = tiny.read_jsonl(folder / "run/metrics.jsonl")
    assert metrics["training/rollout_logprobs_diff_max"] < 1e-4


def other_weights(model):
    return {name: tensor.flip(0) for name, tensor in hf_tensors(model).items()}


def test_a_tied_config_with_another_head_is_refused(tmp_path, model):
    tensors = hf_tensors(model)
    save_file(tensors | {"lm_head.weight": tensors[EMBEDDING].flip(0)}, model / "model.safetensors")
    outcome = train(tmp_path / "refused", replayed(tmp_path, model, 1))
    assert_refused(outcome, model / "model.safetensors", '"tie_word_embeddings": false')
    assert_refused(command("convert", "--hf_model_path", model, "--output_path", tmp_path / "out"), "lm_head.weight")


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]], ids=["head alone", "both"])
def test_a_tied_model_trains_whichever_copy_is_saved(tmp_path, model, names):
    tensors = hf_tensors(model)
    embedding = tensors.pop(EMBEDDING)
    save_file(tensors | {name: embedding.clone() for name in names}, model / "model.safetensors")
    assert_trains_as_transformers_loads_it(tmp_path, model)


def test_an_adapter_beside_its_base_is_refused(tmp_path, model):
    adapter = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), adapter).save_pretrained(model)
    assert_refused(train(tmp_path / "run", replayed(tmp_path, model, 1)), model / "adapter_config.json")


def test_quantization_beside_a_text_config_is_refused(tmp_path, model):
    text = json.loads((model / "config.json").read_text()) | {"model_type": "qwen2_vl_text"}
    text["rope_parameters"] |= {"mrope_section": [2, 3, 3]}
    whole = {"model_type": "qwen2_vl", "text_config": text, "quantization_config": {"quant_method": "awq"}}
    (model / "config.json").write_text(json.dumps(whole))
    assert_refused(train(tmp_path / "run", replayed(tmp_path, model, 1)), "quantization_config")


def test_shards_left_by_an_earlier_save_are_passed_over(tmp_path, model):
    stale = other_weights(model)
    shard = "model-00001-of-00001.safetensors"
    save_file(stale, model / shard)
    index = {"metadata": {}, "weight_map": dict.fromkeys(stale, shard)}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_trains_as_transformers_loads_it(tmp_path, model)


def test_the_weights_that_the_config_names_are_trained_and_not_named_again(tmp_path, model):
    save_file(other_weights(model), model / "chosen.safetensors")
    edit(model / "config.json", transformers_weights="chosen.safetensors")
    assert_trains_as_transformers_loads_it(tmp_path, model)
    merged = merge(tmp_path / "run", tmp_path / "merged")
    _, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())


def test_a_byte_level_tokenizer_that_is_called_llamas_keeps_its_own_ids(tmp_path, model):
    edit(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    settings = generated(tmp_path, model) | {"trainer.steps": 1, "trainer.save_every": 0, "rollout.dump": True}
    outcome = train(tmp_path / "run", settings)
    assert outcome.code == 0, outcome.err
    own = Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = [f"<s>user: {row['prompt'][0]['content']}<|end|>assistant:" for row in tiny.prompt_rows(7)]
    expected = [own.encode(text, add_special_tokens=False).ids for text in texts]
    dumped = tiny.read_jsonl(tmp_path / "run/rollouts/step_1.jsonl")
    assert dumped and all(row["prompt_ids"] in expected for row in dumped)
    merged = AutoTokenizer.from_pretrained(merge(tmp_path / "run", tmp_path / "merged"))
    assert merged(texts, add_special_tokens=False)["input_ids"] == expected


def test_a_merged_tokenizer_splits_even_rare_text_as_its_file_does(tmp_path, model):
    """Like SmolLM2's, this one is called GPT-2's and has a step that GPT-2's lacks."""
    own = Tokenizer.from_file(str(model / "tokenizer.json"))
    own.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("q", "isolated"), own.pre_tokenizer])
    own.save(str(model / "tokenizer.json"))
    edit(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert command("convert", "--hf_model_path", model, "--output_path", tmp_path / "converted").code == 0
    merged = AutoTokenizer.from_pretrained(merge(tmp_path / "converted", tmp_path / "merged"))
    assert merged.encode("aqua") == own.encode("aqua").ids


def special_id_after_a_gap(model):
    edit(model / "tokenizer_config.json", added_tokens_decoder={"1010": {"content": "<|im_end|>", "special": True}})
    return "tokenizer_config.json gives '<|im_end|>' the id 1010"


def code_that_may_not_run(model):
    (model / "tokenizer.json").rename(model / "tiktoken.model")
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_own.Own", None]})
    return "model.trust_remote_code=true"


def tekken_alone(model):
    (model / "tokenizer.json").rename(model / "tekken.json")
    return "tekken.json"


def saved_again_without_its_spaces(model):
    edit(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    AutoTokenizer.from_pretrained(model).save_pretrained(model)
    return "original tokenizer.json"


@pytest.mark.parametrize(
    "spoil", [special_id_after_a_gap, code_that_may_not_run, tekken_alone, saved_again_without_its_spaces]
)
def test_a_tokenizer_that_cannot_give_the_models_ids_is_refused(tmp_path, model, spoil):
    words = spoil(model)
    assert_refused(train(tmp_path / "run", generated(tmp_path, model) | {"trainer.steps": 1}), "model.path", words)


OWN_CODE = """
from transformers import PreTrainedTokenizerFast

class Shouting(PreTrainedTokenizerFast):
    def _encode_plus(self, text, *arguments, **options):
        return super()._encode_plus(text.upper(), *arguments, **options)
"""


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path, model):
    (model / "shouting.py").write_text(OWN_CODE)
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "shouting.Shouting"]})
    with mock.patch.object(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")):
        for trusted, text in ((False, "a b"), (True, "A B")):
            assert ModelSource(str(model)).tokenizer(trusted).encode("a b") == tiny.tokenizer().encode(text)


def test_a_vocabulary_and_merges_serve_without_tokenizer_json(model):
    Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(model))
    (model / "tokenizer.json").unlink()
    edit(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    found = ModelSource(str(model)).tokenizer(trust_remote_code=False)
    assert found.encode("<s>the sum", add_special_tokens=False) == tiny.tokenizer().encode("the sum")


PIECES = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


@pytest.mark.parametrize(
    ("normalizer", "splitter", "decoder", "name"),
    [
        (PREPEND, None, PIECES, "LlamaTokenizer"),
        (normalizers.NFKC(), pre_tokenizers.Metaspace(), decoders.Metaspace(), "LlamaTokenizerFast"),
        (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel(), "GPT2Tokenizer"),
        (normalizers.Lowercase(), pre_tokenizers.Whitespace(), None, "PreTrainedTokenizerFast"),
    ],
)
def test_sound_tokenizers_pass_with_their_own_ids(model, normalizer, splitter, decoder, name):
    text = "The answer is 1 + 2 = 3, at a cafe\u0301</s> b"
    own = Tokenizer(models.BPE(unk_token="<unk>"))
    own.normalizer = normalizer
    own.pre_tokenizer = splitter
    own.decoder = decoder
    own.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False))
    own.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    found = ModelSource(str(model)).tokenizer(trust_remote_code=False)
    assert found.encode(text) == own.encode(text).ids
    assert found.eos_token == ("</s>" if name.startswith("Llama") else None)


def test_a_critic_must_read_the_actors_ids_as_the_actor_does(tmp_path, llama):
    critic = tiny.write_model(tmp_path / "critic", "qwen2", vocab_size=tiny.VOCABULARY + 1, num_hidden_layers=1)
    settings = replayed(tmp_path, llama, 1) | {"algorithm.advantage": "gae", "critic.path": critic}
    words = PreTrainedTokenizerFast.from_pretrained(critic)
    words.add_special_tokens({"pad_token": "<pad>"})
    words.save_pretrained(critic)
    outcome = train(tmp_path / "one_more_token", settings)
    assert outcome.code == 0, outcome.err

    described = json.loads((critic / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {"a": vocabulary["b"], "b": vocabulary["a"]}
    (critic / "tokenizer.json").write_text(json.dumps(described))
    assert_refused(train(tmp_path / "swapped", settings), "critic.path", "'a' to the actor and 'b' to the critic")


FIRST = "1" * 40
SECOND = "2" * 40


def serve_from(hub):
    """A hub whose model gets a new commit as soon as anything has been downloaded."""

    def snapshot_download(name, revision=None, **_):
        folder = hub / (revision or (hub / "main").read_text())
        (hub / "main").write_text(SECOND)
        return str(folder)

    patch(huggingface_hub, "snapshot_download", snapshot_download)


def test_a_lora_run_and_its_exports_keep_the_revision_of_a_hub_model(tmp_path, llama):
    hub = tmp_path / "hub"
    shutil.copytree(llama, hub / FIRST)
    save_file(other_weights(llama), shutil.copytree(llama, hub / SECOND) / "model.safetensors")
    edit(hub / SECOND / "config.json", rms_norm_eps=0.1)
    (hub / "main").write_text(FIRST)
    on_hub = partial(command, before=partial(serve_from, hub))
    settings = replayed(tmp_path, llama, 2) | {"actor.lora.rank": 2, "trainer.save_every": 0, "model.dtype": "fp32"}
    assert train(tmp_path / "local", settings).code == 0
    for steps in (1, 2):
        outcome = on_hub(*overrides(tmp_path / "run", settings | {"model.path": "team/model", "trainer.steps": steps}))
        assert outcome.code == 0, outcome.err
    for target, flags in (("merged", []), ("adapter", ["--lora_adapter"])):
        outcome = on_hub("merger", "merge", "--local_dir", tmp_path / "run", "--target_dir", tmp_path / target, *flags)
        assert outcome.code == 0, outcome.err
    assert_identical(hf_tensors(tmp_path / "merged"), hf_tensors(merge(tmp_path / "local", tmp_path / "expected")))
    assert LoraConfig.from_pretrained(tmp_path / "adapter").revision == FIRST
