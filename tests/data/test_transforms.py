import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from oodlib import data
from oodlib.data import corruptions


@pytest.mark.parametrize("name", corruptions.CORRUPTIONS)
def test_corruption_error_increases_with_severity(name):
    image = data.load("scenes")[0][0]
    corruption, severities = corruptions.CORRUPTIONS[name]
    outputs = [corruption(image, severity, np.random.default_rng(0)) for severity in severities]
    errors = [np.abs(np.subtract(output, image, dtype=float)).mean() for output in outputs]
    assert errors[0] > 0 and errors == sorted(errors)


@pytest.mark.parametrize("transform", [data.corrupt, data.random_flip])
def test_transform_depends_only_on_image_and_seed(transform, photos):
    images = data.from_folder(photos)
    seed_0, seed_1 = transform(images, 0), transform(images, 1)
    assert seed_0[5] == transform(images.take([5]), 0)[0] and list(seed_0) != list(seed_1)
    assert not set(seed_0.digests()) & set(seed_1.digests())


def test_central_crop_returns_the_central_square(photos):
    images = data.from_folder(photos)
    assert data.central_crop(images, 0.5)[0][0] == images[0][0].crop((30, 18, 66, 54))
    with pytest.raises(ValueError, match="at most 1"):
        data.central_crop(images, 1.5)


def test_reencode_resizes_jigsaw_permutes_and_edited_changes_checksum(photos):
    images = data.from_folder(photos)
    assert data.reencode(images, 40)[0][0].size == (40, 40)
    original, shuffled = np.asarray(images[5][0]), np.asarray(data.jigsaw(images)[5][0])
    assert not np.array_equal(original, shuffled)
    assert np.array_equal(np.sort(original, axis=None), np.sort(shuffled, axis=None))
    assert np.array_equal(shuffled, data.jigsaw(images.take([5]))[0][0])
    assert images.edited(lambda image: image.rotate(90)).checksum() != images.checksum()


@pytest.mark.parametrize("size", [(200, 150), (250, 20)])
def test_random_crop_distribution_matches_torchvision(size, tmp_path):
    # Each pixel encodes its coordinates, so a crop's values identify its region.
    x, y = np.meshgrid(*map(range, size))
    image = Image.fromarray(np.stack([x, y, x], axis=2).astype(np.uint8))
    image.save(tmp_path / "a.png")
    images = data.from_folder(tmp_path)
    torch.manual_seed(0)
    reference = RandomResizedCrop(16, interpolation=Image.Resampling.BICUBIC)
    actual = np.array([data.random_crop(images, 16, view)[0][0] for view in range(500)])
    expected = np.array([reference(image) for _ in range(500)])
    for statistic in (np.min, np.max, np.ptp):
        pair = (statistic(crops[..., :2], axis=(1, 2)) for crops in (actual, expected))
        assert ks_2samp(*pair).pvalue.min() > 0.001
    assert 0.4 < np.mean(actual[:, 0, 0, 0] > actual[:, 0, -1, 0]) < 0.6
    np.testing.assert_array_equal(data.random_crop(images, 16, 7)[0][0], actual[7])
