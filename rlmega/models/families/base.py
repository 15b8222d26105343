"""A family: a list of blocks, and what is model-wide. By default it is a decoder with RMSNorm, RoPE and SwiGLU."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from rlmega.batch.balance import Flops
from rlmega.config.layout import Divisible
from rlmega.config.lora import LoraConfig, chosen_projections
from rlmega.models.blocks import ALL_LAYERS, MLP, Attention, Block, Experts, LatentAttention, Routing, Tower, Weight
from rlmega.models.families.quantization import unreadable
from rlmega.models.families.yarn import yarn_scales_agree

# The other types (dynamic, longrope) change their frequencies with the length of the input.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

CARRIED = "carried."  # before the name of a tensor that does not train, and passes from the source to every export

Layer = tuple[Block, ...]
Names = Mapping[str, tuple[str, ...]]  # within a layer: from a parameter's in Megatron to those of its published parts


class Family:
    """Reads a transformers config. `hf` is the language model's part of it."""

    bridge: ClassVar[str]  # the name under which mbridge knows the family's weights
    names: ClassVar[Names] = {}  # where they differ from those
    refused: ClassVar[tuple[str, ...]] = ()  # switches of the config that must be off
    activation: ClassVar[tuple[str, ...]] = ("hidden_act", "silu", "swish")  # a key, and the values that it may have
    partial_rope: ClassVar[bool] = False  # whether transformers heeds partial_rotary_factor
    centred_norms: ClassVar[bool] = False  # they scale by 1 + their weight
    fused_experts: ClassVar[str | None] = None  # how its published files hold experts: see models/fused.py

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    # What a family overrides.

    def attention(self, layer: int) -> Block:
        return self.grouped_attention(layer)

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.hf.hidden_size, self.hf.intermediate_size)

    @property
    def tower(self) -> Tower | None:
        return None

    @property
    def embedding_scale(self) -> float:
        return 1.0

    def window(self, layer: int) -> int | None:
        return None

    def unsupported(self, longest: int) -> Iterator[str]:
        """What the config asks for and rlmega does not compute, on sequences of up to `longest` tokens."""
        hf = self.hf
        yield from (f"{name}={str(getattr(hf, name)).lower()}" for name in self.refused if getattr(hf, name))
        key, *computed = self.activation
        if getattr(hf, key) not in computed:
            yield f"{key}={getattr(hf, key)}"
        for rope in self.rope_tables.values():
            if rope["rope_type"] not in ROPE_TYPES:
                yield f"rope_type={rope['rope_type']} (supported: {', '.join(ROPE_TYPES)})"
            if rope.get("partial_rotary_factor", 1) != 1 and not self.partial_rope:
                yield "partial_rotary_factor"
        yield from unreadable(getattr(hf, "quantization_config", None))
        for kind in sorted(set(getattr(hf, "layer_types", None) or ()) - set(self._layer_types())):
            yield f"layer_types={kind}"
        for layer in range(hf.num_hidden_layers):
            asked = self.window_by_layer_type(layer)
            if asked and asked < longest and not self.window(layer):
                yield f"sliding_window={asked} on sequences of {longest} tokens (keep them within the window)"
                return

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        """What SGLang ignores of this config, or computes otherwise than transformers."""
        if window := self.narrowest_window(longest):
            yield f"sliding_window={window} on sequences of {longest} tokens"

    def own_name(self, stored: str) -> str:
        """A stored tensor's name within rlmega: as in a text model of transformers 4, with any tower as `visual`."""
        return stored

    def published_name(self, name: str) -> str:
        """From rlmega's name to that in the family's published files, which exports and SGLang are given."""
        return name

    def module_name(self, name: str) -> str:
        """From rlmega's name to that within transformers' model."""
        return name

    def sglang_config(self) -> dict[str, Any]:
        """Keys that SGLang reads, and that a config.json may lack."""
        return {}

    def _layer_types(self) -> tuple[str, ...]:
        return "full_attention", "sliding_attention"

    # What follows from that.

    @property
    def head_dim(self) -> int:
        """Of latent attention, the part that RoPE turns."""
        return getattr(self.hf, "head_dim", None) or self.hf.hidden_size // self.hf.num_attention_heads

    @property
    def rope_tables(self) -> dict[str, dict[str, Any]]:
        """Each table's settings. Where there are several, they go by the layers' types."""
        settings = self.hf.rope_parameters
        if "rope_type" in settings:
            return {ALL_LAYERS: settings}
        return {kind: settings[kind] for kind in dict.fromkeys(self.hf.layer_types)}

    def with_rope(self, table: str) -> Any:
        """The config, as if that were its only table."""
        hf = copy.copy(self.hf)
        hf.rope_parameters = dict(self.rope_tables[table])
        return hf

    def yarn_wrong_in_sglang(self) -> Iterator[str]:
        """Both scale the scores, and each reads keys for that which the other ignores."""
        latent = any(isinstance(block, LatentAttention) for block in self.kinds)
        for rope in self.rope_tables.values():
            if rope["rope_type"] == "yarn" and not yarn_scales_agree(rope, latent):
                yield "YaRN's scale of the scores (attention_factor, attn_factor or mscale)"

    def narrowest_window(self, longest: int) -> int | None:
        """None if every layer sees the whole of a sequence of `longest` tokens."""
        windows = map(self.window, range(self.hf.num_hidden_layers))
        return min((window for window in windows if window and window < longest), default=None)

    def window_by_layer_type(self, layer: int) -> int | None:
        """Without `layer_types`, every layer has the config's window."""
        kinds = getattr(self.hf, "layer_types", None)
        slides = not kinds or kinds[layer] == "sliding_attention"
        return getattr(self.hf, "sliding_window", None) or None if slides else None

    def grouped_attention(self, layer: int, **options: Any) -> Attention:
        hf = self.hf
        rope = ALL_LAYERS if ALL_LAYERS in self.rope_tables else hf.layer_types[layer]
        options = {"rope": rope, "window": self.window(layer)} | options
        return Attention(hf.hidden_size, hf.num_attention_heads, hf.num_key_value_heads, self.head_dim, **options)

    def biased_attention(self, layer: int, **options: Any) -> Attention:
        """With a bias on all four projections, if `attention_bias` says so."""
        bias = self.hf.attention_bias
        return self.grouped_attention(layer, qkv_bias=bias, output_bias=bias, **options)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return [(self.attention(layer), self.feed_forward(layer)) for layer in range(self.hf.num_hidden_layers)]

    @functools.cached_property
    def kinds(self) -> list[Block]:
        """The layers' distinct blocks."""
        return list(dict.fromkeys(block for layer in self.layers for block in layer))

    @functools.cached_property
    def routing(self) -> Routing | None:
        """None for a dense model."""
        found = {n: block for n, layer in enumerate(self.layers) for block in layer if isinstance(block, Experts)}
        return next((Routing(tuple(found), block.count, block.per_token) for block in found.values()), None)

    def weights(self) -> dict[str, Weight]:
        """The policy's parameters, by their whole names."""
        return self._weights

    @functools.cached_property
    def _weights(self) -> dict[str, Weight]:
        vocabulary = self.hf.vocab_size, self.hf.hidden_size
        outside = [Weight("model.embed_tokens.weight", vocabulary, "tp"), Weight("model.norm.weight", vocabulary[1:])]
        if not self.hf.tie_word_embeddings:
            outside.append(Weight("lm_head.weight", vocabulary, "tp"))
        if self.tower:
            outside += self.tower.weights()
        weights = {weight.name: weight for weight in outside}
        for number, layer in enumerate(self.layers):
            weights |= {f"model.layers.{number}.{weight.name}": weight for block in layer for weight in block.weights()}
        return weights

    def adapted(self, role: str, lora: LoraConfig) -> dict[str, Weight]:
        """The matrices that the LoRA settings of `role` choose, by their modules' whole names."""
        return _adapted(self, role, tuple(lora.targets), tuple(lora.exclude))

    def divisible(self) -> Divisible:
        splits = dict.fromkeys(split for block in self.kinds for split in block.splits())
        needs_sequence_parallel = any(block.needs_sequence_parallel for block in self.kinds)
        return Divisible(len(self.layers), tuple(splits), needs_sequence_parallel, tower=self.tower is not None)

    def flops(self) -> Flops:
        return self._flops

    @functools.cached_property
    def _flops(self) -> Flops:
        blocks = [block for layer in self.layers for block in layer] + ([self.tower] if self.tower else [])
        head = Flops(per_target=2 * self.hf.hidden_size * self.hf.vocab_size)
        return sum((block.flops() for block in blocks), head)


@functools.cache
def _adapted(family: Family, role: str, targets: tuple[str, ...], exclude: tuple[str, ...]) -> dict[str, Weight]:
    """Cached, since `plan` asks for every layout that it tries."""
    modules = {
        name.removesuffix(".weight"): each for name, each in family.weights().items() if name.endswith(".weight")
    }
    adaptable = {name for name, weight in modules.items() if weight.adaptable}
    chosen = chosen_projections(role, targets, exclude, adaptable, set(modules), family.module_name)
    return {name: weight for name, weight in modules.items() if name in chosen}
