"""Scores that read only the logits z, with p = softmax(z)."""

import math

import numpy as np
import torch
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib.detectors._base import Detector, create_option
from oodlib.detectors._batch import (
    Batch,
    compute_logsumexp,
    compute_norms,
    compute_top_log_odds,
    compute_top_probability,
    map_batches,
    to_tensor,
)
from oodlib.detectors._classes import (
    get_logit_columns,
    get_logits,
    predict_classes,
    select_correct_rows,
)
from oodlib.detectors._statistics import compute_group_means
from oodlib.features.container import Features

_POOLED_TAIL_FRACTION, _MIN_POOLED_DISTANCES, _MAX_POOLED_TAIL = 0.02, 20, 200


class MSP(Detector):
    r"""Maximum softmax probability, :math:`\max_c p_c` :cite:p:`hendrycks2017baseline`.

    Args:
        temperature: The divisor of the logits.
        log_odds: Return the log-odds, which has the same order. The probability itself rounds
            to 1, and so ties, once the maximum logit exceeds the others by 37.
    """

    name = "msp"
    score_needs = ("logits",)

    temperature: float = create_option(1.0, strict=True)
    log_odds: bool = True

    def _score(self, batch: Batch) -> Tensor:
        logits = _apply_temperature(self.temperature, batch)
        return compute_top_log_odds(logits) if self.log_odds else compute_top_probability(logits)


class MaxLogit(Detector):
    r"""The largest logit, :math:`\max_c z_c` :cite:p:`hendrycks2022scaling`."""

    name = "maxlogit"
    score_needs = ("logits",)

    def _score(self, batch: Batch) -> Tensor:
        return batch.raw_logits.amax(dim=1)


class Energy(Detector):
    r"""Negative free energy, :math:`T \log \sum_c e^{z_c / T}` :cite:p:`liu2020energy`.

    Args:
        temperature: :math:`T`, the divisor of the logits.
    """

    name = "energy"
    score_needs = ("logits",)

    temperature: float = create_option(1.0, strict=True)

    def _score(self, batch: Batch) -> Tensor:
        return self.temperature * compute_logsumexp(_apply_temperature(self.temperature, batch))


class GEN(Detector):
    r"""Generalised entropy, :math:`-\sum (p_c (1 - p_c))^\gamma` :cite:p:`liu2023gen`.

    Args:
        gamma: The exponent.
        top: The maximum number of terms in the sum, which takes the largest probabilities.
    """

    name = "gen"
    score_needs = ("logits",)

    gamma: float = create_option(0.1, strict=True)
    top: int = create_option(100, low=1)

    def _score(self, batch: Batch) -> Tensor:
        log_p = batch.logits.log_softmax(dim=1)
        largest, columns = log_p.topk(min(self.top, log_p.shape[1]), dim=1)
        log_rest = (-largest.exp()).log1p()
        # 1 - p rounds to zero for a confident class; the sum of the other classes does not.
        log_rest[:, 0] = log_p.scatter_(1, columns[:, :1], -torch.inf).logsumexp(dim=1)
        return -(self.gamma * (largest + log_rest)).exp().sum(dim=1)


class KLMatching(Detector):
    r""":math:`-\min_c \mathrm{KL}(p \,\|\, t_c)` :cite:p:`hendrycks2022scaling`.

    The template :math:`t_c` is the mean p of the training images that are predicted as c. A class
    that is never predicted has no template.
    """

    name = "klmatching"
    fit_needs = score_needs = ("logits",)
    _state_attributes = {"log_templates_"}

    def _fit(self, train: Features) -> None:
        predicted, groups = np.unique(predict_classes(train), return_inverse=True)
        templates, _ = compute_group_means(
            train, lambda batch: batch.logits.softmax(dim=1), groups, len(predicted)
        )
        self.log_templates_ = templates.clamp_min(1e-300).log()

    def _score(self, batch: Batch) -> Tensor:
        p = batch.logits.softmax(dim=1)
        entropy = torch.special.entr(p).sum(dim=1)
        return entropy + apply_linear(p, self.log_templates_).amax(dim=1)


