"""A vision tower. Its output takes the place of the embeddings of an image's tokens."""

import copy
import importlib
from dataclasses import dataclass
from typing import Any

from rlmega.batch.balance import Flops
from rlmega.config.layout import Split
from rlmega.models.blocks.base import Block, Footprint, Pass, Weight


@dataclass(frozen=True, eq=False)
class Tower(Block):
    """transformers' own module. Every rank of the first stage holds all of it, and they share out the images."""

    config: Any
    module: str  # its class, within transformers.models
    marks: tuple[int, int, int]  # token ids: before an image, for each of its tokens, and after it
    video_token: int
    rope_sections: tuple[int, ...]  # how many of a head's frequencies turn with time, the row and the column
    width: int
    units: int  # of its MLPs
    gated: bool  # SwiGLU and RMSNorm, in the place of a plain MLP and LayerNorm
    output: int  # the language model's hidden size

    @property
    def side(self) -> int:
        """Of a token's square, in pixels."""
        return self.config.patch_size * self.config.spatial_merge_size

    @property
    def feeds(self) -> int:
        """After each of the first so many layers, a further output of the tower is added to an image's tokens."""
        return 0

    def rope_axes(self, frequencies: int) -> list[int]:
        """For each of a head's frequencies: 0 for time, 1 for the row and 2 for the column."""
        return [axis for axis, count in enumerate(self.rope_sections) for _ in range(count)]

    def build(self, dtype: Any) -> Any:
        package, _, name = self.module.rpartition(".")
        kind = getattr(importlib.import_module(f"transformers.models.{package}"), name)
        return kind._from_config(copy.deepcopy(self.config), dtype=dtype)

    def weights(self) -> list[Weight]:
        """Under their whole names."""
        return self._of_patches() + self._of_tokens()

    def splits(self) -> list[Split]:
        return []

    def flops(self) -> Flops:
        """Without its attention, which depends on the sizes of the images."""
        of_patches = sum(weight.size for weight in self._of_patches())
        of_tokens = sum(weight.size for weight in self._of_tokens())
        return Flops(per_image_token=2 * (self._patches * of_patches + of_tokens))

    def footprint(self, run: Pass) -> Footprint:
        """For each token of an image. Its own layers are always recomputed."""
        stream = self.width * run.width
        normed = 2 * stream + 4 * self.width * self.gated  # transformers' RMSNorm keeps its input in fp32
        layer = 2 * normed + 4 * stream + (3 + self.gated) * self.units * run.width
        kept = self.config.depth * stream + normed + 2 * stream  # the last two are the merger's
        kept += self.feeds * 3 * stream
        if run.adapted is None:  # the patches' own matrix gets no adapter
            kept += self._pixels * run.width
        patches = self._patches / run.tp
        return Footprint(patches * kept, scratch=patches * (layer + 4 * self._pixels))

    @property
    def _patches(self) -> int:
        """In a token."""
        return self.config.spatial_merge_size**2

    @property
    def _pixels(self) -> int:
        """The numbers in a patch."""
        return self.config.in_channels * self.config.temporal_patch_size * self.config.patch_size**2

    def _of_patches(self) -> list[Weight]:
        config = self.config
        width = self.width
        units = self.units
        weights = self._outside_blocks()
        for block in (f"visual.blocks.{number}" for number in range(config.depth)):
            weights += self._norm(f"{block}.norm1") + self._norm(f"{block}.norm2")
            weights += _linear(f"{block}.attn.qkv", 3 * width, width) + _linear(f"{block}.attn.proj", width, width)
            *widening, narrowing = self._mlp_names()
            for name in widening:
                weights += _linear(f"{block}.mlp.{name}", units, width)
            weights += _linear(f"{block}.mlp.{narrowing}", width, units)
        return weights

    def _mlp_names(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj", "down_proj") if self.gated else ("fc1", "fc2")

    def _outside_blocks(self) -> list[Weight]:
        return [self._patch_matrix(), *self._norm("visual.merger.ln_q")]

    def _patch_matrix(self) -> Weight:
        config = self.config
        kernel = (self.width, config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
        return Weight("visual.patch_embed.proj.weight", kernel)

    def _of_tokens(self) -> list[Weight]:
        """Those that merge a square of patches into a token."""
        merged = self.width * self._patches
        return _linear("visual.merger.mlp.0", merged, merged) + _linear("visual.merger.mlp.2", self.output, merged)

    def _norm(self, module: str) -> list[Weight]:
        return [
            Weight(f"{module}.{name}", (self.width,)) for name in (["weight"] if self.gated else ["weight", "bias"])
        ]


class Qwen3Tower(Tower):
    """With a learned table of positions, and perhaps further mergers that read its middle layers."""

    @property
    def feeds(self) -> int:
        # Qwen3.5's config may list some, and its tower has none.
        return len(self.config.deepstack_visual_indexes) if self.module.startswith("qwen3_vl") else 0

    def rope_axes(self, frequencies: int) -> list[int]:
        """The axes take turns, until the row and the column have had their share."""
        return [index % 3 if index < 3 * self.rope_sections[index % 3] else 0 for index in range(frequencies)]

    def weights(self) -> list[Weight]:
        table = Weight("visual.pos_embed.weight", (self.config.num_position_embeddings, self.width))
        return [*super().weights(), table]

    def _mlp_names(self) -> tuple[str, ...]:
        return "linear_fc1", "linear_fc2"

    def _outside_blocks(self) -> list[Weight]:
        bias = Weight("visual.patch_embed.proj.bias", (self.width,))
        return [self._patch_matrix(), bias, *self._norm("visual.merger.norm")]

    def _of_tokens(self) -> list[Weight]:
        merged = self.width * self._patches
        further = [f"visual.deepstack_merger_list.{number}" for number in range(self.feeds)]
        weights = [Weight(f"{merger}.norm.{name}", (merged,)) for merger in further for name in ("weight", "bias")]
        for merger in ("visual.merger", *further):
            weights += _linear(f"{merger}.linear_fc1", merged, merged)
            weights += _linear(f"{merger}.linear_fc2", self.output, merged)
        return weights


def _linear(module: str, outputs: int, inputs: int) -> list[Weight]:
    return [Weight(f"{module}.weight", (outputs, inputs), adaptable=True), Weight(f"{module}.bias", (outputs,))]
