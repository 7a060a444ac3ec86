"""Scores from the position of the embedding h relative to the predicted class and the mean μ."""

import torch
from torch import Tensor

from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import Batch, compute_norms
from oodlib.detectors._classes import get_logit_columns, get_logits, select_correct_rows
from oodlib.detectors._statistics import compute_group_means, compute_mean
from oodlib.features.container import Features


class GradNorm(Detector):
    r""":math:`\|h\|_1 \|p - 1/C\|_1` :cite:p:`huang2021gradnorm`.

    This is the L1 norm of the gradient, with respect to the head's weights, of the cross-entropy
    against uniform targets. No backward pass is needed.

    Args:
        temperature: The divisor of the logits.
    """

    name = "gradnorm"
    score_needs = ("logits",)

    temperature: float = create_option(1.0, strict=True)

    def _score(self, batch: Batch) -> Tensor:
        p = (batch.logits / self.temperature).softmax(dim=1)
        return _compute_l1(batch.embeddings) * _compute_l1(p - 1 / p.shape[1]) / self.temperature


class SHE(Detector):
    """The inner product of h with the predicted class's template :cite:p:`zhang2023she`.

    The template is the mean of the class's correctly classified training embeddings.
    """

    name = "she"
    fit_needs = ("logits", "labels")
    score_needs = ("logits",)
    _state_attributes = {"templates_"}

    def _fit(self, train: Features) -> None:
        classes = get_logit_columns(train, self.name)
        rows = select_correct_rows(train, classes, self.name)
        self.templates_, _ = compute_group_means(
            train, lambda batch: batch.embeddings, classes, get_logits(train).shape[1], rows
        )

    def _score(self, batch: Batch) -> Tensor:
        return (batch.embeddings * self.templates_[batch.predicted]).sum(dim=1)


class FDBD(Detector):
    r"""The mean distance to the decision boundaries, divided by :math:`\|h - \mu\|`.

    From :cite:t:`liu2024fdbd`.
    """

    name = "fdbd"
    fit_needs = ("head", "logits")
    score_needs = ("logits",)
    _state_attributes = {"mean_", "inverse_gaps_"}

    def _fit(self, train: Features) -> None:
        self.mean_ = compute_mean(train)
        weight = self.weight_.double()
        gaps = torch.cdist(weight, weight)
        # No boundary separates a class from itself, or from one with the same weights.
        self.inverse_gaps_ = torch.where(gaps > 1e-6 * compute_norms(weight).max(), 1 / gaps, 0)

    def _score(self, batch: Batch) -> Tensor:
        top, predicted = batch.logits.max(dim=1)
        boundaries = (top[:, None] - batch.logits) * self.inverse_gaps_[predicted]
        distance = _compute_distance(self.mean_, batch.embeddings)
        return boundaries.sum(dim=1) / (len(self.inverse_gaps_) - 1) / distance


class NCI(Detector):
    r""":math:`w_{\hat y}^\top (h - \mu) / \|h - \mu\| + \alpha \|h\|_1` :cite:p:`liu2025nci`.

    Args:
        alpha: The weight of the L1 norm.
    """

    name = "nci"
    fit_needs = ("head", "logits")
    score_needs = ("logits",)
    _state_attributes = {"mean_"}

    alpha: float = create_option(1e-4)

    def _fit(self, train: Features) -> None:
        self.mean_ = compute_mean(train)

    def _score(self, batch: Batch) -> Tensor:
        h = batch.embeddings
        alignment = (self.weight_[batch.predicted] * (h - self.mean_)).sum(dim=1)
        return alignment / _compute_distance(self.mean_, h) + self.alpha * _compute_l1(h)


def _compute_l1(rows: Tensor) -> Tensor:
    """Return each row's L1 norm in float64."""
    return rows.abs().sum(dim=1, dtype=torch.float64)


def _compute_distance(mean: Tensor, h: Tensor) -> Tensor:
    """Return each row's L2 distance to ``mean``, clamped to be a safe divisor."""
    return compute_norms(h - mean).clamp_min(1e-150)
