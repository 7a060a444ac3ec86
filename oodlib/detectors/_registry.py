"""The table of detector classes by name. It imports no detector, so any detector may use it."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from oodlib._core.validation import check_choice
from oodlib.detectors._base import Detector

_DETECTORS: dict[str, type[Detector]] = {}
# These train a network, so they belong to higher layers and are imported on first use.
_PAPER_DETECTORS = {"locoop": "oodlib.locoop:LoCoOp", "oco": "oodlib.oco:OCO"}
# These wrap another detector, so they can be restored from a file but not created by name.
_WRAPPERS = {"projected": "oodlib.detectors.projection:Projected"}


def register_families(*modules: ModuleType) -> None:
    """Add the named detector classes of ``modules`` to the table, in order."""
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Detector) and hasattr(value, "name"):
                _DETECTORS[value.name] = value


def names() -> list[str]:
    """List the post-hoc detectors.

    Returns:
        Their names, grouped by family.
    """
    return list(_DETECTORS)


def create(name: str, **options: Any) -> Detector:
    """Create a detector by name.

    Args:
        name: One of :func:`names`, ``"locoop"`` or ``"oco"``.
        **options: The arguments of the detector's class.

    Returns:
        An unfitted detector.

    Raises:
        ValueError: ``name`` or an option is unknown, or an option has the wrong type or range.

    Example:
        >>> from oodlib import Features, detectors
        >>> train = Features([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
        >>> detector = detectors.create("knn", k=1, unit=False).fit(train)
        >>> detector.score(Features([[2.0, 0.0], [5.0, 0.0]])).round(3).tolist()
        [-1.0, -4.0]
    """
    check_choice("detector name", name, [*_DETECTORS, *_PAPER_DETECTORS])
    detector_class = _DETECTORS.get(name) or pkgutil.resolve_name(_PAPER_DETECTORS[name])
    option_names = [field.name for field in dataclasses.fields(detector_class)]
    for option in sorted(options):
        check_choice(f"{name}: option", option, option_names)
    return detector_class(**options)


def restore_detector(name: str, options: Mapping[str, Any], state: Mapping[str, Any]) -> Detector:
    """Return the detector with this saved name, options and state."""
    is_wrapper = name in _WRAPPERS
    detector = pkgutil.resolve_name(_WRAPPERS[name])() if is_wrapper else create(name, **options)
    return detector.load_state_dict(state)
