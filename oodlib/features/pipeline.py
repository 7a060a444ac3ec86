"""The identity of the computation that produced a set of features."""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# A count sketch of an array. Unlike a hash, it can be compared across machines and library
# versions, which round differently.
Sketch = tuple[float, ...]

NETWORK_HEAD = "network"
OUTPUT_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
_INPUT_TOLERANCE = 0.02
_SKETCH_SIZE = 32


@dataclass(frozen=True)
class Pipeline:
    """The computation that mapped images to features. A field is None if it is unknown.

    Attributes:
        weights: The SHA-256 digest of the network's weights.
        precision: The precision of its matrix products.
        input_shape: The shape of one preprocessed image.
        output_sketches: Sketches of the network's outputs for a fixed input.
        preprocessing: The backbone's settings as JSON, if nothing else was applied.
        input_sketches: Sketches of two fixed images after preprocessing; empty if inapplicable.
        bit_depth: The bit depth assumed for 16-bit files that declare none.
        head: A digest of the last layer, or ``"network"`` for an original, non-linear head.
    """

    weights: str | None = None
    precision: str | None = None
    input_shape: tuple[int, ...] | None = None
    output_sketches: tuple[Sketch, ...] | None = None
    preprocessing: str | None = None
    input_sketches: tuple[Sketch, ...] | None = None
    bit_depth: int | None = None
    head: str | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Invert ``dataclasses.asdict``, also after a JSON round trip."""
        return cls(**{name: convert_to_tuples(value) for name, value in fields.items()})

    def find_mismatch(self, other: Self) -> str | None:
        """Describe how ``other`` differs from this pipeline, ignoring the head; None if equal."""
        for name, field in (
            ("backbone weights", "weights"),
            ("precision", "precision"),
            ("input shape", "input_shape"),
            ("preprocessing", "preprocessing"),
            ("bit_depth", "bit_depth"),
        ):
            expected, actual = getattr(self, field), getattr(other, field)
            if None not in (expected, actual) and expected != actual:
                return f"{name} {actual} instead of {expected}"
        if self.output_sketches is None or other.output_sketches is None:
            return None
        tolerance = OUTPUT_TOLERANCES[self.precision or "float32"]
        if not _match_sketches(self.output_sketches, other.output_sketches, tolerance):
            return "the same backbone weights but another computation"
        if self.preprocessing and other.preprocessing:
            return None
        if self.input_sketches is None or other.input_sketches is None:
            is_comparable = not (self.preprocessing or other.preprocessing)
        else:
            is_comparable = _match_sketches(
                self.input_sketches, other.input_sketches, _INPUT_TOLERANCE
            )
        if is_comparable:
            return None
        return (
            f"{other._describe_preprocessing()} instead of {self._describe_preprocessing()}; "
            "preprocess both alike, with transform= for image files"
        )

    def _describe_preprocessing(self) -> str:
        """Return the type of preprocessing, for an error message."""
        if self.preprocessing:
            return "the backbone's preprocessing"
        return "a transform's preprocessing" if self.input_sketches else "unknown preprocessing"


def compute_sketch(values: np.ndarray) -> Sketch:
    """Return a count sketch, which approximately preserves Euclidean distances."""
    # RandomState's stream is frozen across NumPy versions, which saved detectors rely on.
    buckets = np.random.RandomState(0).randint(2 * _SKETCH_SIZE, size=values.size)
    finite_values = np.nan_to_num(values.ravel().astype(float), posinf=0, neginf=0)
    positive, negative = np.bincount(buckets, finite_values, 2 * _SKETCH_SIZE).reshape(2, -1)
    return tuple((positive - negative).tolist())


def is_close(first: Any, second: Any, tolerance: float) -> bool:
    """Return whether two vectors differ by at most ``tolerance`` times the larger norm."""
    norm = max(np.linalg.norm(first), np.linalg.norm(second))
    return bool(np.linalg.norm(np.subtract(first, second)) <= tolerance * norm)


def format_preprocessing(settings: dict[str, Any]) -> str:
    """Return preprocessing settings as canonical JSON."""
    return json.dumps(json.loads(json.dumps(settings), parse_float=_parse_number), sort_keys=True)


def convert_to_tuples(value: Any) -> Any:
    """Return a JSON value with its lists converted to tuples, recursively."""
    return tuple(map(convert_to_tuples, value)) if isinstance(value, list | tuple) else value


def _parse_number(text: str) -> float:
    """Parse a JSON float, as an int if it is integral, so that 1.0 and 1 serialise equally."""
    return int(number) if (number := float(text)).is_integer() else number


def _match_sketches(
    first: tuple[Sketch, ...], second: tuple[Sketch, ...], tolerance: float
) -> bool:
    """Return whether all pairs of non-empty sketches are within ``tolerance``."""
    return len(first) == len(second) and all(
        is_close(one, other, tolerance)
        for one, other in zip(first, second, strict=True)
        if one and other
    )
