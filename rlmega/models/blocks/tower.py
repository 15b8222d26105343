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
        kernel = (width, config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
        weights = [Weight("visual.patch_embed.proj.weight", kernel), *self._norm("visual.merger.ln_q")]
        for block in (f"visual.blocks.{number}" for number in range(config.depth)):
            weights += self._norm(f"{block}.norm1") + self._norm(f"{block}.norm2")
            weights += _linear(f"{block}.attn.qkv", 3 * width, width) + _linear(f"{block}.attn.proj", width, width)
            for name in ("gate_proj", "up_proj") if self.gated else ("fc1",):
                weights += _linear(f"{block}.mlp.{name}", units, width)
            weights += _linear(f"{block}.mlp.{'down_proj' if self.gated else 'fc2'}", width, units)
        return weights

    def _of_tokens(self) -> list[Weight]:
        """Those that merge a square of patches into a token."""
        merged = self.width * self._patches
        return _linear("visual.merger.mlp.0", merged, merged) + _linear("visual.merger.mlp.2", self.output, merged)

    def _norm(self, module: str) -> list[Weight]:
        return [
            Weight(f"{module}.{name}", (self.width,)) for name in (["weight"] if self.gated else ["weight", "bias"])
        ]


def _linear(module: str, outputs: int, inputs: int) -> list[Weight]:
    return [Weight(f"{module}.weight", (outputs, inputs), adaptable=True), Weight(f"{module}.bias", (outputs,))]
