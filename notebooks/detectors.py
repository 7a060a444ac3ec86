# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Post-hoc detectors: the experiment
#
# You have a trained classifier and do not want to train it again. Which score best separates
# in-distribution from out-of-distribution images? This notebook runs the images through the network once,
# fits every detector on the result, and ranks them. It is the code behind
# [the findings](detectors_findings.ipynb); [the primer](primer.ipynb) explains the metrics.

# %% tags=["hide-input"]
import copy

import numpy as np
import pandas as pd
from IPython.display import Markdown, display
from tqdm import tqdm

import oodlib
from oodlib import data, detectors, evaluation, reporting, runs
from oodlib._core import devices
from oodlib.book import notebook
from oodlib.data.photographs import CREDIT, load_photographs
from oodlib.evaluation.streams import score_streams
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full
model = None  # a timm name; by default ResNet-18 at demo, else ResNet-50
precision = "float32"  # or bfloat16, where the hardware has it
methods = "all"  # or comma-separated names
skip = ""  # comma-separated names to exclude
options = {}  # such as {"knn": {"k": 10}}
controls = True  # also score re-encoded copies of the test images
seed = 0
device = "auto"  # auto, cpu, cuda or mps
out = None  # the record's directory; by default under runs/detectors
overwrite = False  # let this run replace another's record

# %% tags=["hide-input"]
if model is None:
    model = "resnet18.a1_in1k" if scale == "demo" else "resnet50.a1_in1k"
checked = parameters.check_values(
    model=str, precision=devices.PRECISIONS, methods=str, skip=str, options=dict,
    controls=bool,
)  # fmt: skip
run = runs.Run("detectors", checked)
chosen = detectors.choose(methods, skip, options, seed)
notebook.render_scale_label(scale)

# %% [markdown]
# ## The images
#
# Detectors are fitted on in-distribution (ID) training images alone. They are tested on other ID
# images against sets of out-of-distribution (OOD) images. A *near* set resembles the ID classes; a
# *far* set does not.

# %% mystnb={"image": {"alt": "Five sample images from the ID set and from each OOD set"}}
benchmark = data.benchmark(scale)
test_images = {benchmark.name: benchmark.test} | benchmark.ood
plots.plot_gallery(test_images)
# %% [markdown]
# A detector can exploit a shortcut when two sets differ in size or compression. Two controls will measure that:
# the OOD sets re-encoded like the ID images, and the ID images shrunk to 128 pixels, which a detector
# of *content* should not be able to tell from the originals.

# %%
control_images = {}
if controls:
    control_images[benchmark.name] = data.reencode(benchmark.test, size=128)
    control_images |= {
        name: data.reencode(ood, size=224) for name, ood in benchmark.ood.items()
    }

# %% [markdown]
# ## One pass through the network
#
# For each image we keep the embedding $h$, which enters the last layer, and the logits $z = Wh + b$.
# Gram, FeatureNorm and MBM also read summaries of the intermediate layers. Everything is cached by the content of
# the images, so only the first run computes them.

# %%
backbone = oodlib.load_backbone(model, device, precision)
others = [detector for name, detector in chosen.items() if name != "featurenorm"]
layers = detectors.layers_for(others, backbone.stages)
if "featurenorm" in chosen:
    layers["norm"] = backbone.blocks


def extract_sets(sets: dict[str, data.Images]) -> dict[str, oodlib.Features]:
    """Return the features of each image set."""
    return {
        name: oodlib.extract(backbone, images, layers=layers)
        for name, images in sets.items()
    }


train = oodlib.extract(backbone, benchmark.train, layers=layers)
test_features = extract_sets(test_images)
control_features = extract_sets(control_images)
train

# %% [markdown]
# Most detectors assume a last layer for the ID classes. If the backbone has none, as for the demo's
# glyphs, we fit one. If its own is not linear, the detectors that read its weights are excluded.

# %%
if train.logits is None or train.logits.shape[1] != len(benchmark.train.classes):
    head = oodlib.fit_head(train)
    train = train.with_head(head)
    for sets in (test_features, control_features):
        sets |= {name: features.with_head(head) for name, features in sets.items()}
elif train.head is None:
    excluded = [name for name in chosen if "head" in (chosen[name].fit_needs or ())]
    excluded += ["fusion"] if "fusion" in chosen else []
    chosen = {name: chosen[name] for name in chosen if name not in excluded}
    print(
        f"The head of {model} is not linear. Excluded: {', '.join(excluded) or 'none'}"
    )

id_features = test_features[benchmark.name]
accuracy = float(np.mean(id_features.logits.argmax(axis=1) == id_features.labels))
print(f"ID accuracy: {accuracy:.1%} of {len(id_features):,} images")

