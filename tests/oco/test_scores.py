from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oodlib import oco


def create_votes(classes, confidences, overall=0.5):
    classes = np.asarray(classes)
    overall = np.broadcast_to(overall, len(classes))
    return oco.Votes(classes, np.asarray(confidences), classes[:, 0], overall, None)


def compute_reference_score(classes, confidences, overall, training, pattern=Counter):
    evidence = {c: max(confidences[classes == c]) for c in classes}
    top_class = max(evidence, key=evidence.get)
    p = evidence.pop(top_class)
    if not evidence:
        return overall * p
    if pattern(classes) not in [pattern(row) for row in training]:
        return p
    return np.mean([p * e + p * (1 - e) + (1 - p) * e for e in evidence.values()])


def test_scores_match_worked_example():
    table = oco.build_table(np.array([[9, 2, 2, 4], [4, 2, 9, 2], [7, 7, 7, 7]]))
    assert table.patterns.tolist() == [[2, 2, 4, 9]]
    # The most confident class is not the one with the most votes.
    votes = create_votes([[2, 9, 2, 4], [2, 9, 4, 4], [7, 7, 7, 7]], [[0.5, 0.8, 0.1, 0.3]] * 3)
    assert oco.scenarios(votes, table).tolist() == [1, 2, 0]
    np.testing.assert_allclose(oco.score(votes, table), [0.88, 0.8, 0.4])


@given(st.integers(0, 999), st.integers(1, 7), st.integers(1, 5), st.integers(0, 40))
def test_scores_match_reference_loop(seed, slots, classes, training_count):
    rng = np.random.default_rng(seed)
    training, test = (300 * rng.integers(classes, size=(n, slots)) for n in (training_count, 30))
    votes = create_votes(test, rng.choice([0.2, 0.5, 0.9, 1.0], test.shape), rng.random(30))
    table = oco.build_table(training)
    rows = list(zip(test, votes.confidences, votes.overall, strict=True))
    controls = table.controls(300 * classes)
    for variant, training_votes, pattern in (
        (table, training, Counter),
        (controls["uncounted"], training, set),
        (controls["empty"], [], Counter),
        (controls["permuted"], controls["permuted"].patterns, Counter),
    ):
        expected = [compute_reference_score(*row, training_votes, pattern) for row in rows]
        np.testing.assert_allclose(oco.score(votes, variant), expected)
    single, typical, atypical = oco.formulas(votes)
    assert (single <= atypical).all() and (atypical <= typical + 1e-15).all()


def test_permuted_table_preserves_vote_counts_but_not_classes():
    training = np.random.default_rng(0).integers(3, size=(50, 6)) + np.arange(50)[:, None]
    table = oco.build_table(training)
    permuted = table.controls(60, seed=1)["permuted"]
    before, after = ([sorted(Counter(r).values()) for r in t.patterns] for t in (table, permuted))
    assert before == after and permuted.holds(training).mean() < 0.1 < table.holds(training).mean()


def test_table_rejects_mismatched_slot_count():
    with pytest.raises(ValueError, match=r"slot count of classes must be one of \[2\], got 3"):
        oco.build_table(np.array([[0, 1]])).holds(np.array([[0, 1, 1]]))
