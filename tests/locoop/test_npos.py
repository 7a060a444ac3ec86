import numpy as np
import pytest
import torch
from torch.nn import functional

import oodlib
from oodlib import data, locoop
from oodlib.locoop import npos


def test_synthesis_matches_brute_force():
    torch.manual_seed(0)
    queues, noise = 3 + torch.randn(4, 10, 6), torch.randn(50, 6)
    for queue, outliers in zip(queues, npos.synthesise_outliers(queues, noise), strict=True):

        def select_farthest(points, count, queue=queue):
            distances = torch.cdist(functional.normalize(points), functional.normalize(queue))
            return points[distances.sort().values[:, 3].topk(count).indices]

        # k = 4 neighbours and 3 boundary features are 40% and 30% of the queue size.
        candidates = [select_farthest(centre + noise, 2) for centre in select_farthest(queue, 3)]
        assert any(torch.allclose(outliers, expected) for expected in candidates)


@pytest.mark.parametrize("blocks", [0, 2])
def test_fine_tuning_reduces_loss_and_preserves_backbone(tiny_clip, photos, blocks):
    images, prototypes = data.from_folder(photos), torch.eye(3, 16)
    before = oodlib.extract(tiny_clip, images, tokens=True, cache=False)
    without_outliers, with_outliers = (
        locoop.fine_tune(
            tiny_clip, images, prototypes, blocks=blocks, outlier_weight=weight, epochs=4
        )(images, tokens=True)
        for weight in (0, 0.1)
    )

    def compute_loss(features):
        logits = functional.normalize(torch.tensor(features.embeddings[:, :3]))
        return functional.cross_entropy(logits, torch.tensor(images.labels))

    assert max(compute_loss(without_outliers), compute_loss(with_outliers)) < compute_loss(before)
    assert not np.allclose(without_outliers.embeddings, with_outliers.embeddings)
    assert not np.allclose(without_outliers.tokens, before.tokens, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(without_outliers.tokens, axis=2), 1, atol=2e-3)
    after = oodlib.extract(tiny_clip, images, cache=False)
    np.testing.assert_array_equal(after.embeddings, before.embeddings)


def test_only_final_blocks_are_trained(tiny_clip, photos):
    images = data.from_folder(photos)
    tuned = locoop.fine_tune(tiny_clip, images, torch.eye(3, 16), blocks=1, epochs=1)(images)
    initial, trained = (b.clip.state_dict() for b in (tiny_clip, tuned.source.backbone))
    changed = {name for name in initial if not torch.equal(initial[name], trained[name])}
    prefixes = ("visual.transformer.resblocks.2.", "visual.ln_post.", "visual.proj")
    assert changed == {name for name in initial if name.startswith(prefixes)}
