import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import write_image
from torch import nn

import oodlib
from oodlib import data
from oodlib.features import cache, extraction

DIGESTS = [bytes([index]) * 32 for index in range(10)]


@pytest.fixture
def computed_ids(monkeypatch):
    """The ids of the images that have been passed to a network."""
    ids, decode_batches = [], extraction.decode_batches

    def record_ids(backbone, images, rows, size):
        ids.extend(images.ids[row] for row in rows)
        return decode_batches(backbone, images, rows, size)

    monkeypatch.setattr(extraction, "decode_batches", record_ids)
    return ids


def load_squares(computed_rows):
    def compute_rows(rows):
        computed_rows.extend(rows.tolist())
        return ((row[None], {"x": row[None] ** 2.0}) for row in rows)

    return cache.load_cached_columns("key", DIGESTS, ["x"], compute_rows)["x"]


def test_cache_hit_is_memory_mapped_and_computes_no_rows(tiny_resnet, photos, computed_ids):
    first = oodlib.extract(tiny_resnet, photos)
    second = oodlib.extract(tiny_resnet, photos.rename(photos.with_name("moved")))
    assert len(computed_ids) == 12
    assert isinstance(second.embeddings, np.memmap) and not second.embeddings.flags.writeable
    assert np.array_equal(first.embeddings, second.embeddings)


def test_only_new_content_is_computed(tiny_resnet, photos, computed_ids):
    oodlib.extract(tiny_resnet, photos)
    computed_ids.clear()
    old_stat = (photos / "bee/04.png").stat()
    write_image(photos / "bee/04.png", seed=99)
    os.utime(photos / "bee/04.png", ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    (photos / "ant/00.png").rename(photos / "cow/zz.png")
    features = oodlib.extract(tiny_resnet, photos)
    assert computed_ids == ["bee/04.png"]
    expected = oodlib.extract(tiny_resnet, photos, cache=False)
    np.testing.assert_allclose(features.embeddings, expected.embeddings, atol=1e-5)


def test_cache_key_includes_weights_preprocessing_and_edits(tiny_resnet, photos, computed_ids):
    oodlib.extract(tiny_resnet, photos)
    tiny_resnet.fc.bias.data[0] += 1e-3
    oodlib.extract(tiny_resnet, photos)
    tiny_resnet.pretrained_cfg["crop_pct"] = 0.5
    oodlib.extract(tiny_resnet, photos)
    for size in (32, 48):
        oodlib.extract(tiny_resnet, data.reencode(data.from_folder(photos), size))
    assert len(computed_ids) == 5 * 12


def test_class_attribute_change_invalidates_cache():
    class Scaled(nn.Module):
        factor = 1

        def forward(self, x):
            return x * self.factor

    oodlib.extract(Scaled(), [torch.ones(2)])
    Scaled.factor = 3
    assert oodlib.extract(Scaled(), [torch.ones(2)]).embeddings.tolist() == [[3, 3]]


def test_subset_of_cached_columns_is_not_recomputed(tiny_resnet, photos, computed_ids):
    oodlib.extract(tiny_resnet, photos, tokens=True, layers=["layer1"])
    assert oodlib.extract(tiny_resnet, photos).tokens is None
    assert len(computed_ids) == 12


def test_killed_process_resumes_from_checkpoint():
    script = f"""
import os
from oodlib.features import cache
cache._CHECKPOINT_SECONDS = 0

def compute_rows(rows):
    for row in rows:
        if row == 6:
            os._exit(9)
        yield row[None], dict(x=row[None] ** 2.0)

cache.load_cached_columns("key", {DIGESTS}, ["x"], compute_rows)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    computed_rows = []
    assert load_squares(computed_rows).tolist() == [row**2 for row in range(10)]
    assert computed_rows == [6, 7, 8, 9]


def test_decode_error_names_image_and_keeps_finished_rows(tiny_resnet, photos, computed_ids):
    (photos / "cow/11.png").write_bytes(b"not an image")
    with pytest.raises(ValueError, match="cow/11.png"):
        oodlib.extract(tiny_resnet, photos, batch_size=4)
    computed_ids.clear()
    (photos / "cow/11.png").unlink()
    oodlib.extract(tiny_resnet, photos)
    assert len(computed_ids) == 3


def test_concurrent_requests_compute_rows_once():
    computed_rows = []
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(load_squares, [computed_rows] * 4))
    assert computed_rows == list(range(10))
    assert all(result.tolist() == [row**2 for row in range(10)] for result in results)
