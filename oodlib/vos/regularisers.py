"""The auxiliary losses and layers of VOS, its ablations and the trained baselines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from oodlib._core.validation import check_fields, check_range
from oodlib.vos.outliers import Queues, Uncertainty, sample_outliers

# Maps features to the logits of the ID classes.
LogitFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Settings:
    """The hyperparameters of outlier synthesis. The defaults are the paper's for PASCAL VOC.

    Attributes:
        queue: The number of features stored for each class.
        weight: The weight of the uncertainty loss.
        candidates: The number of samples that the outliers are selected from.
        keep: The number of least likely candidates that become outliers.
        draws: The number of times that each class is sampled in a step. In the paper, each of
            eight GPUs samples once.

    Raises:
        ValueError: A field has the wrong type or is out of range.
    """

    queue: int = 1000
    weight: float = 0.1
    candidates: int = 10_000
    keep: int = 1
    draws: int = 8

    def __post_init__(self) -> None:
        check_fields(self, positive={"queue", "candidates", "keep", "draws"})
        check_range(f"keep (candidates={self.candidates})", self.keep, 1, self.candidates)


class BatchFeatures(NamedTuple):
    """A batch's ID features and labels and, for a detector, its background regions' features."""

    features: Tensor
    labels: Tensor
    negatives: Tensor | None = None
    ious: Tensor | None = None  # each negative's highest IoU with an object


def _sample_tails(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return VOS's virtual outliers: the least likely samples of each class's Gaussian."""
    means, covariance = queues.gaussians()
    means = means.repeat(settings.draws, 1)
    return sample_outliers(means, covariance, settings.candidates, settings.keep).flatten(0, 1)


def _sample_unselected(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return as many Gaussian samples as VOS does, without selecting by likelihood."""
    return _sample_tails(batch, queues, replace(settings, candidates=settings.keep))


def _mix_features(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return the midpoints of random pairs of queued features from different classes."""
    class_count = len(queues.stored)
    first = torch.arange(class_count).repeat(settings.draws * settings.keep)
    second = (first + torch.randint(1, max(2, class_count), first.shape)) % class_count
    slots = torch.randint(queues.length, (2, len(first)))
    return queues.stored[torch.stack([first, second]), slots].mean(dim=0)


def _sample_noise(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return standard normal noise."""
    class_count, _, dim = queues.stored.shape
    return torch.randn(class_count * settings.draws * settings.keep, dim)


def _get_negatives(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return all background regions."""
    assert batch.negatives is not None
    return batch.negatives


def _sample_negatives(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return as many random background regions as there are foreground regions."""
    assert batch.negatives is not None
    return batch.negatives[torch.randperm(len(batch.negatives))[: len(batch.features)]]


def _select_background(batch: BatchFeatures, queues: Queues, settings: Settings) -> Tensor:
    """Return the background regions that overlap no object."""
    assert batch.negatives is not None
    return batch.negatives[batch.ious == 0]


OUTLIER_SOURCES = {
    "vos": _sample_tails,
    "vos-mlp": _sample_tails,
    "vos-one": _sample_unselected,
    "mixup": _mix_features,
    "noise": _sample_noise,
    "negatives-random": _sample_negatives,
    "negatives-all": _get_negatives,
    "negatives-background": _select_background,
}


class OutlierLoss(nn.Module):
    """The uncertainty loss, with the paper's initialisation, on one of ``OUTLIER_SOURCES``."""

    def __init__(self, variant: str, class_count: int, settings: Settings) -> None:
        super().__init__()
        self.get_outliers, self.settings = OUTLIER_SOURCES[variant], settings
        hidden = 512 if variant == "vos-mlp" else 0
        self.uncertainty = Uncertainty(class_count, hidden, rising=False)

    def forward(self, batch: BatchFeatures, queues: Queues, to_logits: LogitFunction) -> Tensor:
        outliers = self.get_outliers(batch, queues, self.settings).to(batch.features)
        return self.uncertainty.loss(to_logits(batch.features), to_logits(outliers))


class GanLoss(nn.Module):
    """The confidence loss of Lee et al. (2018): uniform predictions on a GAN's boundary samples.

    This GAN generates features, not images. Each call takes one step of its separate optimiser.
    """

    def __init__(self, dim: int, z_dim: int = 64, hidden: int = 256) -> None:
        super().__init__()
        self.z_dim = z_dim
        self.maker = nn.Sequential(
            nn.Linear(z_dim, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, dim), nn.Softplus(10)
        )
        self.critic = nn.Sequential(nn.Linear(dim, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, 1))
        # Adam's state is stored in buffers, so that checkpoints include it.
        for index, weight in enumerate(self.parameters()):
            self.register_buffer(f"step_{index}", torch.zeros(()))
            self.register_buffer(f"exp_avg_{index}", torch.zeros_like(weight))
            self.register_buffer(f"exp_avg_sq_{index}", torch.zeros_like(weight))

    def forward(self, batch: BatchFeatures, queues: Queues, to_logits: LogitFunction) -> Tensor:
        real = batch.features.detach()
        fake = self.maker(torch.randn(len(real), self.z_dim).to(real))
        generator_loss = functional.softplus(-self.critic(fake)).mean()
        critic_logits = torch.cat([-self.critic(real), self.critic(fake.detach())])
        critic_loss = functional.softplus(critic_logits).mean()
        generator_loss = generator_loss + _compute_kl_to_uniform(to_logits(fake))
        self._update_weights({self.maker: generator_loss, self.critic: critic_loss})
        return _compute_kl_to_uniform(to_logits(fake.detach()))

    def _update_weights(self, losses: dict[nn.Module, Tensor]) -> None:
        """Take one Adam step, in which each network minimises only its entry of ``losses``."""
        for net, loss in losses.items():
            loss.backward(inputs=list(net.parameters()))
        adam = torch.optim.Adam(self.parameters(), 1e-3, betas=(0.5, 0.999), fused=True)
        for index, weight in enumerate(self.parameters()):
            keys = ("step", "exp_avg", "exp_avg_sq")
            adam.state[weight] = {key: self.get_buffer(f"{key}_{index}") for key in keys}
        adam.step()
        adam.zero_grad()


def _compute_kl_to_uniform(logits: Tensor) -> Tensor:
    """Return the mean of KL(uniform, softmax(logits)) over the rows."""
    uniform = torch.full_like(logits, 1 / logits.shape[1])
    return functional.kl_div(logits.log_softmax(dim=1), uniform, reduction="batchmean")


class GeneralizedOdinHead(nn.Module):
    """Generalized ODIN's classification layer: logits divided by a learned temperature."""

    def __init__(self, dividend: nn.Linear) -> None:
        super().__init__()
        self.dividend = dividend
        self.divisor = nn.Sequential(nn.Linear(dividend.in_features, 1), nn.BatchNorm1d(1))

    def forward(self, features: Tensor) -> Tensor:
        # The factor 2 centres the divisor on 1, which preserves the scale of pretrained logits.
        logits: Tensor = self.dividend(features) / (2 * self.divisor(features).sigmoid())
        return logits
