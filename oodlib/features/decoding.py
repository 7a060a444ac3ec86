"""Batched image decoding, with one batch of prefetch."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from oodlib.data.files import FileReader
from oodlib.data.images import Images
from oodlib.data.pixels import create_srgb_transform
from oodlib.features.backbone import Backbone
from oodlib.features.preprocessing import MAX_ASPECT_RATIO

# A batch of larger images could exhaust GPU memory.
_MAX_IMAGE_PIXELS = 2**21
_MAX_VALUES_PER_RESIZE = 2**25
_JPEG_END_MARKER = b"\xff\xd9"


def decode_batches(
    backbone: Backbone, images: Images, rows: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield ``(rows, prepared images)`` batches, decoding the next one in the background.

    Pillow is fast enough for a GPU in float32, but not in bfloat16. In that case the GPU decodes
    the images, if TorchCodec is installed.
    """
    on_gpu = backbone.device.type == "cuda" and backbone.precision == "bfloat16"
    decode = decode_with_torchcodec if on_gpu and find_spec("torchcodec") else decode_with_pillow
    with ThreadPoolExecutor(os.cpu_count()) as pool, ThreadPoolExecutor(1) as prefetcher:

        def prefetch_batch(start: int) -> Future[Tensor]:
            batch = images.take(rows[start : start + batch_size])
            return prefetcher.submit(decode, backbone, batch, pool)

        next_batch = prefetch_batch(0)
        for start in range(0, len(rows), batch_size):
            pixels = next_batch.result()
            if start + batch_size < len(rows):
                next_batch = prefetch_batch(start + batch_size)
            yield rows[start : start + batch_size], pixels


def prepare_image(backbone: Backbone, images: Images, image_id: str) -> Tensor:
    """Read and prepare one image, adding ``image_id`` to any ``ValueError``."""
    image = images.read(image_id)
    try:
        return backbone.prepare(image)
    except ValueError as error:
        raise ValueError(f"cannot preprocess {image_id!r}: {error}") from error


def decode_with_pillow(backbone: Backbone, images: Images, pool: Executor) -> Tensor:
    """Return one batch of images, each prepared by :meth:`Backbone.prepare`."""
    decoded = list(pool.map(partial(prepare_image, backbone, images), images.ids))
    if len(shapes := {tuple(image.shape) for image in decoded}) > 1:
        raise ValueError(f"float images are not resized and must have one shape, got {shapes}")
    return torch.stack(decoded)


def decode_with_torchcodec(backbone: Backbone, images: Images, pool: Executor) -> Tensor:
    """Return :func:`decode_with_pillow`'s batch, up to rounding, decoding JPEG on the device.

    Falls back to Pillow for other formats, and for CMYK, rotated, ICC-profiled, very large or
    corrupt files.
    """
    from torchcodec.decoders import decode_jpeg  # optional; 3.12 ignores __lazy_modules__

    settings = backbone.preprocessing
    is_supported = (
        backbone.transform is None
        and settings["interpolation"] in ("bilinear", "bicubic")
        and settings["crop_mode"] != "border"
        and settings["input_size"][0] == 3
    )
    if not (isinstance(images.read, FileReader) and is_supported):
        return decode_with_pillow(backbone, images, pool)
    files = list(pool.map(partial(_read_supported_jpeg, images.read), images.ids))
    jpegs = {row: file for row, file in enumerate(files) if file is not None}
    if not jpegs:
        return decode_with_pillow(backbone, images, pool)
    try:
        decoded = decode_jpeg([*jpegs.values()], device=backbone.device)
    except RuntimeError:  # Pillow either decodes the file or reports its name
        return decode_with_pillow(backbone, images, pool)
    by_shape = defaultdict(list)
    for row, image in zip(jpegs, decoded, strict=True):
        by_shape[image.shape].append((row, image))

    rows, parts = [row for row in range(len(files)) if row not in jpegs], []
    if rows:
        parts.append(decode_with_pillow(backbone, images.take(rows), pool).to(backbone.device))
    for shape, group in by_shape.items():
        step = _MAX_VALUES_PER_RESIZE // shape.numel()
        for start in range(0, len(group), step):
            group_rows, group_pixels = zip(*group[start : start + step], strict=True)
            rows += group_rows
            parts.append(backbone.resize(torch.stack(group_pixels)))
    return torch.cat(parts)[np.argsort(rows).tolist()]


def _read_supported_jpeg(reader: FileReader, name: str) -> Tensor | None:
    """Return the file's bytes if JPEG decoding alone matches ``reader``, or else None."""
    try:
        content = (reader.root / name).read_bytes()
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            is_eligible = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            is_eligible &= image.mode in ("RGB", "L")
            is_eligible &= image.width * image.height <= _MAX_IMAGE_PIXELS
            is_eligible &= max(image.size) <= MAX_ASPECT_RATIO * min(image.size)
            if reader.decoding.use_metadata and (profile := image.info.get("icc_profile")):
                is_eligible &= create_srgb_transform(profile, image.mode) is None
            # Adobe's APP14 marker can declare RGB channels instead of YCbCr.
            is_eligible &= image.info.get("adobe_transform", 1) == 1
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    if is_eligible and content.endswith(_JPEG_END_MARKER):
        return torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return None
