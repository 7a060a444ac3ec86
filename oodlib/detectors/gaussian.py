"""Distances under Gaussians with one mean per class."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from oodlib.detectors._any_layer import AnyLayer
from oodlib.detectors._base import create_option
from oodlib.detectors._batch import Batch, iter_batches
from oodlib.detectors._statistics import Moments, compute_scatter, get_moments
from oodlib.features.container import Features

# The relative increase of each variance that makes a singular covariance invertible in float64.
_RIDGE = 1e-9
_MAX_COVARIANCE_ELEMENTS = 2**28


class Mahalanobis(AnyLayer):
    r""":math:`-\min_c (h - \mu_c)^\top \Sigma^{-1} (h - \mu_c)` :cite:p:`lee2018mahalanobis`.

    This is the last-layer version, without input perturbation.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        shrinkage: The weight, from 0 to 1, of a scaled identity in the covariance. By default 0,
            or the oracle-approximating estimate :cite:p:`chen2010shrinkage` if there are fewer
            than two degrees of freedom per dimension.
        per_class: Use one pseudo-inverted covariance per class, unshrunk by default, as in
            :cite:t:`anthony2026gorilla`. The covariances are limited to 2 GB in total.
    """

    name = "mahalanobis"
    fit_needs = ("labels",)
    on_unit_vectors: ClassVar[bool] = False
    _state_attributes = {"shrinkage_", "mean_", "factor_", "centres_", "whiteners_"}

    shrinkage: float | None = create_option(None, high=1)
    per_class: bool = False

    def _fit(self, train: Features) -> None:
        statistics = get_moments(train, self.on_unit_vectors)
        degrees_of_freedom = len(train) - len(statistics.counts)
        self.shrinkage_ = self.shrinkage
        if self.shrinkage_ is None:
            estimate = _estimate_shrinkage(statistics.within, degrees_of_freedom)
            self.shrinkage_ = 0.0 if self.per_class else estimate
        self._fit_gaussians(statistics, _estimate_covariance(statistics, self.shrinkage_))
        if self.per_class:
            self._fit_per_class(train, statistics.class_means - self.mean_, self.shrinkage_)

    def _fit_per_class(self, train: Features, centres: Tensor, shrinkage: float) -> None:
        """Fit one whitening matrix per class."""
        class_count, width = centres.shape
        if class_count * width**2 > _MAX_COVARIANCE_ELEMENTS:
            raise ValueError(f"per_class: {class_count} covariances of width {width} exceed 2 GB")
        assert train.labels is not None
        self.centres_, self.whiteners_ = centres, centres.new_empty(class_count, width, width)
        for index, label in enumerate(np.unique(train.labels)):
            rows = np.flatnonzero(train.labels == label)
            centred = (
                self._subtract_mean(batch) - centres[index] for batch in iter_batches(train, rows)
            )
            variances, axes = torch.linalg.eigh(compute_scatter(centred, width) / len(rows))
            if len(rows) < 2 or variances[-1] <= 0:
                raise ValueError(f"per_class needs two different images of class {label}")
            variances = variances.lerp(variances.mean(), shrinkage)
            self.whiteners_[index] = axes * variances.rsqrt().where(
                variances > 1e-10 * variances[-1], 0
            )

    def _fit_gaussians(self, statistics: Moments, covariance: Tensor) -> None:
        """Store the Cholesky factor of ``covariance`` and the whitened class means."""
        self.mean_, self.factor_ = statistics.mean, torch.linalg.cholesky(covariance)
        self.centres_ = _whiten_rows(statistics.class_means - self.mean_, self.factor_)

    def _score(self, batch: Batch) -> Tensor:
        if self.per_class:
            return -compute_min_distance(self._subtract_mean(batch), self.centres_, self.whiteners_)
        v = _whiten_rows(self._subtract_mean(batch), self.factor_)
        products = 2 * v @ self.centres_.T - self.centres_.square().sum(dim=1)
        return products.amax(dim=1) - v.square().sum(dim=1)

    def _subtract_mean(self, batch: Batch) -> Tensor:
        return (batch.normalised if self.on_unit_vectors else batch.embeddings) - self.mean_


class RMDS(Mahalanobis):
    """The Mahalanobis score plus the squared distance under one Gaussian for all classes.

    From :cite:t:`ren2021rmds`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        shrinkage: The shrinkage of the covariance, as in :class:`Mahalanobis`.
        per_class: Use one covariance per class, as in :class:`Mahalanobis`.
    """

    name = "rmds"
    _state_attributes = {"background_"}

    def _fit_gaussians(self, statistics: Moments, covariance: Tensor) -> None:
        if len(statistics.counts) < 2:  # the two Gaussians would be equal, and cancel
            raise ValueError(f"{self.name} needs labels of at least two classes, got 1")
        super()._fit_gaussians(statistics, covariance)
        # Built on the regularised covariance, so that unseen directions cancel between the terms.
        self.background_ = torch.linalg.cholesky(covariance + statistics.between)

    def _score(self, batch: Batch) -> Tensor:
        background = _whiten_rows(self._subtract_mean(batch), self.background_)
        return super()._score(batch) + background.square().sum(dim=1)


class MahalanobisPlusPlus(Mahalanobis):
    """Mahalanobis on L2-normalised embeddings :cite:p:`mueller2025mahalanobis`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        shrinkage: The shrinkage of the covariance, as in :class:`Mahalanobis`.
        per_class: Use one covariance per class, as in :class:`Mahalanobis`.
    """

    name = "mahalanobis++"
    on_unit_vectors = True


class RMDSPlusPlus(RMDS):
    """RMDS on L2-normalised embeddings :cite:p:`mueller2025mahalanobis`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        shrinkage: The shrinkage of the covariance, as in :class:`Mahalanobis`.
        per_class: Use one covariance per class, as in :class:`Mahalanobis`.
    """

    name = "rmds++"
    on_unit_vectors = True


def compute_min_distance(rows: Tensor, centres: Tensor, whiteners: Tensor) -> Tensor:
    """Return each row's minimum squared distance to a centre, with one whitener per centre."""
    pairs = zip(centres, whiteners, strict=True)
    return torch.stack([((rows - c) @ w).square().sum(dim=1) for c, w in pairs]).amin(dim=0)


