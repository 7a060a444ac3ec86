# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Speed at scale: the experiment
#
# [The other notebook](speed.ipynb) compares `oodlib` with baselines. This one measures what has no baseline: how time and memory grow
# with the training set, the latency of commands, and the throughput of a device. [The findings](speed_findings.ipynb)
# show its records.

# %% tags=["hide-input"]
import subprocess
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import timm
import torch
from IPython.display import display

import oodlib
from oodlib import data, detectors, locoop, metrics, runs, training
from oodlib._core import devices
from oodlib._core.storage import get_book_root
from oodlib._core.validation import parse_names
from oodlib.book import notebook, timing
from oodlib.features.cache import Batches, load_cached_columns
from oodlib.locoop.prompts import PromptObjective

parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
parts = None  # among rows, waits, commands, device and book
rows = None  # sizes of the training set
methods = "all"  # or the names of the detectors to fit on them
classes = None
width = None  # embedding dimensions
photos = None  # numbers of images, for the commands
device_images = None  # by default 64 on a CPU, and 20,000 on a GPU
site = None  # a new directory in which to keep the build
seed = 1
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/speed
overwrite = False  # replace the record of a different run

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    parts=("rows", *["rows,waits,commands,device"] * 2),
    rows=([200, 600], *[[12_800, 128_000, 1_280_000]] * 2),
    classes=(10, 1000, 1000),
    width=(64, 768, 768),
    photos=([200], [200, 2000], [200, 2000]),
)
config = parameters.check_values(
    parts=str, rows=list, methods=str, classes=int, width=int, photos=list,
    device_images=int | None, site=str | None,
)  # fmt: skip
run = runs.Run("speed", config | {"site": None})  # do not record a local path
selected = parse_names(
    "parts", parts, ["rows", "waits", "commands", "device", "book"]
)
torch_device, tables = devices.resolve_device(device), {}
notebook.render_scale_label(scale)


# %%
def time_command(program: str, *arguments: object, repeats: int = 1) -> float:
    """Return the median wall time of a command, in seconds."""
    argv = [Path(sys.executable).with_name(program), *map(str, arguments)]
    call = partial(subprocess.run, argv, check=True, capture_output=True)
    return timing.measure_time(call, repeats).seconds


# %% [markdown]
# ## Scaling with the training set
#
# Synthetic embeddings and logits go into the cache, which takes 9 GB of temporary disk at ImageNet's size. Every detector
# that learns from such features is fitted on the memory maps, and scores 256 more rows. They share their statistics, so the
# first to need a covariance includes its cost. Memory is this whole process's peak, without the mapped files.


# %%
def create_cached_features(count: int) -> oodlib.Features:
    """Return `count` synthetic rows, memory-mapped from the cache."""

    def compute_rows(missing: np.ndarray) -> Batches:
        for block in torch.tensor(missing).split(4096):
            embeddings, _, head = timing.generate_clusters(
                block, classes, width, seed
            )
            logits = devices.apply_linear(embeddings, *head)
            yield block.numpy(), {"h": embeddings.numpy(), "z": logits.numpy()}

    digests = [row.to_bytes(32) for row in range(count)]
    columns = load_cached_columns("synthetic", digests, ["h", "z"], compute_rows)
    head = timing.generate_clusters(torch.arange(1), classes, width, seed)[2]
    labels = np.arange(count) % classes
    return oodlib.Features(*columns.values(), labels, head, device=torch_device)


def time_detectors(count: int) -> Iterator[dict]:
    """Yield each detector's times and peak memory on `count` training rows."""
    train = create_cached_features(count)
    embeddings, _, head = timing.generate_clusters(
        count + torch.arange(256), classes, width, seed
    )
    test = oodlib.Features(embeddings, head=head, device=torch_device)
    for name in detectors.choose(methods):
        detector = detectors.create(name)
        if detector.fit_needs is not None and "layers" not in detector.fit_needs:
            fit_time, fit_peak = timing.measure_memory(partial(detector.fit, train))
            score_time, score_peak = timing.measure_memory(
                partial(detector.score, test)
            )
            times = {"fit": fit_time.seconds, "score": score_time.seconds}
            peak = max(fit_peak, score_peak)
            yield {"method": name, "rows": count, "bytes": peak} | times
            del fit_time  # release the fitted detector


if "rows" in selected:
    measurements = []
    for count in rows:
        with timing.use_empty_cache(), warnings.catch_warnings(action="ignore"):
            measurements += time_detectors(count)
    tables["rows"] = pd.DataFrame(measurements)
    totals = {"fit": "sum", "score": "sum", "bytes": "max"}
    display(tables["rows"].groupby("rows").agg(totals).round(2))

# %% [markdown]
# ## Command latency
#
# Each command is a new process, so its time includes the imports. `book` builds the whole demo with an empty cache,
# then again with nothing changed.

