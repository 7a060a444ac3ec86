"""Parameter validation and Markdown rendering for the notebooks."""

import inspect
import re
import textwrap
from typing import Any

from IPython.display import Markdown

from oodlib._core.storage import SCALES
from oodlib._core.validation import check_choice, check_range, check_type

_COMMON = {"scale": SCALES, "seed": int, "device": str, "out": str | None, "overwrite": bool}
_SCALE_LABELS = {
    "demo": (
        "**Demo scale.** The results on this page come from generated scenes. They show that the "
        "code runs, and say nothing about real images."
    ),
    "subset": "**Subset scale.** The results on this page come from a subset of the real images.",
    "full": "**Full scale.** The results on this page come from the official datasets.",
}


class Parameters:
    """A validator of notebook parameters, since papermill accepts unknown names and wrong types.

    Create it from ``globals()`` directly before the parameters cell, and call :meth:`check_values`
    directly after it. papermill injects its values between the two.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._snapshot: dict[str, Any] | None = dict(namespace)

    def apply_scale_defaults(self, **defaults: tuple[Any, Any, Any]) -> None:
        """Set each parameter that is None to its (demo, subset, full) default for the scale."""
        index = SCALES.index(_check_value("scale", self._namespace["scale"], SCALES))
        for name, values in defaults.items():
            if self._namespace[name] is None:
                self._namespace[name] = values[index]

    def check_values(self, **constraints: Any) -> dict[str, Any]:
        """Validate the parameters, and return them by name.

        Each constraint is a type, or a tuple of allowed values. ``scale``, ``seed``, ``device``,
        ``out`` and ``overwrite`` are predefined.
        """
        constraints = _COMMON | constraints
        for name in self._list_assigned():
            check_choice("a parameter name", name, constraints)
        values = {n: _check_value(n, self._namespace[n], c) for n, c in constraints.items()}
        check_range("parameter seed", values["seed"])
        # In JupyterLab this cell may be rerun after later cells have defined other variables.
        self._snapshot = None
        return values

    def _list_assigned(self) -> list[str]:
        if self._snapshot is None:
            return []
        return [
            name
            for name, value in self._namespace.items()
            if not name.startswith("_")
            and value is not self
            and self._snapshot.get(name, self) is not value
        ]


def render_scale_label(scale: str) -> Markdown:
    """Return a note that states which data the page's results come from."""
    return Markdown(f"> {_SCALE_LABELS[scale]}")


def render_source(*functions: Any) -> Markdown:
    """Return the source code of functions as a Markdown code block, with one-line docstrings."""
    code = "\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    code = re.sub(r'"""(.*?)(\n(?s:.*?))?"""', r'"""\1"""', code)
    return Markdown(f"```python\n{code}```")


def _check_value(name: str, value: Any, constraint: Any) -> Any:
    if isinstance(constraint, tuple):
        check_choice(f"parameter {name}", value, constraint)
        return value
    hint = f"; -r {name} VALUE passes a string unparsed" if isinstance("", constraint) else ""
    if constraint is bool:
        hint = f"; write -p {name} True or -p {name} False, capitalised"
    check_type(f"parameter {name}", value, constraint, hint)
    return value
