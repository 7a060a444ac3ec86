"""The container for a network's outputs on a set of images, which detectors consume."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from oodlib._core.devices import Device, apply_linear, resolve_device
from oodlib._core.hashing import hash_arrays
from oodlib._core.validation import check_choice, check_type
from oodlib.data.images import Images
from oodlib.features.arrays import stack_blocks
from oodlib.features.pipeline import NETWORK_HEAD, Pipeline
from oodlib.features.summaries import SUMMARIES

if TYPE_CHECKING:
    from oodlib.features.backbone import Backbone

_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Source:
    """The backbone and images behind a set of features, for detectors that rerun the network."""

    backbone: "Backbone"
    images: Images
    cache_key: str | None  # None when the cache is off
    pipeline: Pipeline
    batch_size: int
    head: tuple[np.ndarray, np.ndarray] | None = None  # the network's original linear head
    progress: bool = True


class Features:
    """The embeddings of a set of images, with optional logits, labels and layer outputs.

    Arrays may be NumPy arrays, memory maps, tensors or lists. They are not copied. Each argument
    is available as an attribute of the same name.

    Args:
        embeddings: (images, dimensions), the input of the network's last layer.
        logits: (images, classes). Computed from ``head`` if not given.
        labels: (images,), any integers.
        head: The last layer, as (weight, bias) of shapes (classes, dimensions) and (classes,).
        ids: An identifier for each image; by default its index.
        tokens: (images, patches, dimensions).
        layers: ``{summary: {layer name: array}}``. The summary ``"map"`` holds full feature maps,
            (images, channels, ...positions), from which the others are derived when needed.
        source: The backbone and the images. Set by :func:`~oodlib.extract`.
        device: The device on which detectors process the rows, in blocks. The default is the
            backbone's GPU, or that of ``embeddings``, or else the CPU. MPS lacks float64, so it
            falls back to the CPU.
        pipeline: The computation that produced the features. Set by :func:`~oodlib.extract`. A
            detector rejects features from a pipeline that it was not fitted or calibrated on.
        image_keys: (images, 2), hashes of each image's content and of its group, used to detect
            leakage. Set by :func:`~oodlib.extract`.

    Raises:
        ValueError: The shapes are inconsistent, ``labels`` are not integers, or ``embeddings``,
            ``logits`` or ``head`` are empty or not finite.

    Example:
        >>> from oodlib import Features
        >>> features = Features([[1.0, 0.0], [0.0, 2.0]], head=([[1.0, 1.0]], [0.5]))
        >>> features.logits.tolist()
        [[1.5], [2.5]]
        >>> features.take([1]).ids
        ['1']
    """

    def __init__(
        self,
        embeddings: Any,
        logits: Any = None,
        labels: Any = None,
        head: tuple[Any, Any] | None = None,
        ids: Sequence[str] | None = None,
        tokens: Any = None,
        layers: Mapping[str, Mapping[str, Any]] | None = None,
        source: Source | None = None,
        device: Device | None = None,
        pipeline: Pipeline | None = None,
        image_keys: np.ndarray | None = None,
    ) -> None:
        if device is None:
            device = source.backbone.device if source else getattr(embeddings, "device", "cpu")
        on_cuda = str(device) != "cpu" and resolve_device(device).type == "cuda"
        self.device = resolve_device(device) if on_cuda else torch.device("cpu")
        self.embeddings = _to_float_array("embeddings", embeddings, ndim=2)
        self._fingerprints: tuple[object, np.ndarray] | None = None
        self.head = None if head is None else _validate_head(head, self.embeddings.shape[1])
        if logits is None and self.head is not None:
            logits = _compute_logits(self.embeddings, *self.head)
        self.logits = None if logits is None else _to_float_array("logits", logits, ndim=2)
        self.labels = None if labels is None else _validate_labels(labels)
        self.ids = [str(name) for name in (range(len(self)) if ids is None else ids)]
        self.tokens = None if tokens is None else to_numpy(tokens)
        self.layers = _validate_layers(layers or {})
        self.source, self.image_keys = source, image_keys
        self._pipeline = pipeline or (source.pipeline if source else Pipeline())

        columns = {"logits": self.logits, "labels": self.labels, "ids": self.ids}
        columns["tokens"] = self.tokens
        for by_layer in self.layers.values():
            columns |= {f"layer {name!r}": values for name, values in by_layer.items()}
        for name, column in columns.items():
            if column is not None and len(column) != len(self):
                raise ValueError(f"{name} has {len(column)} rows, but embeddings has {len(self)}")
        if self.head and self.logits is not None and len(self.head[0]) != self.logits.shape[1]:
            raise ValueError(
                f"head has {len(self.head[0])} classes, but logits has {self.logits.shape[1]}"
            )

    def __len__(self) -> int:
        return len(self.embeddings)

    def __repr__(self) -> str:
        optional = ("logits", "labels", "head", "tokens")
        present = [name for name in optional if getattr(self, name) is not None]
        present += [f"{summary} layers" for summary in self.layers]
        return f"Features({', '.join([str(self.embeddings.shape), *present])})"

    @property
    def fingerprints(self) -> np.ndarray:
        """A 64-bit hash of each embedding's current values, of shape (images,)."""
        content = hash_content(self.embeddings)
        if self._fingerprints is None or self._fingerprints[0] != content:
            factors = np.random.default_rng(0).integers(2**63, size=(self.embeddings.shape[1],)) | 1
            blocks = np.split(self.embeddings, range(_BLOCK_ROWS, len(self), _BLOCK_ROWS))
            self._fingerprints = content, np.concatenate([_hash_rows(b, factors) for b in blocks])
        return self._fingerprints[1]

    @property
    def pipeline(self) -> Pipeline:
        """The computation that produced these features, including their current head."""
        if self.head is not None:
            return replace(self._pipeline, head=hash_arrays(*self.head))
        is_network_head = self.logits is not None and self._pipeline.weights is not None
        return replace(self._pipeline, head=NETWORK_HEAD if is_network_head else None)

    def take(self, rows: Any) -> "Features":
        """Select a subset of the images.

        Args:
            rows: A slice, a boolean mask of shape (images,), or a list of indices.

        Returns:
            The selected images' features. A slice gives views; a mask or indices give copies.
        """
        indices = np.arange(len(self))[rows]
        index = rows if isinstance(rows, slice) else indices  # a slice keeps memory maps
        source = self.source and replace(self.source, images=self.source.images.take(indices))
        return Features(
            self.embeddings[index],
            logits=None if self.logits is None else self.logits[index],
            labels=None if self.labels is None else self.labels[index],
            head=self.head,
            ids=[self.ids[row] for row in indices],
            tokens=None if self.tokens is None else self.tokens[index],
            layers={
                summary: {name: values[index] for name, values in by_layer.items()}
                for summary, by_layer in self.layers.items()
            },
            source=source,
            device=self.device,
            pipeline=self._pipeline,
            image_keys=None if self.image_keys is None else self.image_keys[index],
        )

    def labelled_images(self) -> Images:
        """Return the source images with these features' labels.

        Requires ``source`` and ``labels``.

        Returns:
            The images, with their labels renumbered from 0 over the classes present.
        """
        assert self.source is not None and self.labels is not None
        images, (present, labels) = self.source.images, np.unique(self.labels, return_inverse=True)
        names = [images.classes[label] if images.classes else str(label) for label in present]
        return replace(images, labels=labels, classes=names)

    def with_head(self, head: tuple[Any, Any] | None) -> "Features":
        """Replace the last layer, and recompute the logits.

        Args:
            head: (weight, bias) of shapes (classes, dimensions) and (classes,). None removes the
                head and the logits.

        Returns:
            Features that share all other arrays with these.

        Raises:
            ValueError: ``head`` has the wrong shape or is not finite.
        """
        return Features(
            self.embeddings,
            None,
            self.labels,
            head,
            self.ids,
            self.tokens,
            self.layers,
            self.source,
            self.device,
            self._pipeline,
            self.image_keys,
        )


