"""A family: a list of blocks, and what is model-wide. By default it is a decoder with RMSNorm, RoPE and SwiGLU."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.batch.balance import Flops
from rlmega.config.layout import Divisible
from rlmega.config.lora import LoraConfig, chosen_projections
from rlmega.models.blocks import MLP, Attention, Block, Tower, Weight

# The other types (dynamic, longrope) change their frequencies with the length of the input.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

Layer = tuple[Block, ...]


class Family:
    """Reads a transformers config. `hf` is the language model's part of it."""

    bridge: ClassVar[str]  # the name under which mbridge knows the family's weights
    refused: ClassVar[tuple[str, ...]] = ()  # switches of the config that must be off

    def __init__(self, hf: Any) -> None:
        self.hf = hf

    # What a family overrides.

    def attention(self, layer: int) -> Block:
        return self.grouped_attention()

    def feed_forward(self, layer: int) -> Block:
        return MLP(self.hf.hidden_size, self.hf.intermediate_size)

    @property
    def tower(self) -> Tower | None:
        return None

    def unsupported(self, longest: int) -> Iterator[str]:
        """What the config asks for and rlmega does not compute, on sequences of up to `longest` tokens."""
        hf = self.hf
        yield from (f"{name}={str(getattr(hf, name)).lower()}" for name in self.refused if getattr(hf, name))
        if hf.hidden_act not in ("silu", "swish"):
            yield f"hidden_act={hf.hidden_act}"
        if hf.rope_parameters["rope_type"] not in ROPE_TYPES:
            yield f"rope_type={hf.rope_parameters['rope_type']} (supported: {', '.join(ROPE_TYPES)})"
        if hf.rope_parameters.get("partial_rotary_factor", 1) != 1:
            yield "partial_rotary_factor"
        if getattr(hf, "quantization_config", None):
            yield "quantization_config (use the unquantized weights)"
        window = getattr(hf, "sliding_window", None)
        if window and window < longest and "sliding_attention" in getattr(hf, "layer_types", ["sliding_attention"]):
            yield f"sliding_window={window} on sequences of {longest} tokens (keep them within the window)"

    def published_name(self, name: str) -> str:
        """A tensor's name as the family's published checkpoints spell it, and as rlmega does throughout."""
        return name

    def module_name(self, name: str) -> str:
        """The other way: its name within transformers' model."""
        return name

    def sglang_config(self) -> dict[str, Any]:
        """Keys that SGLang reads, and that a config.json may lack."""
        return {}

    # What follows from that.

    @property
    def head_dim(self) -> int:
        """The part of a head that RoPE turns."""
        return getattr(self.hf, "head_dim", None) or self.hf.hidden_size // self.hf.num_attention_heads

    def grouped_attention(self, **options: bool) -> Attention:
        hf = self.hf
        return Attention(hf.hidden_size, hf.num_attention_heads, hf.num_key_value_heads, self.head_dim, **options)

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return [(self.attention(layer), self.feed_forward(layer)) for layer in range(self.hf.num_hidden_layers)]

    @functools.cached_property
    def kinds(self) -> list[Block]:
        """The layers' distinct blocks."""
        return list(dict.fromkeys(block for layer in self.layers for block in layer))

    def weights(self) -> dict[str, Weight]:
        """The policy's parameters, by their whole names."""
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
    others = {name.format(expert) for name, weight in modules.items() for expert in range(weight.copies)}
    chosen = chosen_projections(role, targets, exclude, adaptable, others)
    return {name: weight for name, weight in modules.items() if name in chosen}
