"""Detector training: end to end on images, or the heads alone on cached features."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from oodlib import parallel, training
from oodlib._core.devices import Device
from oodlib._core.validation import check_fields, check_range
from oodlib.data import Annotated
from oodlib.features.backbone import hash_weights
from oodlib.vos.box_head import sample_regions
from oodlib.vos.detector import Detector, GroundTruth, Layout
from oodlib.vos.frozen import CachedMaps, CachedRegions
from oodlib.vos.regularisers import Settings
from oodlib.vos.variants import Branch, choose_variants, resolve_float64_device, train_variants

_Indices = Sequence[int] | np.ndarray
_WARMUP_STEPS = 100
_PROPOSAL_BATCH_SIZE, _PROPOSAL_LEARNING_RATE = 8, 1e-3


@dataclass(frozen=True)
class Recipe:
    """The training hyperparameters of a detector. The defaults are the paper's for PASCAL VOC.

    Attributes:
        iterations: The number of training steps.
        start: The number of steps before the VOS loss starts, which all variants share.
        batch_size: The number of images in a step.
        rate: The peak learning rate.
        weight_decay: SGD's weight decay.
        freeze_backbone: Train only the box head, on cached regions. Call :func:`train_proposals`
            first, to train the feature pyramid and the region proposal network.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    iterations: int = 18_000
    start: int = 12_000
    batch_size: int = 16
    rate: float = 0.02
    weight_decay: float = 1e-4
    freeze_backbone: bool = False

    def __post_init__(self) -> None:
        check_fields(self, positive={"iterations", "batch_size"})
        check_range(f"start (iterations={self.iterations})", self.start, 0, self.iterations - 1)

    def schedule(self) -> list[float]:
        """Compute the learning rate schedule.

        After a linear warm-up, the rate is divided by 10 at 2/3 and at 8/9 of the iterations.

        Returns:
            The learning rate of each iteration.
        """
        steps = np.arange(self.iterations)
        warmup = 0.001 + 0.999 * np.minimum(1, steps / min(_WARMUP_STEPS, self.iterations / 10))
        drops = (3 * steps >= 2 * self.iterations).astype(int) + (9 * steps >= 8 * self.iterations)
        return list((self.rate * warmup / 10**drops).tolist())


def new_detector(
    backbone: str,
    classes: Sequence[str],
    layout: Layout = Layout(),
    seed: int = 0,
    device: Device = "auto",
) -> Detector:
    """Create a detector with an ImageNet-pretrained backbone and randomly initialised heads.

    Args:
        backbone: The name of a convolutional timm model.
        classes: The class names, without the background.
        layout: The architecture.
        seed: For the initial weights.
        device: The device of the result. It must support float64.

    Returns:
        The detector, in evaluation mode.

    Raises:
        ValueError: The backbone's strides are unsupported, or ``device`` is ``"mps"``.
    """
    with training.seeded(seed):
        return Detector(backbone, classes, layout).to(resolve_float64_device(device)).eval()


