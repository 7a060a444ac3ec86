"""Decoding of image files to 8-bit sRGB pixels, as an image viewer displays them."""

__lazy_modules__ = ["pillow_heif"]

import io
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from oodlib._core.validation import check_choice

MAX_PAGES = 1000
BIT_DEPTHS = (8, 10, 12, 14, 16)
# Formats with a reliable signature, which identifies a file whatever its extension.
SIGNED_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "GIF", "JPEG2000", "AVIF", "HEIF", "BMP")
# Without EPS, which Pillow opens by running Ghostscript.
_FORMATS = (*SIGNED_FORMATS, "PPM", "DIB", "PCX", "PSD", "QOI", "SGI", "FITS", "TGA")
_PAGED_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF", "HEIF")
_TAGS = ExifTags.Base
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DEEP_COLOUR_RAWMODE = re.compile(r"(RGB[AX]?;16)([BLN])")


@dataclass(frozen=True)
class Decoding:
    """Settings for converting a file's samples to 8-bit sRGB pixels.

    Attributes:
        use_metadata: Apply ICC profiles, declared bit depths and TIFF's photometric
            interpretation. Published benchmarks and detector format 1 do not.
        bit_depth: The significant bits of 16-bit files that declare none.
    """

    use_metadata: bool = True
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        check_choice("bit_depth", self.bit_depth, (None, *range(1, 17)))


DEFAULT_DECODING = Decoding()
PUBLISHED_DECODING = Decoding(use_metadata=False)


def open_image(path: Path, formats: tuple[str, ...] = _FORMATS) -> Any:
    """Read an image file's header. Use the result as a context manager."""
    _register_formats()
    return Image.open(path, formats=formats)


def list_pages(image: Any) -> list[int]:
    """Return the indices of an open image's pages or frames, without embedded previews."""
    if image.format not in _PAGED_FORMATS or not getattr(image, "is_animated", False):
        return [image.tell()]
    if (page_count := image.n_frames) > MAX_PAGES:
        raise ValueError(f"page count must be at most {MAX_PAGES:,}, got {page_count:,}")
    if image.format != "TIFF":
        return list(range(page_count))
    pages = []
    for page in range(page_count):
        image.seek(page)
        if not image.tag_v2.get(_TAGS.NewSubfileType, 0) & 0b101:  # a preview or a mask
            pages.append(page)
    return pages or [0]


def has_undeclared_depth(image: Any) -> bool:
    """Return whether an open image has integer samples of over 8 bits, of an unknown range."""
    is_deep = image.mode.startswith("I") or _is_deep_colour(image)
    return is_deep and _get_declared_maximum(image) is None


def measure_bit_depth(path: Path, page: int) -> int:
    """Return the smallest of ``BIT_DEPTHS`` that fits every sample of one page."""
    with open_image(path) as image:
        image.seek(page)
        samples = _read_deep_colour(image, path) if _is_deep_colour(image) else np.asarray(image)
    maximum = (samples[..., :3] if samples.ndim == 3 else samples).max()
    return next((depth for depth in BIT_DEPTHS if maximum < 2**depth), 16)


def decode_file(path: Path, page: int | None, decoding: Decoding) -> Image.Image:
    """Return one page of a file as RGB; with ``page=None``, its only page."""
    with open_image(path) as image:
        if page is not None:
            image.seek(page)
        elif decoding.use_metadata:
            image.seek(list_pages(image)[0])
        if decoding.use_metadata and _is_deep_colour(image):
            return convert_to_rgb(image, decoding, _read_deep_colour(image, path))
        return convert_to_rgb(image, decoding)


