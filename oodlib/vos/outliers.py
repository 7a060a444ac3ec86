"""Virtual outlier sampling, the per-class feature queues, and the uncertainty loss."""

from numbers import Integral
from typing import Any

import torch
from scipy.special import chdtri
from torch import Tensor, nn
from torch.nn import functional

from oodlib._core.validation import check_range, check_type

_RIDGE = 1e-4


def sample_outliers(means: Any, covariance: Any, candidates: int = 10_000, keep: int = 1) -> Tensor:
    """Sample the ``keep`` least likely of ``candidates`` points from each class's Gaussian.

    The radii are sampled directly as chi-squared order statistics, so the distribution is exact and
    the cost is independent of ``candidates``. With a singular covariance, the outliers lie in the
    Gaussian's support. The random numbers come from torch's global generator.

    Args:
        means: (classes, dim), a tensor or an array.
        covariance: (dim, dim), shared by the classes.
        candidates: The number of samples that the outliers are selected from.
        keep: The number of outliers for each class, at most ``candidates``.

    Returns:
        (classes, keep, dim) outliers, the least likely first.

    Raises:
        ValueError: The shapes do not match, a value is not finite, a count is out of range, or
            ``covariance`` is not symmetric positive semi-definite.

    Example:
        >>> import torch
        >>> from oodlib import vos
        >>> outliers = vos.sample_outliers(torch.zeros(3, 2), torch.eye(2), keep=5)
        >>> outliers.shape
        torch.Size([3, 5, 2])
        >>> bool((outliers.norm(dim=2) > 3).all())
        True
    """
    check_type("candidates", candidates, Integral)
    check_type("keep", keep, Integral)
    check_range(f"keep (candidates={candidates})", keep, 1, candidates)
    means, covariance = _validate_gaussians(means, covariance)
    root = _compute_square_root(covariance)
    rank = root.shape[1]
    # Upper-tail probabilities of the `keep` largest radii among `candidates` samples.
    log_uniforms = (1 - torch.rand(len(means), keep, dtype=torch.float64)).log()
    tails = -torch.expm1((log_uniforms / (candidates - torch.arange(keep))).cumsum(dim=1))
    radii = torch.from_numpy(chdtri(max(rank, 1), tails.clamp_min(1e-300).numpy())).sqrt()
    directions = functional.normalize(torch.randn(len(means), keep, rank).double(), dim=2)
    offsets = (radii[..., None] * directions).to(root) @ root.T
    return means[:, None] + offsets.to(means)


def _validate_gaussians(means: Any, covariance: Any) -> tuple[Tensor, Tensor]:
    """Check the shapes and values, and return tensors with ``means`` in at least float32."""
    means, covariance = torch.as_tensor(means), torch.as_tensor(covariance)
    if means.ndim != 2 or not means.numel() or covariance.shape != 2 * means.shape[1:]:
        raise ValueError(
            "means must be (classes, dim) and covariance (dim, dim), "
            f"got {tuple(means.shape)} and {tuple(covariance.shape)}"
        )
    for name, values in (("means", means), ("covariance", covariance)):
        if not (total := values.sum(dtype=torch.float64)).isfinite():
            raise ValueError(f"{name} must be finite, got a sum of {float(total)}")
    return means.to(torch.promote_types(means.dtype, torch.float32)), covariance


def _compute_square_root(covariance: Tensor) -> Tensor:
    """Return a float64 (dim, rank) matrix ``L`` such that ``L @ L.T`` equals ``covariance``."""
    matrix = covariance.double()
    factor: Tensor
    factor, failed = torch.linalg.cholesky_ex(matrix)
    # Cholesky reads only one triangle, so test symmetry separately, with a probe vector.
    probe = torch.linspace(1, 2, len(matrix)).to(matrix)
    if not torch.allclose(matrix @ probe, probe @ matrix, 1e-3, 1e-3 * float(matrix.trace().abs())):
        asymmetry = (matrix - matrix.T).abs().max()
        raise ValueError(f"covariance must be symmetric, got an asymmetry of {asymmetry:.3g}")
    # A pivot within rounding error of zero also indicates a singular matrix.
    tolerance = 8 * torch.finfo(torch.promote_types(covariance.dtype, torch.float32)).eps
    if not failed and (factor.diagonal() ** 2 > tolerance * len(matrix) * matrix.diagonal()).all():
        return factor
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    if eigenvalues[0] < -1e-4 * eigenvalues[-1].abs():
        raise ValueError(f"covariance must have no negative eigenvalue, got {eigenvalues[0]:.3g}")
    is_nonzero = eigenvalues > tolerance * eigenvalues[-1]
    factor = eigenvectors[:, is_nonzero] * eigenvalues[is_nonzero].sqrt()
    return factor


