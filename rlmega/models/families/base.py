"""What the families share: a decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.batch.balance import Flops
from rlmega.config.layout import Divisible

# The other types (dynamic, longrope) change their frequencies with the length of the input.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Family:
    """Reads a transformers config."""

    bridge: ClassVar[str]  # the name under which mbridge knows the family's weights

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    @property
    def head_dim(self) -> int:
        return getattr(self.hf, "head_dim", None) or self.hf.hidden_size // self.hf.num_attention_heads

    def architecture(self) -> dict[str, Any]:
        """Arguments of Megatron's TransformerConfig."""
        return {
            "num_layers": self.hf.num_hidden_layers,
            "hidden_size": self.hf.hidden_size,
            "ffn_hidden_size": self.hf.intermediate_size,
            "num_attention_heads": self.hf.num_attention_heads,
            "num_query_groups": self.hf.num_key_value_heads,
            "kv_channels": self.head_dim,
            "layernorm_epsilon": self.hf.rms_norm_eps,
        }

    def unsupported(self, longest: int) -> Iterator[str]:
        """What the config asks for and rlmega does not compute, on sequences of up to `longest` tokens."""
        if self.hf.hidden_act not in ("silu", "swish"):
            yield f"hidden_act={self.hf.hidden_act}"
        if (rope := self.hf.rope_parameters["rope_type"]) not in ROPE_TYPES:
            yield f"rope_type={rope} (supported: {', '.join(ROPE_TYPES)})"
        if self.hf.rope_parameters.get("partial_rotary_factor", 1) != 1:
            yield "partial_rotary_factor"
        if getattr(self.hf, "quantization_config", None):
            yield "quantization_config (use the unquantized weights)"
        window = getattr(self.hf, "sliding_window", None)
        if (
            window
            and window < longest
            and "sliding_attention" in getattr(self.hf, "layer_types", ["sliding_attention"])
        ):
            yield f"sliding_window={window} on sequences of {longest} tokens (keep them within the window)"

    def divisible(self) -> Divisible:
        hf = self.hf
        return Divisible(hf.num_hidden_layers, hf.num_attention_heads, hf.num_key_value_heads, hf.intermediate_size)

    def flops(self) -> Flops:
        hf, width = self.hf, self.hf.num_attention_heads * self.head_dim
        weights = hf.hidden_size * (2 * width + 2 * hf.num_key_value_heads * self.head_dim + 3 * hf.intermediate_size)
        layers = hf.num_hidden_layers
        return Flops(2 * layers * weights, 4 * layers * width, 2 * hf.hidden_size * hf.vocab_size)
