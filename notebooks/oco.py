# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # OCO: the experiment
#
# A classifier can rely on one in-distribution object and ignore a context that does not fit it. OCO
# {cite:p}`dai2026oco` splits an image into *slots*, which are roughly its objects, lets each vote for a
# class, and asks whether training ever gave that combination of votes. This notebook is the code behind
# [the findings](oco_findings.ipynb).

# %% tags=["hide-input"]
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from IPython.display import Markdown, display

import oodlib
from oodlib import data, detectors, evaluation, oco, reporting, runs
from oodlib._core import devices
from oodlib._core.validation import check_range
from oodlib.book import notebook
from oodlib.data.photographs import PORTRAIT_CREDIT, load_object_photographs
from oodlib.evaluation.streams import score_streams
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
model = None  # a timm vision transformer, such as vit_base_patch16_224.dino
precision = None  # float32 or bfloat16, for the backbone and for training
image_size = None  # in pixels; a multiple of the patch size
classes = None  # all, a number of them, or names with commas between them
held_out = 2  # test images of each other class, as a near-OOD set
slots = 6
slot_width = None
decoder_width = None
pretraining_epochs = None  # 0 starts from random weights
pretraining_rate = None
epochs = None
batch_size = None
rate = None  # peak learning rate of the second stage
reconstruction_weight = 1.0  # in the second stage
smoothing = 0.0  # of the labels; the paper has none
positions = None  # patches reconstructed in a step; 0 is all
seen = None  # patches that slot attention receives in a step; 0 is all
views = None  # cached views of each training image; 0 draws new crops in each epoch
baselines = "all"  # or none, or detector names with commas between them
controls = True  # also score with other tables, formulas and slot noise
pasted = 3  # images of each class to paste into other contexts
keep_model = True  # save the model and its table with the record
keep_figure = True  # save the figure of the slots with the record
pretraining_seed = 0  # also seeds the initial weights
seed = 1
device = "auto"  # auto, cpu, cuda or mps
out = None  # the record's directory; by default under runs/oco
overwrite = False  # allow replacing another run's record

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    model=[f"vit_{n}_patch14_dinov2.lvd142m" for n in ("small", "base", "base")],
    precision=("float32", devices.list_native_precisions(device)[-1], "float32"),
    image_size=(168, 224, 224),
    classes=("all", 100, "all"),
    slot_width=(64, 256, 256),
    decoder_width=(128, 256, 2048),
    pretraining_epochs=(60, 40, 200),
    pretraining_rate=(3e-3, 1e-3, 4e-4),
    epochs=(20, 16, 20),
    batch_size=(32, 64, 512),
    rate=(2e-3, 1e-3, 4e-4),
    positions=(16, 24, 0),
    seen=(32, 48, 0),
    views=(1, 2, 0),
)
parameter_values = parameters.check_values(
    model=str, precision=devices.PRECISIONS, image_size=int, classes=int | str | list,
    held_out=int, slots=int, slot_width=int, decoder_width=int, pretraining_epochs=int,
    pretraining_rate=float, epochs=int, batch_size=int, rate=float, smoothing=float,
    reconstruction_weight=float, positions=int, seen=int, views=int, baselines=str,
    controls=bool, pasted=int, keep_model=bool, keep_figure=bool, pretraining_seed=int,
)  # fmt: skip
run = runs.Run("oco", parameter_values)
check_range("epochs", epochs, 1)
check_range("pasted", pasted, 2)
check_range("held_out", held_out)
check_range("pretraining_seed", pretraining_seed)
stage = oco.Stage(
    epochs, batch_size, rate, reconstruction_weight, positions, seen, views, smoothing
)
first_stage = replace(
    oco.PRETRAINING, epochs=pretraining_epochs, rate=pretraining_rate,
    positions=positions, seen=seen, views=min(views, 1),
)  # fmt: skip
PUBLISHED = "energy,maxlogit,she,nnguide,scale,neco,fdbd,corp,oodd"
methods = f"{PUBLISHED},mahalanobis++,rmds++,msp" if baselines == "all" else baselines
post_hoc = {} if baselines == "none" else detectors.choose(methods, seed=seed)
notebook.render_scale_label(scale)

