"""Quantized and fused weights load as the numbers that transformers' own code reads from them."""

import pytest
from quantizing import BLOCK, as_fp8, as_mxfp4, store
from ranks import run_job
from recipes import tiny
from saving import assert_identical, command, generated, hf_tensors, merge
from transformers import AutoModelForCausalLM

from rlmega.errors import InputError
from rlmega.models.source import ModelSource


@pytest.mark.parametrize(("family", "quantize"), [("deepseek_v3", as_fp8), ("gpt_oss", as_mxfp4)])
def test_quantized_weights_convert_into_bf16_and_train(tmp_path, family, quantize):
    model = tiny(tmp_path, family)
    meant = quantize(model)
    assert command("convert", "--hf_model_path", model, "--output_path", tmp_path / "mcore", "--test").code == 0
    assert_identical(hf_tensors(merge(tmp_path / "mcore", tmp_path / "back")), meant)
    assert "quantization_config" not in (tmp_path / "back/config.json").read_text()

    settings = generated(tmp_path, model) | {"trainer.steps": 1, "trainer.save_every": 0, "actor.lr": 0}
    assert run_job(tmp_path / "run", settings)[-1]["training/rollout_logprobs_diff_max"] < 1e-4
    trained = hf_tensors(merge(tmp_path / "run", tmp_path / "trained"))
    assert_identical(trained, {name: tensor.float() for name, tensor in meant.items()})


def test_fp8_without_its_scales_or_with_those_of_another_block_is_refused(tmp_path):
    model = tiny(tmp_path, "qwen3")
    as_fp8(model)
    stored = hf_tensors(model)
    name = "model.layers.0.mlp.up_proj.weight"
    store(model, stored, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(InputError, match="do not cover"):
        ModelSource(str(model)).read(name)
    del stored[f"{name}_scale_inv"]
    store(model, stored, {"quant_method": "fp8", "weight_block_size": BLOCK})
    with pytest.raises(InputError, match=f"{name}_scale_inv is missing"):
        ModelSource(str(model)).read(name)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_5_moe_text"])
def test_fused_experts_are_the_same_as_single_ones(tmp_path, family):
    single = ModelSource(str(tiny(tmp_path, family)))
    AutoModelForCausalLM.from_pretrained(single.folder).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in hf_tensors(tmp_path / "fused"))
    fused = ModelSource(str(tmp_path / "fused"))
    assert_identical(*({name: source.read(name) for name in source.tensors} for source in (fused, single)))