def convert_to_rgb(
    image: Image.Image, decoding: Decoding = DEFAULT_DECODING, samples: np.ndarray | None = None
) -> Image.Image:
    """Return the image in 8-bit sRGB, with EXIF orientation applied and composited on white.

    ``samples`` are its full-precision values, where Pillow keeps only their high bytes.
    """
    declared_maximum = _get_declared_maximum(image)
    image.load()  # Pillow applies a TIFF's orientation here, and removes the tag
    # ImageOps.exif_transpose also rewrites the metadata, and fails on a mistyped tag.
    transposition = _TRANSPOSITIONS.get(image.getexif().get(_TAGS.Orientation, 1))
    profile = image.info.get("icc_profile") if decoding.use_metadata else None
    if samples is not None or image.mode.startswith(("I", "F")):
        samples = np.asarray(image) if samples is None else samples
        image = _reduce_depth(image, samples, declared_maximum, decoding)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile and (transform := create_srgb_transform(profile, _get_colour_mode(image))):
        image = transform.apply(image.convert(transform.input_mode))
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("RGB")
    image.info = {}  # makes the conversion idempotent
    return image if transposition is None else image.transpose(transposition)


@lru_cache(maxsize=32)
def create_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the conversion from an ICC profile to sRGB, or None if it is the identity."""
    try:
        source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB")
    except ImageCms.PyCMSError:  # viewers also ignore a corrupt or inapplicable profile
        return None
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1"))
    colours = colours.convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


@cache
def _register_formats() -> None:
    Image.init()
    pillow_heif.register_heif_opener(thumbnails=False)


def _get_colour_mode(image: Image.Image) -> str:
    return {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")


def _get_declared_maximum(image: Any) -> int | None:
    if image.format == "PPM" and image.tile and image.tile[0].codec_name != "raw":
        return 2**16 - 1  # Pillow rescales from the header's maximum
    tags = getattr(image, "tag_v2", {})
    bit_count = np.max(tags.get(_TAGS.BitsPerSample, 16))
    maximum = min(2 ** int(bit_count) - 1, np.max(tags.get(_TAGS.MaxSampleValue, 2**16 - 1)))
    return int(maximum) if 0 < maximum < 2**16 - 1 else None


def _get_rawmode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_deep_colour(image: Any) -> bool:
    tiles = getattr(image, "tile", [])
    return bool(tiles) and _DEEP_COLOUR_RAWMODE.fullmatch(_get_rawmode(tiles[0])) is not None


def _read_deep_colour(image: Any, path: Path) -> np.ndarray:
    """Return 16-bit colour samples. Pillow keeps one byte, so decode again for the other."""

    def swap_byte_order(tile: Any) -> Any:
        rawmode = _get_rawmode(tile)
        rawmode = rawmode[:-1] + ("L" if rawmode.endswith("B") else "B")
        is_tuple = isinstance(tile.args, tuple)
        return tile._replace(args=(rawmode, *tile.args[1:]) if is_tuple else rawmode)

    with open_image(path) as low_bytes:
        low_bytes.seek(image.tell())
        low_bytes.tile = [swap_byte_order(tile) for tile in low_bytes.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)


def _reduce_depth(
    image: Any, samples: np.ndarray, declared_maximum: int | None, decoding: Decoding
) -> Image.Image:
    """Scale samples to 8 bits. Pillow's conversion clips them at 255."""
    colours = samples[..., :3] if samples.ndim == 3 else samples
    low, high = colours.min(), colours.max()
    if image.mode == "F":
        maximum = 1
    elif not decoding.use_metadata:
        maximum = 2**16 - 1
    else:
        maximum = declared_maximum or 2 ** (decoding.bit_depth or 16) - 1
        if not (declared_maximum or decoding.bit_depth) and 0 < high < 2**14:
            raise ValueError(
                f"the maximum sample is only {high} of 65535; set bit_depth, such as 12"
            )
        if decoding.bit_depth and not declared_maximum and maximum < high < 2**16:
            raise ValueError(f"the maximum sample {high} exceeds bit_depth={decoding.bit_depth}")
    if not (low >= 0 and high <= maximum):
        raise ValueError(f"samples {low} to {high} lie outside 0 to {maximum}; use 8 or 16 bits")
    levels = np.rint(colours / maximum * 255).astype(np.uint8)
    is_white_zero = getattr(image, "tag_v2", {}).get(_TAGS.PhotometricInterpretation) == 0
    reduced = Image.fromarray(255 - levels if is_white_zero and decoding.use_metadata else levels)
    if image.mode == "RGBA":
        reduced.putalpha(image.getchannel("A"))
    return reduced
