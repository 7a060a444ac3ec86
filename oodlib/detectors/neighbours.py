"""Scores from the nearest L2-normalised training embeddings."""

import math

import numpy as np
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
    compute_top_log_odds,
    map_batches,
)
from oodlib.detectors._classes import (
    count_smallest_class,
    is_imbalanced,
    resolve_logit_offset,
    sample_rows,
)
from oodlib.detectors._statistics import compute_mean
from oodlib.features.container import Features

_BANK_BLOCK_ROWS = 3584  # topk is fast for k up to 1/64 of this, which covers the default


class KNN(AnyLayer):
    """The negative distance to the k-th nearest training embedding :cite:p:`sun2022knn`.

    The version of :cite:t:`anthony2026gorilla` has ``average=True`` and ``unit=False``.

    Args:
        layer: An intermediate layer whose channel means replace the embedding.
        k: The number of neighbours. By default half the size of the smallest class, or a tenth if
            the classes are imbalanced, and at most 50.
        average: Use the mean distance to all k neighbours.
        unit: L2-normalise the embeddings.
    """

    name = "knn"
    fit_needs = ()
    _state_attributes = {"k_", "mean_", "bank_", "offsets_"}

    k: int | None = create_option(None, low=1)
    average: bool = False
    unit: bool = True

    def _fit(self, train: Features) -> None:
        self.k_ = _resolve_k(self.k, _get_default_k(train, slice(None), 50), len(train))
        # Centring keeps float32 distances accurate when all embeddings are nearly parallel.
        self.mean_ = compute_mean(train, self.unit)
        self.bank_ = map_batches(train, lambda batch: self._subtract_mean(batch).float())
        self.offsets_ = -0.5 * self.bank_.norm(dim=1).square()

    def _score(self, batch: Batch) -> Tensor:
        queries = self._subtract_mean(batch)
        nearest = find_top_products(queries, self.bank_, self.k_, self.offsets_)
        distances = (compute_norms(queries).square()[:, None] - 2 * nearest).clamp_min(0).sqrt()
        return -(distances.mean(dim=1) if self.average else distances.amax(dim=1))

    def _subtract_mean(self, batch: Batch) -> Tensor:
        return (batch.normalised if self.unit else batch.embeddings) - self.mean_


