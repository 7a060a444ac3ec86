"""Scores from the activation magnitudes of a layer or the embedding."""

__lazy_modules__ = ["scipy.stats", "sklearn.preprocessing"]

import numpy as np
import torch
from scipy.stats import yeojohnson
from sklearn.preprocessing import PowerTransformer
from torch import Tensor

from oodlib.detectors._any_layer import AnyLayer
from oodlib.detectors._base import create_option
from oodlib.detectors._batch import Batch, compute_norms, to_tensor
from oodlib.detectors._statistics import compute_mean
from oodlib.features.container import Features


class NAN(AnyLayer):
    """The L1 norm divided by the number of positive activations :cite:p:`park2023nan`.

    Args:
        layer: An intermediate layer whose feature map replaces the embedding.
    """

    name = "nan"
    summary = "nan"

    def _score(self, batch: Batch) -> Tensor:
        return batch.embeddings[:, 0]


class NMD(AnyLayer):
    """The sum of the channel means minus their training means :cite:p:`dong2022nmd`.

    This is the signed sum of :cite:t:`anthony2026gorilla`. The original trains a classifier on
    the differences, which requires outliers.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
    """

    name = "nmd"
    fit_needs = ()
    _state_attributes = {"mean_"}

    def _fit(self, train: Features) -> None:
        self.mean_ = compute_mean(train)

    def _score(self, batch: Batch) -> Tensor:
        return (batch.embeddings - self.mean_).sum(dim=1)


class XOODM(AnyLayer):
    """The negative Mahalanobis distance of the minimum and maximum activation.

    From :cite:t:`berglind2022xood`. Both are first Yeo-Johnson transformed and standardised.

    Args:
        layer: An intermediate layer whose feature map replaces the embedding.
        ridge: Added to the diagonal of the covariance, which is about 1.
    """

    name = "xood-m"
    summary = "extremes"
    fit_needs = ()
    _state_attributes = {"powers_", "mean_", "spread_", "whitener_"}

    ridge: float = create_option(1.0, strict=True)

    def _fit(self, train: Features) -> None:
        extremes = train.embeddings.astype(float)
        transformer = PowerTransformer(standardize=False).fit(extremes)
        self.powers_, transformed = transformer.lambdas_.tolist(), transformer.transform(extremes)
        # The minimum of a rectified layer is constant, so its standard deviation is 0.
        std = np.where(np.ptp(transformed, axis=0) > 0, transformed.std(axis=0), 1)
        self.mean_, self.spread_ = to_tensor(transformed.mean(axis=0)), to_tensor(std)
        covariance = to_tensor(np.cov((transformed / std).T)) + self.ridge * torch.eye(2)
        self.whitener_ = torch.linalg.cholesky(covariance.inverse())

    def _score(self, batch: Batch) -> Tensor:
        columns = zip(batch.embeddings.double().numpy(force=True).T, self.powers_, strict=True)
        transformed = to_tensor(np.column_stack([yeojohnson(*column) for column in columns]))
        # A steep transform can overflow on an outlier; clamping keeps its distance finite.
        standardised = ((transformed - self.mean_) / self.spread_).clamp(-1e100, 1e100)
        return -compute_norms(standardised @ self.whitener_)
