"""Train a network up to the step where VOS starts, then fork it for each variant."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oodlib import parallel, training
from oodlib._core import devices
from oodlib._core.validation import check_choice, check_range, split_list
from oodlib.features.backbone import hash_weights
from oodlib.vos import regularisers
from oodlib.vos.outliers import Queues
from oodlib.vos.regularisers import OUTLIER_SOURCES, BatchFeatures, OutlierLoss, Settings

VARIANTS = ("plain", *OUTLIER_SOURCES, "gan", "godin")


class Head(nn.Module):
    """A feature extractor and a classification layer, common to detectors and classifiers.

    Attributes:
        classes: The ID class names. Their logits are the last outputs of ``layer``.
        dim: The feature dimension.
        body: The feature extractor.
        layer: The classification layer.
    """

    def __init__(self, classes: Sequence[str], body: nn.Module, layer: nn.Linear) -> None:
        super().__init__()
        self.classes, self.dim, self.body = list(classes), layer.in_features, body
        self.layer: nn.Linear | regularisers.GeneralizedOdinHead = layer

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the logits of the ID classes, without the background's."""
        logits: Tensor = self.layer(features)
        return logits[:, -len(self.classes) :]


class Objective(nn.Module):
    """A network's task loss plus, once the queues are full, the variant's auxiliary loss.

    ``net`` has a :class:`Head` as ``head``, and ``loss(*inputs)`` returns its loss and features.
    """

    step: Tensor
    started: Tensor

    def __init__(self, net: Any, settings: Settings) -> None:
        super().__init__()
        self.net, self.weight = net, settings.weight
        self.queues = Queues(len(net.head.classes), settings.queue, net.head.dim)
        self.regulariser: nn.Module | None = None
        self.register_buffer("step", torch.tensor(0))
        self.register_buffer("started", torch.tensor(-1))

    def forward(self, *inputs: Tensor) -> Tensor:
        loss: Tensor
        batch: BatchFeatures
        loss, batch = self.net.loss(*inputs)
        # Gather the global batch, so that all processes hold identical queues.
        fields = batch if self.regulariser is not None else batch[:2]
        batch = BatchFeatures(*(part if part is None else parallel.joined(part) for part in fields))  # type: ignore[arg-type]
        self.queues.push(batch.features, batch.labels)
        if self.regulariser is not None and self.queues.full and len(batch.labels):
            if self.started < 0:
                self.started.copy_(self.step)
            penalty = self.regulariser(batch, self.queues, self.net.head.compute_logits)
            loss = loss + self.weight * penalty
        self.step += 1
        return loss

    def describe_unfilled_queues(self) -> str:
        """Return a message that lists the classes whose queues are not full."""
        counts = zip(self.net.head.classes, self.queues.pushed.tolist(), strict=True)
        unfilled = [f"{name!r} has {count}" for name, count in counts if count < self.queues.length]
        return f"each class needs queue={self.queues.length} features, but {', '.join(unfilled)}"


@dataclass(frozen=True)
class Branch:
    """A trained variant.

    Attributes:
        variant: Its name, one of ``VARIANTS``.
        net: The trained :class:`Detector` or :class:`WideResNet`.
        regulariser: The module of its auxiliary loss, or None if it has none.
        started: The number of steps completed before that loss started, or None.
        history: The training history since the shared checkpoint.
    """

    variant: str
    net: Any
    regulariser: nn.Module | None
    started: int | None
    history: training.History

    @torch.no_grad()
    def scores(self, features: Tensor) -> dict[str, Tensor]:
        """Compute the variant's OOD scores. Higher means in-distribution.

        Args:
            features: (rows, dim) penultimate features of ``net``.

        Returns:
            (rows,) scores by method name, with the variant's main method first.
        """
        head: Head = self.net.head
        if isinstance(head.layer, regularisers.GeneralizedOdinHead):
            return {"godin": head.layer.dividend(features)[:, -len(head.classes) :].amax(dim=1)}
        logits = head.compute_logits(features)
        energy = logits.logsumexp(dim=1)
        if self.variant == "gan":
            return {"gan": logits.log_softmax(dim=1).amax(dim=1), "gan-energy": energy}
        if self.variant == "vos":
            assert isinstance(self.regulariser, OutlierLoss)
            return {"vos": energy, "vos-logistic": self.regulariser.uncertainty(logits)}
        return {"energy" if self.variant == "plain" else self.variant: energy}


