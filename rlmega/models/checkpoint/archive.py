"""One piece of a shard: a torch.save archive, checked against the CRC-32s that it holds and torch.load ignores."""

import io
import zipfile
import zlib
from pathlib import Path

import torch
from torch import Tensor

_IS_FOLDER = 0x10  # among a zip entry's attributes. torch's reader then leaves the entry's buffer as it found it.


def read_archive(path: Path, offset: int, length: int) -> Tensor:
    """Reads those bytes of the file once, and no others. A damaged archive can raise anything."""
    with io.BufferedReader(io.FileIO(path), buffer_size=1) as file:
        file.seek(offset)
        content = file.read(length)
    return load_verified(content)


def load_verified(content: bytes) -> Tensor:
    """The payload's CRC is taken of the loaded tensor, so it also covers how torch has read the zip's headers."""
    payloads = []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for entry in archive.infolist():
            if entry.external_attr & _IS_FOLDER or entry.file_size != entry.compress_size:
                raise zipfile.BadZipFile(f"{entry.filename} has a damaged header")
            if "/data/" in entry.filename:
                payloads.append(entry.CRC)
            else:
                archive.read(entry)  # raises if its CRC is wrong
    tensor = torch.load(io.BytesIO(content), "cpu", weights_only=True)
    stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if payloads != [zlib.crc32(stored.numpy().data)]:
        raise zipfile.BadZipFile("the tensor's CRC-32 is wrong")
    return tensor
