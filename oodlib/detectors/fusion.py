"""The sum of several detectors' normalised scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr
from torch import Tensor

from oodlib._core.validation import split_names
from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import to_tensor
from oodlib.detectors._composite import Composite
from oodlib.detectors._registry import create
from oodlib.features.container import Features
from oodlib.features.probe import fit_head

_Z_SCORES = np.arange(-2.0, 3.0)
_FOLD_COUNT, _REFERENCE_ROWS = 5, 2000
# From this many rows per dimension, in-sample scores have negligible optimistic bias.
_MIN_ROWS_PER_DIMENSION = 100


class Fusion(Composite):
    """The sum of several detectors' scores, each mapped to a standard normal on ID images.

    This is Stouffer's method of combining p-values :cite:p:`stouffer1949soldier`; see
    :cite:t:`magesh2023multiple` for OOD detection as multiple testing. The maps are fitted on
    out-of-fold scores from up to five folds, with rows of equal id in the same fold. The sum is
    normalised too, approximately, so it can be added to any result of :func:`normal_scores`.

    Features without a head get a linear probe, refitted in each fold. A head that was trained on
    the training images biases the maps: unseen images then score lower than standard normal, and
    only their ranking is reliable.

    Args:
        members: Comma-separated detector names.
        layers: Comma-separated layer names. Each adds a Mahalanobis++ on that layer, which detects
            artefacts, but also a change of camera or compression.
        seed: The random seed of the folds.
    """

    name = "fusion"
    fit_needs = ("labels",)
    _state_attributes = {"knots_", "sum_knots_"}

    members: str = "rmds++,energy,nnguide,fdbd"
    layers: str = ""
    seed: int = create_option(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (parts := self._create_parts()):
            raise ValueError(f"fusion needs members or layers, got members={self.members!r}")
        for part in parts:
            if part.learns_from_test or {"images", "layers"} & {*part.score_needs}:
                raise ValueError(
                    f"members must not read images, layers or a test stream, got {part.name!r}"
                )

    def reads(self, train: Features) -> dict[str, list[str]]:
        return {"mean": split_names(self.layers)} if split_names(self.layers) else {}

    def score_members(self, test: Features) -> np.ndarray:
        """Return the normalised scores that are summed.

        Args:
            test: The features to score.

        Returns:
            An array of shape (members + layers, images).
        """
        return self._normalise_scores(_score_parts(self.parts_, self._head, test))

    def _create_parts(self) -> list[Detector]:
        """Return an unfitted detector for each of ``members`` and ``layers``."""
        if self.name in split_names(self.members):
            raise ValueError(f"members must not include fusion, got {self.members!r}")
        layer_parts = [create("mahalanobis++", layer=layer) for layer in split_names(self.layers)]
        return [*map(create, split_names(self.members)), *layer_parts]

    def _fit(self, train: Features) -> None:
        self.parts_, probe = self._fit_parts(train)
        if probe:
            self.weight_, self.bias_ = map(to_tensor, probe)
        reference = np.hstack(list(self._iter_out_of_fold_scores(train)))
        self.knots_ = to_tensor(np.array([_compute_knots(row) for row in reference]))
        self.sum_knots_ = to_tensor(_compute_knots(self._normalise_scores(reference).sum(axis=0)))

    def _fit_parts(self, train: Features) -> tuple[list[Detector], tuple[np.ndarray, ...] | None]:
        """Return the fitted parts, and the linear probe if they need one."""
        parts, probe = self._create_parts(), None
        needs = {need for part in parts for need in (*(part.fit_needs or ()), *part.score_needs)}
        if train.head is None and needs & {"head", "logits"}:
            train = train.with_head(probe := fit_head(train))
        return [part._fit_state(train) for part in parts], probe

    def _iter_out_of_fold_scores(self, train: Features) -> Iterator[np.ndarray]:
        """Yield (parts, rows) arrays of training scores, out-of-fold unless ``train`` is large."""
        if len(train) >= _MIN_ROWS_PER_DIMENSION * train.embeddings.shape[1]:
            rows = np.random.default_rng(self.seed).permutation(len(train))[:_REFERENCE_ROWS]
            yield _score_parts(self.parts_, self._head, train.take(np.sort(rows)))
            return
        ids, id_indices = np.unique(train.ids, return_inverse=True)
        if len(ids) < _FOLD_COUNT:
            raise ValueError(f"fusion needs at least {_FOLD_COUNT} training images, got {len(ids)}")
        folds = np.random.default_rng(self.seed).permutation(len(ids))[id_indices] % _FOLD_COUNT
        for fold in range(_FOLD_COUNT):
            parts, probe = self._fit_parts(train.take(folds != fold))
            yield _score_parts(parts, probe, train.take(folds == fold))
            if (folds <= fold).sum() >= _REFERENCE_ROWS:
                return

    def _normalise_scores(self, scores: np.ndarray) -> np.ndarray:
        """Map each part's row of ``scores`` through its knots."""
        pairs = zip(scores, self.knots_.numpy(force=True), strict=True)
        return np.array([_interpolate_knots(row, knots) for row, knots in pairs])

    def _score_all(self, test: Features) -> Tensor:
        total = self.score_members(test).sum(axis=0)
        return to_tensor(_interpolate_knots(total, self.sum_knots_.numpy(force=True)))


def normal_scores(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Map scores to a scale on which the reference scores are approximately standard normal.

    The map is piecewise linear through five quantiles and is extrapolated, so it preserves order.

    Args:
        scores: The scores to map, of any shape.
        reference: Scores of held-out ID images, of shape (images,).

    Returns:
        An array with the shape of ``scores``.

    Raises:
        ValueError: ``reference`` is empty or not finite.
    """
    if not (np.size(reference) and np.isfinite(reference).all()):
        raise ValueError(f"reference must be non-empty and finite, got {np.asarray(reference)}")
    knots = _compute_knots(np.asarray(reference, float))
    return _interpolate_knots(np.asarray(scores, float), knots)


def _score_parts(parts: list[Detector], probe: Any, features: Features) -> np.ndarray:
    """Return scores of shape (parts, images), with ``probe`` as the head if it is set."""
    features = features.with_head(probe) if probe else features
    return np.array([part.score(features) for part in parts])


def _compute_knots(reference: np.ndarray) -> np.ndarray:
    """Return the strictly increasing quantiles of ``reference`` that map to ``_Z_SCORES``."""
    quantiles = np.quantile(reference, ndtr(_Z_SCORES))
    min_gap = 1e-2 * (np.ptp(quantiles) or np.abs(quantiles[0]) or 1)  # ties give infinite slope
    return np.asarray(np.cumsum([quantiles[0], *np.diff(quantiles).clip(min_gap)]))


def _interpolate_knots(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Map ``knots`` to ``_Z_SCORES``, interpolating and extrapolating linearly."""
    segment = np.searchsorted(knots[1:-1], scores)
    return np.asarray(_Z_SCORES[segment] + (scores - knots[segment]) / np.diff(knots)[segment])
