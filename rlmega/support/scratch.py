"""Temporary folders that do not pile up when their owner is killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import weakref
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "rlmega-"


class Scratch:
    """A private folder under `parent`, or TMPDIR. Its owner holds a lock in it, which the system releases however the
    process ends. Making one deletes the folders that dead owners left there.

    Files beside it with `<its name>.` in their own go with it, since shared memory cannot be in a folder.
    """

    def __init__(self, purpose: str, parent: Path | None = None) -> None:
        sweep(parent)
        self.path = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{purpose}-", dir=parent))
        unnamed = self.path / ".new"
        lock = os.open(unnamed, os.O_RDWR | os.O_CREAT, 0o600)
        self._finalizer = weakref.finalize(self, _release, self.path, lock, os.getpid())
        with contextlib.suppress(OSError):  # on a file system without locks, the folder is never swept
            fcntl.flock(lock, fcntl.LOCK_EX)
            unnamed.rename(_lock_file(self.path))  # only now, so that no sweep finds it unlocked

    def cleanup(self) -> None:
        self._finalizer()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def sweep(parent: Path | None = None) -> None:
    """Deletes this user's scratch folders on this host whose owner is gone: in `parent`, or in both usual places."""
    places = [parent] if parent else [Path(tempfile.gettempdir()), SHARED_MEMORY]
    for folder in [found for place in places for found in place.glob(f"{_PREFIX}*")]:
        with contextlib.suppress(OSError):  # it has no lock file, or its owner lives, or another sweep came first
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
                with _lock_file(folder).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _delete(folder)


def _lock_file(folder: Path) -> Path:
    """Named for the host, since hosts that share a folder need not see each other's locks, and for the folder, so that
    a copy which the user has kept is not taken for ours."""
    return folder / f".{folder.name}@{socket.gethostname()}.lock"


def _release(folder: Path, lock: int, owner: int) -> None:
    os.close(lock)
    if os.getpid() == owner:  # and not a fork of it
        _delete(folder)


def _delete(folder: Path) -> None:
    for file in folder.parent.glob(f"*{folder.name}.*"):
        with contextlib.suppress(OSError):
            file.unlink()
    shutil.rmtree(folder, ignore_errors=True)
