"""Selection of in-distribution classes and their natural-language names."""

import difflib
import re
from collections.abc import Mapping, Sequence

from oodlib._core.validation import check_range, split_list
from oodlib.data import catalogue
from oodlib.data.images import Images


def choose_classes(
    images: Images, wanted: int | str | Sequence[str] = "all", rename: Mapping[str, str] = {}
) -> dict[str, str]:
    """Select classes of a dataset, and give each a natural-language name.

    ImageNet's WordNet ids map to CLIP's class names. Any other class id is used as its name.

    Args:
        images: The labelled images.
        wanted: ``"all"``; a number of evenly spaced classes; or class ids or names, as a list or
            a comma-separated string.
        rename: Replacement names, keyed by the id or name of a selected class.

    Returns:
        The class names by class id, in the order of selection.

    Raises:
        ValueError: ``wanted`` is out of range; a class is unknown, ambiguous or repeated; or a
            resulting name is blank or a WordNet id.
    """
    from open_clip import IMAGENET_CLASSNAMES  # GPU images lack it, and ignore __lazy_modules__

    imagenet = dict(zip(catalogue.IMAGENET.classes, IMAGENET_CLASSNAMES, strict=True))
    names = {key: imagenet.get(key, key) for key in images.classes}
    keys = _select_classes(wanted, names)
    selected = {key: names[key] for key in keys}
    selected |= {
        _find_class("rename", str(query), selected): name for query, name in rename.items()
    }
    check_names(list(selected.values()))
    return selected


def check_names(class_names: Sequence[str], images: Images | None = None) -> None:
    """Raise ``ValueError`` unless ``class_names`` has a valid name for each class."""
    if isinstance(class_names, str) or not len(class_names):
        raise ValueError(f"class_names must be a list of at least one name, got {class_names!r}")
    for index, name in enumerate(class_names):
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"class {index} has no name in class_names, got {name!r}")
        if re.fullmatch(r"n\d{8}", name):
            raise ValueError(f"class_names[{index}] must be a name, got the WordNet id {name!r}")
    if images is not None and len(images.classes) != len(class_names):
        raise ValueError(
            f"images has {len(images.classes)} classes, but there are {len(class_names)} names "
            "in class_names"
        )


def _find_class(parameter: str, query: str, names: Mapping[str, str]) -> str:
    """Return the id of the class with the id or case-insensitive name ``query``."""
    if query in names:
        return query
    keys = [key for key, name in names.items() if name.casefold() == query.casefold()]
    if len(keys) > 1:
        raise ValueError(f"invalid {parameter}: {query!r} matches more than one class: {keys}")
    if not keys:
        similar = difflib.get_close_matches(query, list(names.values()), n=1)
        hint = f"; did you mean {similar[0]!r}?" if similar else ""
        raise ValueError(f"invalid {parameter}: there is no class {query!r}{hint}")
    return keys[0]


def _select_classes(selection: int | str | Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Return the ids of the classes that a number, a list or ``"all"`` selects."""
    if selection == "all":
        keys = list(names)
    elif isinstance(selection, int):
        check_range("wanted (the number of classes)", selection, 2, len(names))
        keys = [list(names)[index * len(names) // selection] for index in range(selection)]
    else:
        queries = split_list(selection) if isinstance(selection, str) else selection
        keys = [_find_class("wanted", str(query).strip(), names) for query in queries]
        if duplicates := [key for index, key in enumerate(keys) if key in keys[:index]]:
            raise ValueError(f"invalid wanted: class {names[duplicates[0]]!r} is listed twice")
    return keys