class OpenMax(Detector):
    """The negative log-odds of an added unknown class :cite:p:`bendale2016openmax`.

    Each class has a two-parameter Weibull distribution, fitted without a shift to the largest
    Euclidean distances from its mean logits. Its CDF sets the fraction of the class's logit that is
    transferred to the unknown class.

    In a class of fewer than ten times ``tail`` images, those distances are not extreme values, and
    typical images would be scored as outliers. Such classes share one distribution, fitted to the
    largest 2% of all leave-one-out distances.

    Args:
        tail: The number of largest distances that a class's distribution is fitted to.
        ranks: The number of top classes whose logits are revised.
        log_odds: If false, return the negative probability instead.
    """

    name = "openmax"
    fit_needs = ("logits", "labels")
    score_needs = ("logits",)
    _state_attributes = {"centres_", "shape_", "scale_"}

    tail: int = create_option(20, low=2)
    ranks: int = create_option(3, low=1)
    log_odds: bool = True

    def _fit(self, train: Features) -> None:
        classes, class_count = get_logit_columns(train, self.name), get_logits(train).shape[1]
        rows = select_correct_rows(train, classes, self.name)
        self.centres_, sizes = compute_group_means(
            train, lambda batch: batch.logits, classes, class_count, rows
        )
        distances = map_batches(
            train,
            lambda b: compute_norms(b.logits - self.centres_[to_tensor(classes[b.rows])]),
            rows[np.argsort(classes[rows], kind="stable")],
        )
        groups = distances.split(sizes.long().tolist())
        # An image's distance from the mean of the other n - 1 is n / (n - 1) times as large.
        leave_one_out = [
            group * (len(group) / (len(group) - 1)) for group in groups if len(group) > 1
        ]
        if (distance_count := sum(map(len, leave_one_out))) < _MIN_POOLED_DISTANCES:
            raise ValueError(
                f"openmax needs {_MIN_POOLED_DISTANCES} images in classes of two or more, got "
                f"{distance_count}; the smallest class has {int(sizes[sizes > 0].min())}"
            )
        pooled_count = max(3, round(_POOLED_TAIL_FRACTION * distance_count))
        pooled_tail = torch.cat(leave_one_out).topk(pooled_count).values
        pooled_tail = pooled_tail[:: math.ceil(pooled_count / _MAX_POOLED_TAIL)]
        tails = [
            group.topk(self.tail).values if len(group) >= 10 * self.tail else pooled_tail
            for group in groups
        ]
        self.shape_, self.scale_ = fit_weibull(torch.nn.utils.rnn.pad_sequence(tails, True))

    def _score(self, batch: Batch) -> Tensor:
        logits, ranks = batch.logits, min(self.ranks, len(self.centres_))
        top, classes = logits.topk(ranks, dim=1)
        distances = torch.stack([compute_norms(logits - self.centres_[c]) for c in classes.T], 1)
        cdf = -(-((distances / self.scale_[classes]) ** self.shape_[classes])).expm1()
        unknown_logits = top * cdf * torch.arange(ranks, 0, -1) / ranks
        known = logits.scatter(1, classes, top - unknown_logits).logsumexp(dim=1)
        log_odds = unknown_logits.sum(dim=1) - known
        return -(log_odds if self.log_odds else log_odds.sigmoid())


def _apply_temperature(temperature: float, batch: Batch) -> Tensor:
    """Return the logits divided by ``temperature``."""
    # A high temperature shrinks the differences, which float32 would round to ties.
    return batch.raw_logits if temperature == 1 else batch.logits / temperature


def fit_weibull(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum-likelihood Weibull shape and scale of each row. Zeros are padding."""
    peak = samples.amax(dim=1, keepdim=True).clamp_min(1e-300)
    ratios = samples / peak
    ratios[:, 0] += ratios.sum(dim=1) == 0  # a row of zeros becomes a step at zero
    sizes = (ratios > 0).sum(dim=1, keepdim=True)
    logs = torch.where(ratios > 0, ratios.log(), 0)
    low, high = torch.full_like(peak, 1e-2), torch.full_like(peak, 1e4)
    for _ in range(48):  # bisection: the likelihood equation is increasing in the shape
        shape = (low * high).sqrt()
        weights = ratios**shape
        total = weights.sum(dim=1, keepdim=True)
        too_large = ((weights / total - 1 / sizes) * logs).sum(dim=1, keepdim=True) > 1 / shape
        low, high = torch.where(too_large, low, shape), torch.where(too_large, shape, high)
    return shape.flatten(), (peak * (total / sizes) ** (1 / shape)).flatten()
