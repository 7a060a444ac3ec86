"""The paper's detectors, with its hyperparameters."""

from typing import Any

from oodlib import detectors
from oodlib._core.validation import parse_names
from oodlib.detectors import Detector
from oodlib.features.backbone import Backbone
from oodlib.reporting.display_names import GORILLA_FAMILIES

TRAINED = (*GORILLA_FAMILIES["Ad hoc"], *GORILLA_FAMILIES["External"])
# The detectors that read one hidden layer. The others read the embedding or the logits.
_LAYER_OPTIONS: dict[str, dict[str, Any]] = {
    "mahalanobis": {"per_class": True},
    "knn": {"k": 20, "average": True, "unit": False},
    "kde": {"bandwidth": 0.5},
    "lof": {"per_class": True},
    **{name: {} for name in ("nmd", "featurenorm", "nan", "xood-m")},
}


def choose_methods(wanted: str, skip: str = "") -> list[str]:
    """Parse a list of detector names.

    Args:
        wanted: Comma-separated names from ``TRAINED`` or :mod:`oodlib.detectors`. ``all`` expands
            to every implemented detector of the paper, and ``feature``, ``confidence`` and
            ``trained`` to those families.
        skip: Names to exclude, in the same format.

    Returns:
        The names, in the order given and without duplicates.

    Raises:
        ValueError: A name is unknown, a detector adapts at test time, or no name remains.
    """
    groups = {
        "all": [name for family in GORILLA_FAMILIES.values() for name in family],
        "feature": GORILLA_FAMILIES["Feature"],
        "confidence": GORILLA_FAMILIES["Confidence"],
        "trained": TRAINED,
    }
    requested = parse_names("wanted", wanted, groups=groups)
    skipped = parse_names("skip", skip, groups=groups)
    for name in {*requested, *skipped} - {*TRAINED}:
        if detectors.create(name).learns_from_test:
            raise ValueError(f"detector {name!r} needs a test stream, which this study lacks")
    if not (names := [name for name in requested if name not in skipped]):
        raise ValueError(f"no detector is selected by {wanted!r} with skip={skip!r}")
    return names


def paper_detector(name: str, backbone: Backbone, layer: str, seed: int = 0) -> Detector:
    """Create a post-hoc detector with the paper's hyperparameters.

    Args:
        name: A name from :mod:`oodlib.detectors`.
        backbone: The classifier, which gives MBM the layers of its branch.
        layer: The hidden layer, for detectors that read one.
        seed: For stochastic detectors.

    Returns:
        The unfitted detector.

    Raises:
        ValueError: ``name`` is unknown.
    """
    options = _LAYER_OPTIONS[name] | {"layer": layer} if name in _LAYER_OPTIONS else {}
    if name == "mbm":
        options = {"per_class": True, "layers": ",".join(backbone.branch(layer))}
    return detectors.choose(name, options={name: options}, seed=seed)[name]
