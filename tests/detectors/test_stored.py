"""Saved detectors of every released format, from image files to predictions."""

from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from synthetic_files import create_image, write_queries, write_weights

from oodlib import data, detectors, shipping

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_PATHS = sorted(STORED_DIRECTORY.glob("shipped-*/*.safetensors"))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "weights.safetensors")


def test_every_format_has_fixtures():
    formats = {safe_open(path, "pt").metadata()["format"] for path in STORED_PATHS}
    assert formats == {str(version + 1) for version in range(detectors._serialization.FORMAT)}


@pytest.mark.parametrize("path", STORED_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_detector_keeps_its_scores_and_predictions(path, weights, tmp_path):
    images = data.from_folder(write_queries(tmp_path / "queries"))
    detectors.load(path).save(tmp_path / "resaved.safetensors")
    with np.load(path.parent / "expected.npz") as expected:
        for file in (path, tmp_path / "resaved.safetensors"):
            shipped = shipping.load(file, weights, "cpu")
            scores = shipped.score(images)
            np.testing.assert_allclose(scores, expected[path.stem], rtol=2e-3, atol=2e-3)
            predictions = scores >= shipped.detector.threshold_
            assert predictions.tolist() == expected[f"{path.stem}-accepted"].tolist()


def test_format_1_projection_rejects_chosen_ids(weights, tmp_path):
    create_image(0).save(tmp_path / "chosen.png")
    shipped = shipping.load(STORED_DIRECTORY / "shipped-1/projected.safetensors", weights)
    with pytest.raises(ValueError, match="were chosen on 'chosen.png'"):
        shipped.score(tmp_path / "chosen.png")
