"""Finds a model, in Hugging Face's form or Megatron's, and refuses one that cannot be trained."""

import functools
import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from rlmega.config.lora import chosen_projections
from rlmega.config.schema import Config, RoleConfig
from rlmega.errors import InputError, first_line
from rlmega.models.families import FAMILIES, Family
from rlmega.models.manifest import HF_FILES, MANIFEST, SHARDS, find_saved_model, read_lora

if TYPE_CHECKING:
    from torch import Tensor

    from rlmega.models.adapted import AdaptedWeights
    from rlmega.models.saved import SavedWeights

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def overlooked_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """What to add to a config.json. Late releases of transformers 4 saved a vision-language model's tie only in
    text_config, where transformers 5 and SGLang do not look: they would give it a random head."""
    text = config.get("text_config")
    tied = isinstance(text, dict) and text.get("tie_word_embeddings") and "tie_word_embeddings" not in config
    return {"tie_word_embeddings": True} if tied else {}


class ModelSource:
    """Opening one fetches its config and tokenizer. The weights are fetched on first use of `tensors`."""

    def __init__(self, name: str, key: str = "model.path", role: str = "actor") -> None:
        """`role` chooses between the two models of a training checkpoint."""
        self.name, self.key = name, key
        self._spellings: dict[str, str] = {}  # each tensor's name in its file
        root = self._fetch([*SMALL_FILES, f"{SHARDS}/*"])
        self.saved = find_saved_model(root, role)  # the model's folder, if it is in Megatron's form
        self.lora = read_lora(self.saved) if self.saved else None  # if that folder holds only adapters
        self.folder = self.saved / HF_FILES if self.saved else root  # holds the config and the tokenizer
        if not (self.folder / "config.json").is_file():
            if self.saved:
                raise InputError(
                    f"{key}: {self.folder} has no config.json. Copy the model's config and tokenizer there."
                )
            raise InputError(
                f"{key}: {name} has no config.json. Give the folder that save_pretrained wrote, or a checkpoint's."
            )
        described = self._json("config.json")
        model_type = described.get("model_type")
        if model_type not in FAMILIES:
            raise InputError(
                f"{key}: {name} has the architecture {model_type!r}, which rlmega does not support. "
                f"Use one of: {', '.join(FAMILIES)}."
            )
        from transformers import AutoConfig  # seconds to import, so after the checks that need none of it

        try:
            self.hf = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers' validators raise many kinds
            raise InputError(
                f"{key}: transformers rejects {name}'s config.json: {' '.join(str(error).split())}"
            ) from None
        self.hf.update(overlooked_settings(described))
        self.family: Family = FAMILIES[model_type](self.hf)

    def critic(self, config: Config) -> "ModelSource | None":
        """What this actor's critic starts from, if the recipe has one."""
        if not config.has_critic:
            return None
        return ModelSource(config.critic.path, "critic.path", "critic") if config.critic.path else self

    def check_supported(self, longest: int) -> None:
        if problems := list(self.family.unsupported(longest)):
            raise InputError(f"{self.key}: {self.name} asks for {'; '.join(problems)}, which rlmega does not compute.")

    def lora_projections(self, name: str, role: RoleConfig) -> set[str]:
        """Those that the role called `name` adapts; none without LoRA. Refuses settings that do not fit."""
        if role.lora.rank and role.layers == "te":
            raise InputError(f"LoRA runs on torch's layers, and {name}.layers is te. Set it to auto or torch.")
        chosen = chosen_projections(name, role.lora, self.policy_tensors()) if role.lora.rank else set()
        in_tower = {projection for projection in chosen if projection.startswith("visual.")}
        if chosen and role.freeze_vision_tower and not (chosen := chosen - in_tower):
            raise InputError(f"{name}.lora adapts only the vision tower, and {name}.freeze_vision_tower is set.")
        return chosen

    def tokenizer(self, trust_remote_code: bool) -> Any:
        from transformers import AutoTokenizer

        # Given only config.json, transformers builds an empty tokenizer without complaint.
        if not any((self.folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
            raise InputError(f"{self.key}: {self.name} has no tokenizer. Save one there with save_pretrained.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            hint = " Set model.trust_remote_code=true to allow that." if "trust_remote_code" in str(error) else ""
            raise InputError(
                f"{self.key}: cannot load the tokenizer of {self.name}: {first_line(error)}{hint}"
            ) from None
        # A processor's template, which a tokenizer does not look for.
        tokenizer.chat_template = tokenizer.chat_template or self._json("chat_template.json").get("chat_template")
        return tokenizer

    @functools.cached_property
    def image_processor(self) -> Any:
        """For its settings. This is the class that needs no torchvision."""
        from transformers import Qwen2VLImageProcessorPil

        tower = self.family.tower
        assert tower
        try:
            processor = Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.key}: {self.name} has no usable preprocessor_config.json ({type(error).__name__}). "
                "Save the model's processor there with save_pretrained."
            ) from None
        found = processor.patch_size, processor.merge_size, processor.temporal_patch_size
        if found != (tower.config.patch_size, tower.config.spatial_merge_size, tower.config.temporal_patch_size):
            raise InputError(
                f"{self.key}: the image processor of {self.name} cuts other patches than its config.json describes. "
                "Use the model's own preprocessor_config.json."
            )
        return processor

    def stop_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Every id that ends a response. Nothing else in generation_config.json is used."""
        generation = self._json("generation_config.json")
        found = self.family.hf.eos_token_id, generation.get("eos_token_id"), tokenizer.eos_token_id
        ids = {token for entry in found for token in (entry if isinstance(entry, list) else [entry])}
        return tuple(sorted(token for token in ids if token is not None))

    @functools.cached_property
    def saved_weights(self) -> "SavedWeights | AdaptedWeights":
        with warnings.catch_warnings(action="ignore"):  # Megatron's, on import, of GPU libraries that are optional
            from rlmega.models.adapted import AdaptedWeights
            from rlmega.models.saved import SavedWeights

        assert self.saved
        if not self.lora:
            return SavedWeights(self.saved, self.family)
        key = f"{self.key}: {self.name} holds only LoRA adapters. Their base_model, named in {self.saved / MANIFEST}"
        base = ModelSource(self.lora.base_model, key)
        if base.fingerprint() != self.lora.base_sha256:
            raise InputError(f"{key}: {base.name} is not the model that they were trained on. Name that one there.")
        return AdaptedWeights(self.saved, self.lora, base)

    @property
    def address(self) -> str:
        """A name that finds this model from any folder, and that does not follow a run to its later checkpoints."""
        return str((self.saved or self.folder).resolve()) if Path(self.name).expanduser().is_dir() else self.name

    def read(self, name: str) -> "Tensor":
        if self.saved:
            return self.saved_weights.read(name)
        with safe_open(self.tensors[name], "pt") as file:
            return file.get_tensor(self._spellings[name])

    @functools.cached_property
    def tensors(self) -> dict[str, Path]:
        """The file that holds each tensor, or for a Megatron checkpoint its folder."""
        if self.saved:
            return dict.fromkeys(self.saved_weights.names(), self.saved)
        listed = sorted(set(self._json("model.safetensors.index.json").get("weight_map", {}).values()))
        names = listed or ["model.safetensors"]
        self._fetch(names)
        tensors: dict[str, Path] = {}
        for path in (self.folder / name for name in names):
            try:
                with safe_open(path, "numpy") as file:
                    spellings = {self.family.published_name(stored): stored for stored in file.keys()}  # noqa: SIM118
                    tensors |= dict.fromkeys(spellings, path)
                    self._spellings |= spellings
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"{self.key}: cannot read {path.name} of {self.name}: {first_line(error)}. "
                    "rlmega needs the whole model in safetensors format."
                ) from None
        return tensors

    def policy_tensors(self) -> set[str]:
        """The names that a rollout engine must receive."""
        tied = {"lm_head.weight"} if self.hf.tie_word_embeddings else set()
        return {name for name in self.tensors if not name.endswith("rotary_emb.inv_freq") and self._trains(name)} - tied

    def fingerprint(self) -> str:
        """Tells models apart, wherever they lie, by the config and 64 samples of each file of weights."""
        digest = hashlib.sha256(json.dumps(self._json("config.json"), sort_keys=True).encode())
        for path in sorted((self.saved / SHARDS).glob("*.distcp") if self.saved else set(self.tensors.values())):
            with path.open("rb") as file:
                for sample in range(64):
                    file.seek(path.stat().st_size * sample // 64)
                    digest.update(file.read(4096))
        return digest.hexdigest()

    def _trains(self, name: str) -> bool:
        """DeepSeek-V3 keeps its multi-token prediction as further layers after the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        last = self.family.hf.num_hidden_layers
        return not (layer and last <= int(layer[1]) < last + (getattr(self.hf, "num_nextn_predict_layers", 0) or 0))

    def _fetch(self, patterns: Sequence[str]) -> Path:
        path = Path(self.name).expanduser()
        if path.is_dir():
            return path
        if path.exists() or self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1:
            raise InputError(f"{self.key}: {self.name} is not a folder. Give a model's folder or its hub name.")
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        try:
            # A bar that appears after a while: a download shows one, and a look into the cache does not.
            late_bar = type("LateBar", (tqdm,), {"__init__": functools.partialmethod(tqdm.__init__, delay=2)})
            return Path(snapshot_download(self.name, allow_patterns=list(patterns), tqdm_class=late_bar))
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            raise InputError(
                f"{self.key}: {self.name} is not a folder, and the Hugging Face hub did not supply it "
                f"({type(error).__name__}). Check the name, your connection and, for a gated model, `hf auth login`."
            ) from None

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.key}: {path} is not a JSON object: {error}") from None
