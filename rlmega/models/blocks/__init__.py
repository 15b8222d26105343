"""The kinds of block that models are made of. Each describes itself in plain numbers, and none imports Megatron."""

from rlmega.models.blocks.attention import ALL_LAYERS, Attention
from rlmega.models.blocks.base import Block, Footprint, Norms, Pass, Weight
from rlmega.models.blocks.delta import DeltaNet
from rlmega.models.blocks.experts import Experts, Routing
from rlmega.models.blocks.latent import LatentAttention
from rlmega.models.blocks.mlp import MLP
from rlmega.models.blocks.tower import Qwen3Tower, Tower

__all__ = [
    "ALL_LAYERS",
    "MLP",
    "Attention",
    "Block",
    "DeltaNet",
    "Experts",
    "Footprint",
    "LatentAttention",
    "Norms",
    "Pass",
    "Qwen3Tower",
    "Routing",
    "Tower",
    "Weight",
]
