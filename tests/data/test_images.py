from dataclasses import replace

import numpy as np
import pytest
from helpers import write_image
from PIL import Image

from oodlib import data
from oodlib.data import catalogue, voc

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def save_and_decode(image, path, **options):
    image.save(path, **options)
    return np.asarray(data.from_folder(path.parent)[0][0])


def test_hidden_system_and_non_image_files_are_skipped(photos):
    expected = data.from_folder(photos)
    for name in ("ant/._00.png", ".ipynb_checkpoints/a.png", "__MACOSX/ant/b.png"):
        write_image(photos / name, 0)
    (photos / "bee/Thumbs.db").write_text("")
    (photos / "README.txt").write_text("")
    with pytest.warns(UserWarning, match="not images: 'README.txt'$"):
        images = data.from_folder(photos)
    assert (images.ids, images.classes) == (expected.ids, ["ant", "bee", "cow"])


def test_from_folder_handles_flat_mixed_empty_and_missing_directories(photos, tmp_path):
    write_image(photos / "ant" / "Zoë 1.JPG", 0)
    flat = data.from_folder(photos / "ant")
    assert flat.labels is None and "Zoë 1.JPG" in flat.ids
    write_image(photos / "top.png", 0)
    with pytest.raises(ValueError, match="'top.png' is in none"):
        data.from_folder(photos)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="no images"):
        data.from_folder(tmp_path / "empty")
    with pytest.raises(FileNotFoundError):
        data.from_folder(tmp_path / "missing")


@pytest.mark.parametrize(
    "image",
    [Image.fromarray(GREY).convert(mode) for mode in ("L", "LA", "P", "RGBA", "CMYK")]
    + [Image.fromarray(GREY.astype(np.uint16) * 257), Image.fromarray(GREY / np.float32(255))],
    ids=lambda image: image.mode,
)
def test_all_modes_decode_to_the_same_pixels(image, tmp_path):
    assert np.array_equal(save_and_decode(image, tmp_path / "a.tiff"), np.dstack([GREY] * 3))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = save_and_decode(Image.fromarray(np.rot90(GREY)), tmp_path / "a.png", exif=exif)
    assert np.array_equal(pixels[..., 0], GREY)


def test_out_of_range_float_pixels_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="outside 0 to 1"):
        save_and_decode(Image.fromarray(GREY.astype(np.float32)), tmp_path / "a.tiff")


def test_demo_scenes_are_deterministic_and_distinct():
    benchmark = data.benchmark("demo")
    sets = [benchmark.test, *benchmark.ood.values()]
    digests = [digest for images in sets for digest in images.digests()]
    assert len(set(digests)) == len(digests)
    assert benchmark.test.checksum() == data.load("scenes", "test").checksum()
    assert not set(benchmark.train.classes) & set(benchmark.ood["new_glyphs"].classes)


def test_few_shot_samples_are_nested_and_independent_of_other_classes():
    images = catalogue.IMAGENET.load("train")
    subset = images.of_classes(images.classes[20::-10])
    assert [name.split("/")[2] for name in subset.ids] == [subset.classes[i] for i in subset.labels]
    one_shot, four_shot = subset.few_shot(1, seed=1), subset.few_shot(4, seed=1)
    assert (
        four_shot.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4 and len(set(four_shot.ids)) == 12
    )
    assert one_shot.ids == four_shot.ids[::4] != subset.few_shot(1, seed=2).ids
    assert set(one_shot.ids) < set(images.few_shot(1, seed=1).ids)
    with pytest.raises(ValueError, match="shots for class 'n.*' must be .* at most 30, got 31"):
        subset.few_shot(31, seed=1)
    with pytest.raises(ValueError, match="no class 'tench'"):
        images.of_classes(["tench"])


def test_select_single_class_skips_multi_class_images(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>11</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
    directory = tmp_path / "data/voc2007/Annotations"
    directory.mkdir(parents=True)
    for stem, names in {"000001": ["dog", "person"], "000002": ["diningtable"] * 2}.items():
        objects = "".join(
            f"<object><name>{n}</name><part><name>leg</name></part>{box}</object>" for n in names
        )
        size = "<size><width>50</width><height>60</height></size>"
        (directory / f"{stem}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    images, class_names, (annotation,) = voc.select_single_class(
        catalogue.find_dataset("voc2007").load("test"), 1
    )
    assert images.ids == ["voc2007/JPEGImages/000002.jpg"] and class_names == ["dining table"]
    assert annotation.size == (50, 60) and annotation.boxes.tolist() == [[0, 10, 30, 40]] * 2


def test_first_of_each_preserves_order(photos):
    images = replace(data.from_folder(photos), labels=np.array([2, 0, 2, 2, 1, 0] * 2))
    assert images.first_of_each(2).ids == [images.ids[row] for row in (0, 1, 2, 4, 5, 10)]
