"""Decodes image files with Pillow, which is optional."""

from __future__ import annotations

import importlib.util
import io

import numpy as np

from kernweave.support.errors import InputError, UnsupportedError, one_line

CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
# Those that ONNX lists. Some of Pillow's others would start programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def check_decoder() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise UnsupportedError("images, which need the package Pillow")


def decode_image(content: np.ndarray, *, pixel_format: str) -> list[np.ndarray]:
    """Returns [height, width, channels]. As ONNX specifies, a damaged file gives an empty image."""
    check_decoder()
    from PIL import Image

    channels = CHANNELS[pixel_format]
    try:
        with Image.open(io.BytesIO(content.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except Image.DecompressionBombError as error:
        raise InputError(one_line(error)) from None
    except (OSError, SyntaxError, ValueError):
        pixels = np.empty((0, 0, channels), np.uint8)
    return [np.ascontiguousarray(pixels[..., ::-1]) if pixel_format == "BGR" else pixels]
