"""How many tokens a model has positions for."""

from typing import Any

from rlmega.config.checks import require
from rlmega.models.source import ModelSource


def positions(hf: Any) -> int:
    """From a text model's config. Some count RoPE's scaling in max_position_embeddings, and others leave it out."""
    stated: int = hf.max_position_embeddings
    rope = hf.rope_parameters.get("full_attention") or hf.rope_parameters
    factor = rope.get("factor") or 1
    if rope["rope_type"] in ("linear", "dynamic"):
        return int(stated * factor)
    if rope["rope_type"] == "yarn":
        return max(stated, int(rope.get("original_max_position_embeddings", stated) * factor))
    return stated


def check_positions(source: ModelSource, tokens: int, what: str, fix: str) -> None:
    """`what` names the sequence that has so many tokens, and `fix` says how to shorten it."""
    limit = positions(source.family.hf)
    require(
        tokens <= limit,
        f"{what} is {tokens} tokens, and {source.key} ({source.name}) has only {limit} positions "
        f"(max_position_embeddings, with any RoPE scaling). {fix}, or extend the model's RoPE in its config.json.",
    )
