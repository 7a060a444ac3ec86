"""Energy scores computed after modifying the embedding h or the weights W of the head.

ASH and SCALE assume non-negative activations, which transformers do not have.
"""

import math

import numpy as np
import torch
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib._core.validation import check_choice
from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import Batch, apply_head, compute_logsumexp
from oodlib.detectors._statistics import compute_mean
from oodlib.features.container import Features

_MAX_PERCENTILE_ELEMENTS = 2**26
_MAX_FLOAT32_GAIN = 1e6  # a larger gain could overflow float32


class ReAct(Detector):
    """The energy after clipping the activations from above :cite:p:`sun2021react`.

    Args:
        percentile: The clipping level, as a percentile of all training activations. Above 67
            million activations, it is estimated from evenly spaced rows.
    """

    name = "react"
    fit_needs = ("head",)
    _state_attributes = {"ceiling_"}

    percentile: float = create_option(90.0, low=1, high=100)

    def _fit(self, train: Features) -> None:
        stride = math.ceil(train.embeddings.size / _MAX_PERCENTILE_ELEMENTS)
        self.ceiling_ = _compute_percentile(train.embeddings[::stride], self.percentile)

    def _score(self, batch: Batch) -> Tensor:
        clipped = batch.embeddings.clamp_max(self.ceiling_)
        return _compute_energy(clipped, self.weight_, self.bias_)


class DICE(Detector):
    """The energy after pruning the weights with a low mean contribution :cite:p:`sun2022dice`.

    Args:
        percentile: Weights whose contribution is not above this percentile are set to 0.
    """

    name = "dice"
    fit_needs = ("head",)

    percentile: float = create_option(90.0, low=1, high=100)

    def _fit(self, train: Features) -> None:
        contributions = self.weight_ * compute_mean(train)
        threshold = _compute_percentile(contributions.numpy(force=True), self.percentile)
        self.weight_ = self.weight_ * (contributions > threshold)

    def _score(self, batch: Batch) -> Tensor:
        return _compute_energy(batch.embeddings, self.weight_, self.bias_)


class ASH(Detector):
    """The energy after pruning each image's lowest activations :cite:p:`djurisic2023ash`.

    Args:
        percentile: Activations below this percentile of the image's are set to 0.
        variant: The treatment of the k remaining activations. ``"b"`` sets them to s / k, where s
            is the sum of all activations; ``"p"`` keeps them; ``"s"`` scales them as SCALE does.
    """

    name = "ash"
    fit_needs = ("head",)

    percentile: float = create_option(90.0, low=1, high=100)
    variant: str = "b"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("ash: variant", self.variant, ("b", "p", "s"))

    def _score(self, batch: Batch) -> Tensor:
        h = batch.embeddings
        kept, columns = h.topk(_count_kept_activations(h, self.percentile), dim=1, sorted=False)
        values = None if self.variant == "b" else kept.to(self.weight_)
        logits = torch.nn.functional.embedding_bag(  # reads only the kept columns
            columns, self.weight_.T.contiguous(), mode="sum", per_sample_weights=values
        ).double()
        if self.variant == "b":
            logits *= h.sum(dim=1, keepdim=True, dtype=torch.float64) / kept.shape[1]
        elif self.variant == "s":
            logits *= _compute_gain(h, kept)
        return compute_logsumexp(logits.add_(self.bias_))


class SCALE(Detector):
    """The energy after scaling all activations by :math:`e^{s / s_k}` :cite:p:`xu2024scale`.

    s is the sum of an image's activations, and :math:`s_k` the sum of the largest.

    Args:
        percentile: Activations above this percentile of the image's count as the largest.
    """

    name = "scale"
    fit_needs = ("head",)

    percentile: float = create_option(85.0, low=1, high=100)

    def _score(self, batch: Batch) -> Tensor:
        h = batch.embeddings
        count = _count_kept_activations(h, self.percentile)
        if h.is_cpu:  # NumPy's partition is several times faster than topk
            kept = torch.from_numpy(np.partition(h.numpy(), -count, axis=1)[:, -count:])
        else:
            kept = h.topk(count, dim=1, sorted=False).values
        if (gain := _compute_gain(h, kept)).max() < _MAX_FLOAT32_GAIN:
            return _compute_energy(h * gain.to(h), self.weight_, self.bias_)
        return compute_logsumexp(apply_head(h, self.weight_).mul_(gain).add_(self.bias_))


def _compute_percentile(values: np.ndarray, percentile: float) -> float:
    """Return ``np.percentile``, using a single partition index, for which NumPy is vectorised."""
    index, fraction = divmod((values.size - 1) * (percentile / 100), 1)
    upper = np.partition(values, int(index), axis=None)[int(index) :]
    low = float(upper[0])
    return low + fraction * (float(upper[1:].min()) - low) if fraction else low


def _compute_energy(h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the log-sum-exp of the logits of ``h``."""
    return compute_logsumexp(apply_linear(h.to(weight), weight, bias.to(weight)))


def _count_kept_activations(h: Tensor, percentile: float) -> int:
    """Return the number of activations above ``percentile``, at least 1."""
    return max(1, h.shape[1] - round(h.shape[1] * percentile / 100))


def _compute_gain(h: Tensor, kept: Tensor) -> Tensor:
    """Return ``exp(sum(h) / sum(kept))`` for each row."""
    total, top = (part.sum(dim=1, keepdim=True, dtype=torch.float64) for part in (h, kept))
    return torch.where(top > 0, total / top, 0).exp()  # 1 if no activation is positive
