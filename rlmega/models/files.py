"""Which files of a Hugging Face folder belong to the model. Whatever else lies there may be private."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlmega.errors import InputError

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_CONFIGS = (CONFIG, TOKENIZER_CONFIG, *PROCESSOR_CONFIGS)  # these can name further files
_KNOWN = (
    *_CONFIGS,
    *(GENERATION, TEMPLATE, PROCESSOR_TEMPLATE, TOKENIZER, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json"),
)
_LICENCE = re.compile(r"(LICEN[CS]E([-_](MODEL|CODE))?|NOTICE|USE_POLICY)(\.txt|\.md)?", re.IGNORECASE)


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def model_files(folder: Path) -> list[str]:
    """The names, within `folder`, of what loading the model needs besides its weights, and of its licence."""
    names = set(_KNOWN)
    names.update(path.name for path in folder.iterdir() if _LICENCE.fullmatch(path.name))
    names.update(f"{NAMED_TEMPLATES}/{path.name}" for path in folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))
    for name in _CONFIGS:
        settings = read_json(folder / name)
        names.update(settings.get("fast_tokenizer_files", ()), settings.get("configuration_files", ()))
        names.update(_code_files(folder, list(_modules(settings))))
    return sorted(name for name in names if _is_inside(name) and (folder / name).is_file())


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _modules(settings: Any) -> Iterator[str]:
    """The files that any `auto_map` within a config names. An entry with "--" is in another repository."""
    if not isinstance(settings, dict):
        return
    auto_map = settings.get("auto_map") or ()
    for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
        for reference in entry if isinstance(entry, list) else [entry]:
            if isinstance(reference, str) and "--" not in reference:
                yield reference.rpartition(".")[0] + ".py"
    for part in settings.values():
        yield from _modules(part)


def _code_files(folder: Path, waiting: list[str]) -> set[str]:
    """These modules, all that they import from the folder, and the vocabularies that they name. Nothing is run."""
    found = set()
    while waiting:
        name = waiting.pop()
        if name in found or not _is_inside(name) or not (folder / name).is_file():
            continue
        found.add(name)
        if name.endswith(".py"):
            for node in ast.walk(_parse(folder / name)):
                waiting += _imported(node, Path(name)) + _vocabularies(node)
    return found


def _parse(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}, which the model's auto_map needs, is not valid Python: {error}.") from None


def _imported(node: ast.AST, module: Path) -> list[str]:
    """The files that a statement may import. transformers finds a model's other modules by relative imports alone."""
    if not isinstance(node, ast.ImportFrom) or not 0 < node.level <= len(module.parents):
        return []
    package = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
    targets = [package, *(package / alias.name for alias in node.names)]
    packages = [*targets, *package.parents]
    return [f"{target}.py" for target in targets] + [f"{each}/__init__.py" for each in packages if each.parts]


def _vocabularies(node: ast.AST) -> list[str]:
    """The file names in a tokenizer's `vocab_files_names`."""
    if not isinstance(node, ast.Assign | ast.AnnAssign) or not isinstance(node.value, ast.Dict):
        return []
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    if not ast.unparse(target).lower().endswith("vocab_files_names"):
        return []
    return [str(value.value) for value in node.value.values if isinstance(value, ast.Constant)]
