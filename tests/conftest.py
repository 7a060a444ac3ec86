import pytest
import timm
import torch
from helpers import create_tiny_open_clip, write_photos
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("OODLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OODLIB_DATA", str(tmp_path / "data"))


@pytest.fixture
def tiny_resnet():
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    model.pretrained_cfg["input_size"] = (3, 64, 64)
    return model.eval()


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture(scope="session")
def tokenizer():
    import open_clip

    return open_clip.SimpleTokenizer()


@pytest.fixture(scope="session")
def tiny_clip(tokenizer):
    from oodlib.locoop import ClipBackbone

    return ClipBackbone(create_tiny_open_clip(), tokenizer, "tiny", torch.device("cpu"), "float32")