# %% [markdown]
# ## The images
#
# The *standard* benchmark sets in-distribution (ID) images against out-of-distribution (OOD) ones. The
# *full-spectrum* benchmark {cite:p}`yang2023fullspectrum` adds *shifted* images, which show ID classes but look
# different, and should be accepted too. Where only some classes are ID, the others become a near-OOD set, and
# OOD images that are labelled as an ID class are dropped.

# %% mystnb={"image": {"alt": "Five sample images from the ID set, each shifted set and each OOD set"}}
original = data.benchmark(scale, "oco")
id_classes = data.choose_classes(original.train, classes)
benchmark = original.of_classes(id_classes, held_out)
class_names = list(id_classes.values())
dropped = {
    name: len(images) - len(benchmark.ood.get(name, ()))
    for name, images in original.ood.items()
}

shifted = dict(benchmark.shifted)
if scale != "full":  # the full scale has ImageNet-C
    shifted[f"{benchmark.name}_corrupted"] = data.corrupt(benchmark.test)
groups = {"id": {benchmark.name: benchmark.test}, "shifted": shifted}
groups["ood"] = benchmark.ood
roles = {name: role for role, group in groups.items() for name in group}

# OpenOOD tests on the central 224 of 256 pixels. The subset's images are such crops already.
crop = 224 / 256 if scale == "full" else 1
image_sets = {
    name: data.central_crop(groups[role][name], crop) for name, role in roles.items()
}
tune = data.central_crop(benchmark.tune, crop)
plots.plot_gallery(image_sets)

# %% [markdown]
# ## From patches to slots
#
# A frozen DINO {cite:p}`caron2021dino` or DINOv2 {cite:p}`oquab2024dinov2` turns an image into a *token* for
# each patch. Slot attention {cite:p}`locatello2020slots` then draws $K$ random vectors, the slots $s_k$, and
# lets them compete for the tokens. It is ordinary attention except that the softmax runs across the
# *slots*, so a patch's weight for one slot lowers it for the others. After three iterations each slot summarises
# a region.

# %% tags=["remove-input"]
notebook.render_source(oco.model.SlotAttention.forward)

# %%
backbone = oco.load_dino(model, device, precision, image_size)
sizes = {"slots": slots, "slot_width": slot_width, "decoder_width": decoder_width}
net = oco.new_model(backbone, len(class_names), pretraining_seed, **sizes)

# %% [markdown]
# ## Two stages of training
#
# The objects are not annotated. Instead, as in DINOSAUR {cite:p}`seitzer2023dinosaur`, a decoder must reconstruct every
# token $x_i$ from the slots, as a mixture $\hat x_i$ of the slots' outputs. With so few slots, that works best if
# each takes patches that belong together. The first stage does only this, on unlabelled images.
#
# The second stage adds one linear classifier, which gives each slot its logits $l_k$. Only their weighted sum
# is compared with the label $y$:
#
# $$ L = \text{CE}\Bigl(\sum_k a_k l_k, \; y\Bigr) + \operatorname{mean}_i \, (\hat x_i - x_i)^2. $$

# %% tags=["remove-input"]
notebook.render_source(oco.stages.compute_loss)

# %% [markdown]
# The paper's decoder runs once for every slot at every patch, and to train it costs twice a pass of the backbone. But a
# mean over a few random `positions` has the same expectation as the mean over all, and so has its gradient.
# [The speed notebook](speed.ipynb) measures the gain.

# %%
histories = {
    "pretraining": oco.pretrain(
        net, backbone, benchmark.unlabelled, first_stage, pretraining_seed
    ),
    "training": oco.train(net, backbone, benchmark.train, tune, stage, seed),
}

