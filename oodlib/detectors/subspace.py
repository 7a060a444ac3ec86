"""Scores from the component of an embedding outside the principal subspace of the training set."""

import math
import warnings
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib._core.validation import check_range
from oodlib.detectors._any_layer import AnyLayer
from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import (
    Batch,
    compute_logsumexp,
    compute_norms,
    iter_batches,
    map_batches,
    to_tensor,
)
from oodlib.detectors._classes import get_logits, resolve_logit_offset
from oodlib.detectors._statistics import compute_principal_axes, compute_scatter, get_moments
from oodlib.features.container import Features


class Residual(Detector):
    """The negative norm of :math:`h + W^+ b` outside d principal axes :cite:p:`wang2022vim`.

    Args:
        d: The number of principal axes. By default 1,000 from 2,048 dimensions, 512 from 768, and
            otherwise half of them; at most three quarters of the rank of the training set.
    """

    name = "residual"
    fit_needs: ClassVar[tuple[str, ...]] = ("head",)
    _state_attributes = {"origin_", "d_", "minor_axes_"}

    d: int | None = create_option(None, low=1)

    def _fit(self, train: Features) -> None:
        # Singular values below float32 precision are treated as 0.
        weight, bias = self.weight_.double(), self.bias_.double()
        result = torch.linalg.lstsq(weight.cpu(), -bias.cpu(), rcond=1e-6, driver="gelsd")
        self.origin_ = result.solution.to(bias)
        variances, axes = get_moments(train).compute_axes_about(self.origin_)
        width = len(axes)
        default = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
        self.d_ = _resolve_d(self.d, default, variances)
        self.minor_axes_ = axes[self.d_ :].to(to_tensor(train.embeddings[:1]).dtype, copy=True)

    def _score(self, batch: Batch) -> Tensor:
        return -self._compute_residual(batch)

    def _compute_residual(self, batch: Batch) -> Tensor:
        axes = self.minor_axes_
        return compute_norms(apply_linear(batch.embeddings.to(axes) - self.origin_.to(axes), axes))


class ViM(Residual):
    """The energy minus the residual, scaled to the mean maximum logit :cite:p:`wang2022vim`.

    Args:
        d: The number of principal axes. By default 1,000 from 2,048 dimensions, 512 from 768, and
            otherwise half of them; at most three quarters of the rank of the training set.
        logit_offset: Added to the logits that act as weights. By default 0, unless the mean maximum
            training logit is negative; then the lowest maximum is shifted to 1.
    """

    name = "vim"
    fit_needs = ("head", "logits")
    score_needs = ("logits",)
    _state_attributes = {"logit_offset_", "alpha_"}

    logit_offset: float | None = create_option(None)

    def _fit(self, train: Features) -> None:
        super()._fit(train)
        residual = float(map_batches(train, self._compute_residual).mean())
        if residual == 0:
            raise ValueError(f"vim: train has zero residual with d={self.d_}")
        self.logit_offset_ = resolve_logit_offset(self.logit_offset, train)
        top_logit = float(get_logits(train).max(axis=1).mean(dtype=float))
        self.alpha_ = (top_logit + self.logit_offset_) / residual

    def _score(self, batch: Batch) -> Tensor:
        return compute_logsumexp(batch.raw_logits) - self.alpha_ * self._compute_residual(batch)


