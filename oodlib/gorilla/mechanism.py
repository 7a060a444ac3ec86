"""The principal components of a layer that separate similar from dissimilar artefacts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from oodlib import detectors, evaluation, metrics
from oodlib._core.validation import check_choice, check_range
from oodlib.detectors import Detector
from oodlib.detectors.projection import EMBEDDINGS, list_input_layers
from oodlib.features.container import Features

CHOICES = ("projection", "random", "variance")


@dataclass(frozen=True, eq=False)
class Components:
    """The principal axes of one layer's channel means, and two groups' coordinates on them.

    Attributes:
        variances: (components,) variances of the training images, in descending order.
        axes: (components, channels) unit vectors.
        coordinates: (images, components), of the similar images and then the dissimilar.
        similar: (images,) boolean mask of the similar images.
        ids: The image ids.
    """

    variances: np.ndarray
    axes: np.ndarray
    coordinates: np.ndarray
    similar: np.ndarray
    ids: list[str]

    def importance(self, similar: np.ndarray | None = None) -> np.ndarray:
        """Compute I_k = max(A_k, 1 - A_k), where A_k is coordinate k's AUROC between the groups.

        Args:
            similar: (..., images) permutations of the group mask, to use instead of it.

        Returns:
            (..., components) values from 0.5 to 1.
        """
        similar = self.similar if similar is None else similar
        size = self.similar.sum()
        u_statistic = similar @ rankdata(self.coordinates, axis=0) - size * (size + 1) / 2
        return np.asarray(0.5 + abs(u_statistic / (size * (len(self.similar) - size)) - 0.5))

    def correlation(self, importance: np.ndarray) -> np.ndarray:
        """Compute Spearman's correlation between I_k and the variances.

        Args:
            importance: (..., components) values of I_k.

        Returns:
            The correlation of each row; 0 where I_k is constant.
        """
        importance_ranks, variance_ranks = (
            rankdata(values, axis=-1) - (len(self.axes) + 1) / 2
            for values in (importance.round(12), self.variances)
        )
        norms = np.linalg.norm(importance_ranks, axis=-1) * np.linalg.norm(variance_ranks)
        return np.asarray(importance_ranks @ variance_ranks / np.maximum(norms, 1e-12))

    def permuted(self, count: int) -> np.ndarray:
        """Sample the null distribution of I_k. Every model gets the same permutations.

        Args:
            count: The number of permutations of the group labels.

        Returns:
            (count, components) values of I_k.
        """
        groups = np.tile(self.similar, (count, 1))
        return self.importance(np.random.default_rng(0).permuted(groups, axis=1))

    def resampled(self, units: Sequence[str]) -> np.ndarray:
        """Bootstrap I_k.

        Args:
            units: The lesion or patient of each image. Images that share one are resampled
                together.

        Returns:
            (1 + replicates, components), starting with the estimate.
        """
        counts, group_masks = evaluation.draw_counts(units), (self.similar, ~self.similar)
        aurocs = []
        for column in self.coordinates.T:
            similar, dissimilar = ((column[mask], counts[mask]) for mask in group_masks)
            aurocs.append(metrics.weighted(similar, [dissimilar])[0])
        return np.asarray(0.5 + abs(np.transpose(aurocs) - 0.5))

    def report(self, units: Sequence[str]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """Summarise the components and their correlation for a run record.

        Args:
            units: As for :meth:`resampled`.

        Returns:
            A table of each component's ``variance``, ``importance`` and ``chance``, which is the
            95th percentile of I_k under permutation; and the correlation's bootstrap replicates
            and null distribution, under the keys ``resampled`` and ``permuted``.
        """
        samples = {"resampled": self.resampled(units), "permuted": self.permuted(1000)}
        columns = {"variance": self.variances, "importance": self.importance()}
        table = pd.DataFrame(columns).assign(chance=np.quantile(samples["permuted"], 0.95))
        correlations = {key: self.correlation(samples[key]).astype(np.float16) for key in samples}
        return table.astype(np.float32), correlations

    def directions(self, choice: str, count: int = 5, seed: int = 0) -> np.ndarray:
        """Select the axes to project out.

        Args:
            choice: ``projection`` for the highest I_k; or, as controls, ``random``, or
                ``variance`` for the highest variance.
            count: The number of axes.
            seed: For ``random``.

        Returns:
            (count, channels) unit vectors.

        Raises:
            ValueError: ``choice`` is unknown, or ``count`` would select no axis or every axis.
        """
        check_range("count", count, 0, len(self.axes), strict=True)
        check_choice("choice", choice, CHOICES)
        orders = {
            "projection": np.argsort(-self.importance(), kind="stable"),
            "random": np.random.default_rng(seed).permutation(len(self.axes)),
            "variance": np.arange(len(self.axes)),
        }
        return np.asarray(self.axes[orders[choice][:count]])


def compute_principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero principal variances in ascending order, and their axes as columns."""
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    is_nonzero = variances > 1e-10 * variances[-1]
    return variances[is_nonzero], axes[:, is_nonzero]


def components(
    layer: str, train: Features, similar: Sequence[Features], dissimilar: Sequence[Features]
) -> Components:
    """Fit PCA to one layer of the training features, and project two groups of artefacts onto it.

    Args:
        layer: A layer whose channel means were extracted, or ``embeddings``.
        train: The training features. Only these determine the axes.
        similar: Sets whose artefacts have a colour similar to the region of interest's.
        dissimilar: Sets whose artefacts have a dissimilar colour.

    Returns:
        The components, without those of zero variance.

    Raises:
        ValueError: ``similar`` or ``dissimilar`` is empty.
    """
    check_range("len(similar)", len(similar), 1)
    check_range("len(dissimilar)", len(dissimilar), 1)

    def get_vectors(features: Features) -> np.ndarray:
        vectors = features.embeddings if layer == EMBEDDINGS else features.layers["mean"][layer]
        return np.asarray(vectors, float)

    variances, axes = (array[..., ::-1] for array in compute_principal_axes(get_vectors(train)))
    ood_sets = [*similar, *dissimilar]
    coordinates = np.concatenate([get_vectors(features) for features in ood_sets]) @ axes
    is_similar = np.arange(len(coordinates)) < sum(map(len, similar))
    ids = [image_id for features in ood_sets for image_id in features.ids]
    return Components(variances, axes.T, coordinates, is_similar, ids)


def mitigated(
    detector: Detector,
    train: Features,
    similar: Sequence[Features],
    dissimilar: Sequence[Features],
    choice: str = "projection",
    count: int = 5,
    seed: int = 0,
) -> Detector:
    """Refit a detector with ``count`` directions projected out of each layer that it reads.

    Args:
        detector: A feature-based detector.
        train: The training features.
        similar: Sets with similar artefacts; see :func:`components`.
        dissimilar: Sets with dissimilar artefacts.
        choice: How to select the directions; see :meth:`Components.directions`.
        count: The number of directions in each layer.
        seed: For ``choice="random"``.

    Returns:
        The fitted detector. To prevent leakage, it raises ``ValueError`` on the images of
        ``similar`` and ``dissimilar``, and on their colour counterfactuals.

    Raises:
        ValueError: The detector cannot be projected, a group is empty, or ``choice`` or ``count``
            is invalid.
    """
    directions = {
        layer: components(layer, train, similar, dissimilar).directions(choice, count, seed)
        for layer in list_input_layers(detector, train)
    }
    return detectors.project(detector, directions, chosen_on=[*similar, *dissimilar]).fit(train)
