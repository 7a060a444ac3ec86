"""Small square copies of images, cached so that training never decodes a file twice."""

import json
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from oodlib._core.hashing import hash_package
from oodlib.data.images import Images
from oodlib.features.cache import load_cached_columns

_BLOCK_ROWS = 256


def load_thumbnails(images: Images, size: int, crop: bool = True) -> np.ndarray:
    """Return (images, size, size, 3) in uint8: centre crops if ``crop``, else whole images."""
    resize = ImageOps.fit if crop else Image.Image.resize
    resized = images.edited(lambda image: resize(image, (size, size), Image.Resampling.BILINEAR))

    def compute_rows(rows: np.ndarray) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        for block in np.array_split(rows, math.ceil(len(rows) / _BLOCK_ROWS)):
            yield block, {"pixels": np.array(resized.take(block).pictures())}

    code_digest = hash_package("features/thumbnails.py", "data/pixels.py", "data/transforms.py")
    key = json.dumps(["thumbnails", size, crop, repr(images.decoding), code_digest])
    return load_cached_columns(key, images.digests(), ["pixels"], compute_rows)["pixels"]
