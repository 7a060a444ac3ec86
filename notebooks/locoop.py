# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # LoCoOp: the experiment
#
# CLIP can tell your classes from everything else with no training at all. Given one photograph of each
# class, can it do better? LoCoOp {cite:p}`miyai2023locoop` learns the words of CLIP's prompt, and takes
# the *background* of those photographs as free examples of what is out of distribution (OOD). This
# notebook is the code behind [the findings](locoop_findings.ipynb).

# %% tags=["hide-input"]
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

import oodlib
from oodlib import data, detectors, evaluation, locoop, reporting, runs
from oodlib._core import devices
from oodlib._core.validation import check_range, parse_names
from oodlib.book import notebook
from oodlib.data import voc
from oodlib.data.photographs import PORTRAIT_CREDIT, load_object_photographs
from oodlib.evaluation import summarise_replicates
from oodlib.features.clip import compute_global_and_local_features
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; sets the default of each None below
model = None  # an open_clip name
precision = None  # float32 or bfloat16
classes = None  # all, a class count, or comma-separated names
rename = {}  # replacement class names, such as {"tench": "tench fish"}
shots = None  # training images of each class
ood_weight = 0.25  # the paper's lambda
top_k = None  # the paper's K; by default a fifth of the classes
context_length = 16  # learned vectors in the prompt
epochs = 50
views = None  # cached crops of each training image; 0 draws a new crop in each epoch
sweep = {}  # more LoCoOp runs, such as {"ood_weight": [0.1, 0.5], "top_k": [0]}
baselines = "odin,vim,knn,npos"  # or none
tuned_blocks = None  # image encoder blocks that the baselines train; 0 freezes it
tuning_epochs = None
test_images = None  # at most this many ID test images, evenly spaced
voc_images = 0  # check the background against the boxes of this many VOC images
keep_figure = True  # save the figure of background patches with the record
seed = 1  # also seeds the sampling of the shots
device = "auto"  # auto, cpu, cuda or mps
out = None  # the record's directory; by default under runs/locoop
overwrite = False  # allow replacing the record of a different run

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    model=("ViT-B-32-quickgelu", "ViT-B-16-quickgelu", "ViT-B-16-quickgelu"),
    precision=("float32", devices.list_native_precisions(device)[-1], "float32"),
    classes=("all", 100, "all"),
    shots=(8, 1, 1),
    views=(2, 8, 0),
    tuned_blocks=(0, 0, 2),
    tuning_epochs=(10, 100, 100),
    test_images=(2_000, 2_000, 50_000),
)
checked = parameters.check_values(
    model=str, precision=devices.PRECISIONS, classes=int | str | list, rename=dict,
    shots=int, ood_weight=float, top_k=int | None, context_length=int, epochs=int,
    views=int, sweep=dict, baselines=str, tuned_blocks=int, tuning_epochs=int,
    test_images=int, voc_images=int, keep_figure=bool,
)  # fmt: skip
run = runs.Run("locoop", checked)
BASELINES = ["odin", "vim", "knn", "npos"]
baseline_names = parse_names("baselines", baselines.lower(), BASELINES)
check_range("tuned_blocks", tuned_blocks)
check_range("voc_images", voc_images)
check_range("tuning_epochs", tuning_epochs, 1)
check_range("test_images", test_images, 1)
notebook.render_scale_label(scale)

# %% [markdown]
# ## The images
#
# We choose the in-distribution (ID) classes and draw a few *shots* of each. Every name and setting is
# checked here, before any training.

# %% mystnb={"image": {"alt": "Five sample images from the shots and from each OOD set"}}
benchmark = data.benchmark(scale, "locoop")
selected_classes = locoop.choose_classes(benchmark.train, classes, rename)
names = list(selected_classes.values())

