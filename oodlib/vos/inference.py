"""Detector inference: detections, their OOD scores and their backbone features."""

from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchvision import ops

from oodlib import detectors
from oodlib.data import Annotated, Images
from oodlib.features.backbone import load_backbone
from oodlib.features.container import Features
from oodlib.features.extraction import extract
from oodlib.vos.box_head import Regions
from oodlib.vos.detection import build_ground_truth, load_training_regions
from oodlib.vos.detector import Detector
from oodlib.vos.frozen import CachedMaps, CachedRegions, iter_batches
from oodlib.vos.variants import Branch

CORNERS = ["left", "top", "right", "bottom"]
_REGIONS_PER_BATCH, _MAX_FIT_BOXES = 8192, 20_000


def _iter_regions(net: Detector, images: Images, cached: bool) -> Iterator[tuple[Regions, Tensor]]:
    """Return an iterator over each image's regions and original (width, height)."""
    if cached:
        cache = CachedRegions(net, maps := CachedMaps(net, images))
        return ((cache[row], torch.tensor(maps.original_sizes[row])) for row in range(len(images)))
    stream = _iter_maps(net, images)
    return ((net.regions(levels, size)[0], original[0]) for levels, size, original in stream)


def _iter_maps(model: Detector, images: Images) -> Iterator[tuple[list[Tensor], Tensor, Tensor]]:
    """Yield each image's backbone feature maps, resized size and original size."""
    # The batch size is 1, because padding to another image's size would change the features.
    for (row,) in iter_batches(np.arange(len(images)), 1, "detecting"):
        pixels, size = model.prepare([image := images[row][0]])
        maps = model.maps(pixels.to(next(model.parameters()).device))
        yield maps, size, torch.tensor([image.size])


@torch.no_grad()
def _pool_true_boxes(
    model: Detector, train: Annotated, rows: np.ndarray, cached: bool
) -> Iterator[Tensor]:
    """Yield the pooled features of each image's first ``layout.given`` ground-truth boxes."""
    if cached:
        regions, _ = load_training_regions(model, train)
        for row in rows:
            count = min(len(train.objects[row].names), model.layout.given)
            yield regions.get_pooled(np.full(count, row), np.arange(count))
        return
    stream = _iter_maps(model, train.images.take(rows))
    for row, (maps, size, original) in zip(rows, stream, strict=True):
        boxes = build_ground_truth(train, [row], size / original).boxes[0, : model.layout.given]
        yield model.pooled(model.levels_of(maps), [boxes.to(maps[0].device)]).cpu()


class Baselines:
    """Post-hoc OOD detectors on a box head, whose inputs are pooled region features.

    The constructor fits them on up to 20,000 ground-truth boxes of random training images.

    Args:
        model: The trained object detector.
        methods: Unfitted OOD detectors by name, from :func:`choose_baselines`. Fitted in place.
        train: The training images and their boxes.
        cached: Read the pooled features from the region cache. Requires ``layout.aspect`` above 0.
    """

    def __init__(
        self, model: Detector, methods: Mapping[str, Any], train: Annotated, cached: bool = False
    ) -> None:
        self.methods = methods
        self._network = load_backbone(model.head.to_classifier(), next(model.parameters()).device)
        order = np.random.default_rng(0).permutation(len(train))
        cumulative_counts = np.cumsum([len(train.objects[row].names) for row in order.tolist()])
        rows = np.sort(order[cumulative_counts <= _MAX_FIT_BOXES])
        pooled = torch.cat(list(_pool_true_boxes(model, train, rows, cached))).float()
        labels = np.concatenate([train.labels(row)[: model.layout.given] for row in rows])
        features = self._extract_features(list(zip(pooled, labels, strict=True)))
        for method in methods.values():
            method.fit(features)

    def scores(self, pooled: Tensor) -> dict[str, np.ndarray]:
        """Score regions with every method. Higher means in-distribution.

        Args:
            pooled: (regions, pooled_dim) pooled features.

        Returns:
            (regions,) scores by method name.
        """
        if not len(pooled):
            return {name: np.zeros(0) for name in self.methods}
        features = self._extract_features(pooled.float().cpu())
        return {name: method.score(features) for name, method in self.methods.items()}

    def _extract_features(self, rows: Any) -> Features:
        """Return the box head's features, with its hidden layers if a method needs them."""
        layers = detectors.layers_for(self.methods.values(), ["0.1", "0.3"])
        return extract(self._network, rows, layers=layers, batch_size=512, cache=False)


def choose_baselines(wanted: str, seed: int = 0) -> dict[str, Any]:
    """Create post-hoc OOD detectors for :class:`Baselines`.

    Args:
        wanted: ``"none"``, or a comma list of names from :mod:`oodlib.detectors`.
        seed: For the randomised detectors.

    Returns:
        Unfitted detectors by name. ``energy`` is omitted, because the variant ``plain`` reports it.

    Raises:
        ValueError: A name is unknown, or is ``featurenorm`` (which needs feature maps) or ``oodd``
            (which needs a stream).
    """
    methods = {} if wanted == "none" else detectors.choose(wanted, seed=seed)
    if unsupported := sorted({"featurenorm", "oodd"} & set(methods)):
        raise ValueError(f"baselines must not need feature maps or a stream, got {unsupported}")
    return {name: method for name, method in methods.items() if name != "energy"}


