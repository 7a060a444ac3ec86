"""Decoding of image files from cameras, scanners and phones."""

import struct
import warnings
import zlib

import numpy as np
import pytest
import tifffile
from helpers import build_report, create_backbone
from PIL import Image
from synthetic_files import create_image, create_swapped_profile, write_images, write_weights

import oodlib
from oodlib import data, detectors, own, shipping
from oodlib.cli import main
from oodlib.data import pixels

RAMP = np.tile(np.arange(256), (4, 1))


def read_pixels(directory, index=0, **options):
    return np.asarray(data.from_folder(directory, **options)[index][0], int)


def scale_ramp(bit_count):
    return np.rint(RAMP / 255 * (2**bit_count - 1)).astype(np.uint16)


def write_deep_colour_png(path, samples):
    def encode_chunk(chunk_type, content):
        checksum = zlib.crc32(chunk_type + content)
        return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", samples.shape[1], len(samples), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks))


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("file_type", ["grey png", "colour png", "colour tiff", "deflated tiff"])
def test_sixteen_bit_files_keep_all_grey_levels(bit_count, file_type, tmp_path):
    colour = np.dstack([scale_ramp(bit_count)] * 3)
    if file_type == "grey png":
        Image.fromarray(scale_ramp(bit_count)).save(tmp_path / "a.png")
    elif file_type == "colour png":
        write_deep_colour_png(tmp_path / "a.png", colour)
    else:
        compression = "zlib" if file_type == "deflated tiff" else None
        tifffile.imwrite(tmp_path / "a.tif", colour, photometric="rgb", compression=compression)
    assert (read_pixels(tmp_path) == RAMP[..., None]).all()


def test_inferred_bit_depth_is_shared_unless_a_file_declares_one(tmp_path):
    Image.fromarray(scale_ramp(12)).save(tmp_path / "a.png")
    Image.fromarray(scale_ramp(12) // 5).save(tmp_path / "b dark.png")
    tifffile.imwrite(tmp_path / "c.tif", scale_ramp(10), extratags=[(281, "H", 1, 1023)])
    (tmp_path / "d.pgm").write_bytes(b"P5 256 4 1023\n" + scale_ramp(10).astype(">u2").tobytes())
    assert [read_pixels(tmp_path, index).max() for index in range(4)] == [255, 51, 255, 255]
    assert read_pixels(tmp_path, bit_depth=14).max() == 64
    with pytest.raises(ValueError, match="sample 4095 exceeds bit_depth=10"):
        read_pixels(tmp_path, bit_depth=10)
    with pytest.raises(ValueError, match="set bit_depth"):
        oodlib.extract(create_backbone(), [Image.fromarray(scale_ramp(12))])


def test_bit_depth_is_saved_with_the_detector_and_keys_the_cache(tmp_path):
    for seed, (name, shift) in enumerate({"train": 4, "held_out": 4, "dark": 1}.items()):
        (tmp_path / name).mkdir()
        for index in range(5):
            grey = np.asarray(create_image([seed, index]).convert("L"), np.uint16)
            Image.fromarray(grey << shift).save(tmp_path / name / f"{index}.png")
    weights = write_weights(tmp_path / "weights.safetensors")
    backbone = shipping.open_backbone("test_resnet", weights)
    train, held_out, dark = (
        oodlib.extract(backbone, tmp_path / name) for name in ("train", "held_out", "dark")
    )
    detector = detectors.create("knn").fit(train).calibrate(held_out, 0.8)
    with pytest.raises(ValueError, match="bit_depth 10 instead of 12"):
        detector.score(dark)
    rescaled = oodlib.extract(backbone, data.from_folder(tmp_path / "dark", bit_depth=12))
    assert not np.allclose(rescaled.embeddings, dark.embeddings)
    detector.save(tmp_path / "d.safetensors")
    shipped = shipping.load(tmp_path / "d.safetensors", weights)
    [(predictions, _)] = shipped.score_files(tmp_path / "dark")
    for scores in (shipped.score(tmp_path / "dark"), [row.score for row in predictions]):
        np.testing.assert_allclose(scores, detector.score(rescaled), rtol=1e-4)


def test_white_is_zero_tiff_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", scale_ramp(16), photometric="miniswhite")
    tifffile.imwrite(tmp_path / "b.tif", RAMP.astype(np.uint8), photometric="miniswhite")
    for index in (0, 1):
        assert (read_pixels(tmp_path, index) == 255 - RAMP[..., None]).all()


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "png"), ("RGBA", "png"), ("P", "png"), ("RGB", "tif")]
)
def test_icc_profile_is_converted_to_srgb(mode, suffix, tmp_path):
    image = create_image(0).convert(mode)
    image.save(tmp_path / f"a.{suffix}", icc_profile=create_swapped_profile())
    expected = np.asarray(image.convert("RGB"), int)
    assert np.abs(read_pixels(tmp_path) - expected[..., ::-1]).max() <= 2
    benchmark_images = data.images.load_benchmark_files(tmp_path, [f"a.{suffix}"])
    assert (np.asarray(benchmark_images[0][0]) == expected).all()


