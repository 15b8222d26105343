"""The weights of a Hugging Face folder, taken from the files that `from_pretrained` takes them from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from rlmega.errors import InputError, first_line
from rlmega.models import fused
from rlmega.models.families import Family
from rlmega.models.families.quantization import fp8_block
from rlmega.models.files import CONFIG, WEIGHTS, WEIGHTS_INDEX, read_json
from rlmega.models.quantized import FP8_SCALES, MXFP4_BLOCKS, MXFP4_SCALES, from_fp8, from_mxfp4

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


class _Place(NamedTuple):
    """Where a tensor is stored."""

    name: str  # in its file, but for MXFP4's suffixes
    member: fused.Member | None = None  # if that holds all of a layer's experts
    form: str = "plain"


class HFWeights:
    """Tensors under rlmega's names, unquantized and expert by expert.

    Of two files that hold a name the later wins, as in transformers.
    """

    def __init__(self, paths: Sequence[Path], family: Family) -> None:
        self.files: dict[str, Path] = {}
        self._family = family
        self._places: dict[str, _Place] = {}
        self._stored: dict[str, Path] = {}
        shapes: dict[str, list[int]] = {}
        for path in paths:
            found = _shapes_in(path)
            shapes |= found
            self._stored |= dict.fromkeys(found, path)
        for stored, path in self._stored.items():
            if stored.endswith((FP8_SCALES, MXFP4_SCALES)):
                continue
            name = stored.removesuffix(MXFP4_BLOCKS)
            if not fused.is_fused(name):
                self._add(family.own_name(stored), _Place(stored), path)
                continue
            form = fused.stored_form(family, name, shapes[stored])
            for own, member in fused.members(name, experts=shapes[stored][0]):
                self._add(family.own_name(own), _Place(name, member, form), path)
        if family.hf.tie_word_embeddings and _HEAD in self.files:
            self._tie()

    @property
    def paths(self) -> set[Path]:
        """The files that hold weights, or their scales."""
        return set(self._stored.values())

    @property
    def expert_form(self) -> str | None:
        """If they are fused. A square tensor's cannot be told, and passes for plain."""
        forms = {place.form for place in self._places.values() if place.member}
        return next(iter(forms - {"plain"} or forms), None)

    def read(self, name: str) -> "Tensor":
        place = self._places[name]
        try:
            tensor = self._unquantized(place.name, place.member.expert if place.member else None)
        except ValueError as error:
            raise InputError(f"cannot read {place.name} of {self.files[name]}: {error}. Fetch it again.") from None
        return place.member.view(tensor, place.form).contiguous() if place.member else tensor

    def _unquantized(self, name: str, expert: int | None) -> "Tensor":
        if name not in self._stored:
            blocks, scales = (self._load(name + suffix, expert) for suffix in (MXFP4_BLOCKS, MXFP4_SCALES))
            return from_mxfp4(blocks, scales).t()
        tensor = self._load(name, expert)
        if tensor.element_size() > 1:
            return tensor
        block = fp8_block(getattr(self._family.hf, "quantization_config", None))
        return from_fp8(tensor, self._load(name + FP8_SCALES, expert), block)

    def _load(self, name: str, expert: int | None) -> "Tensor":
        if name not in self._stored:
            raise ValueError(f"it is quantized, and {name} is missing")
        with safe_open(self._stored[name], "pt") as file:
            return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]

    def _add(self, name: str, place: _Place, path: Path) -> None:
        if self._places.get(name, place) != place:
            raise InputError(
                f"{path} holds {place.name}, and {self.files[name].name} holds the same tensor as "
                f"{self._places[name].name}. Save the model again, into an empty folder."
            )
        self.files[name] = path
        self._places[name] = place

    def _tie(self) -> None:
        """transformers ties whichever of the two is there. If both are and they differ, it ignores the config."""
        if _EMBEDDING not in self.files:
            self._add(_EMBEDDING, self._places[_HEAD], self.files[_HEAD])
        elif not _equal(self.read(_EMBEDDING), self.read(_HEAD)):
            raise InputError(
                f"{self.files[_HEAD]} holds an {_HEAD} that differs from the embeddings, though {CONFIG} ties the "
                f'two. Set "tie_word_embeddings": false in {CONFIG}, which is how transformers loads these files.'
            )


def _shapes_in(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {path.name} of {path.parent}: {first_line(error)}. "
            "rlmega needs the whole model in safetensors format."
        ) from None


def _equal(first: "Tensor", second: "Tensor") -> bool:
    """Whatever their dtypes."""
    blocks = zip(first.split(_ROWS), second.split(_ROWS), strict=False)
    return first.shape == second.shape and all(a.float().equal(b.float()) for a, b in blocks)
