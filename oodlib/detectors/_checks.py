"""Checks that features have the inputs and the shape that a detector requires."""

from collections.abc import Iterable, Mapping

from oodlib.features.container import Features

_HINTS = {
    "logits": "pass logits= or head= to Features, or see oodlib.fit_head",
    "head": "pass head=(weight, bias) to Features, or see oodlib.fit_head",
    "labels": "pass labels= to Features, or put the images in one directory per class",
    "images": "use the features that oodlib.extract returns",
    "layers": "pass layers= to oodlib.extract",
}

Sizes = Mapping[str, int | None]


def check_inputs(name: str, features: Features, needs: Iterable[str], action: str) -> None:
    """Raise ``ValueError`` unless ``features`` has what detector ``name`` needs for ``action``."""
    if not isinstance(features, Features):
        raise ValueError(
            f"{action} takes Features, got {type(features).__name__}; "
            "use oodlib.Features(embeddings, ...) or oodlib.extract(model, images)"
        )
    for need in needs:
        value = getattr(features, "source" if need == "images" else need)
        if value is None or (need == "layers" and not value):
            raise ValueError(f"{name} needs {need} to {action}; {_HINTS[need]}")
        if need == "logits" and value.shape[1] < 2:
            raise ValueError(
                f"{name} needs logits of at least two classes, got shape {value.shape}; "
                "pass a binary classifier's single logit z as the two columns (-z/2, z/2)"
            )


def get_sizes(features: Features) -> Sizes:
    """Return the column counts of the embeddings and the logits, as stored in ``fitted_on_``."""
    return {
        "dimensions": features.embeddings.shape[1],
        "logit columns": None if features.logits is None else features.logits.shape[1],
    }


def check_size(name: str, features: Features, fitted_sizes: Sizes | None, key: str) -> None:
    """Raise ``ValueError`` if the size ``key`` is known and differs from the fitted one."""
    expected, actual = (fitted_sizes or {}).get(key), get_sizes(features)[key]
    if None not in (expected, actual) and expected != actual:
        raise ValueError(f"{name} was fitted on features with {key} {expected}, got {actual}")