def resolve_float64_device(device: devices.Device = "auto") -> torch.device:
    """Resolve a device that supports float64: ``"auto"`` falls back from MPS to the CPU."""
    resolved = devices.resolve_device(device)
    if resolved.type == "mps" and device != "auto":
        raise ValueError(f"device must support float64, got {device!r}; use 'cpu'")
    return torch.device("cpu") if resolved.type == "mps" else resolved


def choose_variants(wanted: str, among: Sequence[str] = VARIANTS) -> list[str]:
    """Parse a list of variant names.

    Args:
        wanted: ``"all"``, or a comma list of names.
        among: The allowed names.

    Returns:
        The names in the order given, without duplicates.

    Raises:
        ValueError: The list is empty, or a name is not in ``among``.
    """
    names = list(among) if wanted == "all" else split_list(wanted) or [wanted]
    for name in names:
        check_choice("variants (unless 'all')", name, among)
    return list(dict.fromkeys(names))


def train_variants(
    net: nn.Module,
    optimizer: torch.optim.Optimizer,
    load_batch: training.Loader,
    variants: Sequence[str],
    settings: Settings,
    *,
    schedule: Sequence[float],
    start: int,
    seed: int,
    recipe: Any,
    **options: Any,
) -> Iterator[Branch]:
    """Train ``net`` in place for ``start`` steps, then a copy of it for each variant in turn.

    The copies continue with the same momentum, queues and batches, so they differ only in their
    variant. All are checkpointed. ``options`` are passed to :func:`oodlib.training.take_steps`.
    """
    check_range("start", start, 0, len(schedule) - 1)
    device = next(net.parameters()).device
    trunk = Objective(net, settings).to(device)
    options |= {"seed": seed}
    recipe = [recipe, hash_weights(net), settings.queue, list(schedule[:start])]
    if start:
        shared = {"schedule": schedule[:start], "recipe": recipe, "title": "shared steps"}
        training.take_steps(trunk, optimizer, load_batch, **shared, **options)
    optimizer.zero_grad()

    for variant in variants:
        objective, branch_optimizer = copy.deepcopy((trunk, optimizer))
        with training.seeded(seed):
            _attach_regulariser(objective, branch_optimizer, variant, settings)
        adds_loss = objective.regulariser is not None
        if adds_loss and start and not objective.queues.full:
            reason = objective.describe_unfilled_queues()
            warnings.warn(f"the loss of {variant} is delayed: {reason}", stacklevel=2)
        history = training.take_steps(
            objective, branch_optimizer, load_batch, schedule=schedule[start:], first=start,
            recipe=[recipe, variant, asdict(settings) if adds_loss else None], title=variant,
            **options,
        )  # fmt: skip
        if adds_loss and objective.started < 0:
            raise ValueError(
                f"the loss of {variant} never started: {objective.describe_unfilled_queues()}. "
                "Reduce queue, train for longer, or drop the rare classes."
            )
        started = int(objective.started) if adds_loss else None
        yield Branch(variant, objective.net, objective.regulariser, started, history)


def _attach_regulariser(
    objective: Objective, optimizer: torch.optim.Optimizer, variant: str, settings: Settings
) -> None:
    """Add the variant's modules to ``objective``, and their parameters to ``optimizer``."""
    head, device = objective.net.head, next(objective.parameters()).device
    if variant == "gan":
        objective.regulariser = regularisers.GanLoss(head.dim).to(device)
    elif variant == "godin":
        head.layer = regularisers.GeneralizedOdinHead(head.layer).to(device)
        optimizer.add_param_group({"params": list(head.layer.divisor.parameters())})
    elif variant != "plain":
        objective.regulariser = OutlierLoss(variant, len(head.classes), settings).to(device)
        optimizer.add_param_group({"params": list(objective.regulariser.parameters())})
