"""Scores from intermediate layers. All were designed for convolutional networks."""

import reprlib

import numpy as np
import torch
from torch import Tensor

from oodlib._core.validation import split_names
from oodlib.detectors._any_layer import list_layers
from oodlib.detectors._base import Detector
from oodlib.detectors._batch import Batch, iter_batches, to_tensor
from oodlib.detectors._classes import get_logit_columns, get_logits
from oodlib.detectors._composite import Composite
from oodlib.detectors.gaussian import Mahalanobis
from oodlib.features.container import Features

_BATCH_SIZE = 256


class Gram(Detector):
    """The negative deviation of Gram statistics from the predicted class's training range.

    From :cite:t:`sastry2020gram`. It reads powers 1 to 5 of every layer extracted as ``"gram"`` or
    ``"map"``. A tenth of each class is held out of the ranges, to normalise the layers' deviations.
    """

    name = "gram"
    fit_needs = ("layers", "labels", "logits")
    score_needs = ("layers", "logits")
    _state_attributes = {"layers_", "widths_", "low_", "high_", "floors_", "usual_"}

    def reads(self, train: Features) -> dict[str, list[str]]:
        return {"gram": list_layers(train, "gram")}

    def _fit(self, train: Features) -> None:
        self.layers_ = self.reads(train)["gram"]
        classes, class_count = get_logit_columns(train, self.name), get_logits(train).shape[1]
        order = np.argsort(classes, kind="stable")
        groups = np.split(order, np.bincount(classes, minlength=class_count).cumsum()[:-1])
        held_out = np.sort(np.concatenate([rows[1::10] for rows in groups]))
        fit_groups = [np.delete(rows, np.s_[1::10]) for rows in groups]

        ranges = [_compute_ranges(train, name, fit_groups) for name in self.layers_]
        self.widths_ = [low.shape[1] for low, _ in ranges]
        self.low_, self.high_ = (torch.cat(bounds, dim=1) for bounds in zip(*ranges, strict=True))
        # Inactive channels have a bound of 0, so the divisor needs a floor.
        self.floors_ = [1e-6 * float(high.abs().mean()) or 1e-6 for _, high in ranges]

        totals = torch.zeros(len(self.layers_), dtype=torch.float64)
        for batch in iter_batches(train, held_out):
            totals += self._compute_deviations(batch).sum(dim=0)
        self.usual_ = torch.where(totals > 0, totals / max(1, len(held_out)), 1)

    def _score(self, batch: Batch) -> Tensor:
        return -(self._compute_deviations(batch) / self.usual_).sum(dim=1)

    def _compute_deviations(self, batch: Batch) -> Tensor:
        """Return the summed relative deviations, of shape (images, layers)."""
        predicted, by_layer = batch.predicted, []
        bounds = self.low_.split(self.widths_, dim=1), self.high_.split(self.widths_, dim=1)
        for name, floor, low, high in zip(self.layers_, self.floors_, *bounds, strict=True):
            values = batch.read_layer("gram", name).flatten(1)
            nearest = values.clamp(low[predicted], high[predicted])
            deviation = (values - nearest).abs_().div_(nearest.abs_().clamp_min_(floor))
            by_layer.append(deviation.sum(dim=1).double())
        return torch.stack(by_layer, dim=1)


class FeatureNorm(Detector):
    """The mean norm of one layer's rectified channels :cite:p:`yu2023featurenorm`.

    Args:
        layer: The layer to read; optional if only one was extracted. The paper selects the one
            with the highest :func:`~oodlib.detectors.jigsaw_ratios`.
    """

    name = "featurenorm"
    fit_needs = score_needs = ("layers",)
    _state_attributes = {"layer_"}

    layer: str | None = None

    def reads(self, train: Features) -> dict[str, list[str]]:
        names = list_layers(train, "norm")
        if self.layer not in names and (self.layer is not None or len(names) > 1):
            raise ValueError(
                f"featurenorm: layer must be one of {names}, got {self.layer!r}; "
                "the paper takes the one with the highest detectors.jigsaw_ratios"
            )
        return {"norm": [self.layer or names[0]]}

    def _fit(self, train: Features) -> None:
        [self.layer_] = self.reads(train)["norm"]

    def _score(self, batch: Batch) -> Tensor:
        return batch.read_layer("norm", self.layer_)


class MBM(Composite):
    """Multi-branch Mahalanobis, the sum of several layers' standardised scores.

    From :cite:t:`anthony2023mbm`, where a branch is the layers between two downsamplings; see
    :meth:`~oodlib.features.backbone.Backbone.branch`.

    Args:
        layers: Comma-separated layer names. By default every layer extracted as ``"mean"`` or
            ``"map"``.
        per_class: Use one covariance per class in each layer.
    """

    name = "mbm"
    fit_needs = ("layers", "labels")
    score_needs = ("layers",)
    _state_attributes = {"mean_", "spread_"}

    layers: str | None = None
    per_class: bool = False

    def reads(self, train: Features) -> dict[str, list[str]]:
        return {"mean": split_names(self.layers or "") or list_layers(train, "mean")}

    def _fit(self, train: Features) -> None:
        self.parts_ = [
            Mahalanobis(layer=name, per_class=self.per_class)._fit_state(train)
            for name in self.reads(train)["mean"]
        ]
        scores = self._score_layers(train)
        self.mean_, self.spread_ = scores.mean(dim=0), scores.std(dim=0, correction=0)
        # With one image per class, all training distances are 0.
        self.spread_[self.spread_ < 1e-9] = 1

    def _score_all(self, test: Features) -> Tensor:
        return ((self._score_layers(test) - self.mean_) / self.spread_).sum(dim=1)

    def _score_layers(self, features: Features) -> Tensor:
        """Return the Mahalanobis scores, of shape (images, layers)."""
        return to_tensor(np.column_stack([part.score(features) for part in self.parts_]))


def jigsaw_ratios(images: Features, jigsaws: Features) -> dict[str, float]:
    """Compute the criterion by which FeatureNorm selects its layer.

    Args:
        images: Features of ID images, with layers extracted as ``"norm"`` or ``"map"``.
        jigsaws: Features of the jigsaws of the same images, in the same order.

    Returns:
        For each layer, the mean ratio of an image's FeatureNorm to that of its jigsaw.

    Raises:
        ValueError: The ids of ``images`` and ``jigsaws`` differ, or a layer is missing.
    """
    if images.ids != jigsaws.ids:
        raise ValueError(
            f"jigsaws.ids must equal images.ids, got {reprlib.repr(jigsaws.ids)} "
            f"and {reprlib.repr(images.ids)}"
        )

    def compute_ratio(name: str) -> float:
        intact, shuffled = (
            FeatureNorm(layer=name).fit(part).score(part) for part in (images, jigsaws)
        )
        return float(np.mean(intact / np.maximum(shuffled, 1e-30)))

    return {name: compute_ratio(name) for name in list_layers(images, "norm")}


def _compute_ranges(train: Features, name: str, groups: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Return each group's minima and maxima. An empty group gets the global range."""
    width = Batch(train, slice(1)).read_layer("gram", name).numel()
    low, high = (torch.full((len(groups), width), bound) for bound in (torch.inf, -torch.inf))
    for index, rows in enumerate(groups):
        for batch in iter_batches(train, rows, size=_BATCH_SIZE):
            values = batch.read_layer("gram", name).flatten(1)
            low[index] = low[index].minimum(values.amin(dim=0))
            high[index] = high[index].maximum(values.amax(dim=0))
    return low.where(low.isfinite(), low.amin(dim=0)), high.where(high.isfinite(), high.amax(dim=0))