@torch.no_grad()
def detect(
    branch: Branch, images: Images, cached: bool = False, baselines: Baselines | None = None
) -> pd.DataFrame:
    """Detect objects and compute their OOD scores.

    Args:
        branch: A trained detector variant.
        images: The images to detect objects in.
        cached: Cache the regions, for reuse by detectors that differ only in their box head.
            Requires ``layout.aspect`` above 0.
        baselines: Post-hoc detectors whose scores are added.

    Returns:
        A row for each box, with its image's ``id``, its corners in original pixels (``left``,
        ``top``, ``right``, ``bottom``), its class ``name``, that class's ``probability``, and the
        highest class probability as ``confidence``. The remaining columns are each method's score.
        An image without boxes has no row.

    Raises:
        ValueError: ``images`` is not a non-empty ``Images``.
    """
    if not isinstance(images, Images) or not len(images):
        raise ValueError(f"images must be non-empty Images (data.from_folder), got {images!r:.60}")
    head, tables = branch.net.eval().head, []
    stream = zip(images.ids, _iter_regions(branch.net, images, cached), strict=True)
    for batch in batched(stream, max(1, _REGIONS_PER_BATCH // branch.net.layout.proposals)):
        pooled = [regions.pooled for _, (regions, _) in batch]
        by_image = head(torch.cat(pooled)).split(list(map(len, pooled)))
        ids, columns = [], []
        for (image_id, (regions, original_size)), features in zip(batch, by_image, strict=True):
            rows, boxes, *fields = head.detect_objects(regions, features)
            boxes = boxes * (original_size.to(boxes) / regions.size.to(boxes)).repeat(2)
            ids += [image_id] * len(rows)
            columns.append((regions.pooled[rows], features[rows], boxes, *fields))
        inputs, features, *outputs = map(torch.cat, zip(*columns, strict=True))
        corners, labels, probability, confidence = (output.cpu().numpy() for output in outputs)
        table = {"id": ids, **dict(zip(CORNERS, corners.T, strict=True))}
        table |= {"name": np.take(head.classes, labels)}
        table |= {"probability": probability, "confidence": confidence}
        table |= {name: values.cpu().numpy() for name, values in branch.scores(features).items()}
        tables.append(pd.DataFrame(table | (baselines.scores(inputs) if baselines else {})))
    return pd.concat([frame for frame in tables if len(frame)] or tables[:1], ignore_index=True)


@torch.no_grad()
def describe(model: Detector, images: Images, boxes: pd.DataFrame) -> Features:
    """Average the backbone's last feature map over each box.

    The feature maps are cached if ``layout.aspect`` is above 0.

    Args:
        model: The detector whose backbone is used.
        images: The images that contain the boxes.
        boxes: A table with ``id``, ``name`` and the corners, as :func:`detect` returns.

    Returns:
        (boxes, channels) embeddings in the order of ``boxes``. Each row has its image's id and the
        class index of its ``name``, or -1 if that class is unknown.

    Raises:
        ValueError: ``boxes`` is empty.
    """
    if boxes.empty:
        raise ValueError(f"boxes must not be empty, got shape {boxes.shape}")
    box_rows = boxes.groupby("id").indices
    image_indices = {image_id: index for index, image_id in enumerate(images.ids)}
    images = images.take(image_indices[str(image_id)] for image_id in box_rows)
    stream = _iter_maps(model, images)
    if model.layout.aspect:
        maps, batches = CachedMaps(model, images), np.arange(len(images))[:, None]
        stream = ((*maps.read_batch(r), torch.tensor(maps.original_sizes[r])) for r in batches)
    corners, parts = torch.tensor(boxes[CORNERS].to_numpy(np.float32)), []
    for rows, ((*_, level), size, original) in zip(box_rows.values(), stream, strict=True):
        scale = (size / original).float().repeat(1, 2)
        rois = (corners[torch.tensor(rows)] * scale).to(level.device)
        parts.append(ops.roi_align(level.float(), [rois], 1, 1 / 32, aligned=True).flatten(1))
    return Features(
        torch.cat(parts)[np.argsort(np.concatenate(list(box_rows.values())))],
        labels=pd.Index(model.head.classes).get_indexer(pd.Index(boxes["name"])),
        ids=boxes.id.tolist(),
    )


def methods_of(boxes: pd.DataFrame) -> list[str]:
    """List the score columns of a table of detections.

    Args:
        boxes: The output of :func:`detect`.

    Returns:
        The method names, with the variant's main method first.
    """
    return list(boxes.columns[list(boxes.columns).index("confidence") + 1 :])