def test_corrupt_icc_profile_is_ignored(tmp_path):
    create_image(0).save(tmp_path / "a.png", icc_profile=b"not a profile")
    assert (read_pixels(tmp_path) == np.asarray(create_image(0))).all()


def test_orientation_is_applied_despite_mistyped_exif_tag(tmp_path):
    entries = struct.pack("<HHLHH", 274, 3, 1, 6, 0) + struct.pack("<HHL4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<LH", 8, 2) + entries + bytes(4)
    create_image(0).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(read_pixels(tmp_path) - np.rot90(create_image(0), -1)).mean() < 2


def test_heic_orientation_is_applied(tmp_path):
    pixels._register_formats()
    exif = Image.Exif()
    exif[274] = 6
    create_image(0, (96, 72)).save(
        tmp_path / "IMG.HEIC", exif=exif.tobytes(), quality=-1, chroma=444
    )
    assert np.abs(read_pixels(tmp_path) - np.rot90(create_image(0, (96, 72)), -1)).mean() < 2


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_pages_are_separate_images_in_one_group(suffix, tmp_path):
    pages = [Image.new("L", (8, 8), level) for level in (10, 120, 240)]
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    pages[0].save(tmp_path / f"a/stack.{suffix}", save_all=True, append_images=pages[1:])
    pages[1].save(tmp_path / "b/single.png")
    images = data.from_folder(tmp_path)
    assert images.ids == [f"a/stack.{suffix}{end}" for end in ("", "#2", "#3")] + ["b/single.png"]
    assert [np.mean(image) for image in images.pictures()] == [10, 120, 240, 120]
    assert images.labels.tolist() == [0, 0, 0, 1] and len(set(images.digests())) == 4
    assert len({images.get_group(image_id) for image_id in images.ids[:3]} - {None}) == 1


def test_previews_are_skipped_and_page_limit_is_enforced(tmp_path, monkeypatch):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(np.full((4, 4), 9, np.uint8), subfiletype=1)
        writer.write(np.full((16, 16), 200, np.uint8))
    assert len(data.from_folder(tmp_path)) == 1 and read_pixels(tmp_path).mean() == 200
    monkeypatch.setattr(pixels, "MAX_PAGES", 1)
    assert "at most 1, got 2" in data.from_folder(tmp_path).faults()["a.tif"]


