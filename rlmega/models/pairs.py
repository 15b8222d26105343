"""How LoRA's pairs of matrices are named, as in PEFT."""

DOWN = ".lora_A.weight"
UP = ".lora_B.weight"  # after a projection's name


def is_routed(projection: str) -> bool:
    """Whether the name stands for all of a layer's experts, whose pairs are stacked."""
    return "{}" in projection
