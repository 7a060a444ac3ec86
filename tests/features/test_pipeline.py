"""Pipeline identity: a detector rejects other pipelines, and the cache is never stale."""

import threading

import numpy as np
import papermill
import pytest
import timm
import torch
from helpers import create_tiny_open_clip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from synthetic_files import create_image, write_images, write_weights
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import oodlib
from oodlib import data, detectors, locoop, oco, runs, shipping
from oodlib._core.storage import get_book_root, get_cache_root

SMALL_INPUT = {"input_size": (3, 32, 32)}


def create_transform(mean=0.5, size=32):
    steps = transforms.Resize((size, size)), transforms.ToTensor(), transforms.Normalize(mean, 0.25)
    return transforms.Compose(steps)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipeline")
    for seed, (name, count) in enumerate({"train": 12, "held_out": 6, "new": 6}.items()):
        write_images(root / name, count, seed, class_count=3)
    for seed in (0, 1):
        write_weights(root / f"weights{seed}.safetensors", seed)
    return root


def open_backbone(root, seed=0, **options):
    weights = root / f"weights{seed}.safetensors"
    return shipping.open_backbone("test_resnet", weights, **options).with_preprocessing(SMALL_INPUT)


def extract_features(root, name, choices, heads):
    """Return a set's features under one combination of model, preprocessing, precision and head."""
    seed = int(choices["model"] == "other weights")
    backbone = open_backbone(root, seed, precision=choices["precision"])
    if choices["model"] == "other activation":
        backbone.model.act1 = nn.Tanh()
    images, transform = root / name, None
    match choices["preprocessing"]:
        case "squash":
            backbone = backbone.with_preprocessing({"crop_mode": "squash"})
        case ("transform", mean):
            transform = create_transform(mean)
        case ("dataset", mean):
            images = ImageFolder(images, create_transform(mean))
    features = oodlib.extract(backbone, images, transform=transform)
    return features.with_head(heads[choices["head"]]) if choices["head"] in heads else features


CHOICES = {
    "model": st.sampled_from(["original", "other weights", "other activation"]),
    "preprocessing": st.sampled_from(
        [
            "default",
            "squash",
            ("transform", 0.5),
            ("transform", 0.2),
            ("dataset", 0.5),
            ("dataset", 0.2),
        ]
    ),
    "precision": st.sampled_from(["float32", "float32", "bfloat16"]),
    "head": st.sampled_from(["network", "first", "second"]),
}
OPERATIONS = {
    "take": lambda features: features.take(np.arange(len(features))),
    "concatenate": lambda f: oodlib.concatenate([f.take(np.s_[:2]), f.take(np.s_[2:])]),
    "with_head": lambda features: features.with_head(features.head),
}


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    fitted=st.fixed_dictionaries(CHOICES),
    change=st.one_of(st.just({}), *(st.fixed_dictionaries({k: v}) for k, v in CHOICES.items())),
    operations=st.lists(st.sampled_from(list(OPERATIONS.values())), max_size=3),
    name=st.sampled_from(["msp", "energy", "knn", "mahalanobis", "fdbd", "react"]),
    skip_fit=st.booleans(),
)
def test_loaded_detector_gives_the_original_scores_or_raises(
    root, fitted, change, operations, name, skip_fit
):
    generator = np.random.default_rng(0)
    heads = {key: (generator.normal(size=(3, 96)), np.zeros(3)) for key in ("first", "second")}
    train, held_out, new = (
        extract_features(root, split, fitted, heads) for split in ("train", "held_out", "new")
    )
    detector = detectors.create(name)
    if not (skip_fit and detector.fit_needs is None):
        detector.fit(train)
    detector.calibrate(held_out, tpr=0.8).save(root / "detector.safetensors")
    expected = detector.score(new)

    def score_features():
        features = extract_features(root, "new", fitted | change, heads)
        for operation in operations:
            features = operation(features)
        return detectors.load(root / "detector.safetensors").score(features)

    def score_files():
        weights = root / f"weights{int(fitted['model'] == 'other weights')}.safetensors"
        return shipping.load(root / "detector.safetensors", weights).score(root / "new")

    is_shippable = fitted["model"] != "other activation" and type(fitted["preprocessing"]) is str
    for score, must_succeed in (
        (score_features, fitted == fitted | change),
        (score_files, is_shippable),
    ):
        try:
            actual = score()
        except ValueError:
            assert not must_succeed
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_dataset_transform_is_required_to_score_files(root, tmp_path):
    train, held_out = (
        oodlib.extract(open_backbone(root), Subset(ImageFolder(root / n, create_transform()), [*r]))
        for n, r in (("train", range(12)), ("held_out", range(6)))
    )
    detector = detectors.create("knn").fit(train).calibrate(held_out, 0.8)
    detector.save(path := tmp_path / "detector.safetensors")
    weights = root / "weights0.safetensors"
    for transform in (None, create_transform(mean=0.4)):
        with pytest.raises(ValueError, match="transform="):
            shipping.load(path, weights, transform=transform).score(root / "held_out")
    scores = shipping.load(path, weights, transform=create_transform()).score(root / "held_out")
    np.testing.assert_allclose(scores, detector.score(held_out), rtol=1e-4)