class NECO(Detector):
    """The relative norm of the standardised embedding in d principal axes, times the top logit.

    From :cite:t:`ammar2024neco`. Implementations differ; this one standardises and multiplies for
    every backbone.

    Args:
        d: The number of principal axes. By default 100, and at most half of the dimensions.
        logit_offset: Added to the logits that act as weights. By default 0, unless the mean maximum
            training logit is negative; then the lowest maximum is shifted to 1.
    """

    name = "neco"
    fit_needs = score_needs = ("logits",)
    _state_attributes = {"mean_", "spread_", "d_", "axes_", "logit_offset_"}

    d: int | None = create_option(None, low=1)
    logit_offset: float | None = create_option(None)

    def _fit(self, train: Features) -> None:
        statistics = get_moments(train)
        covariance = statistics.total
        self.mean_ = statistics.mean
        self.spread_ = statistics.get_nonzero_variances(covariance).sqrt()
        variances, axes = compute_principal_axes(covariance / self.spread_.outer(self.spread_))
        self.d_ = _resolve_d(self.d, min(100, len(axes) // 2), variances)
        self.axes_ = axes[: self.d_].clone()
        self.logit_offset_ = resolve_logit_offset(self.logit_offset, train)

    def _score(self, batch: Batch) -> Tensor:
        standardised = (batch.embeddings - self.mean_) / self.spread_
        norms = compute_norms(standardised).clamp_min(1e-300)
        fraction = compute_norms(standardised @ self.axes_.T) / norms
        return fraction * (batch.raw_logits.amax(dim=1).double() + self.logit_offset_)


class CoP(AnyLayer):
    """The negative PCA reconstruction error of the normalised embedding :cite:p:`fang2024kernel`.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        variance: The fraction of the variance that the retained axes must explain.
    """

    name = "cop"
    fit_needs = ()
    _state_attributes = {"mean_", "axes_"}

    variance: float = create_option(0.99, high=1, strict=True)

    def _fit(self, train: Features) -> None:
        statistics = get_moments(train, normalise=True)
        self._store_axes(statistics.mean, *compute_principal_axes(statistics.total))

    def _store_axes(self, mean: Tensor, variances: Tensor, axes: Tensor) -> None:
        """Store the mean and the fewest axes that explain the fraction ``variance``."""
        count = _count_axes(self.variance, variances)
        # With all axes retained, every reconstruction error would be 0.
        self.mean_, self.axes_ = mean, axes[: max(1, min(count, len(mean) - 1))].double().clone()

    def _score(self, batch: Batch) -> Tensor:
        centred = self._map_batch(batch) - self.mean_
        explained = compute_norms(centred @ self.axes_.T).square()
        return -(compute_norms(centred).square() - explained).clamp_min(0).sqrt()

    def _map_batch(self, batch: Batch) -> Tensor:
        """Return the vectors that PCA is applied to."""
        return batch.normalised


class CoRP(CoP):
    r"""CoP on random Fourier features of the kernel :math:`e^{-\gamma \|u - u'\|^2}`.

    From :cite:t:`fang2024kernel`, with their ImageNet settings as the defaults.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        variance: The fraction of the variance that the retained axes must explain.
        gamma: The kernel coefficient.
        fourier_features: The number of random Fourier features.
        seed: The random seed of the frequencies and phases.
    """

    name = "corp"
    _state_attributes = {"frequencies_", "phases_"}

    variance: float = create_option(0.5, high=1, strict=True)
    gamma: float = create_option(3.0, strict=True)
    fourier_features: int = create_option(4096, low=2)
    seed: int = create_option(0)

    def _fit(self, train: Features) -> None:
        count, generator = self.fourier_features, torch.Generator().manual_seed(self.seed)
        # Sampled on the CPU, so that the result is independent of the device.
        normal = torch.randn(count, train.embeddings.shape[1], generator=generator, device="cpu")
        uniform = torch.rand(count, generator=generator, device="cpu")
        self.frequencies_ = math.sqrt(2 * self.gamma) * normal.to(train.device)
        self.phases_ = 2 * math.pi * uniform.to(train.device)
        blocks = (self._map_batch(batch) for batch in iter_batches(train))
        if len(train) < count:  # the Gram matrix is smaller than the covariance
            mapped = torch.cat(list(blocks)).double()
            mean = mapped.mean(dim=0)
            centred = mapped - mean
            variances, coefficients = compute_principal_axes(centred @ centred.T)
            self._store_axes(mean, variances, torch.nn.functional.normalize(coefficients @ centred))
            return
        # Single pass: subtract an approximate mean, and append a column of ones for the sums.
        first = next(blocks)
        first_mean = first.mean(dim=0)
        padded = (
            torch.nn.functional.pad(b - first_mean, (0, 1), value=1) for b in chain([first], blocks)
        )
        second_moment = compute_scatter(padded, count + 1) / len(train)
        shift = second_moment[-1, :-1]
        covariance = (second_moment[:-1, :-1] - shift.outer(shift)).float()
        self._store_axes(first_mean + shift, *compute_principal_axes(covariance))

    def _map_batch(self, batch: Batch) -> Tensor:
        angles = apply_linear(batch.normalised.float(), self.frequencies_, self.phases_)
        return math.sqrt(2 / self.fourier_features) * angles.cos_()


class NuSA(Detector):
    r"""The fraction of :math:`\|h\|^2` that lies in the row space of the head.

    From :cite:t:`cook2020nusa`. If the head spans every dimension, all scores are 1.
    """

    name = "nusa"
    fit_needs = ("head",)
    _state_attributes = {"axes_"}

    def _fit(self, train: Features) -> None:
        _, singular_values, axes = torch.linalg.svd(self.weight_.double(), full_matrices=False)
        self.axes_ = axes[singular_values > 1e-6 * singular_values[0]]
        if len(self.axes_) == axes.shape[1]:
            warnings.warn("nusa: the head spans every dimension, so all scores are 1", stacklevel=3)

    def _score(self, batch: Batch) -> Tensor:
        fractions = compute_norms(batch.normalised @ self.axes_.T).square()
        return fractions.round() if len(self.axes_) == self.axes_.shape[1] else fractions


class GradOrth(Detector):
    r"""The norm of :math:`W^\top z` within the leading axes of the uncentred embeddings.

    That vector is the gradient of :math:`\|z\|^2 / 2` with respect to :math:`h`. This is how
    :cite:t:`anthony2026gorilla` adapt :cite:t:`behpour2023gradorth`.

    Args:
        variance: The fraction of the variance that the retained axes must explain.
    """

    name = "gradorth"
    fit_needs = ("head",)
    score_needs = ("logits",)
    _state_attributes = {"map_"}

    variance: float = create_option(0.9, high=1, strict=True)

    def _fit(self, train: Features) -> None:
        statistics = get_moments(train)
        variances, axes = statistics.compute_axes_about(torch.zeros_like(statistics.mean))
        self.map_ = self.weight_.double() @ axes[: _count_axes(self.variance, variances)].T

    def _score(self, batch: Batch) -> Tensor:
        return compute_norms(batch.logits @ self.map_)


def _count_axes(fraction: float, variances: Tensor) -> int:
    """Return the minimum number of leading axes that explain ``fraction`` of the variance."""
    return int((variances.cumsum(0) < fraction * variances.sum()).sum()) + 1


def _resolve_d(d: int | None, default: int, variances: Tensor) -> int:
    """Return ``d``, checked against the dimensions, or else ``default``, capped by the rank."""
    if d is not None:
        check_range(f"d (for {len(variances)} dimensions)", d, 1, len(variances) - 1)
    rank = int((variances > 1e-13 * variances[0]).sum())
    return d or max(1, min(default, 3 * rank // 4))
