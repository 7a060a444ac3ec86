"""Per-image summaries of an intermediate layer, small enough to cache for a whole training set.

Each function takes feature maps of shape (images, channels, ...positions).
"""

from collections.abc import Callable

import torch
from torch import Tensor

_GRAM_POWER_COUNT = 5


def compute_channel_means(maps: Tensor) -> Tensor:
    """Return each channel's mean over positions, (images, channels)."""
    return maps.flatten(2).mean(dim=2)


def compute_feature_norm(maps: Tensor) -> Tensor:
    """Return the mean L2 norm of the rectified channels, (images,)."""
    return maps.flatten(2).relu().square().sum(dim=2).sqrt().mean(dim=1)


def compute_negative_aware_norm(maps: Tensor) -> Tensor:
    """Return the map's L1 norm divided by its number of positive entries, (images,)."""
    return maps.flatten(1).abs().sum(dim=1) / (maps.flatten(1) > 0).sum(dim=1).clamp_min(1)


def compute_extremes(maps: Tensor) -> Tensor:
    """Return the map's minimum and maximum, (images, 2)."""
    return torch.stack(maps.flatten(1).aminmax(dim=1), dim=1)


def compute_gram_rows(maps: Tensor) -> Tensor:
    """Return signed r-th roots of the order-r Gram row sums, (images, powers, channels)."""
    maps = maps.flatten(2)
    # With a maximum of 256, tenth powers neither overflow nor underflow in float32.
    scale = (maps.abs().amax(dim=(1, 2), keepdim=True) / 256).clamp_min(1e-30)
    base = maps / scale
    power, rows = torch.ones_like(base), []
    for order in range(1, _GRAM_POWER_COUNT + 1):
        power *= base
        sums = (power.sum(dim=1, keepdim=True) @ power.mT).squeeze(1)
        rows.append(sums.sign() * sums.abs() ** (1 / order))
    return torch.stack(rows, dim=1) * scale**2


SUMMARIES: dict[str, Callable[[Tensor], Tensor]] = {
    "map": torch.clone,  # a later in-place activation would overwrite the original
    "mean": compute_channel_means,
    "norm": compute_feature_norm,
    "gram": compute_gram_rows,
    "nan": compute_negative_aware_norm,
    "extremes": compute_extremes,
}
