"""Small runs of feature extraction and each paper's training, to compare devices and processes.

As a script, ``training_runs.py PHOTOS OUT`` saves this rank's outputs to ``OUT/RANK.safetensors``.
"""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import open_clip
import timm
import torch
from helpers import create_tiny_open_clip
from safetensors.torch import save_file

import oodlib
from oodlib import data, gorilla, locoop, oco, vos
from oodlib.data.catalogue import find_dataset
from oodlib.features import extraction
from oodlib.features.thumbnails import load_thumbnails

# Odd, so that two processes get shards of unequal size.
BATCH_SIZE = 5


def extract_features(images, device):
    torch.manual_seed(0)
    model, decode, decoded_rows = timm.create_model("test_resnet"), extraction.decode_batches, []

    def record_rows(backbone, images, rows, size):
        decoded_rows.extend(rows.tolist())
        return decode(backbone, images, rows, size)

    with patch.object(extraction, "decode_batches", record_rows):
        features = oodlib.extract(model, images.take(range(11)), device=device, batch_size=2)
    return {"embeddings": torch.tensor(features.embeddings), "rows": torch.tensor(decoded_rows)}


def _create_clip(device):
    tokenizer = open_clip.SimpleTokenizer()
    return locoop.ClipBackbone(create_tiny_open_clip(), tokenizer, "tiny", device, "float32")


def train_prompt(images, device):
    recipe = locoop.Recipe(1.0, 1, 4, epochs=4, views=1, batch_size=BATCH_SIZE, rate=0.01)
    text, history = locoop.learn_prompt(_create_clip(device), images, images.classes, recipe)
    return {"context": text.context, "losses": torch.tensor(history.losses)}


def train_npos(images, device):
    prototypes = torch.eye(3, 16).to(device)
    with patch.object(locoop.npos, "_MIN_STEPS_PER_EPOCH", 2):
        extract = locoop.fine_tune(_create_clip(device), images, prototypes, blocks=0, epochs=4)
    return {"embeddings": torch.tensor(extract(images).embeddings)}


def train_slots(images, device):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", img_size=64, num_classes=0)
    backbone = oco.DinoBackbone(vit, "tiny", device, "float32")
    model = oco.new_model(backbone, 3, slots=3, slot_width=16, decoder_width=24)
    stage = oco.Stage(epochs=3, batch_size=BATCH_SIZE, rate=1e-3, positions=4, views=1)
    losses = oco.pretrain(model, backbone, images, stage).losses
    losses += oco.train(model, backbone, images, images, stage).losses
    return {"head": model.head.weight, "losses": torch.tensor(losses)}


def _run_vos(train, *arguments):
    queues, gaussians = [], vos.Queues.gaussians

    def record_queues(self):
        queues.append(self.stored.clone())
        return gaussians(self)

    with patch.object(vos.Queues, "gaussians", record_queues):
        (branch,) = train(*arguments)
    losses = torch.tensor(branch.history.losses)
    return {"layer": branch.net.head.layer.weight, "queues": queues[-1], "losses": losses}


def train_vos_classifier(images, device):
    recipe = vos.ClassifierRecipe(10, 1, epochs=3, start=2, batch_size=BATCH_SIZE, rate=0.01)
    return _run_vos(vos.train_classifiers, images, "vos", recipe, vos.Settings(2), 0, device)


def _train_detector(device, frozen):
    scenes = find_dataset("scenes").load_annotated("tune")
    train = scenes.of_classes(scenes.classes[:2])
    train = train.take([row for row, objects in enumerate(train.objects) if len(objects.names)])
    layout = vos.Layout(64, 1.0, 16, (2.5,), 8, 2, 16, 12, 8)
    with patch.object(vos.detector, "create_pretrained", timm.create_model):
        model = vos.new_detector("test_resnet", train.classes, layout, 0, device)
    model.proposals_trained = True
    recipe = vos.Recipe(5, 3, BATCH_SIZE, 0.01, freeze_backbone=frozen)
    return _run_vos(vos.train_detectors, model, train, "vos", recipe, vos.Settings(2))


def train_vos_head(images, device):
    return _train_detector(device, frozen=True)


def train_vos_detector(images, device):
    return _train_detector(device, frozen=False)


def train_gorilla_classifier(images, device):
    recipe = gorilla.Recipe("test_resnet", epochs=2, batch_size=BATCH_SIZE, jitter=0.2)
    pixels = np.array(load_thumbnails(images, 64))
    net, history = gorilla.train_classifier(
        pixels, images.labels, recipe, 0, device, "reject-class", pixels[::-1]
    )
    state = {"stem": net.conv1[0].weight, "variances": net.bn1.running_var}
    return state | {"losses": torch.tensor(history.losses)}


TRAININGS = (
    *(train_prompt, train_npos, train_slots),
    *(train_vos_classifier, train_vos_head, train_vos_detector, train_gorilla_classifier),
)

if __name__ == "__main__":
    photos, results = data.from_folder(sys.argv[1]), {}
    # The last training is repeated, so that every rank resumes from rank 0's checkpoint.
    for index, run in enumerate((extract_features, *TRAININGS, TRAININGS[-1])):
        name = run.__name__ if index <= len(TRAININGS) else "resumed"
        outputs = run(photos, torch.device("cpu"))
        results |= {f"{name}/{key}": value.detach().contiguous() for key, value in outputs.items()}
    save_file(results, Path(sys.argv[2], f"{os.environ['RANK']}.safetensors"))
