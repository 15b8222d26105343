"""Downloads from the Hugging Face hub."""

import functools
from collections.abc import Sequence
from pathlib import Path


def download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    """The folder in the hub's cache that holds those files of `revision`, or of the latest. Its name is the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    # A bar that appears after a while: a download shows one, and a look into the cache does not.
    late_bar = type("LateBar", (tqdm,), {"__init__": functools.partialmethod(tqdm.__init__, delay=2)})
    fetch = functools.partial(
        snapshot_download, name, revision=revision, allow_patterns=list(patterns), tqdm_class=late_bar
    )
    try:
        return Path(fetch())
    except Exception as error:  # the hub's errors and its HTTP client's share no base
        if revision is None:
            raise
        # Out of the hub's reach, snapshot_download turns to the cache for a branch, but not for a commit.
        try:
            return Path(fetch(local_files_only=True))
        except FileNotFoundError:
            raise error from None