# %% [markdown]
# ## From a formula to a score
#
# Every score here is higher for ID images. The simplest ones read only the logits. The energy score
# {cite:p}`liu2020energy` is a smooth maximum of them, at a temperature $T$:
#
# $$ E(z) = T \log \sum_c \exp(z_c / T). $$

# %% tags=["remove-input"]
notebook.render_source(detectors.logits.Energy._score)

# %% [markdown]
# The logits discard whatever the classes do not need, and that is often where an OOD image
# stands out. Mahalanobis {cite:p}`lee2018mahalanobis` looks at the whole embedding instead. It fits a
# Gaussian to each class, with mean $\mu_c$ and one covariance $\Sigma$, and measures the distance to
# the nearest:
#
# $$ -\min_c \, (h - \mu_c)^\top \Sigma^{-1} (h - \mu_c). $$
#
# Written that way, it is a matrix product for each class. But factor $\Sigma = LL^\top$ and *whiten*:
# $v = L^{-1} h$ and $n_c = L^{-1} \mu_c$. The distance becomes Euclidean, and one product serves all
# classes:
#
# $$ \max_c \, \bigl(2 v^\top n_c - \|n_c\|^2\bigr) - \|v\|^2. $$

# %% tags=["remove-input"]
notebook.render_source(detectors.gaussian.Mahalanobis._score)

# %% [markdown]
# The others are variations on these two ideas. [The detector reference](../book/detectors.md) has each
# one's formula, options and source paper. `fusion` [adds up several](beyond.ipynb#the-recipe).
#
# | Family | An image is OOD if | Detectors |
# |---|---|---|
# | Logits | the classifier has low confidence | MSP, MaxLogit, Energy, GEN, KL-matching, OpenMax, ODIN |
# | Shaping | it has low confidence once activations or weights are pruned | ReAct, DICE, ASH, SCALE |
# | Geometry | $h$ does not point at the predicted class | GradNorm, SHE, fDBD, NCI |
# | Gaussian | $h$ is far from every class | Mahalanobis, RMDS, and both on $h / \lVert h \rVert$ ("++") |
# | Neighbours | $h$ is far from the training images | KNN, NNGuide, OODD |
# | Density | few training images lie around $h$ | KDE, LOF, TAPUUD |
# | Subspace | $h$ leaves the directions that training used | Residual, ViM, NECO, CoP, CoRP, NuSA, GradOrth |
# | Layers | activations are unusual | Gram, FeatureNorm, MBM, NAN, NMD, XOOD-M |
#
# ## Fit and score them all
#
# No OOD image is used to choose anything. FeatureNorm needs one layer picked for it, and its paper does
# so with ID images only: it takes the block whose norm falls most when they are cut into jigsaws.

