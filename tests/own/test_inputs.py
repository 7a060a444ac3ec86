"""Users' directories and CSV manifests, and the splits of their images."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oodlib import data, own
from oodlib.data.images import Images

CLEAN = "path,label\nant/00.png,ant\nbee/01.png,bee\ncow/02.png,007\n"


def read_manifest(directory, text, encoding="utf-8"):
    (directory / "list.csv").write_bytes(text.encode(encoding))
    images = data.from_csv(directory / "list.csv")
    return list(images.ids), [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n").replace("/", "\\"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("path,label", '"Path","LABEL"'),
        "sep=,\nMy pets, 2024\n\n" + CLEAN.replace("\n", ",,\n,,\n\n"),
        "n,label,path\n1,ant,ant/00.png\n2,bee,bee/01.png\n3,007,cow/02.png",
    ],
)
def test_csv_dialects_give_equal_images(photos, text):
    expected = ["ant/00.png", "bee/01.png", "cow/02.png"], ["ant", "bee", "007"]
    assert read_manifest(photos, text) == read_manifest(photos, CLEAN) == expected


def test_absolute_paths_become_relative_ids(photos, tmp_path):
    assert read_manifest(tmp_path, CLEAN.replace("\n", f"\n{photos}/", 3)) == read_manifest(
        photos, CLEAN
    )


def test_csv_accepts_decomposed_accents_and_multiline_labels(photos):
    write_image(photos / "é.png", 0)
    assert read_manifest(photos, 'path,label\ne\u0301.png,"a\nb"') == (["é.png"], ["a\nb"])


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (CLEAN + "cow/05.png,é", "cp1252", "Windows-1252, so save it as CSV UTF-8"),
        (CLEAN.replace("label", ""), "utf-8", "line 2: a column has no header"),
        (CLEAN[11:], "utf-8", "needs a header"),
        (CLEAN.replace("label", "class"), "utf-8", "name the class column 'label'"),
        (CLEAN + "cow/05.png", "utf-8", "line 5: 'cow/05.png' has no label"),
        (CLEAN + "cow/5,1.png,cow", "utf-8", "line 5: more cells"),
        (CLEAN + "gone.png,cow", "utf-8", "line 5: there is no image at 'gone.png'"),
        (CLEAN + '"cow/05.png,cow\n', "utf-8", "cannot be read"),
        ("path,label\n", "utf-8", "lists no images"),
    ],
)
def test_invalid_csv_error_names_the_cause(photos, text, encoding, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_manifest(photos, text, encoding)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("1", "bmp"), ("PA", "tif"), ("YCbCr", "tif"), ("LAB", "tif"), ("I;16B", "tif"), ("I", "tif")]
    + [("I;16", "png"), ("I;16", "pgm"), ("P", "GIF"), ("RGBA", "webp"), ("CMYK", "JPEG")],
)
def test_image_modes_give_equal_pixels(mode, suffix, tmp_path):
    board = np.kron([[0, 1], [1, 0]], np.ones((16, 16), int))
    grey = 255 * board if mode == "1" else 60 + 120 * board
    if mode.startswith("I"):
        kind = {"I": "<i4", "I;16": "<u2", "I;16B": ">u2"}[mode]
        image = Image.frombytes(mode, (32, 32), (257 * grey).astype(kind).tobytes())
    else:
        image = Image.fromarray(grey.astype(np.uint8))
        image = (image.convert("RGB") if mode == "LAB" else image).convert(mode)
    image.save(tmp_path / f"a.{suffix}", lossless=True)
    actual = np.asarray(data.from_folder(tmp_path)[0][0], int)
    assert abs(actual - grey[..., None]).max() <= 2


def test_ambiguous_and_huge_images_are_refused_by_name(tmp_path):
    Image.fromarray(np.full((8, 8), -200, np.int32)).save(tmp_path / "deep.tif")
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")  # only its header is read
    errors = data.from_folder(tmp_path).faults()
    assert "outside 0 to" in errors["deep.tif"] and "178956970" in errors["huge.pgm"]


def test_classes_match_by_name(photos, tmp_path):
    (photos / "bee").rename(photos / "Bébé")
    for index, name in enumerate(["COW", unicodedata.normalize("NFD", "bébé")]):
        write_image(tmp_path / "test" / name / "a.png", 50 + index)
    write_image(tmp_path / "odd" / "test" / "loose.png", 60)
    write_image(tmp_path / "odd" / "test" / "deep" / os.fsdecode(b"caf\xe9.png"), 61)
    ood = f"{tmp_path / 'odd/test'}, {photos / 'ant'}"
    actual = own.gather(own.read_sets(str(photos), str(tmp_path / "test"), ood))
    tested = actual.images.take(np.flatnonzero(actual.table["set"] == "test"))
    assert [tested.classes[label] for label in tested.labels] == ["cow", "Bébé"]
    assert list(actual.table["set"].unique()) == ["train", "test", "test 2", "ant"]
    assert actual.images.read("test 2/deep/caf\\xe9.png").size == (96, 72)

    write_image(tmp_path / "test/dog/a.png", 9)
    with pytest.raises(ValueError, match="class 'dog', which train lacks"):
        own.gather(own.read_sets(str(photos), str(tmp_path / "test"), None))


def test_unreadable_images_are_skipped_only_when_asked(photos):
    shutil.copy(__file__, photos / "ant/broken.jpg")
    sets = own.read_sets(str(photos), None, None)
    assert len(own.gather(sets).images) == 13
    actual = own.gather(sets, skip_unreadable=True)
    assert len(actual.images) == 12
    assert actual.problems.to_numpy().tolist() == [["train", "ant/broken.jpg", "unreadable"]]


def create_images(count, classes=0):
    labels = np.arange(count) % classes if classes else None
    blank = Image.new("RGB", (1, 1))
    return Images(
        [str(index) for index in range(count)],
        lambda name: blank,
        None,
        labels,
        list("abcdefg")[:classes],
    )


@given(st.integers(70, 300), st.sampled_from([0, 50]), st.booleans(), st.integers(0, 9))
def test_split_is_independent_of_row_order(count, tested, trained_on, seed):
    trained_on = trained_on and bool(tested)
    sets = {"train": create_images(count, 7)} | ({"test": create_images(tested)} if tested else {})
    collection = own.gather(sets | {"odd": create_images(9)})
    embeddings = np.random.default_rng(seed).normal(size=(len(collection.table), 100))
    actual = collection.split(embeddings, 0.95, trained_on, seed)
    counts = actual.counts()
    assert counts.calibrate["test" if trained_on else "train"] == counts.calibrate.sum() >= 19
    assert counts.fit["train"] == counts.fit.sum() and counts.loc["odd", "pick":].sum() == 9
    assert set(actual.images.labels[actual.rows("fit")]) == set(range(7))

    moved = np.r_[7:count:1, :7] if count % 7 == 0 else np.r_[7:14, :7, 14:count]
    order = np.r_[moved, count : len(embeddings)]
    again = collection.split(embeddings[order], 0.95, trained_on, seed)
    assert list(again.table.part) == list(actual.table.part[order])


def test_exact_duplicates_are_reported_and_unused():
    collection = own.gather(
        {"train": create_images(60, 2), "test": create_images(9), "odd": create_images(6)}
    )
    embeddings = np.random.default_rng(0).normal(size=(75, 50)).astype(np.float32)
    embeddings[[40, 62, 70]] = embeddings[3] * np.float32([[1], [1 + 2e-7], [1 - 2e-7]])
    actual = collection.split(embeddings)
    assert list(actual.table.index[actual.table.part == "unused"]) == [40, 62, 70]
    assert list(actual.problems.path) == ["40", "2", "1"]
    assert set(actual.problems.problem) == {"the same image as train/3"}


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"train": 30}, {}, "needs 19 images to calibrate on"),
        ({"train": 150}, {"tpr": 0.99}, "needs 99 images"),
        ({"train": 99}, {"trained_on": True}, "need test images"),
        ({"train": 99, "odd": 3}, {}, "odd needs at least 4"),
    ],
)
def test_too_few_images_are_refused(sizes, options, message):
    collection = own.gather({name: create_images(size) for name, size in sizes.items()})
    with pytest.raises(ValueError, match=message):
        collection.split(
            np.random.default_rng(0).normal(size=(len(collection.table), 100)), **options
        )