train = benchmark.train.of_classes(list(selected_classes))
shot_images = train.few_shot(shots, seed)
test = benchmark.test.of_classes(list(selected_classes))
test = test.take(range(0, len(test), -(-len(test) // test_images)))
image_sets = {benchmark.name: test} | benchmark.ood
voc_test = data.load("voc2007", "test") if voc_images else None

recipe = locoop.Recipe(ood_weight, top_k, context_length, epochs, views)
recipe = recipe.for_classes(len(names))
variants = [(field, r.for_classes(len(names))) for field, r in recipe.variants(sweep)]
plots.plot_gallery({"shots": shot_images} | benchmark.ood)

# %% [markdown]
# ## One feature for the image, one for each patch
#
# CLIP {cite:p}`radford2021clip` turns an image into a unit vector $g$, its *global* feature. Its patches'
# ordinary outputs do not match text well, because the last attention layer mixes them all together. So
# we run that block with each patch attending only to itself, which gives a *local* feature $l_i$ for each.

# %% tags=["remove-input"]
notebook.render_source(compute_global_and_local_features)

# %%
backbone = locoop.load_clip(model, device, precision)
test_sets = {
    name: oodlib.extract(backbone, images, tokens=True)
    for name, images in image_sets.items()
}
test_sets[benchmark.name].tokens.shape

# %% [markdown]
# ## Zero-shot scores
#
# The text encoder turns "a photo of a {name}" into a unit vector $t_c$ for each class. MCM
# {cite:p}`ming2022mcm` asks how clearly one class stands out. GL-MCM {cite:p}`miyai2025glmcm` adds the same
# for the patch where one stands out most, so a small ID object still counts:
#
# $$ \text{MCM} = \max_c \, \operatorname{softmax}_c (g \cdot t_c), $$
#
# $$ \text{GL-MCM} = \text{MCM} + \max_{i, c} \, \operatorname{softmax}_c (l_i \cdot t_c). $$

# %% tags=["remove-input"]
notebook.render_source(locoop.scores.compute_mcm)


# %%
def build_rows(
    method: str, name: str, values: np.ndarray, predicted: np.ndarray
) -> pd.DataFrame:
    images, role = image_sets[name], "id" if name == benchmark.name else "ood"
    rows = runs.score_rows(method, name, role, images.ids, values)
    return rows.assign(correct=predicted == images.labels if role == "id" else False)


def score_prompt(prompt: str, text: object, sets: dict = test_sets) -> pd.DataFrame:
    """Return the MCM and GL-MCM rows of every set, under one prompt's text features."""
    methods = (f"{prompt}-mcm", f"{prompt}-gl") if prompt else ("mcm", "gl-mcm")
    by_set = {name: locoop.match(features, text) for name, features in sets.items()}
    return pd.concat(
        build_rows(method, name, values, matches.predicted)
        for name, matches in by_set.items()
        for method, values in zip(methods, (matches.mcm, matches.gl), strict=True)
    )


HAND_WRITTEN = "a photo of a"
clip, tokenizer = backbone.clip, backbone.tokenizer
text = locoop.PromptedText(clip, tokenizer, names, HAND_WRITTEN, ending="")
zero_shot = text().detach()
rows = [score_prompt("", zero_shot)]

# %% [markdown]
# ## Learning the prompt
#
# CoOp {cite:p}`zhou2022coop` replaces "a photo of a" with free vectors, the *context*, and fits them to
# the shots by cross-entropy. Nothing else trains. But a prompt fitted so may also learn that grass means
# "cow", and then accept an empty field.
#
# LoCoOp calls a patch background if the image's class $y$ is not among the $K$ classes that match it best.
# For those patches, $J$, it rewards high entropy. With $p_i = \operatorname{softmax}_c(100 \, l_i \cdot t_c)$
# and $H$ the entropy:
#
# $$ L = \text{CE}(100 \, g \cdot t, \; y) - \frac{\lambda}{|J|} \sum_{i \in J} H(p_i). $$

# %% tags=["remove-input"]
notebook.render_source(
    locoop.prompts.select_background, locoop.prompts.compute_locoop_loss
)

# %% [markdown]
# Each step needs every $t_c$ and its gradient. The paper's code sends 77 tokens a class through the text
# encoder for that, mostly padding and the same context over and over. But a token sees only those before it.
# So `PromptedText` computes the context once, packs the names behind it and skips the padding. The result
# is the same, and [the speed notebook](speed.ipynb) measures the gain.
#
# With $\lambda = 0$, LoCoOp is CoOp. The two start from the same context and see the same batches, so any
# difference comes from the background term.

# %%
prompts, histories = {}, {}
for name, config in {"coop": replace(recipe, ood_weight=0), "locoop": recipe}.items():
    text, history = locoop.learn_prompt(backbone, shot_images, names, config, seed)
    prompts[name], histories[name] = text.context.numpy(force=True), history
    rows.append(score_prompt(name, text()))

sweep_rows = []
for field, variant in variants:
    text, _ = locoop.learn_prompt(backbone, shot_images, names, variant, seed)
    table = score_prompt("locoop", text())
    sweep_rows.append(table.assign(setting=field, value=getattr(variant, field)))

print(f"{len(histories['locoop'].losses):,} steps each, with K = {recipe.top_k}")

# %% [markdown]
# ## What counts as background
#
# Greyed patches are those that the rule selects, under the hand-written prompt and under the learned one.
# First on some of the shots:

# %% mystnb={"image": {"alt": "Four training images with their background patches greyed out, under two prompts"}}
contexts = {"Hand-written": HAND_WRITTEN, "LoCoOp": prompts["locoop"]}


def compute_masks(images: data.Images, subjects: list[str]) -> dict[str, np.ndarray]:
    return {
        key: locoop.background_masks(
            backbone, images, subjects, names, context, recipe.top_k
        )
        for key, context in contexts.items()
    }


sample = shot_images.take(np.linspace(0, len(shot_images) - 1, 4, dtype=int))
subjects = [names[label] for label in sample.labels]
plots.plot_patch_masks(sample, subjects, compute_masks(sample, subjects))

# %% [markdown]
# All classes share the context, so it also serves a name that it was not trained with. That lets us try
# it on any photograph, and check the selection against the boxes of PASCAL VOC
# {cite:p}`everingham2010voc` if `voc_images` asks for it.

# %% mystnb={"image": {"alt": "A cat, an espresso, a rocket and an astronaut with their background patches greyed out, under two prompts"}}
photos = load_object_photographs()
figure = plots.plot_patch_masks(photos, photos.ids, compute_masks(photos, photos.ids))
display(figure, Markdown(PORTRAIT_CREDIT))

tables = {}
if voc_test:
    voc_test, subjects, annotations = voc.select_single_class(voc_test, voc_images)
    tables["patches"] = pd.concat(
        locoop.count_against_boxes(masks, annotations).assign(
            prompt=key, id=voc_test.ids
        )
        for key, masks in compute_masks(voc_test, subjects).items()
    )
    display(tables["patches"].groupby("prompt").sum(numeric_only=True))

# %% [markdown]
# ## The baselines that use every training image
#
# The paper also compares with CLIP's image encoder fine-tuned on the whole training set. ODIN, ViM and KNN
# are [post-hoc detectors](detectors.ipynb) on that encoder. NPOS {cite:p}`tao2023npos` tunes it against synthetic
# outliers as well: features at the boundary of a class, perturbed by noise.
#
# With `tuned_blocks` at 0 the encoder stays frozen, which gives cheaper and *different* baselines. The three
# detectors then sit on a linear probe, and NPOS learns only a linear map of the features.

# %%
tuning = {"blocks": tuned_blocks, "epochs": tuning_epochs, "seed": seed}
if post_hoc := sorted(set(baseline_names) - {"npos"}):
    if tuned_blocks:
        extract = locoop.fine_tune(
            backbone, train, zero_shot, outlier_weight=0, **tuning
        )
        train_features, head = (
            extract(train),
            (backbone.logit_scale * zero_shot, None),
        )
        sets = {name: extract(images) for name, images in image_sets.items()}
    else:
        train_features, sets = oodlib.extract(backbone, train), test_sets
        head = oodlib.fit_head(train_features)
    for method in post_hoc:
        detector = detectors.create(method).fit(train_features.with_head(head))
        for name, features in sets.items():
            features = features.with_head(head)
            values = detector.score(features)
            predicted = features.logits.argmax(axis=1)
            rows.append(build_rows(method, name, values, predicted))

if "npos" in baseline_names:
    extract = locoop.fine_tune(backbone, train, zero_shot, **tuning)
    sets = {name: extract(images, tokens=True) for name, images in image_sets.items()}
    rows.append(score_prompt("npos", zero_shot, sets))

scores = pd.concat(rows, ignore_index=True)

# %% [markdown]
# ## The results
#
# As in the paper, the mean is over the far-OOD sets. The 95% confidence intervals come from a bootstrap of the test images.
# They do not cover another sample of the shots, as those of [the findings](locoop_findings.ipynb) do.

# %% tags=["hide-input"]
far_sets = [name for name in benchmark.ood if name not in benchmark.near]


def estimate_far_ood(table: pd.DataFrame, metric: str, rank: bool) -> pd.DataFrame:
    by_set = evaluation.bootstrap_metric(table, metric, seed)
    replicates = evaluation.average_datasets(by_set, far_sets)
    return summarise_replicates(replicates, metric if rank else None)


def estimate_accuracy(table: pd.DataFrame) -> pd.DataFrame:
    return summarise_replicates(evaluation.bootstrap_accuracy(table, seed))


columns = {
    get_display_name(metric): estimate_far_ood(scores, metric, rank=True)
    for metric in ("fpr95_id", "auroc")
}
columns["ID accuracy"] = estimate_accuracy(scores)
caption = f"{len(names):,} classes, {shots}-shot, at {scale} scale."
if baseline_names and not tuned_blocks:
    caption += " The baselines use frozen features."
display(reporting.render_estimates(columns, caption))

if sweep_rows:
    tables["sweep"] = table = pd.concat(sweep_rows, ignore_index=True)
    labels = table.method.map(get_display_name) + ", " + table.setting
    table = table.assign(method=labels + table.value.map(" {:g}".format))
    columns = {
        get_display_name("fpr95_id"): estimate_far_ood(table, "fpr95_id", rank=False),
        "ID accuracy": estimate_accuracy(table),
    }
    display(reporting.render_estimates(columns, "The sweep."))

# %% [markdown]
# The scores before training (top) and after (bottom). OOD images to the right of the dashed line are accepted.

# %% mystnb={"image": {"alt": "Score distributions of the ID and OOD sets under MCM and GL-MCM, before and after LoCoOp"}} tags=["hide-input"]
plots.plot_distributions(scores, ["mcm", "gl-mcm", "locoop-mcm", "locoop-gl"])

# %% [markdown]
# ## The record
#
# It holds the two learned contexts, so anyone can
# [score with them](../book/prompts.md#score-with-a-learned-prompt) without training.

# %%
accuracies = scores.query("role == 'id'").groupby("method").correct.mean()
input_sets = {"shots": shot_images} | image_sets
data_checksums = {name: images.checksum() for name, images in input_sets.items()}
record_directory = run.save(
    {"scores": scores} | tables,
    device=backbone.device,
    checksums={"weights": backbone.checksum, "data": data_checksums},
    results={
        "id_accuracy": accuracies.to_dict(),
        "images": {n: len(s) for n, s in ({"train": train} | image_sets).items()},
        "near": benchmark.near,
        "recipe": asdict(recipe),
        "steps": len(histories["locoop"].losses),
        "training_seconds": {n: round(h.seconds, 1) for n, h in histories.items()},
        "class_names": names,
    },
    figures={"background": figure} if keep_figure else {},
    arrays={"prompts": prompts},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Set `top_k` to 0, so that every patch counts as background, the object's too. Which score suffers more?
# 2. Set `sweep` to `{"ood_weight": [1, 4]}`. Where does ID accuracy start to fall?
# 3. Change only `seed`. Is the gap between LoCoOp and CoOp larger than the gap between two seeds?
