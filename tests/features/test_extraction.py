from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import create_clusters
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import datasets, models, transforms

import oodlib
from oodlib import Features, data
from oodlib._core import devices
from oodlib.features import arrays, container, probe
from oodlib.features.summaries import SUMMARIES


def load_timm_inputs(model, directory):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([image for image, _ in datasets.ImageFolder(directory, transform)])


@pytest.mark.parametrize(
    ("name", "patch_count", "has_linear_head"),
    [
        ("test_resnet", 25, True),
        ("test_vit", 100, True),
        ("test_convnext", 25, True),
        ("regnetx_040.pycls_in1k", 49, True),
        ("swin_tiny_patch4_window7_224", 49, True),  # channels last
        ("mobilenetv3_small_050", 49, True),  # a hidden layer after pooling
        ("deit_tiny_distilled_patch16_224", 196, False),  # two heads
    ],
)
def test_extraction_matches_timm(name, patch_count, has_linear_head, photos):
    model = timm.create_model(name).eval()
    last_stage = oodlib.load_backbone(model).stages[-1]
    images = data.from_folder(photos).take(range(3))
    features = oodlib.extract(
        model, images, tokens=True, layers={"mean": [last_stage]}, batch_size=2
    )
    with torch.no_grad():
        np.testing.assert_allclose(
            features.logits, model(load_timm_inputs(model, photos)[:3]), atol=1e-4
        )
    assert features.tokens.shape == (3, patch_count, model.num_features)
    assert features.layers["mean"][last_stage].shape == (3, model.feature_info[-1]["num_chs"])
    assert (features.head is not None) == has_linear_head
    if has_linear_head:
        logits = Features(features.embeddings, head=features.head).logits
        np.testing.assert_allclose(logits, features.logits, atol=1e-4)


def test_directory_provides_ids_and_labels_and_model_is_unmodified(tiny_resnet, photos):
    features = oodlib.extract(tiny_resnet.train(), str(photos))
    assert features.ids[:2] == ["ant/00.png", "ant/03.png"]
    assert features.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert tiny_resnet.training and tiny_resnet.fc.weight.requires_grad


def test_blocks_exclude_stem(tiny_resnet):
    assert oodlib.load_backbone(tiny_resnet).blocks == [f"layer{stage}.0" for stage in range(1, 5)]


def test_features_are_independent_of_dataset_type(tiny_resnet, photos):
    expected = oodlib.extract(tiny_resnet, photos)
    for dataset in (
        datasets.ImageFolder(photos),
        datasets.ImageFolder(photos, transforms.PILToTensor()),
        datasets.ImageFolder(photos, np.array),
        TensorDataset(load_timm_inputs(tiny_resnet, photos), torch.tensor(expected.labels)),
    ):
        actual = oodlib.extract(tiny_resnet, dataset)
        np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-4)
        assert np.array_equal(actual.labels, expected.labels)


