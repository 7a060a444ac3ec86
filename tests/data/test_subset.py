"""``oodlib data`` against a local git repository that mocks GitHub."""

import csv
import gzip
from collections import Counter

import pytest
from helpers import run_git, write_image

from oodlib import data
from oodlib.cli import main
from oodlib.data import catalogue, subset

PATHS = ["a b/één.png", "a b/2.png", "-c/3.png", "-c/4.png", "5.png"]


@pytest.fixture
def expected_files(tmp_path, monkeypatch):
    """Register a dataset whose files exist only in git history, and return their contents."""
    repo = tmp_path / "hub" / "owner" / "name"
    for seed, path in enumerate([*PATHS, "unlisted.png"]):
        write_image(repo / path, seed)
    run_git(repo, "init")
    run_git(repo, "config", "uploadpack.allowFilter", "true")
    run_git(repo, "add", ".")
    run_git(repo, "commit", "-m", "images")
    commit, contents = run_git(repo, "rev-parse", "HEAD"), {}
    with gzip.open(tmp_path / "toy.csv.gz", "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(subset.FileRecord._fields)
        for index, path in enumerate(PATHS):
            label, split = ("cat", "dog")[index % 2], "val" if index == 3 else "test"
            name, content = f"toy/{split}/{label}/{index}.png", (repo / path).read_bytes()
            blob = run_git(repo, "rev-parse", f"HEAD:{path}")[:12]
            writer.writerow([name, label, split, "owner/name", commit, path, len(content), blob])
            contents[tmp_path / "data" / name] = content
    run_git(repo, "rm", "-r", ".")
    run_git(repo, "commit", "-m", "remove images")

    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{(tmp_path / 'hub').as_uri()}/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setattr(subset, "LIST_DIRECTORY", tmp_path)
    monkeypatch.setattr(subset, "_FILES_PER_REQUEST", 2)
    entry = subset.SubsetSet("toy", "test data", "CC0")
    monkeypatch.setattr(catalogue, "CATALOGUE", {"toy": entry})
    return contents


def read_data_files(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "data").rglob("*") if path.is_file()}


def test_get_prints_size_and_terms_and_writes_files(expected_files, tmp_path, capsys):
    assert main(["data", "get", "toy"]) == 0
    stdout = capsys.readouterr().out
    assert "5 files" in stdout and "CC0" in stdout and "toy: intact" in stdout
    assert read_data_files(tmp_path) == expected_files
    assert data.load("toy", "val").labels.tolist() == [1]  # class indices are shared across splits


def test_unlisted_files_are_never_transferred(expected_files, tmp_path):
    repo = tmp_path / "hub/owner/name"
    blob = run_git(repo, "rev-parse", "HEAD~:unlisted.png")
    (repo / ".git/objects" / blob[:2] / blob[2:]).unlink()  # transferring this blob now fails
    assert main(["data", "get", "toy"]) == 0


def test_interrupted_get_resumes(expected_files, tmp_path, monkeypatch):
    write_atomically = subset.write_atomically

    def raise_on_fourth_write(path, **options):
        if len(read_data_files(tmp_path)) == 3:
            raise KeyboardInterrupt
        return write_atomically(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(subset, "write_atomically", raise_on_fourth_write)
        assert main(["data", "get", "toy"]) == 130
    inodes = {path: path.stat().st_ino for path in read_data_files(tmp_path)}
    assert main(["data", "get", "toy"]) == 0
    assert read_data_files(tmp_path) == expected_files
    assert len(inodes) == 3 and inodes == {path: path.stat().st_ino for path in inodes}


def test_get_succeeds_when_git_defaults_to_sha256(expected_files, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    assert main(["data", "get", "toy"]) == 0
    assert {path: path.read_bytes() for path in expected_files} == expected_files


def test_check_detects_a_flipped_bit_and_get_repairs_it(expected_files, tmp_path, capsys):
    main(["data", "get", "toy"])
    path, content = next(iter(expected_files.items()))
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert main(["data", "check"]) == 1
    assert "1 missing or corrupt" in capsys.readouterr().out
    assert main(["data", "get", "subset"]) == main(["data", "check", "toy"]) == 0
    assert read_data_files(tmp_path) == expected_files


def test_file_with_wrong_checksum_is_not_written(expected_files, tmp_path, capsys):
    rows = catalogue.find_dataset("toy").rows
    rows[0] = rows[0]._replace(blob="0" * 12)
    assert main(["data", "get", "toy"]) == 1
    assert "checksum" in capsys.readouterr().err and not read_data_files(tmp_path)


def test_fetch_error_names_the_missing_repository(expected_files, tmp_path, capsys):
    (tmp_path / "hub/owner").rename(tmp_path / "hub/other")
    assert main(["data", "get", "toy"]) == 1
    assert "could not fetch owner/name" in capsys.readouterr().err


def test_missing_data_raises_with_download_command(capsys):
    with pytest.raises(FileNotFoundError, match="oodlib data get imagenet imagenet21k dtd sun"):
        data.benchmark("subset")
    assert main(["data", "list"]) == 0
    assert "dtd subset absent 700 files" in " ".join(capsys.readouterr().out.split())
    assert main(["data", "get", "dtdd"]) == main(["data", "check", "dtd"]) == 1


@pytest.mark.parametrize("name", ["imagenet", "imagenet_val"])
def test_imagenet_class_order_matches_timm(name):
    from timm.data import ImageNetInfo

    assert catalogue.find_dataset(name).classes == ImageNetInfo().label_names()


def test_imagenet_val_has_five_images_of_each_class():
    counts = Counter(row.label for row in catalogue.find_dataset("imagenet_val").rows)
    assert Counter(counts.values()) == {5: 1000}


@pytest.mark.parametrize("path", sorted(subset.LIST_DIRECTORY.iterdir()), ids=lambda p: p.name)
def test_every_list_is_registered_and_pins_distinct_files(path):
    entry = catalogue.find_dataset(path.name.removesuffix(".csv.gz"))
    assert len({row.file for row in entry.rows}) == len(entry.rows)
    assert {row.file.partition("/")[0] for row in entry.rows} == {entry.name}
    assert {(len(row.commit), len(row.blob)) for row in entry.rows} == {(40, 12)}
