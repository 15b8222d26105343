"""The typed schema, its loading and its checks. Nothing here imports torch, so bad input fails at once."""

from rlmega.config.load import load_config
from rlmega.config.schema import Config

__all__ = ["Config", "load_config"]
