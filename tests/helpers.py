"""Inputs and reference implementations that several test modules share."""

import subprocess

import numpy as np
import torch
from PIL import Image
from torch import nn

import oodlib
from oodlib import Features, own
from oodlib.data.catalogue import find_dataset


def write_photos(directory):
    for index in range(12):
        write_image(directory / ("ant", "bee", "cow")[index % 3] / f"{index:02}.png", index)
    return directory


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((96, 72)).save(path)


def write_own_lists(root, *names):
    """List the images that are present of sets that are otherwise checked by their count."""
    for entry in map(find_dataset, names):
        parent = (root / entry.directory).parent
        paths = sorted(path for path in (root / entry.directory).rglob("*") if path.is_file())
        list_path = root / "benchmark_imglist/imagenet" / f"{entry.splits[0]}_{entry.name}.txt"
        list_path.parent.mkdir(parents=True, exist_ok=True)
        list_path.write_text("".join(f"{path.relative_to(parent)} -1\n" for path in paths))


def create_clusters(classes=5, width=24, per_class=60, seed=0, transform=None, dtype=np.float32):
    """Return training, ID and OOD features of non-negative clusters, with a separating head."""
    rng = np.random.default_rng(seed)
    centres = 3.0 * (rng.random((classes, width)) < 0.3) + 3 * np.eye(classes, width)
    weight = (centres - centres.mean(axis=0)) / 9
    bias = 2 - (weight * (centres + centres.mean(axis=0))).sum(axis=1) / 2
    head = weight.astype(dtype), bias.astype(dtype)

    def create_features(means, labels, deviation):
        h = np.abs(means + deviation * rng.normal(size=means.shape))
        maps = np.abs(h[:, :6, None, None] + deviation * rng.normal(size=(len(h), 6, 3, 3)))
        layers = {"map": {"inner": maps.astype(dtype)}}
        logits = (h @ weight.T + bias).astype(dtype)
        h = h if transform is None else transform(h)
        return Features(h.astype(dtype), logits, labels, head, layers=layers)

    labels = np.tile(np.arange(classes), per_class)
    test_labels = np.tile(np.arange(classes), 20)
    return (
        create_features(centres[labels], labels, 0.4),
        create_features(centres[test_labels], test_labels, 0.4),
        create_features(np.zeros((70, width)), None, 1.2),
    )


def create_tiny_open_clip(quick_gelu=True):
    import open_clip

    torch.manual_seed(0)
    vision = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3}
    text = {"width": 32, "heads": 2, "layers": 2}
    clip = open_clip.CLIP(16, vision, text, quick_gelu=quick_gelu)
    clip.visual.preprocess_cfg = {
        "mean": open_clip.OPENAI_DATASET_MEAN,
        "std": open_clip.OPENAI_DATASET_STD,
        "interpolation": "bicubic",
    }
    with torch.no_grad():  # biases start at 0 and gains at 1, which would hide a lost one
        for weight in clip.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    return clip.eval()


def encode_padded_text(clip, tokenizer, names, context):
    """Run open_clip's own text tower on 77 tokens a class, with the context inserted."""

    def insert_context(module, inputs, words):
        parts = words[:, :1], context.expand(len(words), -1, -1), words[:, 1 + len(context) :]
        return torch.cat(parts, dim=1)

    with clip.token_embedding.register_forward_hook(insert_context):
        tokens = tokenizer([f"{'X ' * len(context)}{name}." for name in names])
        return clip.encode_text(tokens, normalize=True)


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", directory, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def create_backbone():
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(6), nn.Flatten())
    return oodlib.load_backbone(model).with_preprocessing({"input_size": (3, 24, 24)})


def build_report(train, ood=None, test=None, tpr=0.95, methods="knn", crop=False):
    chosen, collection = own.choose(methods), own.gather(own.read_sets(train, test, ood))
    shared, create_features = own.extract_for(chosen, create_backbone(), collection, crop)
    collection = collection.split(shared.embeddings, tpr)
    return own.Report(collection, own.rank(chosen, create_features, collection, tpr), tpr)
