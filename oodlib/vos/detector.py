"""Faster R-CNN, built from torchvision's components on a timm backbone."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection import anchor_utils, image_list, rpn
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from oodlib._core.devices import check_precision, use_precision
from oodlib._core.validation import check_choice, check_fields, check_range
from oodlib.features.backbone import create_pretrained
from oodlib.vos.box_head import BoxHead, Regions, sample_regions
from oodlib.vos.regularisers import BatchFeatures

_STRIDES = (4, 8, 16, 32)
_PRE_NMS_TOP_N = {"training": 2000, "testing": 1000}
_MAX_SIDE_RATIO = 1333 / 800


@dataclass(frozen=True)
class Layout:
    """The architecture of a detector. The defaults are the paper's.

    Attributes:
        side: The short side of a resized image, in pixels. End-to-end training samples it from
            60% to 100% of this value.
        aspect: If not 0, every image is resized to this width-to-height ratio, at height ``side``.
        finest: The stride of the feature pyramid's finest level, one of 4, 8, 16 and 32.
        anchors: The anchor sizes of each level, in multiples of its stride.
        width: The number of channels in the feature pyramid.
        pool: The output size of RoIAlign, in cells along each side.
        hidden: The dimension of the box head's features, which VOS models.
        proposals: The number of region proposals for an image.
        sampled: The number of regions sampled from an image in a training step.
        precision: ``"float32"`` or ``"bfloat16"``.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    side: int = 800
    aspect: float = 0.0
    finest: int = 4
    anchors: tuple = (8.0,)  # type: ignore[type-arg]
    width: int = 256
    pool: int = 7
    hidden: int = 1024
    proposals: int = 1000
    sampled: int = 512
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_fields(self, positive={"width", "pool", "hidden", "proposals", "sampled"})
        check_precision(self.precision)
        check_choice("finest", self.finest, _STRIDES)
        check_range("side", self.side, 64)
        if self.aspect:
            check_range("side * aspect", self.side * self.aspect, 64)
        if not (self.anchors and all(isinstance(a, int | float) and a > 0 for a in self.anchors)):
            raise ValueError(f"anchors must be numbers above 0, got {self.anchors}")

    @property
    def given(self) -> int:
        """The maximum number of ground-truth boxes among an image's cached regions."""
        return math.ceil(self.proposals / 2)

    def size_for(self, size: tuple[int, int], side: int | None = None) -> tuple[int, int]:
        """Compute the size to which an image is resized.

        Args:
            size: The original (width, height).
            side: Overrides the layout's short side. Ignored if ``aspect`` is set.

        Returns:
            The (width, height) of the network's input, before padding.
        """
        if self.aspect:
            return round(self.side * self.aspect), self.side
        scale = min((side or self.side) / min(size), self.side * _MAX_SIDE_RATIO / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


class GroundTruth(NamedTuple):
    """A batch's (images, objects, 4) boxes and (images, objects) labels, padded with label -1."""

    boxes: Tensor
    labels: Tensor

    def split_by_image(self) -> list[tuple[Tensor, Tensor]]:
        """Return each image's boxes and labels, without padding."""
        return [
            (boxes[labels >= 0], labels[labels >= 0]) for boxes, labels in zip(*self, strict=True)
        ]


class _ProposalHead(rpn.RPNHead):  # type: ignore[misc]
    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # Decoding boxes in bfloat16 would cause errors of several pixels.
        logits, deltas = super().forward(maps)
        return [level.float() for level in logits], [level.float() for level in deltas]


class Detector(nn.Module):
    """Faster R-CNN with a feature pyramid network.

    The backbone has ImageNet weights only, because detection weights have been trained on the OOD
    classes. As in the paper, its stem, first stage and batch normalisation are frozen.

    Args:
        backbone: The name of a convolutional timm model.
        classes: The class names, without the background.
        layout: The architecture.

    Raises:
        ValueError: The backbone's last four stages do not have strides 4, 8, 16 and 32.
    """

    def __init__(self, backbone: str, classes: Sequence[str], layout: Layout = Layout()) -> None:
        super().__init__()
        self.layout, self.proposals_trained = layout, False
        self.backbone: Any = create_pretrained(backbone, features_only=True).eval()
        info = self.backbone.feature_info
        if (reductions := tuple(info.reduction()[-4:])) != _STRIDES:
            raise ValueError(f"backbone {backbone} must have strides {_STRIDES}, got {reductions}")
        self.level_count = len(_STRIDES) - _STRIDES.index(layout.finest)
        self._freeze_early_layers(info.module_name()[-4])

        names = [str(level) for level in range(self.level_count)]
        channels = info.channels()[-self.level_count :]
        self.pyramid = ops.FeaturePyramidNetwork(channels, layout.width, LastLevelMaxPool())
        strides = [*_STRIDES[-self.level_count :], 64]
        sizes = [tuple(size * stride for size in layout.anchors) for stride in strides]
        self.rpn = rpn.RegionProposalNetwork(
            anchor_utils.AnchorGenerator(sizes, [(0.5, 1.0, 2.0)] * len(sizes)),
            _ProposalHead(layout.width, 3 * len(layout.anchors)),
            fg_iou_thresh=0.7, bg_iou_thresh=0.3, batch_size_per_image=256, positive_fraction=0.5,
            # NMS takes quadratic time, so limit its input in proportion to its output.
            pre_nms_top_n={key: min(n, 4 * layout.proposals) for key, n in _PRE_NMS_TOP_N.items()},
            post_nms_top_n=dict.fromkeys(["training", "testing"], layout.proposals),
            nms_thresh=0.7,
        )  # fmt: skip
        self.pool = ops.MultiScaleRoIAlign(names, layout.pool, sampling_ratio=2)
        # torchvision infers the scales from the first batch, which fails for a narrow image.
        self.pool.scales = [1 / stride for stride in strides[:-1]]
        self.pool.map_levels = ops.poolers.initLevelMapper(round(math.log2(layout.finest)), 5)
        self.head = self.new_head(classes)

    def new_head(self, classes: Sequence[str]) -> BoxHead:
        """Create a randomly initialised box head for this layout.

        Args:
            classes: The class names, without the background.

        Returns:
            The box head, on the CPU.
        """
        layout = self.layout
        return BoxHead(classes, layout.width * layout.pool**2, layout.hidden, layout.precision)

    def with_head(self, head: BoxHead) -> "Detector":
        """Copy the detector, replacing its box head.

        Args:
            head: The new box head, which is not copied.

        Returns:
            A deep copy of all other modules, with ``head``.
        """
        return copy.deepcopy(self, {id(self.head): head})

    def train(self, mode: bool = True) -> "Detector":
        """Set the training mode, but keep the backbone in evaluation mode."""
        super().train(mode)
        self.backbone.eval()
        return self

    def prepare(
        self, pictures: Sequence[Image.Image], sides: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Resize, normalise and pad images into one batch.

        Args:
            pictures: RGB images.
            sides: The short side of each resized image. By default, ``layout.side``.

        Returns:
            (images, 3, height, width) pixels, padded to multiples of 32, and the (images, 2) width
            and height of each image before padding.
        """
        sizes = [
            self.layout.size_for(image.size, sides[index] if sides else None)
            for index, image in enumerate(pictures)
        ]
        width, height = (32 * math.ceil(max(extent) / 32) for extent in zip(*sizes, strict=True))
        batch = torch.zeros(len(pictures), height, width, 3)
        mean, std = (torch.tensor(self.backbone.pretrained_cfg[key]) for key in ("mean", "std"))
        for padded_image, image, size in zip(batch, pictures, sizes, strict=True):
            pixels = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR)))
            padded_image[: size[1], : size[0]] = (pixels / 255 - mean) / std
        return batch.permute(0, 3, 1, 2), torch.tensor(sizes)

    def maps(self, pixels: Tensor) -> list[Tensor]:
        """Run the backbone.

        Args:
            pixels: (images, 3, height, width), from :meth:`prepare`.

        Returns:
            The feature maps of the stages from stride ``layout.finest`` to stride 32.
        """
        with use_precision(self.layout.precision, pixels.device):
            return list(self.backbone(pixels)[-self.level_count :])

    def levels_of(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        """Run the feature pyramid network.

        Args:
            maps: The backbone's feature maps, from :meth:`maps`.

        Returns:
            A float32 (images, channels, height, width) feature map for each level, by name.
        """
        with use_precision(self.layout.precision, maps[0].device):
            pyramid = self.pyramid({str(index): level for index, level in enumerate(maps)})
        return {name: level.float() for name, level in pyramid.items()}

    def propose(
        self, maps: Sequence[Tensor], sizes: Tensor, truth: GroundTruth | None = None
    ) -> tuple[dict[str, Tensor], list[Tensor], dict[str, Tensor]]:
        """Run the feature pyramid and the region proposal network.

        Args:
            maps: The backbone's feature maps, from :meth:`maps`.
            sizes: (images, 2) width and height of each image before padding.
            truth: The ground truth, required in training mode.

        Returns:
            The feature pyramid, each image's (proposals, 4) boxes, and the region proposal
            network's losses by name (empty in evaluation mode).
        """
        shapes = [(height, width) for width, height in sizes.tolist()]
        padded = torch.empty(len(sizes), 0, *(32 * extent for extent in maps[-1].shape[2:]))
        targets = (
            None if truth is None else [{"boxes": boxes} for boxes, _ in truth.split_by_image()]
        )
        pyramid = self.levels_of(maps)
        with use_precision(self.layout.precision, maps[0].device):
            proposals, losses = self.rpn(image_list.ImageList(padded, shapes), pyramid, targets)
        return pyramid, proposals, losses

    def pooled(self, pyramid: dict[str, Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Pool the features of boxes with RoIAlign.

        Args:
            pyramid: The feature pyramid, from :meth:`levels_of`.
            boxes: Each image's (boxes, 4) corners.

        Returns:
            (total_boxes, pooled_dim) features, where ``pooled_dim`` is ``width * pool**2``.
        """
        features: Tensor = self.pool(pyramid, list(boxes), [])
        return features.flatten(1)

    def loss(self, pixels: Tensor, *rest: Tensor) -> tuple[Tensor, BatchFeatures]:
        """Compute the training loss from pixels.

        Args:
            pixels: (images, 3, height, width), from :meth:`prepare`.
            *rest: The (images, 2) sizes, then the ground truth's (images, objects, 4) boxes and
                (images, objects) labels, padded with label -1.

        Returns:
            The same as :meth:`loss_from_maps`.
        """
        return self.loss_from_maps(self.maps(pixels), rest[0], GroundTruth(*rest[1:]))

    def loss_from_maps(
        self, maps: Sequence[Tensor], sizes: Tensor, truth: GroundTruth
    ) -> tuple[Tensor, BatchFeatures]:
        """Compute the training loss from the backbone's feature maps.

        Args:
            maps: The backbone's feature maps, from :meth:`maps`.
            sizes: (images, 2) width and height of each image before padding.
            truth: The ground-truth boxes and labels.

        Returns:
            The sum of the classification and regression losses of the region proposal network and
            the box head, and the features of the sampled regions.
        """
        pyramid, proposals, losses = self.propose(maps, sizes, truth)
        boxes, targets = [], []
        for proposed, (objects, labels) in zip(proposals, truth.split_by_image(), strict=True):
            candidates = torch.cat([objects, proposed])
            rows, target = sample_regions(candidates, objects, labels, self.layout.sampled)
            boxes.append(candidates[rows])
            targets.append(target)
        batch_targets = map(torch.cat, zip(*targets, strict=True))
        loss, features = self.head.loss(self.pooled(pyramid, boxes), *batch_targets)
        return loss + sum(losses.values()), features

    @torch.no_grad()
    def regions(
        self, maps: Sequence[Tensor], sizes: Tensor, given: Sequence[Tensor] | None = None
    ) -> list[Regions]:
        """Propose regions and pool their features, without gradients.

        Args:
            maps: The backbone's feature maps, from :meth:`maps`.
            sizes: (images, 2) width and height of each image before padding.
            given: Each image's (boxes, 4) corners to prepend to its proposals.

        Returns:
            Each image's boxes (at most ``layout.proposals``), their pooled features and its size.
        """
        pyramid, boxes, _ = self.propose(maps, sizes)
        if given is not None:
            pairs = zip(given, boxes, strict=True)
            boxes = [torch.cat([a.to(b), b])[: self.layout.proposals] for a, b in pairs]
        features = self.pooled(pyramid, boxes).split(list(map(len, boxes)))
        return [Regions(*fields) for fields in zip(boxes, features, sizes, strict=True)]

    def _freeze_early_layers(self, last_stage: str) -> None:
        """Freeze the backbone up to and including ``last_stage``, and all batch normalisation."""
        for name, stage in self.backbone.named_children():
            stage.requires_grad_(False)
            if name == last_stage:
                break
        for module in self.backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
