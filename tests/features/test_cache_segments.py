"""The feature cache: incremental growth, recovery from corruption, and pruning."""

import os
import time

import numpy as np
import pytest

from oodlib._core import storage
from oodlib._core.storage import get_cache_root
from oodlib.cli import main
from oodlib.features import arrays, cache


def read_squares(numbers, computed=None, names=("x",)):
    """Return cached rows of each number's square, and record the computed numbers."""
    numbers = np.array(numbers)

    def compute_rows(rows):
        (computed if computed is not None else []).extend(numbers[rows].tolist())
        yield rows, dict.fromkeys(names, np.outer(numbers[rows] ** 2.0, np.ones(200)))

    digests = [int(number).to_bytes(32) for number in numbers]
    columns = cache.load_cached_columns('["toy"]', digests, names, compute_rows)
    assert all((column == numbers[:, None] ** 2).all() for column in columns.values())
    return columns[names[0]]


def count_cache_bytes():
    return sum(path.stat().st_size for path in get_cache_root().rglob("*") if path.is_file())


def test_cache_grows_by_the_new_rows_only():
    computed = []
    read_squares(range(300))
    initial_bytes = count_cache_bytes()
    for count in range(301, 311):
        read_squares(range(count), computed)
    assert computed == list(range(300, 310)) and count_cache_bytes() < 1.05 * initial_bytes
    assert isinstance(read_squares(range(20, 90), computed), np.memmap) and len(computed) == 10


@pytest.mark.parametrize("max_bytes", [0, 2**29])
def test_any_sequence_of_requests_computes_every_row_once(max_bytes, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_BYTES_IN_MEMORY", max_bytes)
    monkeypatch.setattr(cache, "_COPY_BYTES", 5000)
    generator, stored = np.random.default_rng(0), set()
    for _ in range(30):
        numbers, computed = generator.integers(60, size=generator.integers(1, 12)).tolist(), []
        names = [("x",), ("y",), ("x", "y")][generator.integers(3)]
        read_squares(numbers, computed, names)
        missing = {n for n in numbers for name in names if (n, name) not in stored}
        assert set(computed) == missing
        stored |= {(number, name) for number in numbers for name in names}


@pytest.mark.parametrize("name", ["digests.npy", "x.npy", "x.checksums"])
@pytest.mark.parametrize("corruption", ["empty", "truncated", "overwritten", "deleted"])
def test_corrupt_cache_file_is_recomputed(name, corruption):
    read_squares(range(1, 21))
    [path] = get_cache_root().rglob(name)
    content = path.read_bytes()
    path.unlink()
    variants = {"empty": b"", "truncated": content[:-9], "overwritten": content[:-9] + b"U" * 9}
    if corruption in variants:
        path.write_bytes(variants[corruption])
    read_squares(range(50, 55))
    computed = []
    for _ in range(2):
        read_squares(range(1, 21), computed)
    # An index is rebuilt from the request, and the rows that it lists are still intact.
    assert (20 in computed) == (name != "digests.npy") and len(computed) == len(set(computed))


def test_complete_read_only_cache_is_read(monkeypatch):
    read_squares(range(5))
    read_squares(range(9))

    def reject_write(*args, **options):
        raise PermissionError

    # Root ignores permission bits, so every write operation is patched to fail instead.
    for module, names in ((os, ["mkdir", "utime"]), (cache, ["FileLock", "write_atomically"])):
        for name in names:
            monkeypatch.setattr(module, name, reject_write)
    assert read_squares(range(9))[:, 0].tolist() == [number**2 for number in range(9)]


def test_cache_command_lists_and_prunes_by_last_use(capsys):
    read_squares(range(300))
    (old := get_cache_root() / "training" / f"{'a' * 32}.safetensors").parent.mkdir()
    for path in (old, unrelated := old.with_name("mine.safetensors")):
        path.write_bytes(bytes(2 * 10**6))
        os.utime(path, (time.time() - 40 * storage.SECONDS_PER_DAY,) * 2)
    assert main(["cache", "list"]) == 0
    lines = [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert lines == [
        "0.5 MB unused for 0 days features: toy",
        "2.0 MB unused for 40 days training checkpoint",
        "2.5 MB in 2 entries",
    ]
    assert main(["cache", "prune"]) == 0
    assert not old.exists() and any(get_cache_root().rglob("x.npy"))
    assert main(["cache", "prune", "--days", "0"]) == 0
    assert [path for path in get_cache_root().rglob("*") if path.is_file()] == [unrelated]
    assert main(["cache", "prune", "--days", "-1"]) == 1
