"""The kinds of block that models are made of. Each describes itself in plain numbers, and none imports Megatron."""

from rlmega.models.blocks.attention import Attention
from rlmega.models.blocks.base import Block, Footprint, Pass, Weight
from rlmega.models.blocks.experts import Experts
from rlmega.models.blocks.latent import LatentAttention
from rlmega.models.blocks.mlp import MLP
from rlmega.models.blocks.tower import Tower

__all__ = ["MLP", "Attention", "Block", "Experts", "Footprint", "LatentAttention", "Pass", "Tower", "Weight"]
