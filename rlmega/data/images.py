"""A row's images. Checking the data measures each, and its pixels are loaded only when a step uses the row."""

import base64
import binascii
import hashlib
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import PIL.Image
import PIL.ImageOps

from rlmega.batch.sample import Image
from rlmega.config.checks import require
from rlmega.data.cells import unpack
from rlmega.errors import InputError, first_line

PLACEHOLDER = "<image>"
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
PIXEL_LIMIT = 80_000_000  # before resizing; a small file can unpack to any size
_OWN_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # which qwen-vl-utils honours
_HOLDERS = ("bytes", "path", "image", "image_url", "url")
_FILE = re.compile(r"data:image/.*|[^\n]{1,1000}\.(png|jpe?g|webp|bmp|gif|tiff?)(\?\S*)?(['\"]\])?", re.IGNORECASE)
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
Source = bytes | str  # a file's content, or its path


class ImageSpan(NamedTuple):
    """Where an image lies in its prompt, and how to make it fit."""

    start: int
    rows: int
    columns: int
    side: int  # pixels a token
    resample: int
    digest: str  # of the file


def parse_images(place: str, value: Any, messages: Sequence[dict[str, Any]]) -> tuple[Source, ...]:
    """From a column, or from the messages' parts. There must be a placeholder for each."""
    value = unpack(place, "images", value)
    if not value:
        return ()
    items = value if isinstance(value, list) else [value]
    _check_count(place, messages, len(items))
    return tuple(_source(f"{place}, image {number}", place, item) for number, item in enumerate(items, 1))


def looks_like_image(value: Any) -> bool:
    """Whether a cell holds an image's file or its name, or a list of those."""
    if isinstance(value, dict | list):
        return any(map(looks_like_image, value if isinstance(value, list) else map(value.get, _HOLDERS)))
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES)
    return isinstance(value, str) and bool(_FILE.fullmatch(value))


def refuse_unread_images(place: str, column: str | None) -> None:
    """For a model that has a tower, which would otherwise train on the questions without their pictures."""
    if column is not None:
        raise InputError(
            f'{place} has images in the column {column!r:.80}, which is not read. Rename it to "image" or "images". '
            "If they are not meant for the model, move it into extra_info."
        )


def refuse_own_size(name: str, image: dict[str, Any]) -> None:
    for key in _OWN_SIZES:
        if image.get(key) is not None:
            raise InputError(f"{name} has its own {key}. Resize the file, or set data.max_image_pixels for all.")


def _source(name: str, place: str, item: Any) -> Source:
    if isinstance(item, dict):  # the datasets library writes bytes and a path, either of which may be null
        refuse_own_size(name, item)
        for key in _HOLDERS:
            if item.get(key):
                return _source(name, place, item[key])
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str) or item.startswith(("http://", "https://")):
        raise InputError(f'{name} must be a file\'s path, or {{"bytes": ...}} in parquet, not {item!r:.80}.')
    if item.startswith("data:"):
        try:
            return base64.b64decode(item.partition(",")[2])
        except (binascii.Error, ValueError):
            raise InputError(f"{name} is a data: URI that is not valid base64.") from None
    path = unquote(item.removeprefix("file://")) if item.startswith("file://") else os.path.expanduser(item)
    beside = os.path.join(os.path.dirname(place.rpartition(", ")[0]), path)  # a place is "FILE, row N"
    found = next(filter(os.path.isfile, (beside, path)), None)
    if found:
        return os.path.abspath(found)
    hint = " If that is base64, put data:image/png;base64, before it." * ("." not in item and len(item) > 64)
    raise InputError(f"{name}: there is no file {item!r:.200}, beside the data file or from the working folder.{hint}")


def _check_count(place: str, messages: Sequence[dict[str, Any]], images: int) -> None:
    found = sum(str(message.get("content")).count(PLACEHOLDER) for message in messages)
    require(
        found == images,
        f"{place} has {images} image(s) and {found} {PLACEHOLDER} placeholder(s). Put one in the text for each entry "
        'of the column "images".',
    )


