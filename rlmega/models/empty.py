"""transformers' own model of a source, without its weights."""

import copy
import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

from rlmega.models.blocks import ALL_LAYERS
from rlmega.models.families.olmo3 import Olmo3
from rlmega.models.source import ModelSource


def empty_model(source: ModelSource, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    family = source.family
    kind = AutoModelForImageTextToText if family.tower else AutoModelForCausalLM
    with device, no_init_weights():
        model = kind.from_config(copy.deepcopy(source.hf if family.tower else family.hf), dtype=dtype, **options)
        if isinstance(family, Olmo3) and ALL_LAYERS not in family.rope_tables:
            _give_each_layer_its_rope(model.model, family)
    model.tie_weights()
    return model.eval()


def _give_each_layer_its_rope(decoder: Any, family: Olmo3) -> None:
    """transformers 5.12 gives all of OLMo 3's layers one table, where its earlier and later releases do not."""

    def with_table(rotary: Any, _layer: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, keywords | {"position_embeddings": rotary(arguments[0], keywords["position_ids"])}

    rotaries = {table: type(decoder.rotary_emb)(family.with_rope(table)) for table in family.rope_tables}
    for layer, table in zip(decoder.layers, family.hf.layer_types, strict=True):
        layer.register_forward_pre_hook(functools.partial(with_table, rotaries[table]), with_kwargs=True)
