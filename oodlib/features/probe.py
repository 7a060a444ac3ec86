"""Linear probing: a new head for classes that the backbone was not trained on."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib.features.container import Features

_BLOCK_ROWS = 4096
_MAX_CACHED_VALUES = 2**28


def fit_head(train: Features) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear probe on labelled embeddings.

    This is scikit-learn's default logistic regression on centred and scaled embeddings, computed
    on the features' device in blocks of rows. Pass the result to :meth:`Features.with_head` for
    every set to be scored.

    Args:
        train: Features with labels.

    Returns:
        ``(weight, bias)`` of shapes (classes, dimensions) and (classes,), in sorted label order.

    Raises:
        ValueError: ``train`` has no labels, or fewer than two classes.
    """
    classes, indices = np.unique([] if train.labels is None else train.labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"train.labels must have at least two classes, got {len(classes)}")
    labels = torch.as_tensor(indices, device=train.device).split(_BLOCK_ROWS)
    blocks = np.split(train.embeddings, range(_BLOCK_ROWS, len(train), _BLOCK_ROWS))
    mean = sum(block.sum(axis=0, dtype=np.float64) for block in blocks) / len(train)
    # A single scale preserves the geometry, and makes the L2 penalty independent of the units.
    variance = sum(np.square(block - mean).sum() for block in blocks) / train.embeddings.size
    scale = np.sqrt(variance) or 1.0

    def iter_inputs() -> Iterator[Tensor]:
        offset = torch.as_tensor(mean, device=train.device)
        for block in blocks:
            yield (torch.tensor(block, device=train.device) - offset).div_(scale).float()

    cached_inputs = list(iter_inputs()) if train.embeddings.size <= _MAX_CACHED_VALUES else None
    penalty = 2 if len(classes) == 2 else 1  # scikit-learn's binary model has a single logit

    def compute_loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        params = torch.tensor(flat, device=train.device).view(len(classes), -1)
        weight, bias = params[:, :-1].float(), params[:, -1].float()
        loss, gradient = penalty / 2 * params[:, :-1].square().sum(), penalty * params
        gradient[:, -1] = 0
        for inputs, targets in zip(cached_inputs or iter_inputs(), labels, strict=True):
            log_p = apply_linear(inputs, weight, bias).log_softmax(dim=1)
            loss -= log_p.gather(1, targets[:, None]).sum(dtype=torch.float64)
            errors = log_p.clamp_min_(-60).exp_()  # subnormal floats would slow the product
            errors[torch.arange(len(targets)), targets] -= 1
            gradient[:, :-1] += errors.T @ inputs
            gradient[:, -1] += errors.sum(dim=0)
        return float(loss) / len(train), (gradient / len(train)).ravel().numpy(force=True)

    initial = np.zeros(len(classes) * (train.embeddings.shape[1] + 1))
    options = {"maxiter": 1000, "maxls": 50, "gtol": 1e-4, "ftol": 64 * np.finfo(float).eps}
    result = minimize(
        compute_loss_and_gradient, initial, method="L-BFGS-B", jac=True, options=options
    )
    params = result.x.reshape(len(classes), -1)
    weight = params[:, :-1] / scale
    bias = params[:, -1] - weight @ mean
    return weight.astype(train.embeddings.dtype), bias.astype(train.embeddings.dtype)
