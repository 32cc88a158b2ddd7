"""Image files as arrays of (channels, height, width), from 0 to 255."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradkiln._dtypes import Array, DType, Shape
from gradkiln._errors import FileError, MissingPackageError
from gradkiln.backends.cpu.limits import usable_cores

# Some other formats, such as EPS, are programs that Pillow would have run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


class Header(NamedTuple):
    """Of the image as it is shown."""

    height: int
    width: int
    is_grey: bool
    is_deep: bool


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        from PIL import Image
    except ImportError:
        raise MissingPackageError("Reading images", "pillow", extra="images") from None
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise FileError(f"{path} is not an image, or is damaged. Mend it, or move it out of the folder.") from None
    except Exception as error:  # each decoder has kinds of its own
        raise FileError(f"cannot read the image {path}: {error}. Mend it, or move it out of the folder.") from None


def _is_deep(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def header_of(path: Path) -> Header:
    with warnings.catch_warnings(action="ignore"), _opened(path) as image:
        # Pillow turns a TIFF file itself.
        sideways = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _SIDEWAYS
        height, width = image.size if sideways else image.size[::-1]
        return Header(height, width, image.mode in ("1", "L", "LA") or _is_deep(image), _is_deep(image))


def decode(path: Path, shape: Shape) -> Array:
    """Upright, on a white ground, and stretched to this shape."""
    channels, height, width = shape
    with _opened(path) as image:
        from PIL import Image, ImageOps

        image.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes much faster at a fraction of its size
        image = ImageOps.exif_transpose(image)
        if _is_deep(image):
            image = Image.fromarray(np.asarray(image, np.float32) / (1 if image.mode == "F" else 257))
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError("it holds NaN or infinity")
    return np.broadcast_to(pixels.transpose(2, 0, 1), shape)


class ImageRows:
    """Decodes the files that are asked for."""

    def __init__(self, paths: Sequence[Path], shape: Shape, dtype: DType) -> None:
        self._paths, self.shape, self.dtype = paths, (len(paths), *shape), dtype

    def __getitem__(self, rows: Array) -> Array:
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
            images = list(pool.map(lambda row: decode(self._paths[row], self.shape[1:]), rows))
        return np.array(images, self.dtype).reshape(len(rows), *self.shape[1:])
