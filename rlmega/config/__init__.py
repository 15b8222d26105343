"""The typed schema, its loading and its checks. Nothing here imports torch, so bad input fails at once.

Only `load` imports Hydra, which every scoring process would otherwise wait for.
"""

from rlmega.config.schema import Config

__all__ = ["Config"]
