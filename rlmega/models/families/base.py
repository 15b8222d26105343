"""What the families share: a decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from rlmega.batch.balance import Flops
from rlmega.config.layout import Divisible

# The other types (dynamic, longrope) change their frequencies with the length of the input.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, in the place of some layers' MLPs."""

    count: int
    per_token: int
    width: int
    layers: tuple[int, ...]
    normalize: bool  # the weights of a token's experts add up to 1, before `scale`
    scale: float = 1.0
    sigmoid: bool = False  # in the place of softmax, with a fixed bias that steers the choice and not the weights
    groups: int = 1  # a token chooses within its best `top_groups` groups of experts
    top_groups: int = 1
    shared_width: int = 0  # of an expert that every token passes
    shared_gate: bool = False


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention: keys and values, and perhaps queries, come through a narrow projection."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int  # of each query and key head, the part without RoPE
    rope_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs neighbours, not halves
    scale: float
    eps: float  # of the norms after the narrow projections


@dataclass(frozen=True)
class Tower:
    """A vision tower. Its output takes the place of the embeddings of an image's tokens."""

    config: Any
    build: Callable[[Any, Any], Any]  # transformers' module, from such a config and a dtype
    marks: tuple[int, int, int]  # token ids: before an image, for each of its tokens, and after it
    video_token: int
    rope_sections: tuple[int, ...]  # how many of a head's frequencies turn with time, the row and the column
    patch_parameters: int  # that each patch meets
    token_parameters: int  # that merge a square of patches into a token

    @property
    def parameters(self) -> int:
        """Every rank of the first stage holds all of them, whatever TP is."""
        return self.patch_parameters + self.token_parameters

    @property
    def side(self) -> int:
        """Of a token's square, in pixels."""
        return self.config.patch_size * self.config.spatial_merge_size


class Family:
    """Reads a transformers config. `hf` is the language model's part of it."""

    bridge: ClassVar[str]  # the name under which mbridge knows the family's weights
    refused: ClassVar[tuple[str, ...]] = ()  # switches of the config that must be off

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    @property
    def head_dim(self) -> int:
        """The part of a head that RoPE turns."""
        return getattr(self.hf, "head_dim", None) or self.hf.hidden_size // self.hf.num_attention_heads

    @property
    def experts(self) -> Experts | None:
        return None

    @property
    def latent(self) -> Latent | None:
        return None

    @property
    def tower(self) -> Tower | None:
        return None

    def published_name(self, name: str) -> str:
        """A tensor's name as the family's published checkpoints spell it, and as rlmega does throughout."""
        return name

    def module_name(self, name: str) -> str:
        """The other way: its name within transformers' model."""
        return name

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
        yield from (f"{name}={str(getattr(self.hf, name)).lower()}" for name in self.refused if getattr(self.hf, name))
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
        hf, experts, latent = self.hf, self.experts, self.latent is not None
        attention = hf.num_hidden_layers, hf.num_attention_heads, hf.num_key_value_heads
        if not experts:
            return Divisible(*attention, hf.intermediate_size, latent=latent)
        dense = hf.intermediate_size if len(experts.layers) < hf.num_hidden_layers else 0
        return Divisible(*attention, dense, experts.count, experts.width, experts.shared_width, latent)

    def flops(self) -> Flops:
        """Two for each weight that a token meets, and for each number in a query-key and a weight-value product."""
        hf, layers, experts = self.hf, self.hf.num_hidden_layers, self.experts
        attention, per_pair = self._attention_size()
        units = 3 * hf.intermediate_size * layers
        if experts:
            active = (
                3 * (experts.per_token * experts.width + experts.shared_width) + experts.count + experts.shared_gate
            )
            units += len(experts.layers) * (active - 3 * hf.intermediate_size)
        weights = layers * attention + hf.hidden_size * units
        return Flops(2 * weights, 2 * layers * per_pair, 2 * hf.hidden_size * hf.vocab_size)

    def _attention_size(self) -> tuple[int, int]:
        """A layer's projection weights, and its products for one query and one key."""
        hidden, heads, latent = self.hf.hidden_size, self.hf.num_attention_heads, self.latent
        if not latent:
            return 2 * hidden * self.head_dim * (heads + self.hf.num_key_value_heads), 2 * heads * self.head_dim
        queries, values = heads * (latent.plain_dim + latent.rope_dim), heads * latent.value_dim
        to_queries = latent.query_rank * (hidden + queries) if latent.query_rank else hidden * queries
        to_keys = hidden * (latent.kv_rank + latent.rope_dim) + latent.kv_rank * (heads * latent.plain_dim + values)
        return to_queries + to_keys + values * hidden, queries + values
