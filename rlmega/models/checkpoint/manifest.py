"""manifest.json: written last, it says that a folder is whole and in which format."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlmega.errors import InputError, first_line
from rlmega.support.disk import sync, write_whole

FORMAT = 1
MANIFEST = "manifest.json"
SHARDS = "dist_ckpt"
HF_FILES = "huggingface"  # the two folders of a model in Megatron's form
START = "start"  # in a run's folder: its own copies of the checkpoints that it started from
_STATE = ("step", "updates", "kl_coef", "state", "position", "usual_nll")


@dataclass(frozen=True)
class LoraRecord:
    """Under "lora" in the manifest of a model that holds only adapters."""

    base_model: str  # a hub name or an absolute path
    base_sha256: str
    rank: int
    alpha: float
    base_revision: str | None = None  # the commit of a hub model

    def entries(self) -> dict[str, Any]:
        """For the manifest. Format 1 fixes the keys under "lora", so the revision lies beside it."""
        lora = asdict(self)
        revision = lora.pop("base_revision")
        return {"lora": lora} | ({"base_revision": revision} if revision else {})


def write_manifest(folder: Path, **content: Any) -> None:
    """Lists every file under `folder`, once all of them are on the disk."""
    paths = sorted(folder.rglob("*"))
    for path in paths:
        sync(path)
    files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    manifest = {"format": FORMAT, **content, "state_sha256": _digest(content), "files": files}
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2))


def _digest(manifest: dict[str, Any]) -> str:
    """Of the numbers that training and merging take on trust. The rest is checked against something, or is a path."""
    state = [*(manifest.get(key) for key in _STATE), dict(manifest.get("lora", {})).get("alpha")]
    state += manifest.get("earlier_mixes", ())
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format"])
        if version <= FORMAT:  # a later format may have other fields
            if manifest.get("state_sha256") not in (None, _digest(manifest)):
                raise InputError(f"{path} is damaged: it does not match its own state_sha256.")
            manifest["files"] = {name: int(size) for name, size in dict(manifest["files"]).items()}
            revision = {"base_revision": manifest.get("base_revision")}
            manifest["lora"] = LoraRecord(**(revision | manifest["lora"])) if "lora" in manifest else None
    except FileNotFoundError:
        raise InputError(f"{folder} is not a whole checkpoint: it has no {MANIFEST}.") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {first_line(error)}).") from None
    if version > FORMAT:
        raise InputError(
            f"{folder} has checkpoint format {version}, and this rlmega reads up to format {FORMAT}. Upgrade rlmega."
        )
    return manifest


def read_lora(model: Path) -> LoraRecord | None:
    return read_manifest(model)["lora"] if (model / MANIFEST).exists() else None


def check_files(folder: Path, manifest: dict[str, Any]) -> None:
    """Megatron's files only: a user may well edit or remove those of Hugging Face."""
    for name, expected in manifest["files"].items():
        if SHARDS in Path(name).parts:
            path = folder / name
            if not path.is_file():
                raise InputError(f"The checkpoint file {path} is missing.")
            size = path.stat().st_size
            if size != expected:
                fault = "truncated" if size < expected else "damaged"
                raise InputError(f"The checkpoint file {path} is {fault}: it has {size} bytes, not {expected}.")


def step_folders(run: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    matches = (re.fullmatch(r"global_step_([1-9]\d*)", path.name) for path in run.glob("global_step_*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def kept_model(model: Path, fingerprint: str) -> Path:
    """Where the run that holds `model`, in a checkpoint or under START, would keep a model with that fingerprint."""
    return model.resolve().parent.parent / START / fingerprint


def way_back(model: Path) -> str:
    """A sentence on what to do about a damaged file in `model`, a folder that holds SHARDS."""
    checkpoint = model.absolute().parent
    steps = {folder: step for step, folder in step_folders(checkpoint.parent).items()}
    earlier = [step for step in steps.values() if step < steps.get(checkpoint, 0)]
    if not earlier:
        return "Restore it from a copy."
    return f"Restore it from a copy, or move {checkpoint} away to resume from step {earlier[-1]}."


def find_saved_model(folder: Path, role: str = "actor") -> Path | None:
    """Takes a run's folder (for its latest checkpoint), a checkpoint's, or one model's. None if it is none of them."""
    if (folder / "config.json").exists():
        return None
    folder = [folder, *step_folders(folder).values()][-1]
    for candidate in (folder / role, folder / "actor", folder):
        if (candidate / SHARDS).is_dir():
            if (candidate / MANIFEST).exists():  # what Megatron itself wrote has none
                check_files(candidate, read_manifest(candidate))
            return candidate
    return None
