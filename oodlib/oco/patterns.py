"""The co-occurrence table, and the three score formulas that it selects among."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oodlib._core.validation import check_choice
from oodlib.oco.votes import Votes

SCENARIOS = ("single", "typical", "atypical")


@dataclass(frozen=True)
class Table:
    """The co-occurrence table: the vote patterns of the training images.

    Create one with :func:`build_table`.

    Attributes:
        patterns: (patterns, slots). Each row is sorted, so it is a multiset of class indices.
        counted: If false, patterns are compared as sets, ignoring the vote counts.
    """

    patterns: np.ndarray
    counted: bool = True

    def __len__(self) -> int:
        return len(self.patterns)

    def holds(self, classes: np.ndarray) -> np.ndarray:
        """Return whether each image's vote pattern is in the table.

        Args:
            classes: (images, slots), the class that each slot votes for.

        Returns:
            (images,) booleans.

        Raises:
            ValueError: ``classes`` and the table differ in their number of slots.
        """
        check_choice("the slot count of classes", classes.shape[1], [self.patterns.shape[1]])
        queries, keys = (_encode_patterns(rows, self.counted) for rows in (classes, self.patterns))
        return np.isin(queries, keys)

    def controls(self, classes: int, seed: int = 0) -> dict[str, Self]:
        """Return ablated copies of the table.

        Args:
            classes: The number of classes.
            seed: For the permutation of the classes.

        Returns:
            ``empty``, with no patterns; ``permuted``, with the class indices permuted; and
            ``uncounted``, which ignores the vote counts.
        """
        permutation = np.random.default_rng(seed).permutation(classes)
        return {
            "empty": replace(self, patterns=self.patterns[:0]),
            "permuted": replace(self, patterns=np.sort(permutation[self.patterns], axis=1)),
            "uncounted": replace(self, counted=False),
        }


def build_table(classes: np.ndarray) -> Table:
    """Build the co-occurrence table from the votes on the training images.

    Args:
        classes: (images, slots), the class that each slot votes for.

    Returns:
        The distinct patterns that have at least two different classes.
    """
    patterns = np.unique(np.sort(classes, axis=1), axis=0)
    return Table(patterns[patterns[:, 0] != patterns[:, -1]])


def scenarios(votes: Votes, table: Table) -> np.ndarray:
    """Return each image's scenario.

    Args:
        votes: From :func:`vote`.
        table: From :func:`build_table`.

    Returns:
        (images,) indices into ``SCENARIOS``: 0 (single) if all slots agree, 1 (typical) if the
        pattern is in the table, and otherwise 2 (atypical).
    """
    unanimous = (votes.classes == votes.classes[:, :1]).all(axis=1)
    return np.select([unanimous, table.holds(votes.classes)], [0, 1], 2)


def formulas(votes: Votes) -> np.ndarray:
    """Evaluate the score formula of every scenario on every image.

    Args:
        votes: From :func:`vote`.

    Returns:
        (3, images): the single, typical and atypical scores.
    """
    order = np.lexsort((votes.confidences, votes.classes))
    classes = np.take_along_axis(votes.classes, order, axis=1)
    is_class_max = np.diff(classes, axis=1, append=-1) != 0  # each class's most confident slot
    evidence = is_class_max * np.take_along_axis(votes.confidences, order, axis=1)
    p = evidence.max(axis=1)
    mean_evidence = (evidence.sum(axis=1) - p) / np.maximum(is_class_max.sum(axis=1) - 1, 1)
    return np.stack([votes.overall * p, 1 - (1 - p) * (1 - mean_evidence), p])


def score(votes: Votes, table: Table) -> np.ndarray:
    """Return OCO's score of each image: the formula of its scenario.

    Args:
        votes: From :func:`vote`.
        table: From :func:`build_table`.

    Returns:
        (images,) scores from 0 to 1. Higher is more in-distribution.

    Example:
        >>> import numpy as np
        >>> from oodlib import oco
        >>> table = oco.build_table(np.array([[0, 1]]))
        >>> votes = oco.Votes(
        ...     classes=np.array([[0, 0], [1, 0], [0, 2]]),  # single, typical, atypical
        ...     confidences=np.array([[0.8, 0.5]] * 3),
        ...     predicted=np.array([0, 1, 0]),
        ...     overall=np.full(3, 0.5),
        ...     pooled=np.zeros((3, 4)),
        ... )
        >>> oco.score(votes, table).round(2).tolist()
        [0.4, 0.9, 0.8]
    """
    return np.choose(scenarios(votes, table), formulas(votes))


def _encode_patterns(classes: np.ndarray, counted: bool) -> np.ndarray:
    """Return one opaque key per row, equal for rows that have the same pattern."""
    rows = np.sort(classes, axis=1).astype(np.int64)
    if not counted:
        rows = np.sort(np.where(np.diff(rows, axis=1, prepend=-1) == 0, -1, rows), axis=1)
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()
