"""Means and covariances of training features, cached across detectors."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib.detectors._batch import Batch, iter_batches, to_tensor
from oodlib.features.container import Features, hash_content

_PANEL_WIDTH = 512
_get_thread_pools = cache(ThreadpoolController)


class Moments:
    """First and second moments in float64 of the embeddings, optionally L2-normalised.

    Unlabelled features are treated as one class.
    """

    def __init__(self, train: Features, normalise: bool) -> None:
        self._train, self._normalise = proxy(train), normalise
        labels = np.zeros(len(train), int) if train.labels is None else train.labels
        names, self._classes = np.unique(labels, return_inverse=True)
        self.class_means, self.counts = compute_group_means(
            train, self._read_batch, self._classes, len(names)
        )
        self.mean = (self.counts / len(train)) @ self.class_means

    @cached_property
    def within(self) -> Tensor:
        """The covariance about the class means, pooled over classes."""
        classes = to_tensor(self._classes)
        centred = (
            self._read_batch(batch) - self.class_means[classes[batch.rows]]
            for batch in iter_batches(self._train)
        )
        # torch's idle OpenMP threads would busy-wait on the cores that NumPy's BLAS uses.
        with _get_thread_pools().limit(limits=1, user_api="openmp"):
            return compute_scatter(centred, len(self.mean)) / len(classes)

    @cached_property
    def between(self) -> Tensor:
        """The covariance of the class means."""
        priors = self.counts / self.counts.sum()
        weighted_means = (self.class_means - self.mean) * priors.sqrt()[:, None]
        return compute_scatter([weighted_means], len(self.mean))

    @property
    def total(self) -> Tensor:
        """The covariance about the global mean."""
        return self.within + self.between

    def get_nonzero_variances(self, covariance: Tensor) -> Tensor:
        """Return the diagonal of ``covariance``, with zero variances replaced by the mean."""
        variances = covariance.diagonal()
        tolerance = (1e-12 * self.mean) ** 2
        if not (variances > tolerance).any():
            raise ValueError(f"the {len(self._train)} rows of train are all the same")
        return torch.where(variances > tolerance, variances, variances.mean())

    def compute_axes_about(self, origin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the variances and principal axes of the second moment about ``origin``."""
        cached = getattr(self, "_axes", None)
        if cached is None or not torch.equal(cached[0], origin):
            offset = self.mean - origin
            cached = self._axes = origin, compute_principal_axes(self.total + offset.outer(offset))
        return cached[1]

    def _read_batch(self, batch: Batch) -> Tensor:
        return batch.normalised if self._normalise else batch.embeddings.double()


_CACHE: WeakKeyDictionary[Features, dict[bool, tuple[object, Moments]]] = WeakKeyDictionary()


def get_moments(train: Features, normalise: bool = False) -> Moments:
    """Return the moments of ``train``, cached until its content or device changes."""
    cache_key = hash_content(train.embeddings), hash_content(train.labels), train.device
    cached = _CACHE.setdefault(train, {})
    if normalise not in cached or cached[normalise][0] != cache_key:
        cached[normalise] = cache_key, Moments(train, normalise)
    return cached[normalise][1]


def compute_mean(train: Features, normalise: bool = False) -> Tensor:
    """Return the float64 mean. Computing it is faster than hashing ``train`` for the cache."""
    total = torch.zeros(train.embeddings.shape[1], dtype=torch.float64)
    for batch in iter_batches(train, size=_PANEL_WIDTH if train.device.type == "cpu" else 0):
        total += (batch.normalised if normalise else batch.embeddings.double()).sum(dim=0)
    return total / len(train)


def compute_group_means(
    train: Features,
    function: Callable[[Batch], Tensor],
    groups: np.ndarray,
    group_count: int,
    rows: np.ndarray | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each group's float64 mean and size. An empty group gets the global mean."""
    sums = None
    for batch in iter_batches(train, rows):
        values = function(batch).double()
        sums = values.new_zeros(group_count, values.shape[1]) if sums is None else sums
        sums.index_add_(0, to_tensor(groups[batch.rows]), values)
    assert sums is not None
    sizes = to_tensor(
        np.bincount(groups if rows is None else groups[rows], minlength=group_count)
    ).double()
    means = torch.where(sizes[:, None] > 0, sums / sizes[:, None], sums.sum(dim=0) / sizes.sum())
    return means, sizes


def compute_scatter(blocks: Iterable[Tensor], width: int) -> Tensor:
    """Return the float64 sum of ``block.T @ block``, computing only the upper triangle."""
    upper = torch.zeros(width, width, dtype=torch.float64)
    for block in blocks:
        if block.is_cpu and block.dtype == torch.float64:  # NumPy exploits the symmetry
            upper += torch.from_numpy(block.numpy().T @ block.numpy())
            continue
        columns = block.T.contiguous()
        for start in range(0, width, _PANEL_WIDTH):
            panel = slice(start, start + _PANEL_WIDTH)
            upper[panel, start:] += apply_linear(columns[panel], columns[start:])
    return upper.triu() + upper.triu(1).T


def compute_principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in descending order, and the eigenvectors as rows."""
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0).clamp_min(0), axes.T.flip(0)