cached = scale != "full"  # the full scale computes tokens on demand
tokens = {name: oco.Tokens(backbone, s, cached) for name, s in image_sets.items()}
votes = {name: oco.vote(net, tokens[name], seed) for name in tokens}
accuracy = np.mean(votes[benchmark.name].predicted == benchmark.test.labels)
tune_votes = oco.vote(net, oco.Tokens(backbone, tune, cached), seed)
validation_accuracy = np.mean(tune_votes.predicted == tune.labels)
print(f"ID accuracy: {accuracy:.1%} of {len(benchmark.test):,} images")

# %% [markdown]
# ## Patterns and scores
#
# Each slot votes for its most probable class, with a confidence $q_k$. An image's *pattern* counts the votes, such
# as four for dog and two for cat. One more pass over the training images fills the *co-occurrence table* with
# their patterns. A test image then falls into one of three scenarios, each with a score of its own:
#
# | Scenario | The slots | Score |
# |---|---|---|
# | Single | all agree | $P \, p$ |
# | Typical | disagree, in a pattern that is in the table | $1 - (1 - p)(1 - \bar e)$ |
# | Atypical | disagree, in a new pattern | $p$ |
#
# Here $p$ is the largest $q_k$, and $P$ the confidence of the summed logits. A class's evidence is the largest
# $q_k$ among its voters, and $\bar e$ is the mean evidence of the classes other than the most confident.
# The paper's poster, our source for the published method, writes the typical score as a mean of
# Dempster-Shafer beliefs, which is equivalent. So the table can only raise a score, and by at most $1 - p$.

# %% tags=["remove-input"]
notebook.render_source(oco.scenarios, oco.formulas, oco.score)

# %% mystnb={"image": {"alt": "The share of single, typical and atypical images in each set"}}
augmented = oco.crops(backbone, benchmark.train, views)[
    views - 1 if views else epochs
]
table = oco.build_table(oco.vote(net, augmented, seed).classes)
print(f"{len(table):,} patterns from {len(augmented):,} images")


def get_scenarios(set_votes: oco.Votes) -> np.ndarray:
    return np.take(oco.SCENARIOS, oco.scenarios(set_votes, table))


scenarios = pd.concat(
    pd.DataFrame(
        {"dataset": name, "role": roles[name], "id": image_sets[name].ids}
        | {"scenario": get_scenarios(set_votes), "confidence": set_votes.overall}
    )
    for name, set_votes in votes.items()
).reset_index(drop=True)
fractions = pd.crosstab(scenarios.dataset, scenarios.scenario, normalize="index")
fractions = fractions.reindex(index=roles, columns=oco.SCENARIOS, fill_value=0)
plots.plot_fractions(fractions, "Share of the images (%)")

# %% [markdown]
# ## What the slots see
#
# Each colour is the region where one slot has the most attention in the last iteration, listed with that slot's
# vote. Here is the first ID image of each scenario, or an OOD one where there is none. A background slot must vote
# for some class too.


# %% mystnb={"image": {"alt": "An image of each scenario, its slots in colour, and each slot's vote"}}
def plot_slots(images: data.Images, captions: list[str]) -> object:
    set_tokens = oco.Tokens(backbone, images, cached=False)
    set_votes = oco.vote(net, set_tokens, seed)
    parts = captions, get_scenarios(set_votes), oco.score(set_votes, table)
    headings = [
        "{}: {}, score {:.3f}".format(*row) for row in zip(*parts, strict=True)
    ]
    notes = [
        [f"{q:.1%} {class_names[c]:.20}" for c, q in zip(*row, strict=True)]
        for row in zip(set_votes.classes, set_votes.confidences, strict=True)
    ]
    masks = oco.masks(net, set_tokens, seed)
    return plots.plot_segments(images, masks, headings, notes)


examples = scenarios.query("role != 'shifted'").groupby("scenario").head(1)
for example in examples.itertuples():
    images = image_sets[example.dataset]
    image = images.take([images.ids.index(example.id)])
    display(plot_slots(image, [example.dataset]))