def test_extracted_summaries_match_summaries_of_full_maps(tiny_resnet, photos):
    features = oodlib.extract(
        tiny_resnet, photos, layers=dict.fromkeys(SUMMARIES, ["layer1.0.bn2"])
    )
    maps = torch.tensor(np.array(features.layers["map"]["layer1.0.bn2"]))
    assert maps.min() < 0  # so it was copied before the in-place ReLU
    for summary, function in SUMMARIES.items():
        actual = features.layers[summary]["layer1.0.bn2"]
        np.testing.assert_allclose(actual, function(maps), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_gram_rows_do_not_overflow_or_underflow(factor):
    maps = torch.rand(2, 3, 4, generator=torch.manual_seed(0))
    actual, expected = SUMMARIES["gram"](maps * factor), SUMMARIES["gram"](maps) * factor**2
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_non_timm_modules_are_supported():
    inputs = torch.randn(5, 3, 32, 32)
    classifier = models.resnet18(num_classes=4).eval()
    with torch.no_grad():
        logits = classifier(inputs)
    for model in (classifier, nn.Sequential(classifier, nn.LogSoftmax(dim=1))):
        features = oodlib.extract(model, TensorDataset(inputs))
        np.testing.assert_allclose(features.logits, logits, atol=1e-4)
        assert features.head[0].shape == (4, 512) and features.labels is None
    encoder = oodlib.extract(nn.AdaptiveAvgPool2d(1), TensorDataset(inputs))
    np.testing.assert_allclose(encoder.embeddings, inputs.mean(dim=(2, 3)), atol=1e-6)
    assert encoder.logits is None


def test_headless_transformer_supports_custom_input_size(photos):
    features = oodlib.extract(timm.create_model("test_vit", num_classes=0, img_size=32), photos)
    assert features.embeddings.shape == (12, 64) and features.logits is features.head is None


def test_invalid_extract_arguments_raise(tiny_resnet, photos):
    with pytest.raises(ValueError, match="no layer 'layer9'"):
        oodlib.extract(tiny_resnet, photos, layers=["layer9"])
    with pytest.raises(ValueError, match="each key of layers must be one of .* got 'layer1'"):
        oodlib.extract(tiny_resnet, photos, layers={"layer1": ["mean"]})
    with pytest.raises(ValueError, match="timm cannot load"):
        oodlib.extract("resnet17", photos)
    with pytest.raises(ValueError, match="not available"):
        oodlib.extract(tiny_resnet, photos, device="gpu")
    with pytest.raises(ValueError, match="no images"):
        oodlib.extract(tiny_resnet, [])
    with pytest.raises(ValueError, match="NaN or infinite embeddings for '1'"):
        oodlib.extract(nn.Flatten(), [torch.ones(2), torch.full((2,), torch.nan)])


@pytest.mark.parametrize(
    ("name", "message"), [("pit_ti_224", "class token"), ("crossvit_9_240", "list")]
)
def test_tokens_raise_for_model_without_single_patch_grid(name, message):
    model, images = timm.create_model(name), [Image.new("RGB", (9, 9))]
    assert oodlib.extract(model, images).logits.shape == (1, 1000)
    with pytest.raises(ValueError, match=message):
        oodlib.extract(model, images, tokens=True)


def test_random_dataset_requires_cache_disabled(tiny_resnet):
    class Noise:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Image.effect_noise((20, 20), 50)

    with pytest.raises(ValueError, match="cache=False"):
        oodlib.extract(tiny_resnet, Noise())
    assert len(oodlib.extract(tiny_resnet, Noise(), cache=False)) == 2


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_device_prefers_cuda_then_mps(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert devices.resolve_device().type == expected


@pytest.mark.skipif(devices.resolve_device().type == "cpu", reason="needs a GPU")
def test_gpu_embeddings_match_cpu(tiny_resnet, photos):
    cpu, gpu = (oodlib.extract(tiny_resnet, photos, device=d, cache=False) for d in ("cpu", "auto"))
    np.testing.assert_allclose(gpu.embeddings, cpu.embeddings, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("operator", ["_reorder_linear_weight", "_linear_pointwise"])
def test_missing_onednn_operator_is_detected(operator, monkeypatch):
    others = {"_reorder_linear_weight", "_linear_pointwise"} - {operator}
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**dict.fromkeys(others)))
    assert not devices.has_onednn_operators()


@pytest.mark.parametrize("use_onednn", [False, True])
def test_frozen_linear_matches_linear_on_both_paths(use_onednn, monkeypatch):
    monkeypatch.setattr(devices, "HAS_AVX512_ONEDNN", use_onednn and devices.has_onednn_operators())
    layer, inputs = nn.Linear(7, 4), torch.randn(5, 7, requires_grad=True)
    frozen = devices.FrozenLinear(layer.weight, layer.bias, torch.float32)
    torch.testing.assert_close(frozen(inputs), layer(inputs))
    gradients = [torch.autograd.grad(m(inputs).square().sum(), inputs) for m in (frozen, layer)]
    torch.testing.assert_close(*gradients)


def test_extraction_uses_ieee_float32_and_restores_the_precision_flags(monkeypatch):
    operators = torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    precisions = set()

    class Recorder(nn.Module):
        def forward(self, inputs):
            precisions.update(operator.fp32_precision for operator in operators)
            return inputs

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends, "fp32_precision", "tf32")
        oodlib.extract(Recorder(), [torch.ones(2)])
        assert [operator.fp32_precision for operator in operators] == ["tf32"] * 3
    assert precisions == {"ieee"} and torch.backends.cudnn.benchmark
    assert torch.backends.cuda.matmul.fp32_precision == "none"  # still inherited


