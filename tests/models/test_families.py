"""Every family computes what transformers computes, and what rlmega does not compute is refused by name."""

import json
import random

import pytest
import torch
from plain import TOLERANCE, assert_trains_like_transformers
from ranks import on_ranks
from recipes import GRPO, PPO
from safetensors.torch import load_file, save_file
from seeing import write_qwen3
from tiny import FAMILIES, SHAPE, VOCABULARY, uneven_steps, write_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from rlmega.config.lora import LoraConfig
from rlmega.errors import InputError
from rlmega.inference.views import checkpoint_views
from rlmega.models.fused import published
from rlmega.models.source import ModelSource

TEXT_FAMILIES = list(FAMILIES)  # test_vision.py has the rest


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), name, **settings) for name, settings in FAMILIES.items()}


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_three_steps(tmp_path, models, family):
    assert_trains_like_transformers(tmp_path, uneven_steps(groups=3), GRPO | {"model.path": models[family]})


def test_a_dense_critic_beside_an_actor_under_ep(tmp_path, models):
    settings = PPO | {"model.path": models["mixtral"], "critic.path": models["mistral"], "parallel.ep": 2}
    assert_trains_like_transformers(tmp_path, uneven_steps(groups=2), settings, ranks=2)


def logprobs_of(placement, folders, ids):
    from rlmega.batch.balance import plan_updates
    from rlmega.batch.batch import Batch
    from rlmega.batch.sample import Sample
    from rlmega.config.schema import ParallelConfig, RoleConfig
    from rlmega.distributed.meeting import Meeting
    from rlmega.distributed.world import join_world
    from rlmega.megatron.mesh import Mesh
    from rlmega.megatron.model import Model

    mesh = Mesh(join_world(Meeting(placement), torch.device("cpu")), ParallelConfig(), seed=0)
    sample = Sample(0, ids[:1], ids[1:], reward=0.0)
    results = {}
    for name, folder in folders.items():
        source = ModelSource(str(folder))
        source.check_supported(len(ids))
        batch = Batch([sample], plan_updates([sample.summary()], 1, 1, source.family.flops(), False), replica=0)
        results[name] = (
            Model("reference", source, RoleConfig(layers="torch"), mesh, torch.float32, trains=False)
            .forward(batch)
            .logprobs
        )
    return results


def gaps_on_a_long_input(folders, truths):
    """The largest log-prob gap of each model in `folders` to transformers on the one of that name in `truths`."""
    rng = random.Random(0)
    ids = torch.tensor([rng.randrange(VOCABULARY) for _ in range(1500)])
    (found,) = on_ranks(1, logprobs_of, folders, ids.tolist())
    with torch.no_grad():
        logits = {folder: plain_model(folder)(ids[None, :-1]).logits[0] for folder in set(truths.values())}
    expected = {name: logits[folder].log_softmax(-1).gather(1, ids[1:, None])[:, 0] for name, folder in truths.items()}
    return {name: (found[name] - expected[name]).abs().max().item() for name in folders}


ORIGINAL = {"original_max_position_embeddings": 128}
ROPES = {
    "llama3": ORIGINAL | {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"factor": 32.0},
    "linear": {"factor": 4.0},
}


def test_rope_scaling_in_both_spellings(tmp_path):
    folders = {}
    truths = {}
    for kind, scaling in ROPES.items():
        rope = scaling | {"rope_type": kind, "rope_theta": 500000.0}
        shape = {"num_hidden_layers": 2, "max_position_embeddings": 4096, "rope_parameters": rope}
        new, old = (write_model(tmp_path / f"{kind}-{age}", **shape) for age in ("new", "old"))
        config = json.loads((old / "config.json").read_text())
        del config["rope_parameters"]
        spelling = {"rope_type" if kind == "llama3" else "type": kind}
        (old / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "rope_scaling": scaling | spelling}))
        folders |= {new.name: new, old.name: old}
        truths |= {new.name: new, old.name: new}
    gaps = gaps_on_a_long_input(folders | {"mixed up": folders["llama3-new"]}, truths | {"mixed up": new})
    assert gaps.pop("mixed up") > 100 * TOLERANCE
    assert max(gaps.values()) < TOLERANCE, gaps


def test_the_switches_of_expert_and_latent_configs(tmp_path):
    variants = {
        "qwen2_moe": {"norm_topk_prob": True, "qkv_bias": False, "decoder_sparse_step": 2, "mlp_only_layers": []},
        "qwen3_moe": {"norm_topk_prob": False, "num_experts_per_tok": 1, "mlp_only_layers": [0]},
        "deepseek_v3": {
            "q_lora_rank": None,
            "rope_interleave": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
            "n_shared_experts": 2,
            "v_head_dim": 40,
        },
    }
    folders = {
        name: write_model(tmp_path / name, name, **FAMILIES[name] | settings | {"num_hidden_layers": 2})
        for name, settings in variants.items()
    }
    gaps = gaps_on_a_long_input(folders, folders)
    assert max(gaps.values()) < TOLERANCE, gaps


