"""The verdict rules that all chapters share."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodlib.book.findings import claims
from oodlib.book.findings.claims import BOOK, NOT_RUN, PAPER, THIRD_PARTY, Claim, Precondition

HOLDS, FAILS, UNDECIDED = ("holds", "a"), ("does not hold", "b"), ("undecided", "c")
MISSING = (NOT_RUN, "d")
MET, UNMET = Precondition("Seeds", 3, 3), Precondition("Classes", 100, 1000)
CLAIMS = [
    Claim("A", PAPER, [HOLDS], [MET]),
    Claim("B", PAPER, [FAILS], [MET, UNMET]),
    Claim("C", THIRD_PARTY, [UNDECIDED]),
    Claim("D", BOOK, [FAILS]),
]


def test_outcome_follows_the_interval():
    gains = pd.DataFrame({"low": [0.01, -0.01, -0.02, 0], "high": [0.02, 0.01, -0.01, 0]})
    actual = gains.apply(claims.classify_gain, axis=1).tolist()
    assert actual == ["holds", "undecided", "does not hold", "undecided"]


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([HOLDS, HOLDS], "reproduced"),
        ([HOLDS, UNDECIDED], "inconclusive"),
        ([HOLDS, UNDECIDED, MISSING], "not tested"),
        ([HOLDS, UNDECIDED, MISSING, FAILS], "not reproduced"),
        ([], "not tested"),
    ],
)
def test_valid_test_has_the_verdict_of_its_worst_check(checks, expected):
    assert Claim("A", PAPER, checks, [MET]).verdict == expected


@given(st.lists(st.sampled_from([HOLDS, FAILS, UNDECIDED, MISSING])))
def test_unmet_precondition_overrides_every_outcome(checks):
    assert Claim("A", PAPER, checks, [MET, UNMET]).verdict == "not tested"


@pytest.mark.parametrize(
    ("relation", "expected"),
    [("at least", [0, 1, 1, 0, 0]), ("above", [0, 0, 1, 0, 0]), ("under", [1, 0, 0, 0, 0])],
)
def test_precondition_compares_its_value_with_its_bound(relation, expected):
    values = 2, 3, 4, None, float("nan")
    assert [Precondition("x", value, 3, relation).is_met for value in values] == expected


def test_page_shows_measured_values_and_no_icon_for_an_invalid_test():
    assert claims.render_claims(CLAIMS[:2]).data.splitlines()[2:] == [
        "| P1. Seeds | at least 3 | 3 | yes |",
        "| P2. Classes | at least 1,000 | 100 | **no** |",
        "",
        "1. A (source: the paper): **reproduced**.",
        "    - ✓ a",
        "2. B (source: the paper): **not tested**. Unmet: P2. Measured anyway:",
        "    - b",
    ]


def test_tally_counts_the_papers_claims_apart():
    assert claims.format_tally(CLAIMS).replace("[The claims](#the-claims) ", "") == (
        "from the paper: 1 reproduced, 1 not tested. "
        "from other sources: 1 not reproduced, 1 inconclusive."
    )


def test_scoreboard_has_a_separate_table_of_the_books_hypotheses():
    output = {"metadata": {"text/markdown": claims.render_claims(CLAIMS).metadata}}
    page = {"cells": [{"source": "# X: the findings"}, {"outputs": [output]}]}
    tables = claims.format_scoreboard({"x.ipynb": page}).split("\n\n")
    first_cells = [[row.split(" | ")[0] for row in table.splitlines()[2:]] for table in tables]
    assert first_cells == [["| A", "| B", "| C"], ["| D"]]