class ImageLayout:
    """How one model takes images into its prompts. `tower` is its family's, and `processor` transformers'."""

    def __init__(self, tower: Any, processor: Any, tokenizer: Any, max_pixels: int) -> None:
        self._side = tower.side
        self._resample = int(processor.resample)
        self._least = processor.size["shortest_edge"]
        self._most = min(processor.size["longest_edge"], max_pixels)
        require(
            self._least <= max_pixels,
            f"data.max_image_pixels is {max_pixels}, and the model's processor wants {self._least} or more. Raise it.",
        )
        names = tokenizer.convert_ids_to_tokens(list(tower.marks))
        require(all(names), "model.path: the tokenizer lacks the model's image tokens. Use the model's own tokenizer.")
        self.marks = "".join(names)
        self.reserved: tuple[int, int] = tower.marks[1], tower.video_token
        self._used = False

    def warnings(self) -> list[str]:
        """Once the training rows are marked. Not an error, since such a model may be trained on text alone."""
        return [] if self._used else ["note: the model reads images, and no training row has any. It trains on text."]

    def mark(self, place: str, messages: Sequence[dict[str, Any]], images: int) -> list[dict[str, Any]]:
        """With each placeholder as the model's chat template would write an image."""
        _check_count(place, messages, images)
        require(
            not any("<video>" in str(message.get("content")) for message in messages),
            f"{place} has a <video> placeholder, and video is not supported. Give its frames as images, or remove it.",
        )
        self._used |= images > 0
        return [
            message | {"content": text.replace(PLACEHOLDER, self.marks)} if isinstance(text, str) else message
            for message, text in ((message, message.get("content")) for message in messages)
        ]

    def measure(self, place: str, sources: Sequence[Source]) -> list[ImageSpan]:
        """Decodes each, so that a broken one is found before training. `widen` gives the image_spans their starts."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        image_spans = []
        for number, source in enumerate(sources, 1):
            name = f"{place}, image {number}"
            picture, content = _open(name, source)
            try:
                size = smart_resize(picture.height, picture.width, self._side, self._least, self._most)
            except ValueError:
                raise InputError(
                    f"{name} has {picture.width} x {picture.height} pixels, too narrow for the model. Crop or pad it."
                ) from None
            rows, columns = (length // self._side for length in size)
            image_spans.append(
                ImageSpan(0, rows, columns, self._side, self._resample, hashlib.sha256(content).hexdigest())
            )
        return image_spans

    def widen(self, place: str, ids: list[int], image_spans: Sequence[ImageSpan]) -> tuple[list[int], list[ImageSpan]]:
        """How often to repeat each id, so that every image has its tokens, and the image_spans with their starts."""
        places = [index for index, token in enumerate(ids) if token in self.reserved]
        require(
            [ids[index] for index in places] == [self.reserved[0]] * len(image_spans),
            f"{place} has {len(image_spans)} image(s), and comes out with {len(places)} of the model's image or video "
            f"tokens. Mark images with {PLACEHOLDER} alone, and check that the chat template keeps the messages' text.",
        )
        repeats = [1] * len(ids)
        placed = []
        added = 0
        for index, span in zip(places, image_spans, strict=True):
            placed.append(span._replace(start=index + added))
            repeats[index] = span.rows * span.columns
            added += repeats[index] - 1
        return repeats, placed


def refuse_images(place: str, sources: Sequence[Source]) -> None:
    """For a model that has no tower."""
    if sources:
        raise InputError(
            f"{place} has images, and model.path reads only text. Use a vision-language model, or remove such rows."
        )


def load_images(place: str, sources: Sequence[Source], image_spans: Sequence[ImageSpan]) -> tuple[Image, ...]:
    """Resized here, once, so that the engine and the trainer get the same pixels."""
    images = []
    for number, (source, span) in enumerate(zip(sources, image_spans, strict=True), 1):
        picture, _ = _open(f"{place}, image {number}", source)
        if picture.has_transparency_data:  # without its alpha, a black drawing on nothing would be all black
            picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB").resize((span.columns * span.side, span.rows * span.side), span.resample)
        picture.info.clear()
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        images.append(Image(png.getvalue(), span.start, span.rows, span.columns))
    return tuple(images)


def _open(name: str, source: Source) -> tuple[PIL.Image.Image, bytes]:
    """Decoded and upright, and the file's content."""
    name += f" ({source})" if isinstance(source, str) else ""
    try:
        content = Path(source).read_bytes() if isinstance(source, str) else source
        picture = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > PIXEL_LIMIT:
            raise PIL.Image.DecompressionBombError
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name} is not an image in any of: {', '.join(FORMATS)}. Replace or remove it.") from None
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{name} has over {PIXEL_LIMIT:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{name} cannot be read: {first_line(error)}. Replace or remove it.") from None
    # Pillow would cut these off at 255, not scale them.
    require(picture.mode[0] not in "IF", f"{name} has more than 8 bits a channel. Save it with 8.")
    return picture, content
