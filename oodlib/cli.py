"""The ``oodlib`` command. Imports are lazy, so that ``--help`` is fast."""

__lazy_modules__ = ["oodlib.data", "oodlib.data.csv_manifest", "yaml"]

import argparse
import csv
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

import oodlib
from oodlib._core.storage import (
    SCALES,
    get_book_root,
    get_cache_root,
    get_data_root,
    write_atomically,
)
from oodlib.data import catalogue
from oodlib.data.csv_manifest import escape_formula
from oodlib.features.cache_entries import CacheEntry, list_entries, prune_entries


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default ``sys.argv``; return the exit status."""
    options = _build_parser().parse_args(arguments)
    try:
        return int(options.handler(options) or 0)
    except BrokenPipeError:  # the reader, such as head, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"oodlib: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\noodlib: interrupted", file=sys.stderr)
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="oodlib", description="Build the book, download data, run sweeps and score images."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    book = commands.add_parser("book", help="execute the notebooks and build the site")
    book.add_argument("--scale", choices=SCALES, default="demo", help="default: demo")
    book.add_argument(
        "--only", metavar="NAME", action="append", help="execute only this notebook; repeatable"
    )
    book.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default="_build",
        help="the site goes to DIR/html (default: _build)",
    )
    book.add_argument(
        "--jobs", metavar="N", type=int, help="parallel jobs (default: up to 4 at demo, else 1)"
    )
    book.set_defaults(handler=_build_book)
    _add_sweep_arguments(commands.add_parser("sweep", help="run a parameter grid into one table"))

    data = commands.add_parser("data", help="list, download or verify the datasets")
    actions = data.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("list", help="show each dataset's status").set_defaults(handler=_list_data)
    get = actions.add_parser("get", help="download missing or corrupt files")
    get.add_argument("names", metavar="NAME", nargs="+", help="a dataset, or a scale's datasets")
    get.set_defaults(handler=_download_data)
    check = actions.add_parser("check", help="verify the files")
    check.add_argument("names", metavar="NAME", nargs="*", help="default: all that are present")
    check.set_defaults(handler=_verify_data)

    score = commands.add_parser("score", help="print path,score,in_distribution for each image")
    score.add_argument("detector", type=Path, help="a saved detector.safetensors")
    score.add_argument("images", type=Path, help="a directory (searched recursively) or an image")
    score.add_argument("--weights", type=Path, help="the custom weights used for fitting, if any")
    score.add_argument("--device", default="auto", help="auto (the default), cpu or cuda")
    score.add_argument("--skip-unreadable", action="store_true", help="report them and continue")
    score.add_argument(
        "--bit-depth", metavar="N", type=int, help="of 16-bit files, if none was used for fitting"
    )
    score.set_defaults(handler=_score_images)

    cache = commands.add_parser("cache", help="list or prune cached features and checkpoints")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("list", help="show each entry's size and age").set_defaults(
        handler=_list_cache
    )
    prune = actions.add_parser("prune", help="remove entries that were not used recently")
    prune.add_argument(
        "--days", metavar="N", type=float, default=30, help="unused for (default: 30; 0 is all)"
    )
    prune.set_defaults(handler=_prune_cache)

    notebooks = commands.add_parser("notebooks", help="copy the notebooks to a directory")
    notebooks.add_argument("directory", metavar="DIR", type=Path)
    notebooks.set_defaults(handler=_copy_notebooks)
    return parser


def _add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    pairs: dict[str, Any] = {"nargs": 2, "action": "append", "default": []}
    parser.add_argument("notebook", metavar="NOTEBOOK", help="a name such as locoop, or a file")
    parser.add_argument("-p", metavar=("NAME", "A,B"), help="values to try; repeatable", **pairs)
    parser.add_argument("-r", metavar=("NAME", "TEXT"), help="one value; commas are kept", **pairs)
    parser.add_argument("-y", metavar="YAML", help="parameters for every run, such as lists")
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: runs/sweeps/NOTEBOOK")
    scheduler = parser.add_mutually_exclusive_group()
    scheduler.add_argument("--jobs", metavar="N", type=int, default=1, help="parallel local runs")
    scheduler.add_argument(
        "--slurm", metavar="OPTION=VALUE", nargs="*", help="as Slurm jobs, with sbatch's options"
    )
    parser.set_defaults(handler=_run_sweep)


def _run_sweep(options: argparse.Namespace) -> bool:
    from oodlib.book import sweep  # needs jupytext, which GPU images lack

    try:
        fixed = yaml.safe_load(options.y or "{}")
    except yaml.YAMLError as error:
        raise ValueError(f"-y must be valid YAML, got {options.y!r}: {error}") from None
    if not isinstance(fixed, dict):
        raise ValueError(f"-y must be a mapping such as 'options: {{k: 10}}', got {options.y!r}")
    pairs = [(name, sweep.parse_values(values)) for name, values in options.p]
    pairs += [(name, [value]) for name, value in (*options.r, *fixed.items())]
    if len(grid := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"parameter {name!r} is given twice; use one -p {name} A,B")
    if any("=" not in option for option in options.slurm or ()):
        raise ValueError(f"--slurm takes sbatch's options as in time=4:00:00, got {options.slurm}")
    slurm = None if options.slurm is None else dict(item.split("=", 1) for item in options.slurm)

    out = (options.out or Path("runs", "sweeps", Path(options.notebook).stem)).expanduser()
    points = sweep.list_points(options.notebook, grid, out)
    sweep.check_table_is_unedited(out)
    finished = sweep.run_points(points, options.jobs, slurm)
    sweep.write_table(points, out)
    print(f"The table is {out / 'sweep.csv'}")
    return not finished


def _score_images(options: argparse.Namespace) -> None:
    if not options.images.expanduser().exists():  # fail before the slow import of torch
        raise FileNotFoundError(f"there is no directory or image at {options.images}")
    shipped = oodlib.shipping.load(options.detector, options.weights, options.device)
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    writer, skipped = csv.writer(sys.stdout, lineterminator="\n"), 0
    writer.writerow(["path", "score", "in_distribution"])
    chunks = shipped.score_files(options.images, options.skip_unreadable, options.bit_depth)
    for predictions, messages in chunks:
        writer.writerows((escape_formula(path, is_path=True), *rest) for path, *rest in predictions)
        sys.stdout.flush()
        skipped += len(messages)
        for message in messages:
            print(f"oodlib: skipped: {message}", file=sys.stderr)
    if skipped:
        print(f"oodlib: files skipped: {skipped:,}", file=sys.stderr)


def _list_cache(options: argparse.Namespace) -> None:
    print(f"Cache: {get_cache_root()} (set OODLIB_CACHE to move it)")
    _print_cache_entries(list_entries(), "Total")


def _prune_cache(options: argparse.Namespace) -> None:
    _print_cache_entries(prune_entries(options.days), "Removed")


def _print_cache_entries(entries: Sequence[CacheEntry], label: str) -> None:
    for path, description, byte_count, unused_days in entries:
        size = f"{byte_count / 1e6:>10,.1f} MB"
        print(f"{path.name[:12]} {size}  unused for {unused_days:>3.0f} days  {description}")
    total = sum(entry.byte_count for entry in entries)
    print(f"{label}: {total / 1e6:,.1f} MB in {len(entries):,} entries")


def _copy_notebooks(options: argparse.Namespace) -> None:
    directory, sources = options.directory.expanduser(), get_book_root() / "notebooks"
    files = [*sources.glob("*.ipynb"), *sources.glob("*.py"), get_book_root() / "jupytext.toml"]
    contents = {directory / file.name: file.read_bytes() for file in sorted(files)}
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise ValueError(
                f"{target} differs from the book's copy; move it, or choose another DIR"
            )
    for target, content in contents.items():
        with write_atomically(target) as temporary_path:
            temporary_path.write_bytes(content)
    print(f"The notebooks are in {directory}")


def _build_book(options: argparse.Namespace) -> None:
    from oodlib.book.site import build_site  # needs jupytext, which GPU images lack

    site = build_site(options.out, options.scale, options.only, jobs=options.jobs)
    print(f"The book is at {site / 'index.html'}")


def _list_data(options: argparse.Namespace) -> None:
    print(f"Data root: {get_data_root()} (set OODLIB_DATA to move it)\n")
    for entry in _resolve_datasets(SCALES):
        missing, total = len(entry.find_invalid_files()), len(entry.list_files())
        state = "absent" if missing == total else "partial" if missing else "ready"
        print(f"{entry.name:<18} {entry.scale:<7} {state:<8} {entry.size:<22} {entry.description}")
    print("\nTo download: oodlib data get NAME, or oodlib data get subset")


def _download_data(options: argparse.Namespace) -> int:
    failed = False
    for entry in _resolve_datasets(options.names):
        print(
            f"{entry.name}: {entry.description}\n  Size: {entry.size}\n  Terms: {entry.terms}",
            flush=True,
        )
        try:
            entry.download_files()
            failed |= _report_status(entry, entry.find_invalid_files())
        except OSError as error:  # one failed download must not block the others
            print(f"oodlib: {error}", file=sys.stderr)
            failed = True
    return failed


def _verify_data(options: argparse.Namespace) -> int:
    failed = False
    for entry in _resolve_datasets(options.names or ["subset", "full"]):
        if options.names or any((get_data_root() / file).exists() for file in entry.list_files()):
            failed |= _report_status(entry, entry.find_invalid_files(verify_checksums=True))
        else:
            print(f"{entry.name}: absent")
    return failed


def _report_status(entry: catalogue.Entry, invalid_files: list[str]) -> bool:
    """Print the result of verifying a dataset, and return whether it failed."""
    if invalid_files:
        summary = f"{len(invalid_files):,} missing or corrupt, such as {invalid_files[0]}"
        print(f"{entry.name}: {summary}. Run: oodlib data get {entry.name}")
    else:
        print(f"{entry.name}: intact")
    return bool(invalid_files)


def _resolve_datasets(names: Sequence[str]) -> list[catalogue.Entry]:
    """Return the catalogue entries of dataset names. A scale expands to all its datasets."""
    by_scale = {s: [e for e in catalogue.CATALOGUE.values() if e.scale == s] for s in SCALES}
    groups = (by_scale[n] if n in SCALES else [catalogue.find_dataset(n)] for n in names)
    return [entry for group in groups for entry in group]