class NNGuide(Detector):
    """The energy times the mean of the top k energy-weighted cosines :cite:p:`park2023nnguide`.

    Args:
        k: The number of neighbours. By default one per 128 rows of the bank, at most 100 and, if
            the classes are imbalanced, at most a tenth of the smallest.
        bank_size: The number of training rows to sample. By default 1% of them, but at least
            12,800 (1% of ImageNet).
        logit_offset: Added to the logits that act as weights. By default 0, unless the mean maximum
            training logit is negative; then the lowest maximum is shifted to 1.
        seed: The random seed of the sample.
    """

    name = "nnguide"
    fit_needs = score_needs = ("logits",)
    _state_attributes = {"k_", "bank_size_", "logit_offset_", "bank_"}

    k: int | None = create_option(None, low=1)
    bank_size: int | None = create_option(None, low=1)
    logit_offset: float | None = create_option(None)
    seed: int = create_option(0)

    def _fit(self, train: Features) -> None:
        self.bank_size_ = min(len(train), self.bank_size or max(12_800, len(train) // 100))
        rows = sample_rows(train, self.bank_size_, self.seed)
        k = min(100, self.bank_size_ // 128)
        k = _get_default_k(train, rows, k) if is_imbalanced(train.labels) else k
        self.k_ = _resolve_k(self.k, k, self.bank_size_)
        self.logit_offset_ = resolve_logit_offset(self.logit_offset, train)
        self.bank_ = map_batches(train, self._scale_by_energy, rows)

    def _score(self, batch: Batch) -> Tensor:
        guidance = find_top_products(batch.normalised, self.bank_, self.k_).mean(dim=1)
        return self._compute_energy(batch) * guidance

    def _scale_by_energy(self, batch: Batch) -> Tensor:
        return (batch.normalised * self._compute_energy(batch)[:, None]).float()

    def _compute_energy(self, batch: Batch) -> Tensor:
        return compute_logsumexp(batch.raw_logits) + self.logit_offset_


class OODD(Detector):
    """The k-th cosine to the ID bank, minus that to a queue of outliers :cite:p:`yang2025oodd`.

    It adapts to the images that it scores. Each call of ``score`` is one stream that starts with an
    empty queue, so pass ID and OOD images together (:func:`~oodlib.concatenate`). The bank is the
    more confident half of each class, without the paper's five crops.

    Args:
        k: The rank of the neighbour in the bank. The default follows KNN's rule, up to 100.
        queue_k: The rank of the neighbour in the queue.
        queue_size: The capacity of the queue. By default the paper's proportion, 4% of the stream,
            and at most 2,048.
        batch_size: The number of images that are offered to the queue together, before scoring.
        shuffle: Shuffle the stream.
        seed: The random seed of the shuffle.
    """

    name = "oodd"
    fit_needs = ("labels", "logits")
    learns_from_test = True
    _state_attributes = {"k_", "bank_"}

    k: int | None = create_option(None, low=1)
    queue_k: int = create_option(5, low=1)
    queue_size: int | None = create_option(None, low=1)
    batch_size: int = create_option(512, low=1)
    shuffle: bool = True
    seed: int = create_option(0)

    def _fit(self, train: Features) -> None:
        assert train.labels is not None
        confidence = map_batches(train, lambda batch: compute_top_log_odds(batch.logits))
        order = np.lexsort((-confidence.numpy(force=True), train.labels))
        classes = np.split(order, np.flatnonzero(np.diff(train.labels[order])) + 1)
        rows = np.sort(np.concatenate([ranked[: (len(ranked) + 1) // 2] for ranked in classes]))
        self.k_ = _resolve_k(self.k, _get_default_k(train, rows, 100), len(rows))
        self.bank_ = map_batches(train, lambda batch: batch.normalised.float(), rows)

    def _score_all(self, test: Features) -> Tensor:
        order = np.arange(len(test))
        if self.shuffle:
            np.random.default_rng(self.seed).shuffle(order)
        capacity = self.queue_size or min(2048, max(self.queue_k, len(test) // 25))
        scores = torch.empty(len(test), dtype=torch.float64)
        queue, queue_scores = self.bank_[:0], scores[:0]
        for start in range(0, len(test), self.batch_size):
            rows = order[start : start + self.batch_size]
            queries = Batch(test, rows).normalised.float()
            id_score = find_top_products(queries, self.bank_, self.k_).amin(dim=1)
            candidates = torch.cat([queue_scores, id_score])
            queue_scores, kept = candidates.topk(min(capacity, len(candidates)), largest=False)
            queue = torch.cat([queue, queries])[kept]
            queue_similarity = find_top_products(queries, queue, self.queue_k).amin(dim=1)
            scores[rows.tolist()] = id_score - queue_similarity
        return scores


def find_top_products(
    queries: Tensor, bank: Tensor, k: int, offsets: Tensor | None = None
) -> Tensor:
    """Return each query's k largest inner products with the bank, unordered."""
    queries = queries.float()
    best = queries[:, :0]
    for start in range(0, len(bank), _BANK_BLOCK_ROWS):
        block = slice(start, start + _BANK_BLOCK_ROWS)
        products = apply_linear(queries, bank[block], None if offsets is None else offsets[block])
        best = _take_largest(torch.cat([best, _take_largest(products, k)], dim=1), k)
    return best.double()


def _take_largest(rows: Tensor, k: int) -> Tensor:
    return rows.topk(min(k, rows.shape[1]), dim=1, sorted=False).values


def _get_default_k(train: Features, bank_rows: slice | np.ndarray, max_k: int) -> int:
    """Return a k below the smallest class size, so that neighbours can be of the same class."""
    if train.labels is None:
        return min(max_k, len(train) // math.isqrt(len(train)) // 2)
    # A rare class is sparser than the others, and its disadvantage grows with k.
    divisor = 10 if is_imbalanced(train.labels) else 2
    return min(max_k, count_smallest_class(train.labels[bank_rows]) // divisor)


def _resolve_k(k: int | None, default: int, bank_size: int) -> int:
    """Return ``k``, checked against ``bank_size``, or else ``default``."""
    if k is not None:
        check_range(f"k (for a bank of {bank_size} rows)", k, 1, bank_size)
    return k or max(1, default)
