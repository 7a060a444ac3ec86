"""Training of the variants, on a small classifier."""

from dataclasses import replace

import pytest
import torch

from oodlib import data, training, vos
from oodlib.vos import classifier, regularisers

RECIPE = vos.ClassifierRecipe(depth=10, width=1, epochs=3, start=1, batch_size=6)


def train_branches(photos, variants, recipe=RECIPE, **settings):
    settings = vos.Settings(**{"queue": 3, "draws": 1} | settings)
    images = data.from_folder(photos)
    branches = vos.train_classifiers(images, variants, recipe, settings, 0, "cpu")
    return {branch.variant: branch for branch in branches}


def test_default_network_has_published_parameter_count():
    net = vos.WideResNet(list("abcdefghij"), vos.ClassifierRecipe())
    assert sum(weight.numel() for weight in net.parameters()) == 2_243_546
    assert net.head.dim == 128


def test_zero_weight_branches_equal_unforked_run(photos):
    branches = train_branches(photos, "vos,plain,mixup", weight=0.0)
    unforked = train_branches(photos, "plain", replace(RECIPE, start=0))["plain"]
    for branch in branches.values():
        torch.testing.assert_close(branch.net.state_dict(), unforked.net.state_dict())
    assert (branches["vos"].started, branches["plain"].started) == (2, None)


def test_variants_differ_and_resume_exactly(photos, tmp_path, monkeypatch):
    branches = train_branches(photos, "all")
    losses = {tuple(branch.history.losses) for branch in branches.values()}
    assert len(losses) == len(classifier.CLASSIFIER_VARIANTS)

    monkeypatch.setenv("OODLIB_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", -1e9)
    augment, calls = classifier.augment_images, []

    def augment_or_interrupt(pixels):
        calls.append(1)
        if len(calls) == 5:  # the third step after the shared two
            raise KeyboardInterrupt
        return augment(pixels)

    monkeypatch.setattr(classifier, "augment_images", augment_or_interrupt)
    for variant in ("vos", "gan", "godin"):
        calls[:] = [] if variant == "vos" else [1]
        with pytest.raises(KeyboardInterrupt):
            train_branches(photos, variant)
        resumed = train_branches(photos, variant)[variant]
        assert resumed.history.losses == branches[variant].history.losses
        torch.testing.assert_close(resumed.net.state_dict(), branches[variant].net.state_dict())


def test_completed_branches_load_from_checkpoint(photos, monkeypatch):
    train_branches(photos, "plain,vos")
    augment, calls = classifier.augment_images, []
    monkeypatch.setattr(classifier, "augment_images", lambda x: calls.append(1) or augment(x))
    train_branches(photos, "plain,vos")
    assert len(calls) == 3  # the first step of the trunk and of each branch


def test_unfilled_queue_warning_and_error_name_class(photos):
    with pytest.warns(UserWarning, match="vos is delayed.*'ant' has 4"):
        assert train_branches(photos, "vos", queue=8)["vos"].started == 3
    with pytest.raises(ValueError, match="never started.*'cow' has 12"), pytest.warns(UserWarning):
        train_branches(photos, "vos", queue=13)


def test_queued_features_receive_no_gradient():
    with training.seeded(0):
        features, labels = torch.randn(40, 5, requires_grad=True), torch.arange(40) % 2
        queues, layer = vos.Queues(2, 10, 5), torch.nn.Linear(5, 2)
        queues.push(features, labels)
        batch = regularisers.BatchFeatures(features[:4], labels[:4])
        regularisers.OutlierLoss("vos", 2, vos.Settings())(batch, queues, layer).backward()
    assert features.grad[:4].all() and not features.grad[4:].any() and layer.weight.grad.all()


def test_outlier_sources_return_expected_values():
    queues, settings = vos.Queues(2, 3, 1), vos.Settings(draws=5, keep=2)
    queues.push(torch.tensor([[0.0], [10.0]]).repeat(3, 1), torch.tensor([0, 1] * 3))
    negatives, ious = torch.arange(4.0)[:, None], torch.tensor([0.3, 0.0, 0.1, 0.0])
    batch = regularisers.BatchFeatures(torch.zeros(3, 1), torch.zeros(3), negatives, ious)
    sources = regularisers.OUTLIER_SOURCES.items()
    with training.seeded(0):
        outliers = {name: source(batch, queues, settings)[:, 0] for name, source in sources}
    assert {len(outliers[name]) for name in ("vos", "vos-one", "mixup", "noise")} == {20}
    deviations = {name: (x - x.round()).abs() / 0.01 for name, x in outliers.items()}
    assert deviations["vos"].min() > 3 > deviations["vos-one"].max()
    assert outliers["mixup"].unique().tolist() == [5]
    assert outliers["negatives-background"].tolist() == [1, 3]
    assert (len(outliers["negatives-random"].unique()), len(outliers["negatives-all"])) == (3, 4)


def test_augmentation_shifts_and_flips_images():
    pixels = torch.zeros(400, 32, 32, 3, dtype=torch.uint8)
    pixels[:, 10, 6] = 255
    with training.seeded(0):
        _, rows, columns = torch.where(classifier.augment_images(pixels)[..., 0])
    assert len(rows) == 400 and set(rows.tolist()) == set(range(6, 15))
    assert set(columns.tolist()) == {*range(2, 11), *range(21, 30)}


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: vos.Settings(queue=0), "queue must be at least 1"),
        (lambda: vos.Settings(candidates=2, keep=3), r"keep \(candidates=2\) .* got 3"),
        (lambda: vos.Settings(weight=float("nan")), "weight"),
        (lambda: vos.ClassifierRecipe(depth=20), "depth"),
        (lambda: vos.Recipe(iterations=100), r"start \(iterations=100\) .* at most 99, got 12000"),
        (lambda: vos.Layout(finest=5), "finest"),
        (lambda: vos.Layout(anchors=()), "anchors"),
        (lambda: vos.choose_variants("vos,csi"), "variants .* must be one of .* got 'csi'"),
        (lambda: vos.choose_variants(""), "variants .* got ''"),
        (lambda: vos.choose_baselines("oodd"), r"baselines must not .* got \['oodd'\]"),
    ],
)
def test_invalid_settings_raise_value_error(create, message):
    with pytest.raises(ValueError, match=message):
        create()
