"""A wrapper that projects given directions out of a detector's input features."""

__lazy_modules__ = ["oodlib.features.extraction"]

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from oodlib._core.validation import check_type
from oodlib.detectors._base import Detector
from oodlib.detectors._batch import iter_batches, map_batches, to_tensor
from oodlib.detectors._composite import Composite
from oodlib.features.container import Features, to_numpy
from oodlib.features.extraction import run_pass
from oodlib.features.summaries import SUMMARIES

EMBEDDINGS = "embeddings"
# One forward pass computes all of these, so that detectors share it through the cache.
_SHARED_SUMMARIES = ("norm", "nan", "extremes")


class Projected(Composite):
    """The result of :func:`project`. It is fitted, calibrated and saved like any detector."""

    name = "projected"
    fit_needs = ()
    _state_attributes = {"chosen_keys_", "chosen_ids_", "reads_"}
    _state_tensor_dicts = {"directions_"}
    # The images that the directions were chosen on: hashes or, from a format 1 file, ids.
    chosen_keys_ = torch.zeros(0, dtype=torch.int64)
    chosen_ids_ = ()

    def __post_init__(self) -> None:
        self.directions_: dict[str, Tensor] = {}

    @property
    def settings(self) -> dict[str, Any]:
        return {"detector": self.parts_[0].name} | self.parts_[0].settings

    def reads(self, train: Features) -> dict[str, list[str]]:
        return self.parts_[0].reads(train)

    def _clone_unfitted(self) -> Self:
        clone = type(self)()
        clone.parts_, clone.directions_ = [self.parts_[0]._clone_unfitted()], self.directions_
        for name in {"chosen_keys_", "chosen_ids_"} & vars(self).keys():
            setattr(clone, name, getattr(self, name))
        return clone

    def _fit(self, train: Features) -> None:
        self.reads_ = self.reads(train)
        if self.directions_.keys().isdisjoint(layers := list_input_layers(self, train)):
            raise ValueError(
                f"{self.parts_[0].name} reads {layers}, got directions for {list(self.directions_)}"
            )
        self.parts_[0]._fit_state(self._project_features(train))

    def _score_all(self, test: Features) -> Tensor:
        is_chosen = np.isin(_get_keys(test), self.chosen_keys_.numpy(force=True)).any(axis=1)
        if (is_chosen := is_chosen | np.isin(test.ids, self.chosen_ids_)).any():
            raise ValueError(
                f"the directions were chosen on {test.ids[is_chosen.argmax()]!r}, so its score "
                "would be biased"
            )
        return to_tensor(self.parts_[0].score(self._project_features(test)))

    def _project_features(self, features: Features) -> Features:
        """Return the inputs of the wrapped detector, with the directions removed."""
        if self.reads_:
            layers = {
                summary: {name: self._project_summary(features, summary, name) for name in names}
                for summary, names in self.reads_.items()
            }
            return Features(
                features.embeddings,
                features.logits,
                features.labels,
                layers=layers,
                device=features.device,
            )
        directions = self.directions_.get(EMBEDDINGS)
        embeddings = map_batches(
            features, lambda batch: remove_directions(batch.embeddings, directions)
        )
        # The logits are recomputed with the head, so that the projection applies to them too.
        return Features(embeddings, labels=features.labels, head=features.head)

    def _project_summary(self, features: Features, summary: str, layer: str) -> Any:
        """Return a summary of ``layer``, with its directions removed."""
        directions = self.directions_.get(layer)
        if directions is None or summary == "mean":  # the mean commutes with the projection
            stored = (batch.read_layer(summary, layer) for batch in iter_batches(features))
            return torch.cat([remove_directions(values, directions) for values in stored])
        if layer not in features.layers.get("map", {}) and features.source:
            return _extract_summary(features, summary, layer, directions)
        maps = (batch.read_layer("map", layer).float() for batch in iter_batches(features, size=64))
        projected = (remove_directions(values.flatten(2), directions) for values in maps)
        return torch.cat([SUMMARIES[summary](values) for values in projected])