def concatenate(parts: Sequence[Features]) -> Features:
    """Concatenate several sets of features.

    Args:
        parts: Features from the same pipeline.

    Returns:
        Their embeddings and ids, with the logits and head if every part has logits. Labels,
        tokens, layers and the source are dropped.

    Raises:
        ValueError: ``parts`` is empty, or the parts have different pipelines or heads.
    """
    if not parts:
        raise ValueError(f"parts must contain at least one Features, got {parts!r}")
    pipelines = [part.pipeline for part in parts]
    # Compare with the most specific pipeline, since an unknown one matches any other.
    pipeline = max(pipelines, key=lambda p: (bool(p.weights), bool(p.bit_depth)))
    for index, other in enumerate(pipelines):
        if mismatch := pipeline.find_mismatch(other):
            raise ValueError(f"cannot concatenate: parts[{index}] has {mismatch}")
    logits = [part.logits for part in parts if part.logits is not None]
    has_logits, heads = len(logits) == len(parts), {other.head for other in pipelines}
    if has_logits and len(heads - {None}) > 1:
        raise ValueError("cannot concatenate: the parts have different heads; use with_head")
    keys = [
        np.tile(part.fingerprints[:, None], 2) if part.image_keys is None else part.image_keys
        for part in parts
    ]
    return Features(
        np.concatenate([part.embeddings for part in parts]),
        logits=np.concatenate(logits) if has_logits else None,
        head=next((part.head for part in parts if part.head), None) if has_logits else None,
        ids=[name for part in parts for name in part.ids],
        device=parts[0].device,
        pipeline=pipeline,
        image_keys=np.concatenate(keys),
    )


