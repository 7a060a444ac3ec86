"""Argument validation. Every message names the parameter and the value received."""

import difflib
import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal


def check_type(name: str, value: Any, expected_type: Any, hint: str = "") -> None:
    """Raise ``ValueError`` unless the value has this type. An int is a float; a bool is neither."""
    candidate = 0.0 if type(value) is int and isinstance(0.0, expected_type) else value
    is_unexpected_bool = isinstance(value, bool) and expected_type is not bool
    if is_unexpected_bool or not isinstance(candidate, expected_type):
        type_name = expected_type.__name__ if isinstance(expected_type, type) else expected_type
        raise ValueError(f"{name} must be {type_name}, got {value!r:.200}{hint}")


def check_range(
    name: str,
    value: Any,
    low: float = 0,
    high: float = math.inf,
    *,
    strict: bool | Literal["low"] = False,
) -> None:
    """Raise ``ValueError`` unless the value is finite and from ``low`` to ``high``.

    With ``strict=True`` both bounds are exclusive; with ``strict="low"``, only the lower one.
    """
    excluded = (low,) if strict == "low" else (low, high) if strict else ()
    if not (math.isfinite(value) and low <= value <= high) or value in excluded:
        lower = f"above {low}" if strict else f"at least {low}"
        relation = "below" if len(excluded) == 2 else "at most"
        upper = "" if high == math.inf else f" and {relation} {high}"
        raise ValueError(f"{name} must be {lower}{upper}, got {value}")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise ``ValueError`` unless the value is one of the choices. It suggests a close one."""
    if value not in (choices := list(choices)):
        close = difflib.get_close_matches(str(value).lower(), map(str, choices), n=1)
        hint = f"; did you mean {close[0]!r}?" if close and isinstance(value, str) else ""
        raise ValueError(f"{name} must be one of {choices}, got {value!r}{hint}")


def check_fields(settings: Any, positive: Container[str] = ()) -> None:
    """Check a dataclass's types, and that its numbers are at least 0, or 1 if ``positive``."""
    for field in fields(settings):
        check_type(field.name, value := getattr(settings, field.name), field.type)
        if isinstance(value, int | float):
            check_range(field.name, value, int(field.name in positive))


def split_list(text: str) -> list[str]:
    """Return the stripped items of a comma list. An empty text has none."""
    return [item.strip() for item in text.split(",")] if text.strip() else []


def split_names(text: str) -> list[str]:
    """Split a list of names at commas and whitespace."""
    return [name for item in split_list(text) for name in item.split()]


def parse_names(
    name: str,
    text: str,
    choices: Collection[str] | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
) -> list[str]:
    """Return the names in a list separated by commas or spaces, in order and without repeats.

    Args:
        name: The parameter, for the error message.
        text: Such as ``"msp, knn"``.
        choices: The allowed names, if restricted. ``all`` and ``none`` then stand for these.
        groups: Other words that stand for several names.

    Raises:
        ValueError: A name is not among ``choices``.
    """
    groups = ({} if choices is None else {"all": list(choices), "none": []}) | dict(groups or {})
    words = split_names(text)
    for word in words if choices is not None else ():
        check_choice(name, word, [*groups, *(choices or ())])
    return list(dict.fromkeys(member for word in words for member in groups.get(word, [word])))
