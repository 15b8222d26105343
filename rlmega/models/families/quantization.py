"""What a config's quantization_config may say."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def unreadable(settings: Mapping[str, Any] | None) -> Iterator[str]:
    if not settings:
        return
    method = settings.get("quant_method")
    if method not in ("fp8", "mxfp4"):
        yield f"quantization_config with quant_method={method} (use fp8 in blocks, mxfp4 or unquantized weights)"
    elif method == "fp8" and not fp8_block(settings):
        yield "quantization_config with weight_block_size=null (use fp8 in blocks, or unquantized weights)"


def fp8_block(settings: Mapping[str, Any] | None) -> Sequence[int]:
    """Its rows and columns."""
    return (settings or {}).get("weight_block_size", (128, 128))
