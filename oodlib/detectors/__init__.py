"""Post-hoc detectors behind one interface. A higher score always means more in-distribution."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oodlib._core.storage import StrPath
from oodlib._core.validation import check_choice, check_type, parse_names
from oodlib.detectors import (
    _serialization,
    activations,
    density,
    fusion,
    gaussian,
    geometry,
    layers,
    logits,
    neighbours,
    odin,
    shaping,
    subspace,
)
from oodlib.detectors._base import Detector
from oodlib.detectors._migrations import migrate_format_1
from oodlib.detectors._registry import create, names, register_families, restore_detector
from oodlib.detectors.fusion import normal_scores
from oodlib.detectors.layers import jigsaw_ratios
from oodlib.detectors.projection import project
from oodlib.features.container import Features
from oodlib.metrics import images_to_calibrate

__all__ = [
    "Detector",
    "choose",
    "create",
    "images_to_calibrate",
    "jigsaw_ratios",
    "layers_for",
    "load",
    "names",
    "normal_scores",
    "project",
]

register_families(logits, odin, shaping, geometry, gaussian, fusion)
register_families(neighbours, density, subspace, layers, activations)


def choose(
    methods: str = "all",
    skip: str = "",
    options: Mapping[str, Mapping[str, Any]] | None = None,
    seed: int = 0,
) -> dict[str, Detector]:
    """Create several detectors from a notebook's parameters.

    Args:
        methods: ``"all"``, or comma-separated detector names.
        skip: Comma-separated names to exclude.
        options: Options by detector name, such as ``{"knn": {"k": 10}}``.
        seed: The default ``seed`` of the detectors that have this option.

    Returns:
        Unfitted detectors by name, in the order of ``methods``.

    Raises:
        ValueError: A name or an option is invalid, no detector is selected, or a key of
            ``options`` is not a selected detector.
    """
    requested = names() if methods == "all" else parse_names("methods", methods)
    skipped = [create(name).name for name in parse_names("skip", skip)]
    selected = {name: create(name) for name in requested if name not in skipped}
    if not selected:
        raise ValueError(f"no detector is selected by methods={methods!r} and skip={skip!r}")
    for name, detector in selected.items():
        if "seed" in detector.settings:
            selected[name] = create(name, seed=seed)
    for name, overrides in (options or {}).items():
        check_choice("a key of options", name, selected)
        check_type(f"options[{name!r}]", overrides, Mapping, "; for example {'knn': {'k': 10}}")
        selected[name] = create(name, **selected[name].settings | dict(overrides))
    return selected


def layers_for(
    chosen: Iterable[Detector], stages: Sequence[str], means: Iterable[str] = ()
) -> dict[str, list[str]]:
    """List the layer summaries that some detectors require.

    Args:
        chosen: The detectors.
        stages: The backbone's stage names, for detectors that read every extracted layer,
            such as Gram.
        means: Additional layers whose channel means to extract.

    Returns:
        Layer names by summary, for the ``layers`` argument of :func:`~oodlib.extract`.

    Raises:
        ValueError: A detector requires layers that ``stages`` does not determine.
    """
    placeholder = np.zeros((1, 1))
    available = Features(placeholder, layers={"map": dict.fromkeys(stages, placeholder)})
    request = {"mean": list(dict.fromkeys(means))}
    for detector in chosen:
        for summary, layer_names in detector.reads(available).items():
            request[summary] = list(dict.fromkeys([*request.get(summary, []), *layer_names]))
    return request


def load(path: StrPath) -> Detector:
    """Load a saved detector. No code in the file is executed.

    Args:
        path: A file that :meth:`Detector.save` wrote, in any released format.

    Returns:
        The detector, with its options, learned state and threshold.

    Raises:
        FileNotFoundError: ``path`` is not a file.
        ValueError: The file is corrupt, is not a saved detector, or has a newer format.
    """
    version, name, options, state = _serialization.read_detector_file(path)
    if version == 1:
        options, state = migrate_format_1(name, options, state)
    return restore_detector(name, options, state)
