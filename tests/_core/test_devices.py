"""The GPU path against the CPU path: on CUDA if available, and always on a fake device."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import training_runs
from fake_cuda import CUDA, FakeCudaMode
from helpers import create_clusters
from PIL import Image
from sklearn.datasets import load_sample_image

import oodlib
from oodlib import Features, data, detectors, locoop, training
from oodlib.features import decoding

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


@pytest.fixture(params=["fake", pytest.param("real", marks=REQUIRES_GPU)])
def gpu(request, monkeypatch):
    """Return a context in which CUDA is available."""
    if request.param == "real":
        return nullcontext()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda call, samples: call)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    return FakeCudaMode()


def count_gpu_operations(gpu):
    if isinstance(gpu, FakeCudaMode):
        return gpu.operation_count
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def test_fake_cuda_rejects_device_mismatches():
    with FakeCudaMode():
        tensor = torch.ones(2).to(CUDA)
        assert tensor.is_cuda and (tensor + torch.tensor(1)).cpu().numpy().tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            (2 * tensor).numpy()


@pytest.mark.parametrize("name", [name for name in detectors.names() if name != "odin"])
def test_detectors_agree_and_move_between_devices(gpu, name, tmp_path):
    train, held_out, test = create_clusters()
    expected = detectors.create(name).fit(train).score(test)
    operations_before = count_gpu_operations(gpu)
    with gpu:
        on_gpu = [
            Features(f.embeddings, f.logits, f.labels, f.head, layers=f.layers, device=CUDA)
            for f in (train, held_out, test)
        ]
        detector = detectors.create(name).fit(on_gpu[0])
        actual = [detector.score(on_gpu[2])]
        if not detector.learns_from_test:
            detector.calibrate(on_gpu[1])
        detector.save(tmp_path / "d.safetensors")
        actual += [
            detectors.load(tmp_path / "d.safetensors").score(on_gpu[2]),
            detector.score(test),
        ]
    np.testing.assert_allclose(actual, [expected] * 3, rtol=1e-3, atol=1e-4)
    assert count_gpu_operations(gpu) > operations_before


def test_features_stay_on_the_backbone_device(gpu, tiny_resnet, photos):
    def compute_scores(device):
        layers = {"norm": ["layer1"]}
        features = oodlib.extract(tiny_resnet, photos, layers=layers, device=device, cache=False)
        assert features.take([0, 1]).with_head(None).device.type == torch.device(device).type
        projected = detectors.project(detectors.create("featurenorm"), {"layer1": np.eye(2, 32)})
        chosen = [projected, *detectors.choose("knn,odin").values()]
        return [detector.fit(features).score(features) for detector in chosen]

    expected = compute_scores("cpu")
    with gpu:
        np.testing.assert_allclose(compute_scores(CUDA), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("run", training_runs.TRAININGS, ids=lambda run: run.__name__)
def test_training_stays_on_the_device(gpu, run, photos, monkeypatch):
    expected = run(data.from_folder(photos), torch.device("cpu"))
    monkeypatch.setenv("OODLIB_CACHE", os.environ["OODLIB_CACHE"] + "-gpu")
    with gpu:
        actual = {k: v.detach().cpu() for k, v in run(data.from_folder(photos), CUDA).items()}
    # A real GPU has a different random generator; only prompt learning is independent of it.
    for key, value in actual.items():
        assert value.isfinite().all()
        if isinstance(gpu, FakeCudaMode) or run is training_runs.train_prompt:
            torch.testing.assert_close(value, expected[key].detach(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("gpu", ["fake"], indirect=True)
def test_prompt_step_does_not_synchronise(gpu, tiny_clip):
    with gpu:
        clip = copy.deepcopy(tiny_clip.clip).to(CUDA)
        text = locoop.PromptedText(clip, tiny_clip.tokenizer, ["ant", "bee"], 4)
        objective = locoop.prompts.PromptObjective(text, 100, locoop.Recipe(top_k=1))
        batch = torch.randn(2, 16), torch.randn(2, 3, 16), torch.tensor([0, 1])
        optimizer, gpu.sync_count = torch.optim.SGD(text.parameters()), 0
        options = {"examples": 82, "batch_size": 2, "rates": [1e-3], "seed": 0}
        assert len(training.train(objective, optimizer, lambda *_: batch, **options).losses) == 41
    assert gpu.sync_count == 3  # to read the losses after steps 1, 21 and 41


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)])
def test_torchcodec_matches_pillow(device, tiny_resnet, tmp_path):
    photo, exif = Image.fromarray(load_sample_image("china.jpg")), Image.Exif()
    exif[0x0112] = 6
    photo.save(tmp_path / "a plain.jpg")
    photo.convert("CMYK").save(tmp_path / "b cmyk.jpg")
    photo.rotate(90, expand=True).save(tmp_path / "c tall.jpg", progressive=True)
    photo.save(tmp_path / "d rotated.jpg", exif=exif)
    photo.convert("L").save(tmp_path / "e grey.jpg")
    photo.save(tmp_path / "f png.jpg", "PNG")
    photo.resize((40, 30)).save(tmp_path / "g tiny.jpg")
    backbone, images = oodlib.load_backbone(tiny_resnet, device), data.from_folder(tmp_path)
    with ThreadPoolExecutor() as pool:
        actual = decoding.decode_with_torchcodec(backbone, images, pool).cpu()
        expected = decoding.decode_with_pillow(backbone, images, pool)
        errors = (actual.float() - expected).abs().mean((1, 2, 3))
        assert errors.max() < (0.5 if device == "cpu" else 2)  # of 255 levels
        assert (errors > 0).tolist() == [True, False, True, False, True, False, True]
        (tmp_path / "a plain.jpg").write_bytes((tmp_path / "a plain.jpg").read_bytes()[:9000])
        with pytest.raises(ValueError, match="a plain.jpg"):
            decoding.decode_with_torchcodec(backbone, images, pool)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_bfloat16_is_close_keeps_the_head_and_is_cached_separately(tiny_resnet, photos, is_wrapped):
    model = torch.nn.Sequential(tiny_resnet, torch.nn.Linear(3, 4)) if is_wrapped else tiny_resnet
    layers = {"gram": ["0.layer1" if is_wrapped else "layer1"]}
    reference, reduced = (
        oodlib.extract(model, photos, precision=precision, layers=layers)
        for precision in ("float32", "bfloat16")
    )
    assert (
        0
        < np.linalg.norm(reduced.logits - reference.logits)
        < 0.1 * np.linalg.norm(reference.logits)
    )
    np.testing.assert_allclose(reduced.with_head(reduced.head).logits, reduced.logits, atol=1e-4)
    with pytest.raises(ValueError, match="precision bfloat16 instead of float32"):
        detectors.create("knn").fit(reference).score(reduced)
