"""`rlmega convert`."""

import argparse
import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlmega.support.terminal import printable

# Left in a repository by an earlier upload, each would be loaded in the place of a file of ours, or on top of it.
_OVERRIDING = {"model.safetensors", "adapter_config.json", "chat_template.json", "chat_template.jinja"}


def register(commands: Any) -> None:
    about = "convert a Hugging Face model to a Megatron checkpoint"
    parser = commands.add_parser("convert", help=about, description=f"On a CPU, {about}.")
    parser.add_argument(*spellings("hf_model_path"), required=True, metavar="MODEL", help="a folder or a hub name")
    parser.add_argument(*spellings("output_path"), required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument("--test", action="store_true", help="read the output back and compare it with the model")
    add_shared_flags(parser)
    parser.set_defaults(run=_convert)


def spellings(name: str) -> list[str]:
    return [f"--{name}", f"--{name.replace('_', '-')}"]


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("verl's flags", "None is needed.")
    group.add_argument("--backend", choices=["megatron"], help="the only one")
    for name, about in {
        "tie_word_embedding": "stop unless config.json ties the embeddings",
        "is_value_model": "stop unless it is a critic; in a checkpoint that has both, take the critic",
        "use_cpu_initialization": "no effect: no GPU is used",
        "trust_remote_code": "no effect: a model's code is copied, never run",
    }.items():
        group.add_argument(*spellings(name), action="store_true", help=about)
    parser.add_argument(*spellings("hf_upload_path"), metavar="REPO", help="upload the output to this hub repository")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--private", action="store_true", help="the default: stop if that repository is public")
    visibility.add_argument("--public", action="store_true", help="create it as public, or upload to one that is")


def open_model(name: str, flag: str, options: argparse.Namespace) -> Any:
    """Opens the input, and holds it to what the flags say of it."""
    from rlmega.config.checks import require
    from rlmega.models.source import ModelSource

    source = ModelSource(name, flag, "critic" if options.is_value_model else "actor")
    require(
        source.hf.tie_word_embeddings or not options.tie_word_embedding,
        f"--tie-word-embedding is given, but the config.json of {name} says that it is not tied. Drop the flag.",
    )
    require(
        not options.is_value_model or "score.weight" in source.tensors,
        f"--is-value-model is given, but {name} has no value head. Drop the flag, or give a critic.",
    )
    return source


@contextlib.contextmanager
def on_cpu_quietly() -> Iterator[None]:
    """Megatron warns at length of GPU libraries that these tools do not use."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with warnings.catch_warnings(action="ignore"):
        yield


def upload(folder: Path, options: argparse.Namespace) -> None:
    """Does nothing without --hf_upload_path."""
    from huggingface_hub import HfApi

    from rlmega.errors import InputError, RunError, first_line

    if not options.hf_upload_path:
        return
    flag = "" if options.public else " --private"
    try:
        api = HfApi()
        repository = api.create_repo(options.hf_upload_path, private=not options.public, exist_ok=True).repo_id
        found = api.repo_info(repository)  # one that exists stays as it is, whatever create_repo was asked for
        objection = _objection(found, folder.expanduser(), options.public)
        if not objection:
            api.upload_folder(repo_id=repository, folder_path=folder.expanduser())
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        raise RunError(
            f"{folder} is complete, but the upload failed: {first_line(error)} Run `hf auth login`, then "
            f"`hf upload{flag} {options.hf_upload_path} {folder}`."
        ) from None
    if objection:
        raise InputError(
            f"{folder} is complete, but nothing was uploaded: {repository} {objection} "
            f"To upload it without writing it again, run `hf upload{flag} REPOSITORY {folder}`."
        )
    print(printable(f"uploaded it to {repository}, which is {'private' if found.private else 'public'}"))


def _objection(repository: Any, folder: Path, public: bool) -> str | None:
    """Why `folder` must not go into this repository, and what to do."""
    if not (repository.private or public):
        return "is public. Make it private, choose another, or give --public."
    if (folder / "config.json").exists():
        for name in sorted(_OVERRIDING & {file.rfilename for file in repository.siblings or ()}):
            if not (folder / name).exists():
                return f"holds {name}, which transformers would prefer to this model's files. Delete it there."
    return None


def _convert(options: argparse.Namespace) -> int:
    with on_cpu_quietly():
        source = open_model(options.hf_model_path, "--hf_model_path", options)
        from rlmega.megatron.conversion import convert

        convert(source, options.output_path, options.test)
    unused = sorted(source.tensors.keys() - source.exported_tensors())
    if unused:
        print(
            printable(f"left out {len(unused)} tied, derived or multi-token prediction tensor(s), such as {unused[0]}")
        )
    print(printable(f"wrote {options.output_path}{', and every tensor read back equal' if options.test else ''}"))
    upload(options.output_path, options)
    return 0
