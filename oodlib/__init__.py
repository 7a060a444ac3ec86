"""Out-of-distribution detection: images to features, features to scores, scores to records."""

# torch and timm take seconds to import, and the command line and the findings need neither.
__lazy_modules__ = [
    "oodlib.features.backbone",
    "oodlib.features.container",
    "oodlib.features.extraction",
    "oodlib.features.probe",
]

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from oodlib._core.version import __version__ as __version__
from oodlib.features.backbone import load_backbone
from oodlib.features.container import Features, concatenate
from oodlib.features.extraction import extract
from oodlib.features.probe import fit_head

__all__ = ["Features", "concatenate", "extract", "fit_head", "load_backbone"]


def __getattr__(name: str) -> ModuleType:
    # Not in __lazy_modules__: Python 3.12 would import every submodule, with all its dependencies.
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
