"""The interface that every detector shares."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
import torch
from torch import Tensor

from oodlib._core.hashing import hash_arrays
from oodlib._core.storage import StrPath
from oodlib._core.validation import check_choice, check_range, check_type
from oodlib.detectors._batch import Batch, Head, map_batches
from oodlib.detectors._checks import check_inputs, check_size, get_sizes
from oodlib.detectors._serialization import State, extract_prefixed, write_detector_file
from oodlib.features.container import Features
from oodlib.features.pipeline import Pipeline
from oodlib.metrics import compute_conformal_threshold, images_to_calibrate

# State that is only compared or applied through NumPy, so it is never moved to a GPU.
_CPU_ATTRIBUTES = {"seen_", "seen_images_", "head_weight_", "head_bias_"}


def create_option(
    default: Any, low: float = 0, high: float = math.inf, *, strict: bool = False
) -> Any:
    """Return the field of a numeric option in [low, high], or (low, high) if ``strict``."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high, "strict": strict})


@dataclass_transform(kw_only_default=True, eq_default=False)
class Detector:
    """The base class of OOD detectors. Create one with :func:`create`.

    Scores are higher for in-distribution (ID) images. Options are attributes. Learned attributes
    end in an underscore; ``threshold_`` is the lowest score that :meth:`predict` accepts.

    Attributes:
        fit_needs: The inputs that ``fit`` requires besides embeddings, or None if the detector
            needs no fitting.
        score_needs: The inputs that ``score`` requires besides embeddings.
        learns_from_test: Whether a score depends on the other images in the same call.

    Example:
        >>> import numpy as np
        >>> from oodlib import Features, detectors
        >>> train, held_out = map(Features, np.random.default_rng(0).normal(size=(2, 100, 4)))
        >>> detector = detectors.create("knn", unit=False).fit(train).calibrate(held_out)
        >>> detector.predict(Features([[0.0, 0, 0, 0], [9.0, 9, 9, 9]])).tolist()
        [True, False]
    """

    name: ClassVar[str]
    fit_needs: ClassVar[tuple[str, ...] | None] = None
    score_needs: ClassVar[tuple[str, ...]] = ()
    learns_from_test: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]
    # The learned attributes, which are saved and moved between devices. Each class declares those
    # that it adds, and __init_subclass__ merges in those of its bases.
    _state_attributes: ClassVar[set[str]] = {
        *("threshold_", "fitted_on_", "backbone_", "pipeline_", "weight_", "bias_"),
        *_CPU_ATTRIBUTES,
    }
    # Likewise for dicts of tensors. ``model_[key]`` is saved as ``"model/{key}_"``.
    _state_tensor_dicts: ClassVar[set[str]] = set()

    threshold_: float | None = None
    fitted_on_: Mapping[str, Any] | None = None
    backbone_: dict[str, Any] | None = None
    pipeline_: dict[str, Any] | None = None
    # Hashes of the training set's embeddings, and of its images and groups.
    seen_: Tensor = torch.zeros(0, dtype=torch.int64)
    seen_images_: Tensor = torch.zeros(0, dtype=torch.int64)
    weight_: Tensor
    bias_: Tensor
    parts_: "list[Detector]"

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True, eq=False)(cls)
        for name in ("_state_attributes", "_state_tensor_dicts"):
            setattr(cls, name, set().union(*(getattr(base, name, ()) for base in cls.__mro__)))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, self._validate_option(field))

    def _validate_option(self, field: dataclasses.Field[Any]) -> Any:
        """Return the option's value as a Python scalar, after checking its type and range."""
        label, value = f"{self.name}: {field.name}", getattr(self, field.name)
        option_type: Any = field.type
        value = value.item() if isinstance(value, np.generic) else value
        check_type(label, value, option_type)
        if type(value) is int and isinstance(0.0, option_type):
            value = float(value)
        if value is not None and field.metadata:
            check_range(label, value, **field.metadata)
        return value

    @property
    def settings(self) -> dict[str, Any]:
        """The options, with data-dependent defaults replaced by the values that ``fit`` chose."""
        options = dataclasses.asdict(self)
        return {name: getattr(self, f"{name}_", value) for name, value in options.items()}

    def fit(self, train: Features) -> Self:
        """Fit the detector, discarding any earlier fit and threshold.

        Args:
            train: Features of ID training images, with the inputs in ``fit_needs``.

        Returns:
            This detector.

        Raises:
            ValueError: ``train`` lacks an input, or is too small or degenerate for the options.
        """
        self._fit_state(train)
        self._record_source(train)
        self.seen_ = torch.tensor(train.fingerprints, device="cpu")
        if train.image_keys is not None:
            self.seen_images_ = torch.tensor(np.unique(train.image_keys), device="cpu")
        return self

    @contextmanager
    def _use_device_of(self, features: Features) -> Iterator[None]:
        """Move the learned tensors to ``features.device``, and make it the default device."""
        if "images" in self.score_needs:  # the backbone sets the device; noise is drawn on the CPU
            yield
            return
        for name in self._state_attributes - _CPU_ATTRIBUTES:
            if isinstance(value := vars(self).get(name), Tensor):
                setattr(self, name, value.to(features.device))
        for name in self._state_tensor_dicts & vars(self).keys():
            tensors = getattr(self, name).items()
            setattr(self, name, {key: tensor.to(features.device) for key, tensor in tensors})
        with nullcontext() if features.device.type == "cpu" else features.device:
            yield

    def _record_source(self, features: Features) -> None:
        """Store the pipeline, and the settings needed to extract matching features."""
        source, self.pipeline_ = features.source, dataclasses.asdict(features.pipeline)
        if source is not None:
            self.backbone_ = {
                "origin": source.backbone.origin,
                "preprocessing": dict(source.backbone.preprocessing),
                "decoding": dataclasses.asdict(source.images.decoding),
                "layers": self.reads(features),
            }
        network_head = source and source.head and hash_arrays(*source.head)
        if features.head and self._reads_logits and features.pipeline.head != network_head:
            self.head_weight_, self.head_bias_ = (
                torch.tensor(np.array(part), device="cpu") for part in features.head
            )

    @property
    def _reads_logits(self) -> bool:
        """Whether the score depends on the head of the input features."""
        return "logits" in self.score_needs

    def _match_pipeline(self, features: Features) -> Features:
        """Return the features under the recorded head, or raise if their pipeline differs."""
        expected, actual = Pipeline.from_dict(self.pipeline_ or {}), features.pipeline
        if mismatch := expected.find_mismatch(actual):
            raise ValueError(
                f"{self.name} was fitted or calibrated on another pipeline: these features have "
                f"{mismatch}"
            )
        # Logits from an unknown head cannot be checked, so they are used unchanged.
        is_unknown = actual.head is None and features.logits is not None
        if not self._reads_logits or is_unknown or actual.head == expected.head:
            return features
        if hasattr(self, "head_weight_"):
            return features.with_head((self.head_weight_, self.head_bias_))
        if expected.head and actual.head:
            raise ValueError(
                f"{self.name} was fitted or calibrated under the network's own head, but these "
                f"features have head {actual.head}; score them without with_head"
            )
        return features

    def _fit_state(self, train: Features) -> Self:
        """Fit without recording the backbone or the hashes of the training images."""
        needs = self.fit_needs or ()
        check_inputs(self.name, train, needs, "fit")
        fitted = self._clone_unfitted()  # a failed fit must leave self unchanged
        if "head" in needs and train.head is not None:
            fitted.weight_, fitted.bias_ = (torch.tensor(np.array(part)) for part in train.head)
        with fitted._use_device_of(train):
            fitted._fit(fitted._select_inputs(train))
        fitted.fitted_on_, fitted.pipeline_ = get_sizes(train), dataclasses.asdict(train.pipeline)
        self.__dict__ = fitted.__dict__
        return self

    def score(self, test: Features) -> np.ndarray:
        """Score images.

        Args:
            test: Features with the inputs in ``score_needs``.

        Returns:
            Float64 scores of shape (images,). Higher means more in-distribution.

        Raises:
            ValueError: The detector is not fitted, ``test`` lacks an input or differs from the
                training features in shape or pipeline, or a score is not finite.
        """
        if self.fitted_on_ is None and self.fit_needs is not None:
            raise ValueError(f"{self.name} is not fitted; call .fit(train) first")
        check_inputs(self.name, test, (), "score")
        check_size(self.name, test, self.fitted_on_, "dimensions")
        test = self._match_pipeline(test)
        needs = [need for need in self.score_needs if need != "logits" or not self._head]
        check_inputs(self.name, test, needs, "score")
        if "logits" in self.score_needs:
            check_size(self.name, test, self.fitted_on_, "logit columns")
        with self._use_device_of(test):
            scores = self._score_all(self._select_inputs(test)).double().numpy(force=True)
        if not np.isfinite(scores).all():
            image_id = test.ids[np.isfinite(scores).argmin()]
            raise ValueError(f"{self.name} has no finite score for image {image_id!r}")
        return scores

    def calibrate(self, held_out: Features, tpr: float = 0.95) -> Self:
        """Set the threshold that accepts, on average, at least ``tpr`` of unseen ID images.

        This is the split-conformal threshold. A detector that needs no ``fit`` is bound to the
        pipeline of ``held_out``.

        Args:
            held_out: Features of independent ID images, at least 19 for 95% and 99 for 99%.
            tpr: The target true positive rate, between 0 and 1.

        Returns:
            This detector.

        Raises:
            ValueError: There are too few images, one of them or its group is in the training set,
                their pipeline differs, their scores are all equal, or ``learns_from_test`` is set.
        """
        if self.learns_from_test:
            raise ValueError(
                f"{self.name} cannot be calibrated: it learns from the test stream, so a "
                "threshold set on one stream has no coverage guarantee on another"
            )
        images_to_calibrate(tpr)
        was_fitted = self.fit_needs is not None or len(self.seen_) > 0
        # A failed calibration must leave self unchanged.
        detector = copy.copy(self) if was_fitted else self._clone_unfitted()._fit_state(held_out)
        scores = detector.score(held_out)
        detector.threshold_ = compute_conformal_threshold(scores, tpr)
        self._check_held_out(held_out)
        if len(scores) > 1 and scores.min() == scores.max():
            raise ValueError(f"{self.name} gives every held-out image the score {scores[0]}")
        was_fitted_on_arrays = not (self.pipeline_ or {}).get("weights")
        if not was_fitted or (was_fitted_on_arrays and held_out.pipeline.weights):
            detector._record_source(detector._match_pipeline(held_out))
        self.__dict__ = detector.__dict__
        return self

    def _check_held_out(self, held_out: Features) -> None:
        """Raise ``ValueError`` if ``held_out`` shares an image or group with the training set."""
        is_seen = np.isin(held_out.fingerprints, self.seen_.numpy())
        if held_out.image_keys is not None:
            is_seen |= np.isin(held_out.image_keys, self.seen_images_.numpy()).any(axis=1)
        if is_seen.any():
            raise ValueError(
                f"{self.name} was fitted on {is_seen.sum()} of the held-out images, such as "
                f"{held_out.ids[is_seen.argmax()]!r}, or on others of their group; a threshold "
                "set on them would reject too many unseen ID images"
            )

    def predict(self, test: Features) -> np.ndarray:
        """Classify images as ID or OOD.

        Args:
            test: Features with the inputs in ``score_needs``.

        Returns:
            Booleans of shape (images,), true where the score is at least ``threshold_``.

        Raises:
            ValueError: The detector is not calibrated, or :meth:`score` rejects ``test``.
        """
        if self.threshold_ is None:
            raise ValueError(f"{self.name} has no threshold; call .calibrate(held_out) first")
        return self.score(test) >= self.threshold_

    def save(self, path: StrPath) -> None:
        """Write the options and the learned state, including any threshold, for :func:`load`.

        Args:
            path: The safetensors file to create or replace.
        """
        write_detector_file(path, self.name, dataclasses.asdict(self), self.state_dict())

    def state_dict(self) -> State:
        """Return the learned state, without the options.

        Returns:
            A flat mapping, with the keys of a saved file, to tensors and JSON-serialisable
            values. The values are not copied.
        """
        state = {key: value for key, value in vars(self).items() if key in self._state_attributes}
        for name in sorted(self._state_tensor_dicts & vars(self).keys()):
            state |= {f"{name[:-1]}/{key}_": value for key, value in getattr(self, name).items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Replace the learned state.

        Args:
            state: The :meth:`state_dict` of a detector with the same class and options.

        Returns:
            This detector.

        Raises:
            ValueError: ``state`` has a key that the class does not declare.
        """
        state, loaded = dict(state), dataclasses.replace(self)
        for name in self._state_tensor_dicts:
            if tensors := extract_prefixed(state, f"{name[:-1]}/"):
                setattr(loaded, name, {key[:-1]: tensor for key, tensor in tensors.items()})
        for key, value in state.items():
            check_choice(f"{self.name}: a key of state", key, sorted(self._state_attributes))
            setattr(loaded, key, value)
        self.__dict__ = loaded.__dict__
        return self

    def reads(self, train: Features) -> dict[str, list[str]]:
        """List the intermediate layers that the detector reads.

        Args:
            train: The features whose layers are available.

        Returns:
            Layer names by summary; empty if the detector reads no layer.
        """
        return {}

    def _clone_unfitted(self) -> Self:
        """Return an unfitted detector with the same options."""
        return dataclasses.replace(self)

    def _select_inputs(self, features: Features) -> Features:
        """Return the features to pass to ``_fit`` and ``_score``."""
        return features

    @property
    def _head(self) -> Head | None:
        return (self.weight_, self.bias_) if hasattr(self, "weight_") else None

    def _fit(self, train: Features) -> None:
        """Set the attributes declared in ``_state_attributes``."""

    def _score(self, batch: Batch) -> Tensor:
        """Return the scores of one batch, of shape (images,)."""
        raise NotImplementedError

    def _score_all(self, test: Features) -> Tensor:
        """Return the scores of all images. Override this if batches cannot be scored separately."""
        return map_batches(test, self._score, head=self._head)
