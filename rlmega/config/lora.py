"""The LoRA section of the actor and the critic, and which of a model's projections it chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rlmega.config.keys import key
from rlmega.errors import InputError, did_you_mean

ALL = "all-linear"


@dataclass
class LoraConfig:
    rank: int = key(
        0, "The rank of LoRA's adapters; 0 trains all weights. See lora.md.", least=0, most=4096, binds=True
    )
    alpha: float = key(16.0, "An adapter's output is scaled by `alpha / rank`.", above=0, binds=True)
    targets: list[str] = key(
        [ALL], "Projections to adapt, by the end of their Hugging Face names; `*` is a wildcard.", binds=True
    )
    exclude: list[str] = key([], "Projections to leave out of `targets`, named in the same way.", binds=True)


def chosen_projections(
    role: str,
    targets: Sequence[str],
    exclude: Sequence[str],
    adaptable: set[str],
    modules: set[str],
    whole: Callable[[str], str] = str,
) -> set[str]:
    """Those of the `adaptable` modules that the patterns choose. Refuses a pattern that names nothing.

    `whole` gives a module's name within transformers' model, which a pattern may match too.
    """
    kinds = sorted({name.rpartition(".")[2] for name in adaptable})

    def matches(name: str, pattern: str) -> bool:
        return any(fnmatchcase(f".{spelling}", f"*.{pattern}") for spelling in (name, whole(name)))

    def find(setting: str, pattern: str, among: set[str]) -> set[str]:
        found = adaptable if pattern == ALL else {name for name in among if matches(name, pattern)}
        if not found:
            raise InputError(
                f"{role}.lora.{setting} lists {pattern!r}, which names no projection that LoRA adapts."
                f"{did_you_mean(pattern, [ALL, *kinds])} This model has: {', '.join(kinds)}. "
                "Embeddings, the head and routers stay frozen, and a layer's experts go together, as `experts.*`."
            )
        return found

    chosen = {name for pattern in targets for name in find("targets", pattern, adaptable)}
    chosen -= {name for pattern in exclude for name in find("exclude", pattern, modules | {"lm_head"})}
    if not chosen:
        raise InputError(f"{role}.lora.targets and {role}.lora.exclude leave nothing to train. Change one of them.")
    return chosen