# %% [markdown]
# These photographs may be published, so the record keeps them. The demo's slots were trained only on glyphs and
# segment them poorly; [the findings](oco_findings.ipynb) show slots that learned on real images.

# %% mystnb={"image": {"alt": "A cat, an espresso, a rocket and an astronaut, their slots in colour, and each slot's vote"}}
figure = plot_slots(load_object_photographs(), load_object_photographs().ids)
display(figure, Markdown(PORTRAIT_CREDIT))

# %% [markdown]
# ## An ID object in a mismatched context
#
# We composite the centre of an ID image over another image of its class, then over one of a
# different class. The object and the seam are the same, so any change in the score is due to the context.

# %% mystnb={"image": {"alt": "One object composited into a matching and a mismatched context, with its slots and their votes"}}
CAPTIONS = ("matching context", "mismatched context")
contexts = oco.in_context(image_sets[benchmark.name], pasted)
for (name, images), caption in zip(contexts.items(), CAPTIONS, strict=True):
    image_sets[name], tokens[name] = images, oco.Tokens(backbone, images, cached)
    votes[name] = oco.vote(net, tokens[name], seed)
    display(plot_slots(images.take([0]), [caption]))

# %% [markdown]
# ## Controls and baselines
#
# If the table matters, OCO should get worse when it is empty, or when its classes are shuffled. If the three
# scenarios matter, it should beat each formula used on every image. And since the slots start from noise, we
# count how often another noise seed moves an image to another scenario.

# %%
all_roles = roles | dict(zip(contexts, ("id", "ood"), strict=True))


def create_rows(
    method: str, name: str, values: np.ndarray, predicted: np.ndarray
) -> pd.DataFrame:
    images, role = image_sets[name], all_roles[name]
    rows = runs.score_rows(method, name, role, images.ids, values)
    return rows.assign(correct=role != "ood" and predicted == images.labels)


rows = []
for name, set_votes in votes.items():
    variants = {"oco": oco.score(set_votes, table)}
    if controls and name in roles:
        for key, control in table.controls(len(class_names), seed).items():
            variants[f"oco-{key}"] = oco.score(set_votes, control)
        for key, values in zip(oco.SCENARIOS, oco.formulas(set_votes), strict=True):
            variants[f"oco-{key}"] = values
    for method, values in variants.items():
        rows.append(create_rows(method, name, values, set_votes.predicted))

if controls:
    reseeded = [get_scenarios(oco.vote(net, tokens[n], seed + 1)) for n in roles]
    scenarios["flipped"] = flipped = scenarios.scenario != np.concatenate(reseeded)
    print(f"Another seed changes the scenario of {flipped.mean():.1%} of images")

# %% [markdown]
# The baselines are [post-hoc detectors](detectors.ipynb) on a linear probe of the same backbone's class token:
# the nine published ones, two Mahalanobis variants, and MSP. To tell OCO's *score* from its
# *representation*, they also run on the pooled slots, $\sum_k a_k s_k$. OODD learns from the images that it
# scores, so each benchmark is a separate stream for it.

# %%
tables, on_slots = {"scenarios": scenarios}, []
if post_hoc:
    train_images = data.central_crop(benchmark.train, crop)
    train_features = oodlib.extract(backbone, train_images)
    head = oodlib.fit_head(train_features)
    train_features = train_features.with_head(head)
    test_features = {
        name: oodlib.extract(backbone, images).with_head(head)
        for name, images in image_sets.items()
    }
    pooled = {name: oco.as_features(net, votes[name]) for name in roles}
    train_votes = oco.vote(net, oco.Tokens(backbone, train_images, cached), seed)
    train_slots = oco.as_features(net, train_votes, train_images.labels)