def test_windows_and_attention_biases_in_every_family_whose_model_has_them(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 99}
    bias = {"attention_bias": True}
    variants = {
        "llama": bias,
        "mistral": {"sliding_window": 99},
        "mixtral": {"sliding_window": 99},
        "qwen2": window | {"max_window_layers": 1},
        "qwen3": window | bias | {"max_window_layers": 1},
        "qwen2_moe": window,
        "qwen3_moe": window | bias,
        "deepseek_v3": bias,
        "smollm3": window | bias,
        "qwen3_5_text": bias | {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 3},
    }
    folders = {
        name: write_model(tmp_path / name, name, **FAMILIES[name] | settings | {"num_hidden_layers": 2})
        for name, settings in variants.items()
    }
    gaps = gaps_on_a_long_input(folders, folders)
    assert max(gaps.values()) < TOLERANCE, gaps


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("mistral", {"sliding_window": 99}, "sliding_window=99"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("olmo3", {"rope_parameters": {"sliding_attention": ROPES["yarn"] | {"rope_type": "yarn"}}}, "RoPE scaling"),
        ("qwen3_5_text", {}, "qwen3_5_text"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type=linear"),
        ("qwen2_moe", {}, "layers without experts"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "layers without experts"),
        *(
            ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | keys}, "YaRN's scale")
            for keys in ({"attention_factor": 1.0}, {"attn_factor": 0.88}, {"mscale": 1, "mscale_all_dim": 1})
        ),
    ],
)
def test_what_sglang_gets_wrong_is_refused_by_name(tmp_path, family, settings, named):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FAMILIES[family] | settings | {"model_type": family}))
    source = ModelSource(str(tmp_path))
    source.check_supported(100)
    with pytest.raises(InputError, match=f"{named}.*rollout.backend=embedded"):
        source.check_sglang(100, images=False, has_gpu=True)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_yarn_as_it_is_published_passes(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FAMILIES[family] | {"model_type": family}))
    source = ModelSource(str(tmp_path))
    assert source.hf.rope_parameters["rope_type"] == "yarn" and not list(source.family.yarn_wrong_in_sglang())


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("llama", {"mlp_bias": True}, "mlp_bias=true"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"sliding_window": 99}, "sliding_window=99"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "weight_block_size"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation=silu"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit=10.0"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type=sigmoid"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 4}, "layer_types=chunked_attention"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func=softmax"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, family, settings, named):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | FAMILIES[family] | settings | {"model_type": family}))
    source = ModelSource(str(tmp_path))
    with pytest.raises(InputError, match=named):
        source.check_supported(100)
    if named.startswith("sliding_window"):
        source.check_supported(99)


@pytest.mark.parametrize("family", [name for name in TEXT_FAMILIES if "3_5" not in name])  # their count is in chunks
def test_flops_equal_torchs_count_for_transformers(models, family):
    model = plain_model(models[family])
    tokens = 50
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.arange(tokens)[None])
    ours = ModelSource(str(models[family])).family
    turning = sum(ours.head_dim * rope.get("partial_rotary_factor", 1) for rope in ours.rope_tables.values())
    angles = tokens * turning  # transformers finds RoPE's with a matrix product
    assert ours.flops().of(tokens, tokens**2, tokens) == counter.get_total_flops() - angles


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_checkpoints_tensors_fill_a_transformers_model_through_its_views(models, family):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(models[family]))
    source = ModelSource(str(models[family]))
    views = checkpoint_views(model, source.family)
    assert views.keys() == source.tensors.keys()
    for name, view in views.items():
        view.copy_(source.read(name))
    torch.testing.assert_close(model.state_dict(), plain_model(models[family]).state_dict(), rtol=0, atol=0)


def test_deepseeks_multi_token_prediction_layer_is_not_part_of_the_policy(tmp_path):
    folder = write_model(tmp_path, "deepseek_v3", **FAMILIES["deepseek_v3"], num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.layers.4.eh_proj.weight": torch.ones(64, 128)}, folder / "model.safetensors")
    assert ModelSource(str(folder)).policy_tensors() == tensors.keys()


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_the_blocks_list_the_tensors_that_transformers_saves(models, family):
    weights = ModelSource(str(models[family])).family.weights()
    listed = {name.format(copy): weight.shape for name, weight in weights.items() for copy in range(weight.copies)}
    saved = load_file(models[family] / "model.safetensors")
    if family == "gpt_oss":  # its experts are saved fused
        family = ModelSource(str(models[family])).family
        tensors = dict(published(((name, torch.empty(shape)) for name, shape in listed.items()), family, "interleaved"))
        listed = {name: tensor.shape for name, tensor in tensors.items()}
    assert listed == {name: tensor.shape for name, tensor in saved.items() if "score_correction" not in name}


def test_olmo_3_reads_a_table_for_each_kind_of_layer_as_it_reads_the_published_one(tmp_path):
    yarn = ROPES["yarn"] | {"rope_type": "yarn", "rope_theta": 5e5}
    tables = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 5e5}}
    for rope in (yarn, tables):
        settings = SHAPE | FAMILIES["olmo3"] | {"model_type": "olmo3", "rope_parameters": rope}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        assert ModelSource(str(tmp_path)).family.rope_tables == tables


def test_a_lora_target_may_name_the_language_model(tmp_path):
    family = ModelSource(str(write_qwen3(tmp_path / "model", "qwen3_vl"))).family
    inside = family.adapted("actor", LoraConfig(rank=2, targets=["language_model.*"]))
    assert inside.keys() == family.adapted("actor", LoraConfig(rank=2, exclude=["visual.*"])).keys()
