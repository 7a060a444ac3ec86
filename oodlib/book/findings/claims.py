"""Verdicts on a paper's claims, each derived from its preconditions and its checks."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
from IPython.display import Markdown

from oodlib.reporting import format_estimate

# An outcome, which is NOT_RUN or a result of classify_gain, and a description of the evidence.
Check = tuple[str, str]
NOT_RUN = "not run"
# A claim's source. Only PAPER's claims count for or against a paper.
PAPER, THIRD_PARTY, BOOK = "the paper", "a third party", "this book"
NOT_TESTED = "not tested"

# The verdict that each outcome gives a claim. The first that occurs among its checks decides.
_VERDICTS = {
    "does not hold": "not reproduced",
    NOT_RUN: NOT_TESTED,
    "undecided": "inconclusive",
    "holds": "reproduced",
}
_ICONS = {"reproduced": "✓", "not reproduced": "✗", "inconclusive": "?", NOT_TESTED: "○"}
_RELATIONS = {"at least": operator.ge, "above": operator.gt, "under": operator.lt}


@dataclass(frozen=True)
class Precondition:
    """A requirement that a run must meet to be a valid test of a claim.

    Attributes:
        name: The quantity, with its unit.
        value: Its measured value, or None if the records lack it.
        bound: The required value.
        relation: How ``value`` must compare with ``bound``.
    """

    name: str
    value: float | None
    bound: float
    relation: Literal["at least", "above", "under"] = "at least"

    @property
    def is_met(self) -> bool:
        # Rounded, so that a difference of two accuracies can equal its bound.
        is_satisfied = _RELATIONS[self.relation]
        return self.value is not None and is_satisfied(round(self.value, 9), self.bound)


@dataclass(frozen=True)
class Claim:
    """A claim with its evidence.

    Attributes:
        text: The claim, as Markdown.
        source: ``PAPER``, ``THIRD_PARTY`` or ``BOOK``.
        checks: One for each quantity that the claim says is positive.
        preconditions: Unless all are met, the checks do not count.
    """

    text: str
    source: str
    checks: Sequence[Check]
    preconditions: Sequence[Precondition] = ()

    @property
    def verdict(self) -> str:
        """``reproduced``, ``not reproduced``, ``inconclusive`` or ``not tested``."""
        if not (self.checks and all(item.is_met for item in self.preconditions)):
            return NOT_TESTED
        return _VERDICTS[combine_outcomes(outcome for outcome, _ in self.checks)]


def classify_gain(gain: "pd.Series[float]") -> str:
    """Return the outcome of a claimed gain, from the ``low`` and ``high`` of its interval."""
    return "holds" if gain["low"] > 0 else "does not hold" if gain["high"] < 0 else "undecided"


def check_gain(label: str, gain: "pd.Series[float]", margin: float = 0) -> Check:
    """Return the check that the confidence interval of ``gain`` lies above ``-margin``."""
    return classify_gain(gain + margin), f"{label}: {format_estimate(gain, signed=True)}"


def combine_outcomes(outcomes: Iterable[str]) -> str:
    """Return the worst outcome: a conjunction holds only if all of its parts hold."""
    return min(outcomes, key=list(_VERDICTS).index)


def format_tally(claims: Sequence[Claim]) -> str:
    """Return a Markdown sentence that counts the verdicts, with the paper's own claims apart."""
    sentences = []
    for label, is_from_paper in (("from the paper", True), ("from other sources", False)):
        counts = Counter(c.verdict for c in claims if (c.source == PAPER) == is_from_paper)
        if tally := ", ".join(f"{counts[name]} {name}" for name in _ICONS if counts[name]):
            sentences.append(f"[The claims](#the-claims) {label}: {tally}.")
    return " ".join(sentences)


def render_claims(claims: Sequence[Claim]) -> Markdown:
    """Return a table of the preconditions, then the numbered claims with verdicts and checks."""
    preconditions = dict.fromkeys(item for claim in claims for item in claim.preconditions)
    labels = {item: f"P{number}" for number, item in enumerate(preconditions, start=1)}
    lines = ["| Precondition | Required | Measured | Met |", "|---|---|--:|---|"] if labels else []
    for item, label in labels.items():
        measured = "not measured" if item.value is None else _format_number(item.value)
        required = f"{item.relation} {_format_number(item.bound)}"
        cells = f"{label}. {item.name}", required, measured, "yes" if item.is_met else "**no**"
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for number, claim in enumerate(claims, start=1):
        lines.append(f"{number}. {claim.text} (source: {claim.source}): **{claim.verdict}**.")
        unmet = [labels[item] for item in labels if item in claim.preconditions and not item.is_met]
        if unmet:
            lines[-1] += f" Unmet: {', '.join(unmet)}. Measured anyway:"
        for outcome, text in claim.checks:
            # An invalid test's checks get no icon, which would read as a verdict.
            lines.append(f"    - {text}" if unmet else f"    - {_ICONS[_VERDICTS[outcome]]} {text}")
    verdicts = [[claim.text, claim.source, claim.verdict] for claim in claims]
    return Markdown("\n".join(lines), metadata={"verdicts": verdicts})


def format_scoreboard(pages: Mapping[str, Any]) -> str:
    """Return Markdown tables of the :func:`render_claims` outputs in notebooks, keyed by path."""
    tables: dict[str, list[str]] = {}
    hypotheses = []
    for path, page in pages.items():
        outputs = (output for cell in page["cells"] for output in cell.get("outputs", ()))
        metadata = (output.get("metadata", {}).get("text/markdown", {}) for output in outputs)
        for text, source, verdict in (row for m in metadata for row in m.get("verdicts", ())):
            paper = "".join(page["cells"][0]["source"]).lstrip("# ").partition(":")[0]
            label = f"{_ICONS[verdict]} {verdict}".replace(" ", "\N{NO-BREAK SPACE}")
            link = f"[{label}]({path}#the-claims)"
            if source == BOOK:
                hypotheses.append(f"| {text} | {paper} | {link} |")
            else:
                tables.setdefault(f"{paper} | Source", []).append(f"| {text} | {source} | {link} |")
    tables["This book's own hypotheses | About"] = hypotheses
    blocks = [
        "\n".join([f"| {header} | Verdict |", "|---|---|---|", *rows])
        for header, rows in tables.items()
        if rows
    ]
    return "\n\n".join(blocks or ["The findings were not executed in this build."]) + "\n"


def _format_number(value: float) -> str:
    """Format with thousands separators and at most one decimal."""
    return f"{value:z,.1f}".removesuffix(".0").replace("-", "\N{MINUS SIGN}")