def project(
    detector: Detector,
    directions: Any | Mapping[str, Any],
    chosen_on: Features | Iterable[Features] = (),
) -> Detector:
    r"""Wrap a detector so that it reads each feature :math:`f` as :math:`f - UU^\top f`.

    Args:
        detector: The detector to copy. It is not modified.
        directions: An array of shape (count, dimensions), whose rows span :math:`U`, for the
            embeddings; or a mapping from layer names to such arrays. A feature map is projected at
            every position.
        chosen_on: The features that the directions were chosen on. Scoring one of those images,
            under any id, or another of its group then raises ``ValueError``.

    Returns:
        An unfitted detector.

    Raises:
        ValueError: ``detector`` reads images or a test stream, ``chosen_on`` is not ``Features``,
            or the directions are not finite, linearly independent and fewer than the dimensions.
    """
    if detector.learns_from_test or "images" in detector.score_needs:
        raise ValueError(f"detector must not read a test stream or images, got {detector.name!r}")
    wrapper = Projected()
    wrapper.parts_ = [detector._clone_unfitted()]
    chosen_sets = [chosen_on] if isinstance(chosen_on, Features) else list(chosen_on)
    for item in chosen_sets:
        check_type("a chosen_on item", item, Features, "; chosen_on takes Features, not their ids")
    if chosen_sets:
        keys = np.concatenate([_get_keys(features).ravel() for features in chosen_sets])
        wrapper.chosen_keys_ = torch.tensor(np.unique(keys))
    by_layer = directions if isinstance(directions, Mapping) else {EMBEDDINGS: directions}
    for layer, array in by_layer.items():
        rows = to_numpy(array).astype(float)
        if not (rows.ndim == 2 and 0 < len(rows) < rows.shape[1] and np.isfinite(rows).all()):
            raise ValueError(
                f"directions must be finite, with fewer rows than columns, got shape {rows.shape}"
            )
        if (rank := np.linalg.matrix_rank(rows)) < len(rows):
            raise ValueError(f"the {len(rows)} directions must be independent, got rank {rank}")
        wrapper.directions_[layer] = to_tensor(np.linalg.qr(rows.T).Q.T)
    return wrapper


def _get_keys(features: Features) -> np.ndarray:
    """Return (images, keys): the hashes of each embedding and, if known, image and group."""
    image_keys = [] if features.image_keys is None else [features.image_keys]
    return np.column_stack([features.fingerprints, *image_keys])


def list_input_layers(detector: Detector, train: Features) -> list[str]:
    """Return the keys of ``directions`` that apply to a projection of ``detector``."""
    return [name for names in detector.reads(train).values() for name in names] or [EMBEDDINGS]


def remove_directions(values: Tensor, directions: Tensor | None) -> Tensor:
    """Project orthonormal ``directions`` out of axis 1 of (images, channels, ...positions)."""
    if directions is None:
        return values
    if values.shape[1] != directions.shape[1]:
        raise ValueError(
            f"directions must have {values.shape[1]} dimensions, got {directions.shape[1]}"
        )
    vectors, directions = values.movedim(1, -1), directions.to(values)
    return (vectors - vectors @ directions.T @ directions).movedim(-1, 1)


def _extract_summary(
    features: Features, summary: str, layer: str, directions: Tensor
) -> np.ndarray:
    """Return the summary of a projected map, by running the network again up to ``layer``."""
    assert features.source is not None
    backbone = features.source.backbone
    digest = hashlib.sha256(directions.numpy(force=True).tobytes()).hexdigest()[:16]
    columns = {name: f"{name}/{layer}/{digest}" for name in {summary, *_SHARED_SUMMARIES}}

    def summarise_batch(inputs: Tensor) -> dict[str, Tensor]:
        maps = remove_directions(backbone.compute_layer_output(layer, inputs), directions)
        return {column: SUMMARIES[name](maps) for name, column in columns.items()}

    outputs = run_pass(features.source, summarise_batch, list(columns.values()), "projection")
    return outputs[columns[summary]]