class Queues(nn.Module):
    """Per-class ring buffers of the most recent features, with running Gaussian estimates.

    Args:
        classes: The number of classes.
        length: The number of features stored for each class.
        dim: The feature dimension.

    Example:
        >>> import torch
        >>> from oodlib import vos
        >>> queues = vos.Queues(classes=2, length=2, dim=1)
        >>> queues.push(torch.tensor([[0.0], [2.0], [4.0], [6.0]]), torch.tensor([0, 0, 1, 1]))
        >>> queues.full
        True
        >>> means, covariance = queues.gaussians()
        >>> means.tolist()
        [[1.0], [5.0]]
    """

    stored: Tensor
    pushed: Tensor
    sums: Tensor
    products: Tensor
    summed: Tensor

    def __init__(self, classes: int, length: int, dim: int) -> None:
        super().__init__()
        self.length = length
        self.register_buffer("stored", torch.zeros(classes, length, dim))
        self.register_buffer("pushed", torch.zeros(classes, dtype=torch.long))
        self.register_buffer("sums", torch.zeros(classes, dim, dtype=torch.float64))
        self.register_buffer("products", torch.zeros(dim, dim, dtype=torch.float64))
        # The running sums are maintained only after the first call of gaussians().
        self.register_buffer("summed", torch.tensor(False))

    @property
    def full(self) -> bool:
        """Whether every class has filled its queue."""
        return bool((self.pushed >= self.length).all())

    def push(self, features: Tensor, labels: Tensor) -> None:
        """Enqueue features, each replacing the oldest of its class. Gradients are detached.

        Args:
            features: (rows, dim).
            labels: (rows,) class indices.
        """
        one_hot = functional.one_hot(labels, len(self.pushed))
        positions = (self.pushed + one_hot.cumsum(dim=0) - 1).gather(1, labels[:, None])[:, 0]
        self.pushed += one_hot.sum(dim=0)
        is_retained = positions >= self.pushed[labels] - self.length
        labels, slots = labels[is_retained], positions[is_retained] % self.length
        new, old = features.detach()[is_retained].float(), self.stored[labels, slots]
        self.stored[labels, slots] = new
        if self.summed:
            new, old = new.double(), old.double()
            self.sums.index_add_(0, labels, new - old)
            self.products.addmm_(new.T, new).addmm_(old.T, old, alpha=-1)

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """Estimate class-conditional Gaussians with a shared covariance.

        Returns:
            The (classes, dim) means and the (dim, dim) covariance, in float64. The covariance has
            1e-4 added to its diagonal.

        Raises:
            ValueError: The queues are not full.
        """
        if not self.full:
            raise ValueError(f"each queue needs {self.length} features, got {self.pushed.tolist()}")
        if not self.summed:
            rows = self.stored.flatten(0, 1).double()
            self.sums.copy_(self.stored.sum(dim=1, dtype=torch.float64))
            self.products.copy_(rows.T @ rows)
            self.summed.fill_(True)
        means = self.sums / self.length
        scale = 1 / len(means)
        covariance = self.products.addmm(means.T, means, beta=scale / self.length, alpha=-scale)
        covariance.diagonal().add_(_RIDGE)
        return means, covariance


class Uncertainty(nn.Module):
    """A logistic head that separates ID features from outliers by their weighted energy.

    Calling it maps (rows, classes) logits to the (rows,) log-odds of being in-distribution.

    Args:
        classes: The number of classes.
        hidden: The number of hidden units. 0 gives the linear head of the paper's first version,
            and more give the MLP of its revision.
        rising: Initialise the log-odds to increase with the log-sum-exp of the logits. The loss is
            symmetric in that sign, so the paper's random initialisation can invert the score.
    """

    def __init__(self, classes: int, hidden: int = 0, rising: bool = True) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.rand(classes))
        layers = [nn.Linear(1, hidden), nn.ReLU()] if hidden else []
        self.logistic = nn.Sequential(*layers, nn.Linear(hidden or 1, 2))
        if rising:
            first, *_, last = [*self.logistic, self.logistic[-1]]
            with torch.no_grad():
                first.get_parameter("weight").abs_()
                last.get_parameter("weight").abs_()[0].neg_()

    def forward(self, logits: Tensor) -> Tensor:
        """Return the log-odds that each row is in-distribution."""
        # The clamp keeps the energy finite even if no weight is positive.
        energy = (logits + self.weights.clamp_min(1e-12).log()).logsumexp(dim=1, keepdim=True)
        outlier_logit, id_logit = self.logistic(energy).unbind(dim=1)
        log_odds: Tensor = id_logit - outlier_logit
        return log_odds

    def loss(self, real_logits: Tensor, outlier_logits: Tensor) -> Tensor:
        """Compute the uncertainty loss.

        Args:
            real_logits: (rows, classes) logits of ID features.
            outlier_logits: (outliers, classes) logits of virtual outliers.

        Returns:
            The binary cross-entropy, averaged over all rows of both.
        """
        margins = torch.cat([self(real_logits), -self(outlier_logits)])
        return functional.softplus(-margins).mean()
