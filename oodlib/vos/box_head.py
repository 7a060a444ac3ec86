"""The detector's second stage: classification and box regression from pooled region features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder

from oodlib import parallel
from oodlib._core.devices import use_precision
from oodlib.vos.regularisers import BatchFeatures
from oodlib.vos.variants import Head

_BOX_CODER = BoxCoder(weights=(10.0, 10.0, 5.0, 5.0))
_MATCH_IOU, _NMS_IOU, _MIN_PROBABILITY, _MAX_DETECTIONS = 0.5, 0.5, 0.05, 100


class Regions(NamedTuple):
    """One image's region proposals.

    Attributes:
        boxes: (regions, 4) corners, in the pixels of the resized image.
        pooled: (regions, pooled_dim) RoIAlign features.
        size: The resized image's (width, height).
    """

    boxes: Tensor
    pooled: Tensor
    size: Tensor


class RegionTargets(NamedTuple):
    """Each region's label (-1 for background), regression target and highest IoU with an object."""

    labels: Tensor
    deltas: Tensor
    ious: Tensor


class Detections(NamedTuple):
    """One image's detections.

    Attributes:
        region_indices: (detections,) indices of the source regions.
        boxes: (detections, 4) corners.
        labels: (detections,) class indices.
        probabilities: (detections,) probabilities of those classes.
        confidences: (detections,) highest class probability of each source region. The paper's
            confidence threshold applies to this value.
    """

    region_indices: Tensor
    boxes: Tensor
    labels: Tensor
    probabilities: Tensor
    confidences: Tensor


def sample_regions(
    regions: Tensor, objects: Tensor, labels: Tensor, count: int
) -> tuple[Tensor, RegionTargets]:
    """Return the indices and targets of up to ``count`` regions, at most a quarter foreground."""
    if not len(objects):
        objects, labels = regions.new_tensor([[-2, -2, -1, -1]]), labels.new_zeros(1)
    ious, matches = ops.box_iou(regions, objects).max(dim=1)
    order = torch.randperm(len(regions)).to(regions.device)
    is_foreground = ious[order] >= _MATCH_IOU
    positives = order[is_foreground][: max(1, count // 4)]
    rows = torch.cat([positives, order[~is_foreground][: count - len(positives)]])
    ious, matches = ious[rows], matches[rows]
    deltas = _BOX_CODER.encode_single(objects[matches], regions[rows])
    return rows, RegionTargets(labels[matches].where(ious >= _MATCH_IOU, -1), deltas, ious)


class BoxHead(Head):
    """Two hidden layers, then class logits (background first) and per-class box regression."""

    def __init__(self, classes: Sequence[str], input_dim: int, dim: int, precision: str) -> None:
        first, second = nn.Linear(input_dim, dim), nn.Linear(dim, dim)
        classifier, regressor = nn.Linear(dim, 1 + len(classes)), nn.Linear(dim, 4 * len(classes))
        for layer in (first, second):
            nn.init.kaiming_uniform_(layer.weight, a=1)
        nn.init.normal_(classifier.weight, std=0.01)
        nn.init.normal_(regressor.weight, std=0.001)
        for layer in (first, second, classifier, regressor):
            nn.init.zeros_(layer.bias)
        super().__init__(classes, nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), classifier)
        self.boxes, self.precision = regressor, precision

    @property
    def head(self) -> "BoxHead":
        """This module, which is the entire network when training on cached regions."""
        return self

    def forward(self, pooled: Tensor) -> Tensor:
        """Return the (regions, dim) penultimate features, which VOS models."""
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        with use_precision(self.precision, pooled.device):
            features: Tensor = self.body(pooled.to(dtype))
        return features.float()

    def loss(
        self, pooled: Tensor, labels: Tensor, deltas: Tensor, ious: Tensor
    ) -> tuple[Tensor, BatchFeatures]:
        """Return the cross-entropy plus the foreground regions' L1 box loss, and the features."""
        features, mask = self(pooled), labels >= 0
        batch = BatchFeatures(features[mask], labels[mask], features[~mask], ious[~mask])
        box_error = (self._predict_deltas(batch.features, batch.labels) - deltas[mask]).abs().sum()
        loss = functional.cross_entropy(self.layer(features), labels + 1) + box_error / len(labels)
        return parallel.mean(loss, len(labels)), batch

    def detect_objects(self, regions: Regions, features: Tensor) -> Detections:
        """Return the top 100 boxes with a probability above 0.05, after per-class NMS."""
        probabilities = self.layer(features).softmax(dim=1)[:, 1:]
        rows, labels = torch.where(probabilities > _MIN_PROBABILITY)
        deltas = self._predict_deltas(features[rows], labels)
        boxes = _BOX_CODER.decode_single(deltas, regions.boxes[rows])
        boxes = boxes.clamp_min(0).minimum(regions.size.to(boxes).repeat(2))
        scores = probabilities[rows, labels]
        keep = ops.batched_nms(boxes, scores, labels, _NMS_IOU)[:_MAX_DETECTIONS]
        confidences = probabilities[rows[keep]].amax(dim=1)
        return Detections(rows[keep], boxes[keep], labels[keep], scores[keep], confidences)

    def to_classifier(self) -> nn.Module:
        """Return a network from pooled features to the class logits, without the background."""
        layer = nn.Linear(self.dim, len(self.classes), device=self.boxes.weight.device)
        layer.load_state_dict({name: rows[1:] for name, rows in self.layer.state_dict().items()})
        return nn.Sequential(self.body, layer).eval()

    def _predict_deltas(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return each row's box deltas for the class in ``labels``."""
        class_deltas: Tensor = self.boxes(features).unflatten(1, (-1, 4))
        return class_deltas[torch.arange(len(labels)), labels]
