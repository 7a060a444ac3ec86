"""Scores from the density of the training set around an embedding."""

__lazy_modules__ = ["sklearn.mixture", "sklearn.neighbors"]

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from torch import Tensor

from oodlib._core.validation import check_range
from oodlib.detectors._any_layer import Sampled
from oodlib.detectors._base import create_option
from oodlib.detectors._batch import Batch, to_tensor
from oodlib.detectors._checks import check_inputs
from oodlib.detectors._classes import count_smallest_class, is_imbalanced
from oodlib.detectors.gaussian import compute_min_distance
from oodlib.features.container import Features


class KDE(Sampled):
    """The log of the mean Gaussian kernel over the training rows :cite:p:`erdil2021kde`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        bank_size: The maximum number of training rows to sample.
        seed: The random seed.
        bandwidth: The kernel's standard deviation. By default the median nearest-neighbour
            distance of the training rows.
    """

    name = "kde"
    _state_attributes = {"bank_", "bandwidth_"}

    bandwidth: float | None = create_option(None, strict=True)

    def _fit(self, train: Features) -> None:
        _, bank = self._sample_bank(train)
        self.bank_, self.bandwidth_ = to_tensor(bank), self.bandwidth or 0.0
        if not self.bandwidth_:
            distinct = np.unique(bank, axis=0)
            queries = distinct[:: math.ceil(len(distinct) / 1000)]
            distances, _ = NearestNeighbors(n_neighbors=2).fit(distinct).kneighbors(queries)
            self.bandwidth_ = float(np.median(distances[:, 1])) * self.scale_

    def _score(self, batch: Batch) -> Tensor:
        # scikit-learn's KernelDensity sums over a tree, and loses the far tail to rounding.
        distances = torch.cdist(to_tensor(self._scale_batch(batch)), self.bank_)
        kernels = -0.5 * (distances * (self.scale_ / self.bandwidth_)).square()
        return kernels.logsumexp(dim=1) - math.log(len(self.bank_))


class LOF(Sampled):
    """The negative local outlier factor :cite:p:`breunig2000lof`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        bank_size: The maximum number of training rows to sample.
        seed: The random seed.
        k: The number of neighbours. By default 20 or, if imbalanced classes are pooled, at most
            half the size of the smallest.
        per_class: Score against each class separately and take the minimum, as in
            :cite:t:`anthony2026gorilla`. Requires labels.
    """

    name = "lof"
    _state_attributes = {"k_", "bank_", "groups_"}

    k: int | None = create_option(None, low=1)
    per_class: bool = False

    def _fit(self, train: Features) -> None:
        check_inputs(self.name, train, ["labels"] * self.per_class, "fit")
        rows, bank = self._sample_bank(train)
        groups = train.labels[rows] if self.per_class and train.labels is not None else 0 * rows
        check_range("lof: the size of the smallest class in train", count_smallest_class(groups), 2)
        self.k_ = self.k or 20
        if not (self.k or self.per_class) and is_imbalanced(train.labels):
            smallest_count = count_smallest_class(np.asarray(train.labels)[rows])
            self.k_ = min(self.k_, max(1, smallest_count // 2))
        self.bank_, self.groups_ = to_tensor(bank), to_tensor(groups)

    @cached_property
    def _models(self) -> list[Any]:
        """One estimator per group, built lazily so that the saved state has only arrays."""
        banks = [
            self.bank_[self.groups_ == group].numpy(force=True) for group in self.groups_.unique()
        ]
        return [LocalOutlierFactor(min(self.k_, len(b) - 1), novelty=True).fit(b) for b in banks]

    def _score(self, batch: Batch) -> Tensor:
        rows = self._scale_batch(batch)
        return to_tensor(np.min([model.score_samples(rows) for model in self._models], axis=0))


class TAPUUD(Sampled):
    """The negative minimum squared distance under a Gaussian mixture :cite:p:`dua2023tapudd`.

    The mixture ignores labels. This is the single-mixture version of :cite:t:`anthony2026gorilla`,
    with their spelling.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        bank_size: The maximum number of training rows to sample.
        seed: The random seed.
        clusters: The number of mixture components.
        ridge: The fraction of the mean variance that is added to each variance.
    """

    name = "tapuud"
    _state_attributes = {"centres_", "whiteners_"}

    clusters: int = create_option(3, low=1)
    ridge: float = create_option(1e-3, strict=True)

    def _fit(self, train: Features) -> None:
        _, bank = self._sample_bank(train)
        check_range(f"tapuud: clusters (for {len(bank)} images)", self.clusters, 1, len(bank))
        mixture = GaussianMixture(self.clusters, reg_covar=self.ridge, random_state=self.seed)
        mixture.fit(bank)
        self.centres_ = to_tensor(mixture.means_)
        self.whiteners_ = to_tensor(mixture.precisions_cholesky_)

    def _score(self, batch: Batch) -> Tensor:
        rows = to_tensor(self._scale_batch(batch))
        return -compute_min_distance(rows, self.centres_, self.whiteners_)
