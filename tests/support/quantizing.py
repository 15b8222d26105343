"""Turns a tiny model's folder into one with quantized weights, as they are published."""

import json

import torch
from safetensors.torch import save_file
from saving import hf_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = 24, 40  # neither divides the matrices


def store(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def as_fp8(folder):
    """Returns the numbers that the files then stand for."""
    stored = hf_tensors(folder)
    meant = dict(stored)
    for name in [name for name in stored if name.endswith("proj.weight")]:
        rows, columns = stored[name].shape
        scales = torch.rand(-(-rows // BLOCK[0]), -(-columns // BLOCK[1])) / 500 + 1e-3
        spread = torch.kron(scales, torch.ones(BLOCK))[:rows, :columns]
        stored[name] = (stored[name] / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        meant[name] = (stored[name].float() * spread).bfloat16()
    store(folder, stored, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK})
    return meant


def as_mxfp4(folder):
    stored = hf_tensors(folder)
    meant = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
        meant[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    store(folder, stored, {"quant_method": "mxfp4"})
    return meant
