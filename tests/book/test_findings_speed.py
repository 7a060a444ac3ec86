import pandas as pd
import pytest

from oodlib.book.findings import speed


def compute_speedups(*rows):
    timings = pd.DataFrame(rows, columns=["path", "size", "baseline"]).assign(ours=2.0)
    return speed.compute_speedups(timings, ["small"])


def test_target_depends_on_path_and_input_size():
    main, small = compute_speedups(
        ("KNN", "large", 6),
        ("KNN", "small", 3),
        ("MSP", "large", 1),
        ("OCO step", None, 8),
        ("Folders, a pass for each", "small", 30),
    )
    assert main.index.tolist() == ["KNN", "MSP", "OCO step", "Folders, a pass for each"]
    assert main[["ratio", "target"]].to_numpy().tolist() == [[3, 2], [0.5, 1], [4, 5], [15, 10]]
    assert small[["ratio", "target"]].to_dict("index") == {"KNN": {"ratio": 1.5, "target": 1}}


@pytest.mark.parametrize(
    ("size", "baseline", "expected"),
    [("large", 4, []), ("large", 3.99, ["KNN"]), ("small", 2, []), ("small", 1.99, ["KNN"])],
)
def test_speedup_target_is_inclusive(size, baseline, expected):
    speedups = compute_speedups(("KNN", size, baseline))[size == "small"]
    assert len(speedups) == 1
    assert speed.find_missed_targets(speedups).index.tolist() == expected


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.29, "met"), (0.3, "missed"), (float("nan"), "missed")]
)
def test_latency_target_is_exclusive(seconds, expected):
    assert speed.classify_latency("oodlib --help", seconds) == expected
