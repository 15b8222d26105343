"""Llama, and the models that use its classes, such as SmolLM2."""

from collections.abc import Iterator

from rlmega.models.families.base import Family


class Llama(Family):
    bridge = "llama"

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        yield from (f"{name}=true" for name in ("attention_bias", "mlp_bias") if getattr(self.hf, name, False))
