# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Speed: the experiment
#
# How much faster is `oodlib` than pytorch-ood {cite:p}`kirchheim2022pytorch`, and than the papers' training procedures?
# This notebook times both implementations in one run, and measures how closely they agree. It is the code behind
# [the findings](speed_findings.ipynb). Run it on an idle machine; a build of the book runs other notebooks concurrently.

# %% tags=["hide-input"]
import copy
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import oodlib
from oodlib import (
    Features,
    data,
    detectors,
    locoop,
    metrics,
    oco,
    reporting,
    runs,
    training,
    vos,
)
from oodlib._core import devices
from oodlib._core.validation import check_range, parse_names, split_list
from oodlib.book import notebook, timing
from oodlib.features.clip import compute_global_and_local_features
from oodlib.locoop.prompts import compute_locoop_loss, create_augmented_loader
from oodlib.reporting.display_names import get_display_name

parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
peers = "detectors,folders"  # what to compare with pytorch-ood; or none
papers = "locoop,oco,vos"  # whose training to time; or none
sizes = None  # for the detectors: lists of training rows, classes and test rows
photos = None  # for the image directories: numbers of images
folder_model = "resnet18.a1_in1k"
model = None  # an open_clip name, for LoCoOp
classes = None  # all, or a number of them
slot_model = None  # a timm vision transformer, for OCO
slot_batch = None  # images in OCO's step; the paper has 128 on each GPU
positions = 16  # patches that our OCO step reconstructs
outlier_classes = 20  # for VOS
dimensions = None  # VOS's feature dimensions
repeats = None  # timings of each path; the median is reported
seed = 1
device = "auto"  # auto, cpu, cuda or mps
out = None  # the record's directory; by default under runs/speed
overwrite = False  # replace the record of a different run

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    model=("ViT-B-32-quickgelu", "ViT-B-16-quickgelu", "ViT-B-16-quickgelu"),
    classes=("all", 100, "all"),
    slot_model=[f"vit_{n}_patch14_dinov2.lvd142m" for n in ("small", "base", "base")],
    slot_batch=(4, 128, 128),
    dimensions=(128, 1024, 1024),
    repeats=(1, 3, 3),
    sizes=([[1000, 10, 100]], *[[[50_000, 1000, 5000], [5000, 10, 500]]] * 2),
    photos=([48], [2000, 200], [2000, 200]),
)
config = parameters.check_values(
    papers=str, model=str, classes=int | str, slot_model=str, slot_batch=int, positions=int,
    outlier_classes=int, dimensions=int, repeats=int, peers=str, sizes=list, photos=list,
    folder_model=str,
)  # fmt: skip
run = runs.Run("speed", config)
for name in ("slot_batch", "outlier_classes", "dimensions", "repeats"):
    check_range(name, config[name], 1)
selected = parse_names("papers", papers, ["locoop", "oco", "vos"])
peer_parts = parse_names("peers", peers, ["detectors", "folders"])
if peer_parts and find_spec("pytorch_ood"):
    from pytorch_ood import detector as peer
    from pytorch_ood.metrics import OODMetrics
    from pytorch_ood.utils import extract_features

    selected += peer_parts
elif peer_parts:
    print("pytorch-ood is not installed, so its paths are skipped.")
torch_device = devices.resolve_device(device)
notebook.render_scale_label(scale)

# %% [markdown]
# Each path has a function below, which sets up both implementations and times them. A time is the median of `repeats` runs, or of
# as many as it takes to exceed ten seconds. On some CPUs, `oodlib` also uses a faster matrix product than torch's
# default. To separate that gain from the method's, each baseline is then timed a second time with it. One more run of ours, under
# a profiler, finds the function that takes longest.

# %%
Workload = Callable[[], Tensor]
rows, scores, results, checksums = [], [], {}, {"weights": {}, "data": {}}
time_function = partial(timing.measure_time, repeats=repeats)


def record_timing(name: str, baseline: float, ours: float, **columns: object) -> None:
    """Append a row to the table of timings."""
    rows.append({"path": name, "baseline": baseline, "ours": ours} | columns)


