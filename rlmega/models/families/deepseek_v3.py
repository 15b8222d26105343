"""DeepSeek-V3 and R1: latent attention, and experts chosen by sigmoid scores within groups."""

import math
from collections.abc import Iterator

from rlmega.models.families.base import Experts, Family, Latent


class DeepseekV3(Family):
    bridge = "deepseek_v3"
    refused = ("attention_bias",)

    @property
    def latent(self) -> Latent:
        hf, rope = self.hf, self.hf.rope_parameters
        scale = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] != "default" and rope["factor"] > 1:  # YaRN's temperature, on the whole head
            scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
        sizes = hf.q_lora_rank, hf.kv_lora_rank, hf.qk_nope_head_dim, hf.qk_rope_head_dim, hf.v_head_dim
        return Latent(*sizes, hf.rope_interleave, scale, eps=1e-6)  # transformers ignores rms_norm_eps there

    @property
    def experts(self) -> Experts | None:
        hf = self.hf
        if not (layers := tuple(range(hf.first_k_dense_replace, hf.num_hidden_layers))):
            return None
        return Experts(
            hf.n_routed_experts,
            hf.num_experts_per_tok,
            hf.moe_intermediate_size,
            layers,
            hf.norm_topk_prob,
            hf.routed_scaling_factor,
            sigmoid=True,
            groups=hf.n_group,
            top_groups=hf.topk_group,
            shared_width=hf.n_shared_experts * hf.moe_intermediate_size,
        )

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        # Keys of the original modelling code, which transformers passes over.
        for name, computed in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            if (value := getattr(self.hf, name, computed)) != computed:
                yield f"{name}={value}"
        if self.hf.num_key_value_heads != self.hf.num_attention_heads:
            yield f"num_key_value_heads={self.hf.num_key_value_heads} with latent attention"
        if not self.hf.n_shared_experts:
            yield "n_shared_experts=0"