# %%
ratios = {}
if "featurenorm" in chosen and chosen["featurenorm"].layer is None:
    sample = np.arange(0, len(train), max(4, len(train) // 1000))
    shuffled = data.jigsaw(benchmark.train.take(sample), seed)
    jigsaws = oodlib.extract(backbone, shuffled, layers={"norm": backbone.blocks})
    ratios = detectors.jigsaw_ratios(train.take(sample), jigsaws)
    chosen["featurenorm"].layer = max(ratios, key=ratios.get)

# %%
rows, control_rows, settings = [], [], {}
ranked = [method for method in chosen if not chosen[method].learns_from_test]
for method in tqdm(ranked, "detectors", mininterval=1):
    detector = copy.copy(chosen[method]).fit(train)  # a copy, to free its state
    settings[method] = detector.settings
    for table, sets, id_role in (
        (rows, test_features, "id"),
        (control_rows, control_features, "shifted"),
    ):
        for name, features in sets.items():
            role = id_role if name == benchmark.name else "ood"
            values = detector.score(features)
            table.append(runs.score_rows(method, name, role, features.ids, values))

# %% [markdown]
# OODD {cite:p}`yang2025oodd` is different: it collects likely outliers from the images that it scores,
# and lowers the score of whatever resembles them. Its scores depend on the other images and their order. So each OOD
# set is shuffled with the ID images into a stream of its own, three times, and OODD is ranked separately.

# %%
if "oodd" in chosen:
    detector = copy.copy(chosen["oodd"]).fit(train)
    settings["oodd"] = detector.settings
    roles = {benchmark.name: "id"} | dict.fromkeys(benchmark.ood, "ood")
    rows.append(score_streams(detector, test_features, roles))

scores = pd.concat(rows, ignore_index=True)

# %% [markdown]
# ## The ranking
#
# Each metric is computed for each OOD set and then averaged. A set whose classes the backbone was
# pretrained on is not really OOD, and is excluded from the mean. Confidence intervals come from bootstrapping the
# test images, with the same replicates for every detector, so two detectors can be compared pair by pair.

# %% tags=["hide-input"]
pretraining_sets = benchmark.seen_by(model)
ood_names = [name for name in benchmark.ood if name not in pretraining_sets]
means = {
    metric: evaluation.average_datasets(
        evaluation.bootstrap_metric(scores, metric, seed), ood_names
    )
    for metric in ("auroc", "fpr95_id", "fpr95_ood")
}
caption = f"Mean over {', '.join(ood_names)}, at {scale} scale."
if ranked:
    columns = {
        get_display_name(metric): evaluation.summarise_replicates(
            means[metric].loc[ranked], metric
        )
        for metric in means
    }
    display(reporting.render_estimates(columns, caption))
if "oodd" in chosen:
    columns = {
        get_display_name(metric): evaluation.summarise_replicates(
            means[metric].loc[["oodd"]]
        )
        for metric in means
    }
    display(
        reporting.render_estimates(
            columns, "Ranked separately, because it learns from the test images:"
        )
    )

# %% [markdown]
# The first control asks whether the ranking survives when the OOD images are encoded like the ID ones.
# The second should be near 50, which is chance; a detector far above it is reacting to resolution or
# compression.

# %% tags=["hide-input"]
if control_rows:
    control_table = pd.concat(control_rows, ignore_index=True)
    reencoded, downscaled = evaluation.bootstrap_controls(scores, control_table, seed)
    columns = {
        "Original": evaluation.summarise_replicates(
            means["auroc"].loc[ranked], "auroc"
        ),
        "OOD re-encoded": evaluation.summarise_replicates(
            evaluation.average_datasets(reencoded, ood_names), "auroc"
        ),
        "ID against ID at 128 px": evaluation.summarise_replicates(downscaled),
    }
    display(reporting.render_estimates(columns, f"AUROC at {scale} scale."))

# %% [markdown]
# ## From a score to a decision
#
# A score becomes a yes or no through a threshold. `calibrate` sets it on ID images that the detector was
# not fitted on, so that 95% of unseen ones are accepted. We calibrate Mahalanobis++ on every other ID test image,
# check it on the rest, and try it on five photographs. ImageNet has classes for the cat and the
# espresso; the demo's glyph classifier knows none of the five.

# %% mystnb={"image": {"alt": "Histograms of ID and OOD scores on either side of a threshold, with five photographs pinned to their scores"}}
held_out = id_features.take(slice(0, None, 2))
unseen = id_features.take(slice(1, None, 2))
ood_features = oodlib.concatenate([test_features[name] for name in ood_names])
detector = detectors.create("mahalanobis++").fit(train).calibrate(held_out, tpr=0.95)

photos = load_photographs()
photo_scores = detector.score(oodlib.extract(backbone, photos))
figure = plots.plot_predictions(
    detector.score(unseen),
    detector.score(ood_features),
    detector.threshold_,
    f"Mahalanobis++ score ({scale} scale)",
    zip(map(photos.read, photos.ids), photos.ids, photo_scores, strict=True),
)
figure

# %% tags=["hide-input"]
Markdown(
    f"The threshold accepts {detector.predict(unseen).mean():.1%} of {len(unseen):,} unseen ID images and "
    f"{detector.predict(ood_features).mean():.1%} of {len(ood_features):,} OOD images. {CREDIT}"
)

# %% [markdown]
# ## The record
#
# The run saves every score, with the checksums and versions that produced it.
# [Rerun the book](../book/rerun.md) describes the format.

# %%
image_sets = {"train": benchmark.train} | test_images
record_directory = run.save(
    {"scores": scores} | ({"controls": control_table} if control_rows else {}),
    device=backbone.device,
    checksums={
        "weights": backbone.checksum,
        "data": {name: images.checksum() for name, images in image_sets.items()},
    },
    results={
        "id_accuracy": accuracy,
        "images": {name: len(images) for name, images in image_sets.items()},
        "classes": len(benchmark.train.classes),
        "near": benchmark.near,
        "seen_in_pretraining": pretraining_sets,
        "preprocessing": backbone.preprocessing,
        "settings": settings,
        "jigsaw_ratios": ratios,
    },
    figures={"verdicts": figure},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Set `options` to `{"knn": {"k": 100}}`, more than the size of a class. What happens to KNN, and why?
# 2. Set `model` to `"vit_base_patch16_224.augreg2_in21k_ft_in1k"`. ASH and SCALE assume that
#    activations are never negative. What happens to them?
# 3. Calibrate on `train` instead of `held_out`, and read the error. Which score is higher on average: `train`'s or `unseen`'s?