def _whiten_rows(rows: Tensor, factor: Tensor) -> Tensor:
    """Return ``rows`` whitened by the Cholesky ``factor`` of a covariance."""
    return torch.linalg.solve_triangular(factor.T, rows, upper=True, left=False)


def _estimate_covariance(statistics: Moments, shrinkage: float) -> Tensor:
    """Return the within-class covariance, shrunk and made positive definite."""
    within, total = statistics.within, statistics.get_nonzero_variances(statistics.total)
    if within.trace() <= 1e-20 * total.sum():  # one image per class: use Euclidean distance
        return torch.eye(len(within), dtype=within.dtype) * total.mean()
    # The second term keeps the total covariance invertible however far apart the classes are.
    ridge = _RIDGE * statistics.get_nonzero_variances(within) + 1e-13 * total
    return (1 - shrinkage) * within + torch.diag(shrinkage * within.diagonal().mean() + ridge)


def _estimate_shrinkage(covariance: Tensor, degrees_of_freedom: int) -> float:
    """Return the oracle-approximating shrinkage, or 0 if there are enough degrees of freedom."""
    width = len(covariance)
    if degrees_of_freedom >= 2 * width:
        return 0.0
    if covariance.trace() == 0:
        return 1.0
    mean_square = float((covariance / covariance.trace() * width).square().mean())
    denominator = (degrees_of_freedom + 1) * (mean_square - 1 / width)
    return min(1.0, (mean_square + 1) / max(denominator, 1e-12))