class _ProposalObjective(nn.Module):
    """The detector's loss as a function of cached backbone feature maps."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.parts = nn.ModuleList([model.pyramid, model.rpn, model.head])
        self._compute_loss = model.loss_from_maps

    def forward(self, sizes: Tensor, boxes: Tensor, labels: Tensor, *maps: Tensor) -> Tensor:
        return self._compute_loss(maps, sizes, GroundTruth(boxes, labels))[0]


def train_proposals(
    model: Detector, train: Annotated, epochs: int, seed: int = 0
) -> training.History:
    """Train all layers after the backbone in place, on cached backbone feature maps.

    The box head is trained too, so that the feature pyramid stays class-discriminative.

    Args:
        model: A detector whose ``layout.aspect`` is above 0.
        train: The training images and their boxes.
        epochs: The number of training epochs.
        seed: For the batch order and region sampling.

    Returns:
        The training history.

    Raises:
        ValueError: ``layout.aspect`` is 0, the classes of ``train`` differ from the model's, or a
            class has no box.
    """
    _check_classes(model, train)
    maps, objective = CachedMaps(model, train.images), _ProposalObjective(model)

    def load_batch(rows: np.ndarray, epoch: int) -> Sequence[Tensor]:
        levels, sizes = maps.read_batch(rows)
        scales = sizes / torch.tensor(maps.original_sizes[rows])
        return sizes, *build_ground_truth(train, rows, scales), *levels

    history = training.train(
        objective,
        torch.optim.AdamW(objective.parameters(), weight_decay=0.05, fused=True),
        load_batch,
        examples=len(train),
        batch_size=_PROPOSAL_BATCH_SIZE,
        rates=[_PROPOSAL_LEARNING_RATE] * epochs,
        shape=lambda progress: min((progress + 0.001) / 0.05, 1, (1 - progress) / 0.6),
        seed=seed,
        recipe=_build_checkpoint_key(model, train),
        clip=10.0,
        title="proposals",
    )
    model.proposals_trained = True
    return history


def train_detectors(
    model: Detector,
    train: Annotated,
    variants: str = "plain,vos",
    recipe: Recipe = Recipe(),
    settings: Settings = Settings(),
    seed: int = 0,
) -> Iterator[Branch]:
    """Train a copy of the detector with a new box head, once for each variant.

    The variants share the first ``recipe.start`` iterations. All training is checkpointed.

    Args:
        model: The initial detector, whose weights are not modified.
        train: The training images and their boxes.
        variants: ``"all"``, or a comma list of ``VARIANTS``.
        recipe: The training hyperparameters.
        settings: The outlier synthesis hyperparameters.
        seed: For the box head's weights, batch order, region sampling and outliers.

    Returns:
        A lazy iterator that trains and yields one :class:`Branch` for each variant.

    Raises:
        ValueError: A variant is unknown, the classes of ``train`` differ from the model's, a class
            has no box, ``recipe.freeze_backbone`` is set before :func:`train_proposals` has run,
            or (during iteration) a class never fills its queue.
    """
    names, device = choose_variants(variants), next(model.parameters()).device
    _check_classes(model, train)
    if recipe.freeze_backbone and not model.proposals_trained:
        raise ValueError("freeze_backbone=True requires trained proposals; call train_proposals")
    with training.seeded(seed, 1):
        head = model.new_head(train.classes).to(device)
    net = head if recipe.freeze_backbone else model.with_head(head)
    make_loader = _make_region_loader if recipe.freeze_backbone else _make_image_loader
    trainable = [weight for weight in net.parameters() if weight.requires_grad]
    branches = train_variants(
        net,
        torch.optim.SGD(trainable, momentum=0.9, weight_decay=recipe.weight_decay, fused=True),
        make_loader(model, train),
        names,
        settings,
        schedule=recipe.schedule(),
        start=recipe.start,
        seed=seed,
        recipe=_build_checkpoint_key(model, train),
        examples=len(train),
        batch_size=recipe.batch_size,
    )
    if not recipe.freeze_backbone:
        return branches
    return (replace(branch, net=model.with_head(branch.net)) for branch in branches)


def build_ground_truth(train: Annotated, rows: _Indices, scales: Tensor) -> GroundTruth:
    """Return the objects of the images at ``rows``, with boxes multiplied by (x, y) ``scales``."""
    boxes = [torch.tensor(train.objects[row].boxes) for row in rows]
    labels = [torch.tensor(train.labels(row)) for row in rows]
    scaled = pad_sequence(boxes, batch_first=True) * scales.repeat(1, 2)[:, None].float()
    return GroundTruth(scaled, pad_sequence(labels, batch_first=True, padding_value=-1))


def load_training_regions(model: Detector, train: Annotated) -> tuple[CachedRegions, GroundTruth]:
    """Return the cached regions, which start with the ground-truth boxes, and the ground truth."""
    maps = CachedMaps(model, train.images)
    scales = torch.tensor(maps.size / maps.original_sizes)
    truth = build_ground_truth(train, range(len(train)), scales)
    true_boxes = [boxes[: model.layout.given] for boxes, _ in truth.split_by_image()]
    return CachedRegions(model, maps, true_boxes), truth


def _make_region_loader(model: Detector, train: Annotated) -> training.Loader:
    """Return a loader of sampled cached regions and their targets."""
    regions, truth = load_training_regions(model, train)
    objects, count = truth.split_by_image(), model.layout.sampled

    def load_batch(rows: np.ndarray, epoch: int) -> Sequence[Tensor]:
        global_rows = parallel.joined(torch.from_numpy(rows)).numpy()
        samples = [sample_regions(regions.get_boxes(r), *objects[r], count) for r in global_rows]
        region_indices, targets = zip(*parallel.own(samples), strict=True)
        image_indices = np.repeat(rows, [len(indices) for indices in region_indices])
        pooled = regions.get_pooled(image_indices, torch.cat(region_indices).numpy())
        return pooled, *map(torch.cat, zip(*targets, strict=True))

    return load_batch


def _make_image_loader(model: Detector, train: Annotated) -> training.Loader:
    """Return a loader of randomly resized and flipped images and their ground truth."""
    side_choices = torch.linspace(0.6, 1, 11).mul(model.layout.side).round().long()

    def load_batch(rows: np.ndarray, epoch: int) -> Sequence[Tensor]:
        flips = torch.rand(parallel.total(len(rows))) < 0.5
        flips, sides = map(parallel.own, (flips, side_choices[torch.randint(11, flips.shape)]))
        images = train.images.take(rows).pictures()
        images = [ImageOps.mirror(im) if f else im for im, f in zip(images, flips, strict=True)]
        pixels, sizes = model.prepare(images, sides.tolist())
        scales = sizes / torch.tensor([image.size for image in images])
        boxes, labels = build_ground_truth(train, rows, scales)
        boxes[flips, :, ::2] = (sizes[:, :1, None] - boxes[:, :, [2, 0]])[flips]
        return pixels, sizes, boxes, labels

    return load_batch


def _build_checkpoint_key(model: Detector, train: Annotated) -> list[object]:
    """Return the model and data fingerprints that a checkpoint must match."""
    return [hash_weights(model), asdict(model.layout), train.checksum(), list(train.classes)]


def _check_classes(model: Detector, train: Annotated) -> None:
    """Raise ``ValueError`` unless ``train`` has the model's classes, with a box for each."""
    if (classes := list(train.classes)) != model.head.classes:
        raise ValueError(f"train.classes must be the model's {model.head.classes}, got {classes}")
    if missing := [name for name, count in train.counts().items() if not count]:
        raise ValueError(f"train has no box of class {missing[0]!r}; drop it with of_classes")
