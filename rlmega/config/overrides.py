"""Which settings of Megatron's TransformerConfig a user may override: those that cannot change the gradient.

The rest would change the model, add a loss, or drive a part of Megatron that rlmega does not run.
"""

import importlib.util
from typing import Any

from rlmega.config.layout import Divisible, stage_layers
from rlmega.config.schema import CriticConfig, ParallelConfig, RoleConfig
from rlmega.errors import InputError, did_you_mean

EMBEDDING_SPLIT = "account_for_embedding_in_pipeline_split"
LOSS_SPLIT = "account_for_loss_in_pipeline_split"
# A type, a tuple of choices, or a list of the choices that a list may hold.
SAFE: dict[str, Any] = {
    EMBEDDING_SPLIT: bool,
    LOSS_SPLIT: bool,
    "sequence_parallel": bool,
    "recompute_granularity": ("full", "selective"),
    "recompute_method": ("uniform", "block"),
    "recompute_num_layers": int,
    "recompute_modules": ["core_attn", "mlp", "moe", "shared_experts"],
    "bias_dropout_fusion": bool,
    "deallocate_pipeline_outputs": bool,
    "moe_permute_fusion": bool,
}
_OWN_KEYS = {
    "tensor_model_parallel_size": "parallel.tp",
    "pipeline_model_parallel_size": "parallel.pp",
    "virtual_pipeline_model_parallel_size": "parallel.vpp",
    "context_parallel_size": "parallel.cp",
    "expert_model_parallel_size": "parallel.ep",
    "expert_tensor_parallel_size": "parallel.etp",
    "num_layers_in_first_pipeline_stage": "parallel.first_stage_layers",
    "num_layers_in_last_pipeline_stage": "parallel.last_stage_layers",
    "params_dtype": "model.dtype",
    "bf16": "model.dtype",
}


def megatron_settings(role: RoleConfig, parallel: ParallelConfig, model: Divisible) -> dict[str, Any]:
    """The overrides as Megatron takes them, with the pipeline's stages. Refuses those that do not fit the model."""
    prefix = f"{'critic' if isinstance(role, CriticConfig) else 'actor'}.transformer_overrides"
    settings = _with_recompute(role)
    # Megatron honours these two only where the stages come out even. A layout gives the same there, and works anywhere.
    stages = stage_layers(parallel, model.layers, settings.pop(EMBEDDING_SPLIT, False), settings.pop(LOSS_SPLIT, False))
    settings["pipeline_model_parallel_layout"] = f"E{'|'.join('t' * count for count in stages)}L"
    settings["sequence_parallel"] = settings.get("sequence_parallel", True) and parallel.tp > 1
    if parallel.tp > 1 and not settings["sequence_parallel"] and model.needs_sequence_parallel:
        raise InputError(
            f"{prefix}.sequence_parallel is false, but experts, latent attention and delta nets need it. Drop that."
        )
    if parallel.tp > 1 and not settings["sequence_parallel"] and model.tower and not role.freeze_vision_tower:
        raise InputError(
            f"{prefix}.sequence_parallel is false, but a vision tower that trains needs it. Drop that, or set "
            f"{prefix.partition('.')[0]}.freeze_vision_tower=true."
        )
    if settings.get("recompute_method") == "uniform" and any(n % settings["recompute_num_layers"] for n in stages):
        raise InputError(
            f"{prefix}.recompute_num_layers must divide the layers of every pipeline stage "
            f"({', '.join(map(str, stages))}). Lower it, or set recompute_method=block."
        )
    return settings


def _with_recompute(role: RoleConfig) -> dict[str, Any]:
    """The overrides, on top of what `recompute` stands for."""
    overrides = role.transformer_overrides
    if overrides.get("recompute_granularity", "full" if role.recompute else None) != "full":
        return dict(overrides)
    return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1} | overrides


def check_overrides(name: str, role: RoleConfig, parallel: ParallelConfig) -> None:
    """What can be seen without the model."""
    prefix = f"{name}.transformer_overrides"
    settings = _with_recompute(role)
    for setting, value in role.transformer_overrides.items():
        if setting in _OWN_KEYS:
            raise InputError(f"{prefix}.{setting} has a key of its own. Set {_OWN_KEYS[setting]}.")
        if setting not in SAFE:
            raise InputError(
                f"{prefix}.{setting} is not a Megatron setting that is known to leave the gradient as it is."
                f"{did_you_mean(str(setting), SAFE)} These are: {', '.join(SAFE)}."
            )
        wanted = _wanted(SAFE[setting], value)
        if wanted:
            raise InputError(f"{prefix}.{setting} is {value!r}; it must be {wanted}.")

    for setting, needs in (("method", "full"), ("num_layers", "full"), ("modules", "selective")):
        if f"recompute_{setting}" in settings and settings.get("recompute_granularity") != needs:
            raise InputError(f"{prefix}.recompute_{setting} needs {prefix}.recompute_granularity={needs}.")
    for setting, end in ((EMBEDDING_SPLIT, "first_stage_layers"), (LOSS_SPLIT, "last_stage_layers")):
        if settings.get(setting) and getattr(parallel, end) is not None:
            raise InputError(f"{prefix}.{setting} and parallel.{end} both size the same stage. Drop one.")
    for key, asked in (
        (f"{name}.layers=te", role.layers == "te"),
        (f"{prefix}.moe_permute_fusion", settings.get("moe_permute_fusion")),
    ):
        if asked and importlib.util.find_spec("transformer_engine") is None:
            raise InputError(f"{key} needs Transformer Engine, which is not installed. Install it, or drop that key.")


def _wanted(rule: Any, value: Any) -> str | None:
    """What the value should have been, if it breaks the rule."""
    if rule is bool:
        return None if isinstance(value, bool) else "true or false"
    if rule is int:
        return None if type(value) is int and value > 0 else "a whole number above 0"
    if isinstance(rule, list):
        fits = isinstance(value, list) and all(item in rule for item in value)
        return None if fits else f"a list of some of: {', '.join(rule)}"
    return None if value in rule else f"one of: {', '.join(rule)}"
