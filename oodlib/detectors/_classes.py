"""The mapping of training labels to logit columns, and class-aware sampling."""

import warnings

import numpy as np

from oodlib.detectors._batch import map_batches
from oodlib.features.container import Features


def get_logits(train: Features) -> np.ndarray:
    """Return the logits of features that were checked to have them."""
    assert train.logits is not None
    return train.logits


def predict_classes(train: Features) -> np.ndarray:
    """Return the argmax of the logits, in batches: NumPy would copy a read-only memory map."""
    return map_batches(train, lambda batch: batch.predicted).numpy(force=True)


def get_logit_columns(train: Features, detector_name: str) -> np.ndarray:
    """Return each training image's logit column. Sorted labels correspond to the columns."""
    assert train.labels is not None
    logits = get_logits(train)
    names, columns = np.unique(train.labels, return_inverse=True)
    if len(names) == logits.shape[1]:
        return columns
    warnings.warn(
        f"{detector_name}: labels has {len(names)} classes and logits has {logits.shape[1]}, so "
        "each image is assigned to its predicted class; oodlib.fit_head fits a matching head",
        stacklevel=4,
    )
    return predict_classes(train)


def select_correct_rows(train: Features, classes: np.ndarray, detector_name: str) -> np.ndarray:
    """Return the correctly classified rows, and all rows of the classes that have none."""
    correct = predict_classes(train) == classes
    missed_classes = np.setdiff1d(classes, classes[correct])
    if len(missed_classes):
        warnings.warn(
            f"{detector_name}: {len(missed_classes)} classes have no correctly classified "
            "training image, so all their images are used",
            stacklevel=4,
        )
    return np.flatnonzero(correct | np.isin(classes, missed_classes))


def count_smallest_class(labels: np.ndarray) -> int:
    """Return the number of rows in the smallest class."""
    return int(np.unique(labels, return_counts=True)[1].min())


def is_imbalanced(labels: np.ndarray | None) -> bool:
    """Return whether the smallest class has under half the mean number of rows."""
    if labels is None:
        return False
    return 2 * count_smallest_class(labels) < len(labels) / len(np.unique(labels))


def sample_rows(train: Features, size: int, seed: int) -> np.ndarray:
    """Return sorted random row indices. Imbalanced classes are sampled round-robin."""
    rows = np.random.default_rng(seed).permutation(len(train))
    if train.labels is not None and is_imbalanced(train.labels):
        rows = rows[np.argsort(train.labels[rows], kind="stable")]
        ranks = np.arange(len(rows)) - np.searchsorted(train.labels[rows], train.labels[rows])
        rows = rows[np.argsort(ranks, kind="stable")]
    return np.sort(rows[:size])


def resolve_logit_offset(logit_offset: float | None, train: Features) -> float:
    """Return the offset to add to logits that a score uses as weights.

    A negative weight inverts such a score. The default is 0, as published, unless the mean maximum
    logit is negative; then it shifts the lowest maximum logit to 1.
    """
    if logit_offset is not None:
        return logit_offset
    top = get_logits(train).max(axis=1)
    return 0.0 if top.mean() > 0 else 1 - float(top.min())