for method, detector in post_hoc.items():
    if detector.learns_from_test:
        standard = {name: role for name, role in roles.items() if role != "shifted"}
        detector.fit(train_features)
        rows.append(score_streams(detector, test_features, standard))
        tables["streams"] = score_streams(detector, test_features, roles)
        continue
    for train, tests, output_rows in (
        (train_features, test_features, rows),
        (train_slots, pooled, on_slots),
    ):
        detector.fit(train)
        output_rows += [
            create_rows(method, name, detector.score(test), test.logits.argmax(1))
            for name, test in tests.items()
        ]

# A linear probe on the mean patch token, since OCO does not see the class token.
patch_accuracy = {}
if post_hoc and cached:
    means = [
        oodlib.extract(backbone, images, tokens=True).tokens.mean(axis=1, dtype="f4")
        for images in (train_images, image_sets[benchmark.name])
    ]
    head = oodlib.fit_head(oodlib.Features(means[0], labels=train_images.labels))
    predictions = oodlib.Features(means[1], head=head).logits.argmax(axis=1)
    patch_accuracy["mean patch"] = np.mean(predictions == benchmark.test.labels)

all_rows = pd.concat(rows, ignore_index=True)
scores = all_rows[all_rows.dataset.isin(roles)]
tables["contexts"] = all_rows[all_rows.dataset.isin(contexts)]
if on_slots:
    tables["on_slots"] = pd.concat(on_slots)

# %% [markdown]
# ## The results
#
# As in the published tables, these are means over the OOD sets, and FPR95 takes OOD images as positive. The 95%
# confidence intervals come from resampling the test images. They do not cover another seed, as those of
# [the findings](oco_findings.ipynb) do.

# %% tags=["hide-input"]
spectrum = pd.concat([scores[scores.method != "oodd"], tables.get("streams")])
columns = {}
for heading, score_rows, bootstrap in (
    ("Standard", scores, evaluation.bootstrap_metric),
    ("Full-spectrum", spectrum, evaluation.bootstrap_full_spectrum),
):
    for metric in ("auroc", "fpr95_ood"):
        replicates = bootstrap(score_rows, metric, seed)
        means = evaluation.average_datasets(replicates, benchmark.ood)
        label = f"{heading} {get_display_name(metric)}"
        columns[label] = evaluation.summarise_replicates(means, metric)
caption = f"{len(class_names):,} classes, at {scale} scale."
display(reporting.render_estimates(columns, caption))

replicates = evaluation.bootstrap_metric(tables["contexts"], seed=seed)
summary = evaluation.summarise_replicates(replicates.droplevel("dataset"), "auroc")
reporting.render_estimates(
    {get_display_name("auroc"): summary},
    "Matching against mismatched contexts; at 50, the context has no effect.",
)

# %% [markdown]
# ## The record
#
# With the model and its table in it, it can [score other images](../book/slots.md#score-with-a-record).

# %%
all_sets = {"train": benchmark.train, "tune": tune}
all_sets |= {"unlabelled": benchmark.unlabelled} | image_sets
record_directory = run.save(
    {"scores": scores} | tables,
    device=backbone.device,
    checksums={
        "weights": backbone.checksum,
        "data": {name: images.checksum() for name, images in all_sets.items()},
    },
    results={
        "id_accuracy": scores.query("role == 'id' and method != 'oodd'")
        .groupby("method")
        .correct.mean()
        .to_dict()
        | patch_accuracy,
        "validation_accuracy": validation_accuracy,
        "images": {name: len(images) for name, images in all_sets.items()},
        "near": benchmark.near,
        "dropped": dropped,
        "patterns": len(table),
        "sizes": asdict(net.sizes),
        "steps": {name: len(h.losses) for name, h in histories.items()},
        "training_seconds": {n: round(h.seconds, 1) for n, h in histories.items()},
        "class_names": class_names,
    },
    figures={"slots": figure} if keep_figure else {},
    arrays=oco.as_arrays(net, table) if keep_model else {},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Set `pretraining_epochs` and `reconstruction_weight` to 0. What becomes of the masks, and of the score?
# 2. Set `slots` to 2, then to 10. How does the share of typical images change?
# 3. Set `classes` to 4. The other classes become OOD; does a smaller table help more?