def test_preprocessed_tensors_and_files_are_incompatible(root):
    backbone = open_backbone(root)
    tensors = oodlib.extract(backbone, TensorDataset(torch.rand(5, 3, 32, 32)))
    files = oodlib.extract(backbone, root / "new")
    with pytest.raises(ValueError, match="instead of unknown preprocessing"):
        detectors.create("knn").fit(tensors).score(files)
    with pytest.raises(ValueError, match=r"parts\[1\] has unknown preprocessing"):
        oodlib.concatenate([files, tensors])


def test_saved_head_overrides_network_head(root, tmp_path):
    train, new = (oodlib.extract(open_backbone(root), root / name) for name in ("train", "new"))
    head = oodlib.fit_head(train)
    detectors.create("energy").fit(train.with_head(head)).save(tmp_path / "d.safetensors")
    expected = torch.tensor(new.embeddings @ head[0].T + head[1]).logsumexp(dim=1)
    scores = detectors.load(tmp_path / "d.safetensors").score(new)
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    with pytest.raises(ValueError, match="under the network's own head"):
        detectors.create("energy").calibrate(train, 0.8).predict(new.with_head(head))


def test_module_without_preprocessing_needs_a_transform(root):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 4))
    with pytest.raises(ValueError, match="Sequential declares no preprocessing; pass transform="):
        oodlib.extract(model, root / "new")
    inputs = torch.stack([image for image, _ in ImageFolder(root / "new", create_transform())])
    features = oodlib.extract(model, root / "new", transform=create_transform())
    np.testing.assert_allclose(features.logits, model(inputs).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (create_transform(size=20), r"fails on inputs of shape \(3, 20, 20\)"),
        (transforms.Resize(32), "must return a float tensor, got Image"),
        (transforms.Compose([transforms.RandomHorizontalFlip(), create_transform()]), "determin"),
        ("resize", "must be callable"),
    ],
)
def test_invalid_transform_raises(root, transform, message):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 4))
    with pytest.raises(ValueError, match=message):
        oodlib.extract(model, root / "new", transform=transform)


def test_wrapper_keeps_timms_preprocessing_only_if_it_forwards_its_input(root, tiny_resnet):
    expected = oodlib.extract(tiny_resnet, root / "new").logits
    wrapped = oodlib.extract(nn.Sequential(tiny_resnet, nn.Softmax(dim=1)), root / "new")
    np.testing.assert_allclose(wrapped.logits, expected, atol=1e-5)
    with pytest.raises(ValueError, match="declares no preprocessing"):
        oodlib.extract(nn.Sequential(transforms.Normalize(0.5, 0.5), tiny_resnet), root / "new")


def test_one_channel_model_reads_greyscale(root, tmp_path):
    weights = write_weights(tmp_path / "grey.safetensors", in_chans=1)
    backbone = shipping.open_backbone("test_resnet", weights, "cpu")
    size = backbone.preprocessing["input_size"][1:]
    features = oodlib.extract(backbone, Image.new("L", size, 51))
    with torch.no_grad():
        expected = backbone.model(torch.full((1, 1, *size), (0.2 - 0.5) / 0.5))
    np.testing.assert_allclose(features.logits, expected, rtol=0.02, atol=0.02)


def test_one_dimensional_output_is_one_logit():
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    features = oodlib.extract(model, inputs := torch.rand(3, 4))
    np.testing.assert_allclose(features.logits[:, 0], model(inputs).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [lambda x: nn.functional.dropout(x, training=True), lambda x: x - x.mean(dim=0)],
    ids=["dropout", "batch statistics"],
)
def test_nondeterministic_module_raises(function):
    class Layer(nn.Module):
        def forward(self, inputs):
            return function(inputs)

    with pytest.raises(ValueError, match="not deterministic"):
        oodlib.extract(Layer(), torch.rand(3, 50))


@pytest.mark.parametrize(
    "modify",
    [
        lambda backbone: backbone.model.bn1.bias.data.add_(0.5),
        lambda backbone: setattr(backbone.model.bn1, "eps", 5.0),
        lambda backbone: backbone.model.layer4.register_forward_hook(lambda *args: 2 * args[2]),
        lambda backbone: backbone.preprocessing.update(mean=(0.1, 0.1, 0.1)),
    ],
    ids=["weights", "attribute", "hook", "preprocessing"],
)
def test_backbone_modification_invalidates_cache(root, modify):
    backbone = open_backbone(root)
    original = oodlib.extract(backbone, root / "train")
    modify(backbone)
    for model, name in ((backbone, "train"), (backbone, "new"), (open_backbone(root), "new")):
        expected = oodlib.extract(model, root / name, cache=False).embeddings
        np.testing.assert_allclose(oodlib.extract(model, root / name).embeddings, expected, 1e-4)
    with pytest.raises(ValueError, match="another pipeline"):
        detectors.create("knn").fit(original).score(oodlib.extract(backbone, root / "new"))
    with pytest.raises(ValueError, match="backbone has changed"):
        detectors.create("odin").score(original)