def compare_times(
    name: str, baseline: Workload, ours: Workload, **errors: float
) -> None:
    """Time both implementations, and the baseline again with our kernels."""
    baseline_seconds = same_kernels = time_function(baseline).seconds
    if devices.HAS_AVX512_ONEDNN and torch_device.type == "cpu":
        with devices.use_float32_kernels():
            same_kernels = time_function(baseline).seconds
    seconds = time_function(ours).seconds
    columns = {"same_kernels": same_kernels} | errors | timing.find_hotspot(ours)
    record_timing(name, baseline_seconds, seconds, **columns)


def compute_error(expected: Tensor, actual: Tensor) -> float:
    """Return the relative L2 error."""
    return float((actual - expected).norm() / expected.norm())


def load_training_set() -> tuple[data.Images, list[str], str]:
    """Return the training images, the class names and the dataset's name."""
    benchmark = data.benchmark(scale, "locoop")
    class_names = data.choose_classes(benchmark.train, classes)
    results["classes"] = len(class_names)
    images = benchmark.train.of_classes(list(class_names))
    return images, list(class_names.values()), benchmark.name


# %% [markdown]
# ## The detectors
#
# Both libraries fit and score synthetic float32 embeddings, with the same settings. pytorch-ood gets them through its
# interfaces for precomputed features, and its DICE in batches that fit in memory. Both receive the logits, which the
# forward pass produces anyway; most of pytorch-ood's feature detectors cannot take them, and compute them again.
#
# Timed alone, each of ours computes its statistics from scratch. Timed together, they share them, and that time includes validating the
# arrays. Ours sum covariances in float64, where pytorch-ood has float32.


