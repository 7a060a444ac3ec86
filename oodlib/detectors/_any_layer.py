"""Base classes of detectors that read either the embedding or an intermediate layer."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import Batch, map_batches
from oodlib.detectors._classes import sample_rows
from oodlib.features.container import Features
from oodlib.features.summaries import SUMMARIES


class AnyLayer(Detector):
    """A detector that reads a summary of ``layer``, if set, instead of the embedding."""

    summary: ClassVar[str] = "mean"

    layer: str | None = None

    def reads(self, train: Features) -> dict[str, list[str]]:
        return {} if self.layer is None else {self.summary: [self.layer]}

    def _select_inputs(self, features: Features) -> Features:
        if self.layer is None and self.summary == "mean":
            return features
        values = map_batches(features, self._summarise_batch)
        return Features(
            values.reshape(len(features), -1), labels=features.labels, device=features.device
        )

    def _summarise_batch(self, batch: Batch) -> Tensor:
        """Return the summary of ``layer``, or of the embedding."""
        if self.layer is None:
            return SUMMARIES[self.summary](batch.embeddings.double()[:, :, None])
        return batch.read_layer(self.summary, self.layer)


class Sampled(AnyLayer):
    """A detector fitted on at most ``bank_size`` random rows, centred and scaled to unit RMS."""

    fit_needs = ()
    _state_attributes = {"mean_", "scale_"}

    bank_size: int = create_option(12_800, low=2)
    seed: int = create_option(0)

    def _sample_bank(self, train: Features) -> tuple[np.ndarray, np.ndarray]:
        """Fit the scaling, and return the indices and scaled values of the sampled rows."""
        rows = sample_rows(train, self.bank_size, self.seed)
        sample = Batch(train, rows)
        self.mean_ = sample.embeddings.double().mean(dim=0)
        self.scale_ = float((sample.embeddings - self.mean_).square().mean().sqrt())
        if not self.scale_ > 1e-12 * self.mean_.abs().max():
            raise ValueError(f"the {len(rows)} rows sampled from train are all the same")
        return rows, self._scale_batch(sample)

    def _scale_batch(self, batch: Batch) -> np.ndarray:
        """Return the centred and scaled embeddings."""
        return ((batch.embeddings - self.mean_) / self.scale_).numpy(force=True)


def list_layers(features: Features, summary: str) -> list[str]:
    """Return the layers for which ``features`` has this summary or the full map."""
    names = list(features.layers.get(summary, {}) | features.layers.get("map", {}))
    if not names:
        raise ValueError(f"features lack {summary!r} layers; pass layers= to oodlib.extract")
    return names