def test_model_loaded_by_name_is_not_shared_after_a_change(root, monkeypatch):
    state = open_backbone(root).model.state_dict()

    def create_model(name):
        model = timm.create_model("test_resnet", num_classes=3)
        model.load_state_dict(state)
        return model

    monkeypatch.setattr("oodlib.features.backbone.create_pretrained", create_model)
    expected = oodlib.extract("toy", root / "new")
    expected.source.backbone.model.bn1.bias.data += 1
    oodlib.load_backbone("toy").model.bn1.bias.data += 1
    for model in ("toy", oodlib.load_backbone("toy")):
        actual = oodlib.extract(model, root / "new", cache=False)
        np.testing.assert_allclose(actual.embeddings, expected.embeddings, 1e-4)


def test_change_undetected_by_probe_input_invalidates_cache():
    class Clamp(nn.Module):
        ceiling = 5.0

        def forward(self, inputs):
            return inputs.clamp_max(self.ceiling)

    oodlib.extract(Clamp(), [torch.full((2,), 9.0)])
    Clamp.ceiling = 7.0
    assert oodlib.extract(Clamp(), [torch.full((2,), 9.0)]).embeddings.tolist() == [[7, 7]]


def test_unpicklable_transform_disables_cache(root):
    lock = threading.Lock()

    def transform_image(image):
        with lock:
            return create_transform()(image)

    features = oodlib.extract(open_backbone(root), root / "new", transform=transform_image)
    assert len(features) == 6 and not get_cache_root().exists()


def test_one_image_gives_one_score(root, tmp_path):
    train, held_out = (oodlib.extract(open_backbone(root), root / n) for n in ("train", "held_out"))
    detectors.create("knn").fit(train).calibrate(held_out, 0.8).save(tmp_path / "d.safetensors")
    shipped = shipping.load(tmp_path / "d.safetensors", root / "weights0.safetensors")
    (image := create_image(5)).save(tmp_path / "one.png")
    [expected] = shipped.score(tmp_path / "one.png")
    tensor = transforms.PILToTensor()(image)
    for single in (image, np.array(image), tensor, tensor.permute(1, 2, 0), [image]):
        assert shipped.score(single).tolist() == [pytest.approx(expected)]
    assert shipped.score(np.array(image.convert("L"))).shape == (1,)


def test_untagged_name_resolves_to_default_weights(monkeypatch):
    benchmark = data.Benchmark("imagenet", None, None, {"imagenet21k": None, "dtd": None}, [])
    assert benchmark.seen_by("vit_base_patch16_224") == ["imagenet21k"]
    assert benchmark.seen_by("resnet50") == []

    def create_model(name, **options):
        return timm.create_model(name, depth=1, **options)

    monkeypatch.setattr("oodlib.features.dino.create_pretrained", create_model)
    assert oco.load_dino("vit_small_patch8_224", size=16)._before_norm


def test_clip_keeps_open_clips_resize_mode(tokenizer):
    import open_clip

    clip = create_tiny_open_clip()
    clip.visual.preprocess_cfg["resize_mode"] = "squash"
    backbone = locoop.ClipBackbone(clip, tokenizer, "tiny", torch.device("cpu"), "float32")
    image = create_image(0, (96, 40))
    expected = open_clip.image_transform(32, False, resize_mode="squash")(image)
    torch.testing.assert_close(backbone.normalise_batch(backbone.prepare(image)[None])[0], expected)


def test_notebook_keeps_the_logits_of_a_nonlinear_head(tmp_path):
    notebook = papermill.iorw.load_notebook_node(str(get_book_root() / "notebooks/detectors.ipynb"))
    # A random LeViT with as many classes as the demo replaces the pretrained model.
    notebook.cells[1].source = (
        "import timm, oodlib.features.backbone as _module\n"
        "_module.create_pretrained = lambda name: timm.create_model(name, num_classes=8)\n"
        f"{notebook.cells[1].source}"
    )
    notebook.cells[-2].source += "\nassert train.head is None and train.pipeline.head == 'network'"
    parameters = {"model": "levit_128s", "methods": "maxlogit,react", "controls": False}
    papermill.execute_notebook(notebook, None, parameters | {"out": str(tmp_path / "record")})
    assert set(runs.load(tmp_path / "record").scores.method) == {"maxlogit"}
