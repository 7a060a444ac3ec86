"""Batched access to features, so that memory use is independent of the row count."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib.features.container import Features
from oodlib.features.summaries import SUMMARIES

# Batches of about this many elements fit in the CPU cache and are reused by the allocator.
_BATCH_ELEMENTS = 2**21
_GPU_BATCH_SIZE = 8192

Head = tuple[Tensor, Tensor]


@dataclass
class Batch:
    """A subset of the rows of ``features``, as tensors."""

    features: Features
    rows: slice | np.ndarray
    head: Head | None = None

    @cached_property
    def embeddings(self) -> Tensor:
        """The embeddings in their stored dtype."""
        return to_tensor(self.features.embeddings[self.rows])

    @cached_property
    def raw_logits(self) -> Tensor:
        """The logits in their stored dtype, or computed with ``head`` if there are none."""
        if self.features.logits is not None:
            return to_tensor(self.features.logits[self.rows])
        assert self.head is not None
        return apply_head(self.embeddings, *self.head)

    @cached_property
    def logits(self) -> Tensor:
        """The logits in float64, in which probabilities saturate later."""
        return self.raw_logits.double()

    @cached_property
    def predicted(self) -> Tensor:
        """The argmax of the logits."""
        logits = self.raw_logits
        # On a CPU, NumPy's argmax is several times faster.
        return to_tensor(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)

    @cached_property
    def normalised(self) -> Tensor:
        """The L2-normalised embeddings in float64. A zero vector stays zero."""
        return (rows := self.embeddings.to(torch.float64, copy=True)).div_(
            compute_norms(rows).clamp_min(1e-300)[:, None]
        )

    def read_layer(self, summary: str, name: str) -> Tensor:
        """Return a summary of a layer, computed from its map if it was not stored."""
        layers = self.features.layers
        if name in layers.get(summary, {}):
            values = to_tensor(layers[summary][name][self.rows])
        elif name in layers.get("map", {}):
            maps = to_tensor(layers["map"][name][self.rows]).float()
            values = SUMMARIES[summary](maps.reshape(*maps.shape[:2], -1))
        else:
            raise ValueError(
                f"features lack the layer {name!r}; "
                f"extract them with layers={{{summary!r}: [{name!r}]}}"
            )
        return values


def iter_batches(
    features: Features, rows: np.ndarray | None = None, head: Head | None = None, size: int = 0
) -> Iterator[Batch]:
    """Yield batches of ``rows``, by default all rows, in order."""
    width = max(
        features.embeddings.shape[1], 0 if features.logits is None else features.logits.shape[1]
    )
    if not size:
        on_cpu = features.device.type == "cpu"
        size = int(np.clip(_BATCH_ELEMENTS // width, 256, 2048)) if on_cpu else _GPU_BATCH_SIZE
    for start in range(0, len(features) if rows is None else len(rows), size):
        span = slice(start, start + size)
        yield Batch(features, span if rows is None else rows[span], head)


def map_batches(
    features: Features,
    function: Callable[[Batch], Tensor],
    rows: np.ndarray | None = None,
    head: Head | None = None,
) -> Tensor:
    """Return the concatenated results of ``function`` on each batch.

    The output is preallocated: small results kept between large batches would fragment the heap.
    """
    output, offset = None, 0
    for batch in iter_batches(features, rows, head):
        values = function(batch)
        if output is None:
            output = values.new_empty(len(features if rows is None else rows), *values.shape[1:])
        output[offset : (offset := offset + len(values))] = values
    assert output is not None
    return output


def to_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor on the default device. It may share memory, so treat it as read-only."""
    return torch.as_tensor(np.require(array, requirements=["C", "W"]))


def compute_logsumexp(logits: Tensor) -> Tensor:
    """Return each row's log-sum-exp in float64, exponentiating in the dtype of ``logits``."""
    top = logits.amax(dim=1, keepdim=True)
    return top[:, 0].double() + _compute_shifted_exp(logits, top).sum(dim=1).double().log()


def compute_top_probability(logits: Tensor) -> Tensor:
    """Return each row's maximum softmax probability p in float64, with 1 - p accurate."""
    terms = _compute_shifted_exp(logits, logits.amax(dim=1, keepdim=True))
    ones = terms.floor()  # the maxima, summed apart to avoid rounding off the rest
    return 1 / (ones.sum(dim=1).double() + terms.sub_(ones).sum(dim=1))


def compute_top_log_odds(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) of each row's largest softmax p, in float64. It never saturates."""
    top, columns = logits.max(dim=1, keepdim=True)
    return top[:, 0].double() - compute_logsumexp(logits.scatter(1, columns, -torch.inf))


def _compute_shifted_exp(logits: Tensor, top: Tensor) -> Tensor:
    """Return ``exp(logits - top)``."""
    return (logits - top).mul_(math.log2(math.e)).exp2_()  # exp is much slower on some CPUs


def compute_norms(rows: Tensor) -> Tensor:
    """Return L2 norms in float64, where squared float32 values neither overflow nor underflow."""
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)


def apply_head(embeddings: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the logits, multiplied in the dtype of ``weight`` and converted to float64."""
    product = apply_linear(embeddings.to(weight.dtype), weight).double()
    return product if bias is None else product.add_(bias)