def test_onednn_linear_matches_matmul(monkeypatch):
    monkeypatch.setattr(devices, "HAS_AVX512_ONEDNN", True)
    monkeypatch.setattr(devices, "_MIN_ONEDNN_OPERATIONS", 0)
    x, weight, bias = torch.randn(3, 7, 5).mT, torch.randn(4, 7), torch.randn(4)
    torch.testing.assert_close(devices.apply_linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("class_count", [2, 5])
def test_fit_head_classifies_small_magnitude_embeddings(class_count):
    train, test, _ = create_clusters(class_count, transform=lambda h: h * 1e-6)
    logits = test.with_head(oodlib.fit_head(train)).logits
    assert logits.shape[1] == class_count and np.array_equal(logits.argmax(axis=1), test.labels)


def test_features_accept_tensors_and_lists():
    features = Features(
        torch.ones(2, 3, requires_grad=True).bfloat16(), [[1, 2], [3, 4]], [5.0, -1.0]
    )
    assert features.embeddings.dtype == np.float32
    assert features.take([False, True]).labels.tolist() == [-1] and features.ids == ["0", "1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embeddings": np.ones((0, 3))}, "empty"),
        ({"embeddings": np.ones(3)}, "2 dimensions"),
        ({"embeddings": [[1, 2], [np.nan, 0]]}, "first in row 1"),
        ({"logits": [[np.inf, 0], [0, 0]]}, "logits contains NaN"),
        ({"labels": [0]}, "labels has 1 rows"),
        ({"labels": ["cat", "dog"]}, "one integer per image"),
        ({"labels": [0.5, 1]}, "one integer per image"),
        ({"head": (np.ones((3, 4)), np.ones(4))}, r"\(classes, dimensions\)"),
        ({"head": (np.ones((4, 3)), None), "logits": np.ones((2, 5))}, "head has 4 classes"),
        ({"layers": {"layer1": np.ones((2, 3))}}, "each key of layers must be one of .* 'layer1'"),
        ({"layers": {"map": np.ones((2, 3))}}, r"layers\['map'\] must be Mapping"),
    ],
)
def test_invalid_features_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        Features(**{"embeddings": np.ones((2, 3))} | arguments)


@pytest.mark.parametrize("class_count", [2, 5])
def test_blockwise_fit_head_matches_scikit_learn(class_count, monkeypatch):
    monkeypatch.setattr(probe, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(probe, "_MAX_CACHED_VALUES", 0)
    train, test, _ = create_clusters(class_count, transform=lambda h: 100 * h + 7)
    embeddings, mean = train.embeddings, train.embeddings.mean(axis=0)
    scale = np.sqrt(embeddings.var(axis=0).mean())
    expected = LogisticRegression(tol=1e-8, max_iter=999)
    expected.fit((embeddings - mean) / scale, train.labels)
    logits = torch.tensor(test.with_head(oodlib.fit_head(train)).logits)
    probabilities = expected.predict_proba((test.embeddings - mean) / scale)
    np.testing.assert_allclose(logits.softmax(dim=1), probabilities, atol=5e-3)


def test_large_logits_are_memory_mapped(monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_BYTES_IN_MEMORY", 10)
    monkeypatch.setattr(container, "_BLOCK_ROWS", 7)
    train = create_clusters()[0]
    logits = train.with_head(train.head).logits
    assert isinstance(logits, np.memmap)
    np.testing.assert_allclose(logits, train.logits, atol=1e-5)