def test_every_file_is_scored_or_reported_as_skipped(tmp_path, capfd):
    weights = write_weights(tmp_path / "weights.safetensors")
    backbone = shipping.open_backbone("test_resnet", weights)
    train, held_out = (
        oodlib.extract(backbone, write_images(tmp_path / str(seed), 4, seed)) for seed in (0, 1)
    )
    detectors.create("knn").fit(train).calibrate(held_out, 0.8).save(tmp_path / "d.safetensors")
    queries = write_images(tmp_path / "new", 1, 2)
    for name in ("IMG_0001", "raw.dng", "scan.dcm"):
        create_image(3).save(queries / name, "TIFF")
    (queries / "notes.txt").write_text("text")
    command = ["score", str(tmp_path / "d.safetensors"), str(queries), "--weights", str(weights)]
    assert main(command) == 1 and "raw.dng: camera raw" in capfd.readouterr().err
    assert main([*command, "--skip-unreadable"]) == 0
    output = capfd.readouterr()
    assert [line.split(",")[0] for line in output.out.split()] == ["path", "0000.png", "IMG_0001"]
    assert all(text in output.err for text in ("raw.dng", "scan.dcm", "notes.txt", "skipped: 3"))

    with pytest.warns(UserWarning, match="1 files .* are not images: 'notes.txt'"):
        data.from_folder(queries)
    problems = own.gather(own.read_sets(queries, None, None), skip_unreadable=True).problems
    assert sorted(problems.path) == ["notes.txt", "raw.dng", "scan.dcm"]


def test_postscript_is_never_interpreted(tmp_path):
    create_image(0).save(tmp_path / "a.png", "EPS")
    assert "cannot identify" in data.from_folder(tmp_path).faults()["a.png"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_csv_labels_are_independent_of_case_and_encoding(encoding, tmp_path):
    write_images(tmp_path, 3)
    text = ",path,label\r\n0,0000.png,café\r\n1,0001.png,dog\r\n2,0002.png,CAFE\u0301\r\n"
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    images = data.from_csv(tmp_path / "list.csv")
    assert images.classes == ["café", "dog"] and images.labels.tolist() == [0, 1, 0]
    (tmp_path / "list.csv").write_text(",path\n0,0000.png\n1,0001.png\n")
    assert data.from_csv(tmp_path / "list.csv").labels is None


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(20_000, 2), (1, 30_000)])
def test_thin_image_is_resized_in_bounded_memory(crop_mode, size, tiny_resnet, monkeypatch):
    pixel_counts, resize = [], Image.Image.resize

    def record_resize(image, size, *args, **options):
        pixel_counts.append(size[0] * size[1])
        return resize(image, size, *args, **options)

    monkeypatch.setattr(Image.Image, "resize", record_resize)
    backbone = oodlib.load_backbone(tiny_resnet).with_preprocessing({"crop_mode": crop_mode})
    prepared = backbone.prepare(Image.new("RGB", size, (200, 100, 50)))
    assert prepared.shape == (3, 64, 64) and max(pixel_counts) < 10**6
    assert [200, 100, 50] in prepared.flatten(1).T.tolist()
    with pytest.raises(ValueError, match="aspect ratio of up to 100"):
        backbone.with_transform(abs).prepare(Image.new("RGB", size))


@pytest.mark.parametrize("setting", [{"input_size": (3, 60_000, 60_000)}, {"crop_pct": 1e-3}])
def test_saved_detector_with_oversized_input_is_rejected(setting, tmp_path):
    weights = write_weights(tmp_path / "weights.safetensors")
    features = oodlib.extract(
        shipping.open_backbone("test_resnet", weights), write_images(tmp_path / "a", 4)
    )
    detector = detectors.create("energy").calibrate(features, 0.8)
    detector.backbone_["preprocessing"] |= setting
    detector.save(tmp_path / "d.safetensors")
    with pytest.raises(ValueError, match="at most 4096 pixels"):
        shipping.load(tmp_path / "d.safetensors", weights)


def test_non_latin_names_are_rendered_as_html_text(tmp_path):
    for path in list(write_images(tmp_path / "犬", 8, 1).iterdir()):
        path.rename(path.with_stem(f"猫{path.stem}"))
    report = build_report(write_images(tmp_path / "train", 70), [tmp_path / "犬"])
    with warnings.catch_warnings(action="error", category=UserWarning):  # a missing glyph
        page = report.page()
    assert "猫" in page and "Of 犬 (set 1)" in page
    assert "猫" in own.show_samples(report.collection).data
