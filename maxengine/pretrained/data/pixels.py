"""Reads one picture, as people have them, into upright RGB pixels."""

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from maxengine.pretrained.data.columns import USE_CONVERT

MOST_PIXELS = 80_000_000
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"  # For some others, Pillow runs a program.
_TOO_LARGE = f"has over {MOST_PIXELS:,} pixels. Shrink it."


def located(given: Any, folder: Path) -> Image.Image | bytes | Path:
    """Returns what a record's image stands for. Relative paths start in `folder`."""
    if isinstance(given, Mapping):  # As `datasets` stores an image, or as OpenAI wraps a URL.
        given = next(filter(None, map(given.get, ("bytes", "path", "url"))), given)
    if isinstance(given, Image.Image):
        # Decoding one that has only been opened would leave its pixels in the caller's hands.
        file = getattr(given, "filename", "") if getattr(given, "tile", None) else ""
        return Path(file) if os.path.isfile(file) else given
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, str | os.PathLike):
        raise ValueError(
            f"Its image is a {type(given).__name__}. Give a path, bytes or an image of Pillow's, "
            f"or {USE_CONVERT}."
        )
    if inline := re.match(r"data:[\w/.+-]*;base64,", text := os.fspath(given)):
        try:
            return base64.b64decode(text[inline.end() :])
        except binascii.Error:
            raise ValueError("Its image's base64 is damaged. Encode it again.") from None
    if re.match(r"[a-zA-Z][\w+.-]+://", text):
        raise ValueError(
            f"Its image {text!r:.100} is a URL, which is never fetched. Give the path of a file "
            "on this machine."
        )
    return folder / Path(text).expanduser()


def contents_of(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise ValueError(
            f"Its image {str(path)!r:.300} is not a file. A relative path starts in the folder of "
            "the data's file."
        )
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"Its image cannot be read ({error}). Mend that.") from None


def upright_rgb(given: Image.Image | bytes, name: str = "") -> Image.Image:
    """Decodes a picture as a viewer shows it: turned by its EXIF tag, and on white."""
    called = f"Its image {name!r}" if name else "Its image"
    try:
        image = (
            Image.open(io.BytesIO(given), formats=_FORMATS) if isinstance(given, bytes) else given
        )
        if image.width * image.height > MOST_PIXELS:  # Nothing has been decoded yet.
            raise Image.DecompressionBombError
        # A phone's JPEG may hold a depth map, as a second frame.
        has_frames = getattr(image, "is_animated", False) and image.format != "MPO"
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise ValueError(f"{called} {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"{called} is none of {', '.join(_FORMATS)}. Save it as one.") from None
    except (OSError, SyntaxError, ValueError, EOFError, AssertionError) as error:
        raise ValueError(f"{called} is damaged ({error}). Download or save it again.") from None
    if has_frames:
        raise ValueError(f"{called} has several frames or pages. Save each as an image.")
    if image.mode in ("I", "F") or not (image.width and image.height):
        raise ValueError(f"{called} has no pixels of 8 or 16 bits. Save it with those.")
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