# %%
latencies = {}
if "waits" in selected:
    latencies["oodlib --help"] = time_command("oodlib", "--help", repeats=5)
    for module in ("oodlib", "oodlib.metrics", "oodlib.detectors", "torch"):
        latencies[f"import {module}"] = time_command(
            "python", "-c", f"import {module}", repeats=3
        )
    for count in (5000, 50_000):
        scores = np.random.default_rng(seed).normal([[1], [0]], size=(2, count))
        resample = partial(metrics.interval, *scores)
        latencies[f"bootstrap, {count:,} scores a side"] = timing.measure_time(
            resample, 3
        ).seconds

for count in photos if "commands" in selected else ():
    benchmark = data.benchmark(scale, "locoop")
    subset = benchmark.train.of_classes(
        benchmark.train.classes[: max(10, count // 20)]
    )
    with timing.use_empty_cache() as root:
        train = timing.write_photos(subset, count, root / "train")
        digests = data.from_folder(train).digests
        latencies[f"hashing, {count:,} images"] = timing.measure_time(
            digests, 3
        ).seconds
        notebook_path = get_book_root() / "notebooks/own_data.ipynb"
        own_data = "papermill", notebook_path, root / "o.ipynb"
        own_data += "-p", "train", train, "-p", "device", device, "-p", "out"
        latencies[f"own_data, {count:,} images"] = time_command(
            *own_data, root / "first"
        )
        latencies[f"own_data again, {count:,} images"] = time_command(
            *own_data, root / "second", "-p", "methods", "cop,scale,rmds"
        )
        detector_path = root / "first/detector.safetensors"
        latencies[f"oodlib score, {count:,} images"] = time_command(
            "oodlib", "score", detector_path, train, "--device", device
        )

if "book" in selected:
    with timing.use_empty_cache() as root:
        for name in ("oodlib book", "oodlib book again"):
            latencies[name] = time_command(
                "oodlib", "book", "--out", site or root / "book"
            )

if latencies:
    tables["waits"] = (
        pd.Series(latencies, name="seconds").rename_axis("what").reset_index()
    )
    display(tables["waits"].round(3))

# %% [markdown]
# ## Device throughput
#
# Random weights suffice here, so nothing is downloaded. ViT-B/16 extracts features from JPEG files, into an empty
# cache. The first 16 embeddings, and their KNN scores, are compared with the CPU's in float32. Then LoCoOp takes
# training steps for 1,000 classes on features that are in memory.


# %%
def measure_throughput() -> dict[str, float]:
    """Return extraction rates and errors, and the time of a LoCoOp step."""
    is_cpu = torch_device.type == "cpu"
    count, results = device_images or (64 if is_cpu else 20_000), {}
    with training.seeded(seed):
        vit = timm.create_model("vit_base_patch16_224")
        clip = open_clip.create_model("ViT-B-16-quickgelu")
    with timing.use_empty_cache() as root:
        images = data.from_folder(
            timing.write_photos(data.load("scenes", "train"), count, root / "x")
        )
        sample = images.take(range(16))
        expected = oodlib.extract(vit, sample, device="cpu", cache=False)
        for precision in devices.list_native_precisions(device):
            backbone = oodlib.load_backbone(vit, device, precision)
            actual = oodlib.extract(backbone, sample, cache=False)
            seconds = timing.measure_time(
                partial(oodlib.extract, backbone, images), 1
            ).seconds
            results[f"images a second, {precision}"] = count / seconds
            outputs = actual, expected
            knn = [detectors.create("knn", k=3).fit(f).score(f) for f in outputs]
            pairs = {"embedding": [f.embeddings for f in outputs], "score": knn}
            for name, (one, other) in pairs.items():
                error = np.linalg.norm(one - other) / np.linalg.norm(other)
                results[f"{name} error, {precision}"] = float(error)

    names, steps = open_clip.IMAGENET_CLASSNAMES, 3 if is_cpu else 200
    text = locoop.PromptedText(
        clip.requires_grad_(False).to(torch_device), open_clip.SimpleTokenizer(), names, 16,
        backward=getattr(torch, precision),
    )  # fmt: skip
    objective = PromptObjective(text, 100, locoop.Recipe().for_classes(len(names)))
    features = torch.nn.functional.normalize(torch.randn(32, 197, 512), dim=2)
    batch = features[:, 0], features[:, 1:].half(), torch.arange(32)
    history = training.train(
        objective, torch.optim.SGD(text.parameters(), momentum=0.9), lambda *_: batch,
        examples=32 * steps, batch_size=32, rates=[0.002], seed=seed,
    )  # fmt: skip
    return results | {"LoCoOp step, ms": 1000 * history.seconds / steps}


throughput = measure_throughput() if "device" in selected else {}
for name, value in throughput.items():
    print(f"{name}: {value:.4g}")

# %% [markdown]
# ## The record

# %%
record_directory = run.save(
    {"scores": runs.NO_SCORES} | tables,
    device=torch_device,
    checksums={},
    results=timing.describe_hardware(torch_device) | {"device": throughput},
)
print(record_directory)
