"""Caches of a frozen detector's outputs: backbone feature maps and region proposals."""

import copy
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from tqdm import tqdm

from oodlib._core.hashing import hash_package
from oodlib._core.validation import check_range
from oodlib.data import Images
from oodlib.features.backbone import hash_weights
from oodlib.features.cache import Batches, load_cached_columns
from oodlib.vos.box_head import Regions
from oodlib.vos.detector import Detector

_HASHED_SOURCES = ("vos/frozen.py", "vos/detector.py", "data/pixels.py", "data/transforms.py")


class CachedMaps:
    """The backbone's feature maps of a dataset, memory-mapped in float16.

    Attributes:
        original_sizes: (images, 2) width and height of each image before resizing.
        size: The (width, height) to which all images are resized.
    """

    def __init__(self, model: Detector, images: Images) -> None:
        layout = model.layout
        check_range("layout.aspect (to cache feature maps)", layout.aspect, strict=True)
        self.digests = images.digests()
        self.device, self.size = next(model.parameters()).device, layout.size_for((1, 1))
        self.cache_key = ["maps", hash_weights(model.backbone), self.size, layout.precision]
        self.cache_key += [repr(images.decoding), hash_package(*_HASHED_SOURCES)]
        self.cache_key += [repr(model.backbone)]
        self.cache_key += map(model.backbone.pretrained_cfg.get, ("mean", "std"))
        self.dtype = getattr(torch, layout.precision)
        self.batch_size = 2 if self.device.type == "cpu" else 16
        names = [f"stride-{32 >> level}" for level in reversed(range(model.level_count))]

        def compute_batches(rows: np.ndarray) -> Batches:
            # Folding batch normalisation into the convolutions reduces memory traffic.
            backbone = fuse(copy.deepcopy(model.backbone))
            backbone.to(self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            for batch_rows in iter_batches(rows, self.batch_size, "backbone"):
                decoded = images.take(batch_rows).pictures()
                with torch.no_grad():
                    maps = backbone(model.prepare(decoded)[0].to(self.device, self.dtype))
                levels = [level.permute(0, 2, 3, 1).half().cpu() for level in maps[-len(names) :]]
                batch = {name: level.numpy() for name, level in zip(names, levels, strict=True)}
                yield batch_rows, batch | {"size": np.array([image.size for image in decoded])}

        key = json.dumps(self.cache_key)
        columns = load_cached_columns(key, self.digests, [*names, "size"], compute_batches)
        self.original_sizes, self._levels = np.array(columns.pop("size")), list(columns.values())

    def read_batch(self, rows: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """Return the feature maps and sizes of the images at ``rows``."""
        maps = [torch.from_numpy(level[rows]).to(self.device, self.dtype) for level in self._levels]
        return [level.permute(0, 3, 1, 2) for level in maps], torch.tensor([self.size] * len(rows))


class CachedRegions:
    """Each image's :class:`Regions`, memory-mapped.

    ``gt_boxes`` holds boxes for each image, in resized pixels, to prepend to its proposals.
    """

    def __init__(
        self, model: Detector, maps: CachedMaps, gt_boxes: Sequence[Tensor] | None = None
    ) -> None:
        self.maps, max_count = maps, model.layout.proposals
        weights_hash = hash_weights(nn.ModuleList([model.pyramid, model.rpn]))
        self.cache_key = ["regions", maps.cache_key, weights_hash, asdict(model.layout)]

        def compute_batches(rows: np.ndarray) -> Batches:
            for batch_rows in iter_batches(rows, maps.batch_size, "regions"):
                prefix = None if gt_boxes is None else [gt_boxes[row] for row in batch_rows]
                batch = model.eval().regions(*maps.read_batch(batch_rows), prefix)
                yield batch_rows, {
                    "boxes": _pad_and_stack([image.boxes for image in batch], max_count),
                    "pooled": _pad_and_stack([image.pooled.half() for image in batch], max_count),
                    "count": np.array([[len(image.boxes)] for image in batch]),
                }  # fmt: skip

        digests = maps.digests
        if gt_boxes is not None:
            pairs = zip(digests, gt_boxes, strict=True)
            digests = [hashlib.sha256(d + boxes.numpy().tobytes()).digest() for d, boxes in pairs]
        names = ["boxes", "pooled", "count"]
        columns = load_cached_columns(json.dumps(self.cache_key), digests, names, compute_batches)
        self._boxes, self._pooled, self._count = (np.asarray(columns[name]) for name in names)

    def get_boxes(self, row: int) -> Tensor:
        """Return the (regions, 4) boxes of the image at ``row``."""
        return torch.tensor(self._boxes[row, : self._count[row, 0]])

    def get_pooled(self, image_indices: np.ndarray, region_indices: np.ndarray) -> Tensor:
        """Return the pooled features of each (image, region) index pair."""
        return torch.from_numpy(self._pooled[image_indices, region_indices])

    def __getitem__(self, row: int) -> Regions:
        boxes = self.get_boxes(row)
        parts = boxes, torch.tensor(self._pooled[row, : len(boxes)]), torch.tensor(self.maps.size)
        return Regions(*(part.to(self.maps.device) for part in parts))


def iter_batches(rows: np.ndarray, batch_size: int, title: str) -> Iterator[np.ndarray]:
    """Yield ``rows`` in batches of at most ``batch_size``, with a progress bar."""
    with tqdm(desc=title, total=len(rows), unit="image", delay=1, mininterval=1) as bar:
        for batch_rows in np.array_split(rows, math.ceil(len(rows) / batch_size)):
            yield batch_rows
            bar.update(len(batch_rows))


def _pad_and_stack(parts: Sequence[Tensor], length: int) -> np.ndarray:
    """Zero-pad each matrix to ``length`` rows, and stack them."""
    padded = [nn.functional.pad(part, [0, 0, 0, length - len(part)]) for part in parts]
    return torch.stack(padded).cpu().numpy()
