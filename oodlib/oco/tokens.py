"""Indexed access to patch tokens, from the feature cache or computed on demand."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oodlib._core.validation import check_range, check_type
from oodlib.data import Images
from oodlib.features.backbone import Backbone
from oodlib.features.extraction import extract


class Tokens:
    """The patch tokens of a set of images.

    Args:
        backbone: From :func:`load_dino`.
        images: The images.
        cached: If true, extract all tokens now and memory-map them from the cache, at 0.4 MB per
            image for a ViT-B. Otherwise run the backbone on every read.

    Raises:
        ValueError: ``images`` is empty, or is not an ``Images``.
    """

    def __init__(self, backbone: Backbone, images: Images, cached: bool = True) -> None:
        check_type("images", images, Images, "; load them with data.from_folder")
        check_range("len(images)", len(images), 1)
        self.backbone, self.images = backbone, images
        self._cached = extract(backbone, images, tokens=True).tokens if cached else None

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def digests(self) -> list[bytes]:
        """The SHA-256 digest of each image's content."""
        return self.images.digests()

    def read(self, rows: np.ndarray, patches: Tensor | None = None) -> Tensor:
        """Return the tokens of some images.

        Args:
            rows: (batch,) image indices.
            patches: (batch, count) patch indices on the CPU, or None for all patches.

        Returns:
            (batch, count, width), on the backbone's device.
        """
        device = self.backbone.device
        if self._cached is not None:
            index = rows if patches is None else (rows[:, None], patches.numpy())
            return torch.from_numpy(self._cached[index]).to(device)
        pixels = self.backbone.prepare_batch(self.images.take(rows))
        with torch.no_grad():
            tokens = self.backbone.forward(pixels, tokens=True)["tokens"]
        return (
            tokens if patches is None else tokens.take_along_dim(patches.to(device)[..., None], 1)
        )