def hash_content(array: np.ndarray | None) -> object:
    """Return a value that changes whenever the array does."""
    if isinstance(array, np.memmap) and array.mode == "r":  # cached arrays are immutable
        return array.filename, array.ctypes.data, array.shape, array.strides
    return None if array is None else hash_arrays(array)


def to_numpy(values: Any) -> np.ndarray:
    """Convert a tensor on any device, or any array-like, to an array. Memory maps are kept."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values if isinstance(values, np.memmap) else np.asarray(values)


def _compute_logits(embeddings: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Apply the head in blocks of rows. A large result is memory-mapped."""
    shape, dtype = (len(embeddings), len(weight)), np.result_type(embeddings, weight, bias)

    def compute_block(rows: np.ndarray) -> np.ndarray:
        tensors = (torch.from_numpy(np.array(array, dtype)) for array in (rows, weight, bias))
        return apply_linear(*tensors).numpy()

    blocks = map(compute_block, np.split(embeddings, range(_BLOCK_ROWS, shape[0], _BLOCK_ROWS)))
    return stack_blocks(blocks, shape, dtype)


def _hash_rows(rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return a 64-bit multiplicative hash of each row."""
    bits = np.ascontiguousarray(rows).view(f"i{rows.itemsize}")
    # Round values have zero low bits, which a product preserves; so mix in the high bits.
    return np.einsum("ij,j->i", bits ^ (bits >> 4 * rows.itemsize), factors)


def _to_float_array(name: str, values: Any, ndim: int) -> np.ndarray:
    """Return ``values`` as a non-empty, finite float array with ``ndim`` dimensions."""
    array = to_numpy(values)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must be real numbers, got {array.dtype}")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions, got shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}")
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.promote_types(array.dtype, np.float32))
    for start in range(0, len(array), _BLOCK_ROWS):
        is_finite = np.isfinite(array[start : start + _BLOCK_ROWS])
        if not is_finite.all():
            row = start + np.argwhere(~is_finite)[0, 0]
            raise ValueError(f"{name} contains NaN or infinity, first in row {row}")
    return array


def _validate_head(head: Any, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the head's weight and bias as arrays. A bias of None becomes zeros."""
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise ValueError(f"head must be a pair (weight, bias), got {reprlib.repr(head)}")
    weight = _to_float_array("head weight", head[0], ndim=2)
    zeros = np.zeros(len(weight), weight.dtype)
    bias = zeros if head[1] is None else _to_float_array("head bias", head[1], ndim=1)
    if weight.shape != (len(bias), dimensions):
        raise ValueError(
            f"head weight must have shape (classes, dimensions) = {(len(bias), dimensions)}, "
            f"got {weight.shape}"
        )
    return weight, bias


def _validate_labels(labels: Any) -> np.ndarray:
    """Return the labels as a one-dimensional int64 array."""
    array = to_numpy(labels)
    is_integral = array.dtype.kind == "f" and np.isfinite(array).all() and (array % 1 == 0).all()
    if array.ndim != 1 or not (is_integral or array.dtype.kind in "iub"):
        raise ValueError(f"labels must be one integer per image, got {array.dtype} {array.shape}")
    return array.astype(np.int64)


def _validate_layers(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, np.ndarray]]:
    """Return the nested mapping with its values as arrays."""
    for summary, by_layer in layers.items():
        check_choice("each key of layers", summary, SUMMARIES)
        check_type(f"layers[{summary!r}]", by_layer, Mapping, "; use {'map': {'layer1': array}}")
    return {
        summary: {name: to_numpy(values) for name, values in by_layer.items()}
        for summary, by_layer in layers.items()
    }
