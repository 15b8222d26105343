"""The factor by which YaRN scales queries and keys, as transformers and as SGLang work it out."""

import math
from collections.abc import Mapping
from typing import Any


def yarn_scales_agree(rope: Mapping[str, Any], latent: bool) -> bool:
    """SGLang heeds `mscale` only in latent attention."""

    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.get("factor") or 1, 1))

    ratio = scale(rope.get("mscale", 1) or 0) / scale(rope.get("mscale_all_dim") or 0)
    in_sglang = (ratio if latent else scale(1)) * rope.get("attn_factor", 1)
    in_transformers = rope.get("attention_factor")
    if in_transformers is None:
        in_transformers = ratio if rope.get("mscale") and rope.get("mscale_all_dim") else scale(1)
    return math.isclose(in_sglang, in_transformers, rel_tol=1e-6)
