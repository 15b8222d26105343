"""The weights of a Hugging Face folder, taken from the files that `from_pretrained` takes them from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from rlmega.errors import InputError, first_line
from rlmega.models.families import Family
from rlmega.models.files import CONFIG, WEIGHTS, WEIGHTS_INDEX, read_json

if TYPE_CHECKING:
    from torch import Tensor

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_ROWS = 4096  # compared at a time


def weight_files(folder: Path, fetch: Callable[[Sequence[str]], object]) -> list[Path]:
    """In transformers' order of precedence: the file that config.json names, the single file, the index's shards."""
    named = read_json(folder / CONFIG).get("transformers_weights")
    fetch([named or WEIGHTS])
    is_sharded = (folder / WEIGHTS_INDEX).is_file() and not (folder / WEIGHTS).is_file()
    first = folder / (named or (WEIGHTS_INDEX if is_sharded else WEIGHTS))
    if not first.name.endswith(".index.json"):
        return [first]
    weight_map = read_json(first).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{first} is missing or has no weight_map. Fetch the model again.")
    shards = sorted(set(map(str, weight_map.values())))
    fetch(shards)
    return [folder / shard for shard in shards]


class HFWeights:
    """Tensors under their published names. Of two files that hold a name the later wins, as in transformers."""

    def __init__(self, paths: Sequence[Path], family: Family) -> None:
        self.files: dict[str, Path] = {}
        self._spellings: dict[str, str] = {}  # each tensor's name in its file
        for path in paths:
            for stored in _names_in(path):
                self._add(family.published_name(stored), stored, path)
        if family.hf.tie_word_embeddings and _HEAD in self.files:
            self._tie()

    def read(self, name: str) -> "Tensor":
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(self._spellings[name])

    def _add(self, name: str, stored: str, path: Path) -> None:
        if self._spellings.get(name, stored) != stored:
            raise InputError(
                f"{path} holds {stored}, and {self.files[name].name} holds the same tensor as {self._spellings[name]}. "
                "Save the model again, into an empty folder."
            )
        self.files[name] = path
        self._spellings[name] = stored

    def _tie(self) -> None:
        """transformers ties whichever of the two is there. If both are and they differ, it ignores the config."""
        if _EMBEDDING not in self.files:
            self._add(_EMBEDDING, self._spellings[_HEAD], self.files[_HEAD])
        elif not _equal(self.read(_EMBEDDING), self.read(_HEAD)):
            raise InputError(
                f"{self.files[_HEAD]} holds an {_HEAD} that differs from the embeddings, though {CONFIG} ties the "
                f'two. Set "tie_word_embeddings": false in {CONFIG}, which is how transformers loads these files.'
            )


def _names_in(path: Path) -> list[str]:
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {path.name} of {path.parent}: {first_line(error)}. "
            "rlmega needs the whole model in safetensors format."
        ) from None


def _equal(first: "Tensor", second: "Tensor") -> bool:
    """Whatever their dtypes."""
    blocks = zip(first.split(_ROWS), second.split(_ROWS), strict=False)
    return first.shape == second.shape and all(a.float().equal(b.float()) for a, b in blocks)