# %%
def create_cases(h: Tensor, y: Tensor, z: Tensor, head: nn.Linear) -> dict:
    """Return each detector's `oodlib` options and pytorch-ood scoring function."""
    map_head = nn.Sequential(nn.Flatten(), head)
    d, k = min(512, len(h) // 4, h.shape[1] // 2), 10

    def wrap_logits(factory: Callable) -> Callable:
        return lambda x, z_test: factory().predict_logits(z_test)

    def wrap_features(factory: Callable, batch: int = 10**9) -> Callable:
        def fit_and_score(x: Tensor, z_test: Tensor) -> Tensor:
            fitted = factory().fit_features(h, y)
            return torch.cat([fitted.predict_features(b) for b in x.split(batch)])

        return fit_and_score

    def wrap_maps(factory: Callable) -> Callable:
        return lambda x, z_test: factory().predict_feature_maps(x[:, :, None, None])

    return {
        "msp": ({"log_odds": False}, wrap_logits(lambda: peer.MaxSoftmax(None))),
        "maxlogit": ({}, wrap_logits(lambda: peer.MaxLogit(None))),
        "energy": ({}, wrap_logits(lambda: peer.EnergyBased(None))),
        "gen": ({}, wrap_logits(lambda: peer.GEN(None, M=100))),
        "klmatching": ({}, wrap_logits(lambda: peer.KLMatching(None).fit_logits(z))),
        "react": ({}, wrap_maps(lambda: peer.ReAct(None, map_head).fit_feature_maps(h, y))),
        "dice": ({}, wrap_features(lambda: peer.DICE(None, head.weight, head.bias, 0.9), 8)),
        "ash": ({}, wrap_maps(lambda: peer.ASH(None, map_head, "ash-b", percentile=0.9))),
        "scale": ({}, wrap_maps(lambda: peer.SCALE(None, map_head, percentile=0.85))),
        "she": ({}, wrap_features(lambda: peer.SHE(None, head))),
        "fdbd": ({}, wrap_features(lambda: peer.fDBD(None, head))),
        "nci": ({}, wrap_features(lambda: peer.NCI(None, head, alpha=1e-4))),
        "mahalanobis": ({"shrinkage": 0}, wrap_features(lambda: peer.Mahalanobis(None))),
        "rmds": ({"shrinkage": 0}, wrap_features(lambda: peer.RMD(None))),
        "knn": ({"k": k}, wrap_features(lambda: peer.KNN(None, k=k))),
        # pytorch-ood leaves negative logits as they are.
        "nnguide": (
            {"k": k, "bank_size": len(h), "logit_offset": 0},
            wrap_features(lambda: peer.NNGuide(None, head, k)),
        ),
        "vim": (
            {"d": d, "logit_offset": 0},
            wrap_features(lambda: peer.ViM(None, d, head.weight, head.bias)),
        ),
    }  # fmt: skip


@torch.no_grad()
def time_detectors(count: int, classes: int, test_count: int) -> None:
    """Time each detector, then all together, on `count` training rows."""
    h, y, weights = timing.generate_clusters(
        torch.arange(count + test_count), classes, 768, seed
    )
    head = nn.Linear(768, classes)
    head.weight.data, head.bias.data = weights
    h, x = h.to(torch_device).split([count, test_count])
    y, head = y[:count].to(torch_device), head.to(torch_device)
    # Smaller norms are further out of distribution.
    x = x * torch.linspace(0.2, 1, test_count, device=torch_device)[:, None]
    z, z_test, size = head(h), head(x), f"{count:,} rows, {classes:,} classes"

    def create_features() -> tuple[Features, Features]:
        return Features(h, z, y, weights), Features(x, z_test)

    def score_with_oodlib(
        names: list[str], train: Features, test: Features
    ) -> list[np.ndarray]:
        instances = (detectors.create(name, **cases[name][0]) for name in names)
        return [detector.fit(train).score(test) for detector in instances]

    cases, total = create_cases(h, y, z, head), 0.0
    for name, (_, score_with_peer) in cases.items():
        baseline = time_function(partial(score_with_peer, x, z_test))
        score_one = partial(score_with_oodlib, [name])
        ours = time_function(score_one, prepare=create_features)
        # pytorch-ood's scores have the opposite sign, and some a different scale.
        pair = -baseline.result.ravel().cpu().double(), torch.tensor(ours.result[0])
        error = compute_error(*((s - s.mean()) / s.std() for s in pair))
        record_timing(
            get_display_name(name),
            baseline.seconds,
            ours.seconds,
            size=size,
            part="detector",
            score_error=error,
            **timing.find_hotspot(partial(score_one, *create_features())),
        )
        total += baseline.seconds
    combined = time_function(lambda: score_with_oodlib([*cases], *create_features()))
    record_timing("All detectors", total, combined.seconds, size=size)


for size in sizes if "detectors" in selected else ():
    time_detectors(*size)

# %% [markdown]
# ## From image directories to a results table
#
# Half of the JPEG files are for training, a quarter are ID test images and a quarter OOD. Each library reads them, runs the
# network, and gives the AUROC and FPR95 of ten detectors. Those that are slowest in pytorch-ood are not among them.
#
# At its best, pytorch-ood extracts the features once, with worker processes, small batches and the channels-last
# memory layout. Its typical usage, `fit(loader)` and `detector(x)`, repeats those passes for each
# detector; that is timed on the fewest images. Ours starts with an empty cache, also in bfloat16 where the hardware has that, and is timed again with a warm cache, for ten
# other detectors.

# %%
METHODS = split_list("msp,maxlogit,energy,gen,react,fdbd,nci,knn,nnguide,vim")
RERUN_METHODS = split_list(
    "klmatching,dice,ash,scale,gradnorm,mahalanobis,rmds,neco,cop,residual"
)


def time_directories(count: int, root: Path) -> None:
    """Time the evaluation of `count` JPEG files, written under `root`."""
    benchmark = data.benchmark(scale, "locoop")
    sets = benchmark.train, benchmark.test, next(iter(benchmark.ood.values()))
    directories = [
        timing.write_photos(images, count // divisor, root / name)
        for images, divisor, name in zip(
            sets, (2, 4, 4), ("train", "test", "ood"), strict=True
        )
    ]
    net = timm.create_model(folder_model, pretrained=True).eval()
    net.to(torch_device, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    head, options = net.get_classifier(), {}

    def embed_batch(x: Tensor) -> Tensor:
        x = net.forward_features(x.contiguous(memory_format=torch.channels_last))
        return net.forward_head(x, pre_logits=True)

    def extract_with_peer(directory: Path) -> tuple[Tensor, Tensor]:
        batch, workers = 16 if torch_device.type == "cpu" else 128, os.cpu_count()
        loader = DataLoader(
            ImageFolder(directory, transform), batch, num_workers=workers
        )
        outputs = extract_features(loader, embed_batch, torch_device)
        return tuple(part.to(torch_device) for part in outputs)

    @torch.no_grad()
    def evaluate_peer(names: list[str]) -> list[float]:
        x = torch.cat([extract_with_peer(path)[0] for path in directories[1:]])
        fitted_methods = set(names) - {"msp", "maxlogit", "energy", "gen"}
        h, y = extract_with_peer(directories[0]) if fitted_methods else (x, None)
        cases, table = create_cases(h, y, head(h), head), []
        for name in names:
            peer_metrics, options[name] = OODMetrics(), cases[name][0]
            is_ood = torch.arange(len(x)) >= len(x) // 2
            values = cases[name][1](x, head(x)).ravel().cpu()
            peer_metrics.update(values, -is_ood.long())
            table.append(peer_metrics.compute()["AUROC"])
        return table

    def evaluate_oodlib(backbone: object, names: list[str]) -> list[float]:
        train, *test_sets = (oodlib.extract(backbone, path) for path in directories)
        table = []
        for name in names:
            detector = detectors.create(name, **options.get(name, {})).fit(train)
            pair = [detector.score(test) for test in test_sets]
            table.append((metrics.auroc(*pair), metrics.fpr_at_tpr(*pair)))
        return [auroc for auroc, _ in table]

    size = f"{count:,} images"
    baseline = timing.measure_time(partial(evaluate_peer, METHODS), 1)
    for precision in devices.list_native_precisions(device):
        backbone = oodlib.load_backbone(folder_model, device, precision)
        evaluate = partial(evaluate_oodlib, backbone)
        cold = timing.measure_time(partial(evaluate, METHODS), 1)
        error = np.abs(np.subtract(baseline.result, cold.result)).max()
        times = baseline.seconds, cold.seconds
        record_timing(f"Folders, {precision}", *times, size=size, auroc_error=error)
        if precision == "float32":
            float32_seconds = cold.seconds
            warm = time_function(partial(evaluate, RERUN_METHODS))
            record_timing("Rerun", float32_seconds, warm.seconds, size=size)
            sample = data.from_folder(directories[0]).take(range(8))
            forward = partial(backbone.forward, backbone.prepare_batch(sample))
            seconds = time_function(torch.no_grad()(forward)).seconds
            share = seconds * count / 8 / float32_seconds
            results.setdefault("network_share", {})[size] = share
    if count == min(photos):
        seconds = timing.measure_time(
            lambda: [evaluate_peer([name]) for name in METHODS], 1
        ).seconds
        record_timing("Folders, a pass for each", seconds, float32_seconds, size=size)


for count in photos if "folders" in selected else ():
    with timing.use_empty_cache() as temp_directory:
        time_directories(count, temp_directory)

# %% [markdown]
# ## LoCoOp
#
# The baseline is open_clip's text encoder on 77 tokens per class, with the context replacing
# placeholder tokens. Its training step also sends the batch through the image encoder, where ours reads cached
# features. The baseline's time excludes decoding and cropping.
#
# Each timed path ends with the context's gradient. The optimiser's update of those few vectors is
# excluded from both timings.


# %%
def time_locoop() -> None:
    """Time the text encoder's gradient and a full LoCoOp step."""
    images, names, dataset = load_training_set()
    recipe = locoop.Recipe().for_classes(len(names))
    shots = images.few_shot(-(-recipe.batch_size // len(names)), seed)
    shots = shots.take(range(recipe.batch_size))

    backbone = locoop.load_clip(model, device)
    clip, tokenizer, length = backbone.clip, backbone.tokenizer, recipe.context
    packed = locoop.PromptedText(clip, tokenizer, names, length, seed=seed)
    tokens = tokenizer([f"{'X ' * length}{name}." for name in names]).to(
        backbone.device
    )

    def insert_context(module: object, inputs: object, output: Tensor) -> Tensor:
        context = packed.context.expand(len(output), -1, -1)
        return torch.cat([output[:, :1], context, output[:, 1 + length :]], dim=1)

    def encode_padded() -> Tensor:
        with clip.token_embedding.register_forward_hook(insert_context):
            return clip.encode_text(tokens, normalize=True)

    size = backbone.preprocessing["input_size"][-1]
    pixels = backbone.prepare_batch(data.random_crop(shots, size, view=0))
    labels = torch.as_tensor(shots.labels, device=backbone.device)
    loader = create_augmented_loader(backbone, shots, views=1)
    with training.seeded(seed):
        direction = torch.randn(packed().shape).to(pixels)

    def compute_batch() -> list[Tensor]:
        features = compute_global_and_local_features(clip.visual, pixels)
        return [features[:, 0], features[:, 1:], labels]

    def load_batch() -> list[Tensor]:
        return [part.to(backbone.device) for part in loader(np.arange(len(shots)), 0)]

    def compute_text_gradient(text: Workload) -> Tensor:
        return torch.autograd.grad(text(), packed.context, direction)[0]

    def run_step(text: Workload, batch: Callable[[], list[Tensor]]) -> Tensor:
        weights = backbone.logit_scale * text()
        loss = compute_locoop_loss(*batch(), weights, recipe.ood_weight, recipe.top_k)
        return torch.autograd.grad(loss, packed.context)[0]

    for name, baseline, ours in (
        (
            "Text tower",
            partial(compute_text_gradient, encode_padded),
            partial(compute_text_gradient, packed),
        ),
        (
            "LoCoOp step",
            partial(run_step, encode_padded, compute_batch),
            partial(run_step, packed, load_batch),
        ),
    ):
        error = compute_error(baseline(), ours())
        compare_times(name, baseline, ours, gradient_error=error)

    for method, text, batch in (
        ("baseline", encode_padded, compute_batch),
        ("ours", packed, load_batch),
    ):
        embeddings, patches, _ = batch()
        values = locoop.match(Features(embeddings, tokens=patches), text()).gl
        scores.append(runs.score_rows(method, dataset, "id", shots.ids, values))
    checksums["weights"]["locoop"] = backbone.checksum
    checksums["data"]["locoop"] = shots.checksum()
    results.update(context=length, batch_size=len(shots))


if "locoop" in selected:
    time_locoop()

# %% [markdown]
# ## OCO
#
# Both implementations have the paper's sizes, and their slots see every patch. The baseline runs the backbone, then
# its whole decoder for every slot at every patch. Ours reads cached tokens and reconstructs a sample of them. The
# baseline's time again excludes decoding and cropping, and it shares our slot attention.
#
# A sample of positions gives the baseline's gradient only in expectation. So the gradients are compared with all
# positions, on a few images. What differs then comes from the cache, which keeps tokens in float16.


# %%
def time_oco() -> None:
    """Time one OCO training step."""
    images, names, _ = load_training_set()
    images = images.take(np.linspace(0, len(images) - 1, slot_batch, dtype=int))
    dino = oco.load_dino(slot_model, device)
    net = oco.new_model(dino, len(names), seed)
    pixels, views = dino.prepare_batch(images), oco.crops(dino, images, views=1)
    labels = torch.as_tensor(images.labels, device=dino.device)

    def compute_baseline_loss(net: oco.SlotModel, count: int) -> Tensor:
        patches = dino.model.forward_features(pixels[:count])
        patches, decoder = patches[:, dino.model.num_prefix_tokens :], net.decoder
        with training.seeded(seed):
            noise = torch.randn(count, net.sizes.slots, net.sizes.slot_width)
        slots, _ = net.attention(patches, noise.to(patches))
        hidden = decoder.hidden(decoder.first(slots[:, :, None] + decoder.position))
        masks = decoder.mask(hidden).softmax(dim=1)
        reconstruction = (masks * decoder.token(hidden)).sum(dim=1)
        loss = functional.cross_entropy(net.logits(slots)[1], labels[:count])
        return loss + functional.mse_loss(reconstruction, patches)

    def compute_sampled_loss(
        net: oco.SlotModel, count: int, positions: int = positions
    ) -> Tensor:
        stage = oco.Stage(positions=positions)
        batch = [
            part.to(dino.device)
            for part in views.create_loader(stage)(np.arange(count), 0)
        ]
        with training.seeded(seed):
            return oco.stages.Objective(net, stage)(*batch)

    def create_step(compute_loss: Callable[[oco.SlotModel, int], Tensor]) -> Workload:
        net_copy = copy.deepcopy(net).train()
        optimizer = torch.optim.AdamW(
            net_copy.parameters(), 4e-4, weight_decay=0.05, fused=True
        )

        def run_step() -> Tensor:
            optimizer.zero_grad()
            compute_loss(net_copy, slot_batch).backward()
            torch.nn.utils.clip_grad_norm_(net_copy.parameters(), 1.0)
            optimizer.step()
            return net_copy.slot_weights.detach()

        return run_step

    losses = (
        compute_baseline_loss(net, min(4, slot_batch)),
        compute_sampled_loss(net, min(4, slot_batch), 0),
    )
    gradients = [torch.autograd.grad(loss, net.parameters()) for loss in losses]
    error = compute_error(*(torch.cat([g.ravel() for g in gs]) for gs in gradients))
    steps = create_step(compute_baseline_loss), create_step(compute_sampled_loss)
    compare_times("OCO step", *steps, gradient_error=error)

    checksums["weights"]["oco"] = dino.checksum
    checksums["data"]["oco"] = images.checksum()
    results["slot_sizes"] = asdict(net.sizes)


if "oco" in selected:
    time_oco()

# %% [markdown]
# ## VOS
#
# For each class, the baseline samples 10,000 points and keeps the least likely. Unlike the paper's code, it
# factorises the shared covariance only once, and samples with one matrix product. Both samplers are random, so they are compared by their outliers'
# mean Mahalanobis radius; the tests compare whole distributions.


# %%
def time_vos() -> None:
    """Time the sampling of one virtual outlier per class."""
    with training.seeded(seed):
        means = torch.randn(outlier_classes, dimensions).to(
            vos.variants.resolve_float64_device(device)
        )
        covariance = (
            torch.randn(dimensions, 4 * dimensions + 1)
            .cov()
            .reshape(dimensions, -1)
            .to(means)
        )

    def sample_by_rejection() -> Tensor:
        factor, outliers = torch.linalg.cholesky(covariance), []
        for mean in means:
            gaussian = MultivariateNormal(
                mean, scale_tril=factor, validate_args=False
            )
            candidates = (
                mean + torch.randn(10_000, dimensions, device=mean.device) @ factor.T
            )
            outliers.append(candidates[gaussian.log_prob(candidates).argmin()])
        return torch.stack(outliers)

    def sample_directly() -> Tensor:
        return vos.sample_outliers(means, covariance)[:, 0]

    radii, samplers = [], {"baseline": sample_by_rejection, "ours": sample_directly}
    for method, sample in samplers.items():
        with training.seeded(seed, 1):
            offsets = sample() - means
        radii.append(
            (offsets * torch.linalg.solve(covariance, offsets.T).T).sum(dim=1).sqrt()
        )
        ids = list(map(str, range(outlier_classes)))
        scores.append(
            runs.score_rows(method, "virtual", "ood", ids, -radii[-1].cpu().numpy())
        )
    error = compute_error(*(r.mean() for r in radii))
    compare_times("VOS outliers", *samplers.values(), radius_error=error)


if "vos" in selected:
    time_vos()

# %% [markdown]
# ## The timings
#
# Times are in seconds. The error is that of the standardised scores, the largest in any AUROC, or the relative one of the
# gradient or of VOS's mean radius.

# %%
timings = pd.DataFrame(rows, columns=None if rows else ["path", "baseline", "ours"])
summary = timings[["baseline", "ours"]].assign(
    ratio=timings.baseline / timings.ours,
    error=timings.filter(like="error").max(axis=1),
)
summary = summary.map("{:.3g}".format, na_action="ignore").assign(
    size=timings.get("size")
)
reporting.render_text_table(
    summary.fillna("").set_axis(timings.path).rename(columns=str.capitalize)
)

# %% [markdown]
# The record also holds scores from both implementations: LoCoOp's GL-MCM, and minus the radius of VOS's outliers.

# %%
record_directory = run.save(
    {"scores": pd.concat(scores or [runs.NO_SCORES]), "timings": timings},
    device=torch_device,
    checksums=checksums,
    results=results | timing.describe_hardware(torch_device),
)
print(record_directory)
