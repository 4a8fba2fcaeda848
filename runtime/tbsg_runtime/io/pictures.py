"""A still picture as a viewer shows it: upright, opaque, and in sRGB."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing
from tbsg_runtime.base.limits import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS, check_bytes, check_count

Picture = Path | str | bytes | Image.Image | np.ndarray
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")  # Others would start Ghostscript.
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
SHORTEST_SIDE = 1024  # A picture is made smaller, but not past this: no encoder that is built in sees half as much.
LONGEST_SIDE = 16_384
NAMED = "JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF"


def read_picture(picture: Picture | BinaryIO, name: str = "The picture") -> Image.Image:
    """From a path, an open file, its bytes, one of Pillow's images or an array [height, width, channels]."""
    if isinstance(picture, str | Path):
        with naming(picture, "a picture"), Path(picture).open("rb") as file:
            return _opened(file)
    with naming(name, "a picture"):
        if isinstance(picture, bytes):
            return _opened(io.BytesIO(picture))
        if hasattr(picture, "read"):
            return _opened(cast(BinaryIO, picture))
        if isinstance(picture, np.ndarray):
            with parsing():
                picture = Image.fromarray(picture)
        if not isinstance(picture, Image.Image):
            raise TbsgError(f"A picture is a path, bytes, a PIL image or an array, not {type(picture).__name__}.")
        return _shown(picture)


def _opened(file: BinaryIO) -> Image.Image:
    if not file.seekable():
        file = io.BytesIO(file.read(MAX_PICTURE_BYTES + 1))
    check_bytes(file.seek(0, io.SEEK_END), MAX_PICTURE_BYTES)
    Image.init()
    with parsing(), warnings.catch_warnings(action="ignore"):  # of large sizes and odd metadata
        try:
            image = Image.open(file, formats=[each for each in FORMATS if each in Image.OPEN])
        except Image.DecompressionBombError:
            raise FileFault(f"it has more than the limit of {MAX_PICTURE_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise FileFault(f"it is not {NAMED}. Save a picture or a video's frame as one of those") from None
        image.draft(None, (SHORTEST_SIDE, SHORTEST_SIDE))
    return _shown(image)


def _shown(image: Image.Image) -> Image.Image:
    check_count(image.width * image.height, MAX_PICTURE_PIXELS, "pixels")
    if not image.width * image.height:
        raise FileFault("it has no pixels")
    with parsing(), warnings.catch_warnings(action="ignore"):
        image = ImageOps.exif_transpose(image)
    profile, image = image.info.get("icc_profile"), _in_bytes(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    image = image.reduce(max(1, min(image.size) // SHORTEST_SIDE, -(-max(image.size) // LONGEST_SIDE)))
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # A viewer ignores a profile that is damaged, too.
            mode = "RGBA" if image.mode == "RGBA" else "RGB"
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            image = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    return (_opaque(image) if image.mode == "RGBA" else image).convert("RGB")


def _in_bytes(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255, which leaves them white."""
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0).clip(0)
    white = next((each for each in (1, 255, 65535) if values.max() <= each), values.max())
    white = 65535 if image.mode.startswith("I;16") else white
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, unless all that it shows would vanish there."""
    darkest = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("L")).min()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if darkest > 230 else "white"), image)
