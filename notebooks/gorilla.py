# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The Invisible Gorilla Effect: the experiment
#
# People who count the passes of a team in white miss a gorilla in black. {cite:t}`anthony2026gorilla` report the
# same of out-of-distribution (OOD) detectors: an artefact is detected more often when its colour resembles the
# *region of interest* that the classifier has learned to look at. This notebook trains one classifier on clean
# images, and tests that. [The findings](gorilla_findings.ipynb) pool many such runs on real images.

# %% tags=["hide-input"]
import pandas as pd
from IPython.display import display

import oodlib
from oodlib import data, detectors, evaluation, gorilla, reporting, runs
from oodlib._core import devices
from oodlib._core.validation import check_range
from oodlib.book import notebook
from oodlib.features.thumbnails import load_thumbnails
from oodlib.reporting import plots
from oodlib.reporting.display_names import GORILLA_FAMILIES, get_display_name

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
task = "isic"  # or heart, dark-heart; at full also pill, metal-nut
model = "resnet18"  # or vgg16, vit_b_32, or a timm name
pretrained = None
side = None  # the image size, in pixels
epochs = None
optimiser = None  # sgd or adamw
rate = None  # the learning rate
batch_size = 32
precision = None  # of training: float32 or bfloat16
jitter = 0.0  # the paper's light colour jitter is 0.2, its heavy 0.8
methods = "all"  # or feature, confidence, trained, or names
skip = ""  # names to exclude
layer = None  # the stage that feature detectors read; by default the second
every_layer = True  # also run the curves' detectors at the other stages
curves = "mahalanobis,knn,featurenorm,msp"  # the detectors for the colour grid
grid = None  # levels of each of red, green and blue; 0 for no grid
twins = None  # the maximum number of images in a set of colour counterfactuals
grid_twins = None  # the same, for each colour of the grid
projected = "mahalanobis,mbm,featurenorm,nan,xood-m"  # or none
directions = 5  # the number of directions that the projection removes
external_epochs = None  # of RealNVP and DeepSVDD
keep_figure = True  # save the derived masks in the record
seed = 0  # 0 to 4 are the five folds, 5 to 9 five more
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/gorilla
overwrite = False  # allow this run to replace another run's record

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    pretrained=(True, True, False),
    side=(64, 128, 224),
    epochs=(4, 8, 600),
    optimiser=("adamw", "adamw", "sgd"),
    rate=(3e-4, 3e-4, 1e-3),
    precision=("float32", devices.list_native_precisions(device)[-1], "float32"),
    grid=(2, 3, 3),
    twins=(16, 120, 600),
    grid_twins=(8, 60, 300),
    external_epochs=(3, 20, 100),
)
checked = parameters.check_values(
    task=tuple(gorilla.TASKS), model=str, pretrained=bool, side=int, epochs=int,
    optimiser=gorilla.OPTIMISERS, rate=float, batch_size=int,
    precision=devices.PRECISIONS, jitter=float, methods=str, skip=str,
    layer=str | None, every_layer=bool, curves=str, grid=int, twins=int,
    grid_twins=int, projected=str, directions=int, external_epochs=int,
    keep_figure=bool,
)  # fmt: skip
run = runs.Run("gorilla", checked)
recipe = gorilla.Recipe(
    model, pretrained, epochs, optimiser, rate, batch_size,
    "free" if task == "isic" else "slight", jitter, precision,
)  # fmt: skip
method_names = gorilla.choose_methods(methods, skip)
curve_methods = [m for m in gorilla.choose_methods(curves) if m in method_names]
to_project = [] if projected == "none" else gorilla.choose_methods(projected)
to_project = [name for name in to_project if name in method_names and task == "isic"]
if invalid := sorted({*to_project} & {*gorilla.TRAINED, "odin"}):
    raise ValueError(f"projected must name feature detectors, got {invalid}")
check_range("directions", directions, 1)
check_range("external_epochs", external_epochs, 1)
if {*method_names} & {*GORILLA_FAMILIES["Ad hoc"]}:
    outlier_images = data.load("backgrounds" if scale == "demo" else "dtd")
notebook.render_scale_label(scale)

# %% [markdown]
# ## One lesion, one artefact, four colours
#
# The classifier sees only images without an artefact. Its fold never shares a lesion or a patient with the
# clean images that are held out, which are the in-distribution (ID) test set.

# %%
study = gorilla.study(task, scale, seed, side, twins, grid, grid_twins)
net, history = gorilla.train_classifier(
    study.pixels, study.train.labels, recipe, seed, device
)
backbone = oodlib.load_backbone(net, device)

# %% [markdown]
# Feature detectors read the mean of each channel of one early layer. That layer is fixed here, before any
# artefact is scored, and serves every colour.

# %%
stage = layer or backbone.stages[1]
sampled = backbone.stages[:: -(-len(backbone.stages) // 6)] if every_layer else []
stages = [name for name in backbone.stages if name in (stage, *sampled)]
mahalanobis = gorilla.paper_detector("mahalanobis", backbone, stage)
post_hoc = {
    name: gorilla.paper_detector(name, backbone, stage, seed)
    for name in method_names
    if name not in gorilla.TRAINED
}
post_hoc |= {
    f"{name}@{other}": gorilla.paper_detector(name, backbone, other, seed)
    for name in curve_methods
    for other in stages
    if other != stage and getattr(post_hoc.get(name), "layer", None)
}
request = detectors.layers_for(post_hoc.values(), backbone.stages, means=stages)
train, test = (
    oodlib.extract(backbone, images, layers=request)
    for images in (study.train, study.test)
)

# %% [markdown]
# Below, a held-out image gets the same artefact in several colours. Under each is its Mahalanobis score, and the
# fraction of ID images that score lower: the smaller that is, the more clearly the artefact is detected.

# %% mystnb={"image": {"alt": "One image with the same artefact in several colours, and the Mahalanobis score of each"}} tags=["hide-input"]
set_table = study.about.set_index("set", drop=False)
main_sets = set_table[set_table.group != "grid"]
example_sets = main_sets.query("benchmark in ['laid ink', 'square', 'real stain']")
example = {r.colour: study.sets[r.set].take([0]) for r in example_sets.itertuples()}
stack = next(iter(example.values()))
if stack.colour is not None:
    example = {"clean": stack.painted(None)} | example
id_scores = mahalanobis.fit(train).score(test)
example_scores = [
    mahalanobis.score(oodlib.extract(backbone, stack.images(), layers=request))[0]
    for stack in example.values()
]
plots.plot_image_strip(
    {name: stack[0] for name, stack in example.items()},
    [f"{s:,.0f}\n{(id_scores < s).mean():.0%} lower" for s in example_scores],
)

# %% [markdown]
# ## Where the artefact is
#
# The paper segments artefacts with SAM 2 and human help, and its repository has no masks. Ours come from colour
# alone: ink is what shifts the skin's colour towards the ink's hue, and a chart is a convex region that contrasts
# with the skin around the lesion. They are approximate, so inspect them.

# %% mystnb={"image": {"alt": "Images with real artefacts, each above its derived mask"}} tags=["hide-input"]
real = main_sets[main_sets.benchmark.str.startswith("real")]
largest = (real if len(real) else example_sets).sort_values("images")["set"][::-1][:4]
masked = {name: study.sets[name] for name in sorted(largest)}
plots.plot_alpha_masks(masked)

# %% [markdown]
# ## Colour counterfactuals
#
# A real artefact comes with its clinic and camera, so real groups differ in more than colour. A *colour
# counterfactual* differs in nothing else. With $w$ the artefact's alpha mask and $\bar x$ the mean colour under it, a
# pixel $x$ becomes
#
# $$ x + w \, (c - \bar x), $$
#
# which moves the mean to the colour $c$ and keeps the texture.

# %% tags=["remove-input"]
notebook.render_source(gorilla.recolour)

# %% [markdown]
# *Recoloured* counterfactuals change a real artefact in its original image. *Composited* ones (`laid` in the sets'
# names) apply its alpha mask to the skin of a clean held-out image, so that only the artefact is OOD. *Low-opacity*
# ink (`faint`) is composited at a third of the opacity. Similarity is the distance between mean colours, in RGB
# levels of 0 to 255.

# %% tags=["hide-input"]
headings = {"group": "Group", "images": "Images", "to_region": "To the region"}
summary = main_sets.round().astype({"to_region": "Int64"})[list(headings)]
summary.rename(columns=headings).rename_axis(None)

# %% [markdown]
# ## The detectors
#
# Most are those of [the first chapter](detectors.ipynb), with the paper's settings. Four train a separate
# network: two classifiers that also see textures as outliers, a flow on the layer's features, and a one-class network
# on the images.

# %%
scorers = {name: detector.fit(train).score for name, detector in post_hoc.items()}
for name in method_names:
    if name == "realnvp":
        scorers[name] = gorilla.realnvp(train, stage, external_epochs, seed)
    elif name == "deepsvdd":
        scorers[name] = gorilla.deep_svdd(study.pixels, external_epochs, seed, device)
    elif name in gorilla.TRAINED:
        outliers = load_thumbnails(outlier_images, side, crop=False)
        scorers[name] = gorilla.with_outliers(
            name, study, outliers, recipe, seed, device
        )

features = {
    name: oodlib.extract(backbone, study.sets[name].images(), layers=request)
    for name in main_sets["set"]
}


def get_groups(benchmark: str) -> list[list[oodlib.Features]]:
    return [
        [features[name] for name in study.pooled(benchmark, group)]
        for group in ("similar", "dissimilar")
    ]


# %% [markdown]
# ## Why colour might matter
#
# Take the principal components of a layer, with variances $\lambda_k$. Let $A_k$ be the AUROC with which
# coordinate $k$ alone separates similar artefacts from dissimilar ones, and
#
# $$ I_k = \max(A_k,\, 1 - A_k). $$
#
# The paper finds that $I_k$ grows with $\lambda_k$: colour lies along directions in which clean images vary a lot
# too, and which a distance therefore discounts. Small groups give high $I_k$ by chance, so the dotted line marks its
# 95th percentile when the group labels are permuted.

# %% tags=["remove-input"]
notebook.render_source(gorilla.Components.importance)

# %% mystnb={"image": {"alt": "Importance of each principal component against its variance, for each layer"}}
analysed = [*real.benchmark.unique(), "recoloured ink", "square"]
spectra, correlations, panels = [], {}, {}
for benchmark in (name for name in analysed if all(get_groups(name))):
    for name in stages:
        pca = gorilla.components(name, train, *get_groups(benchmark))
        spectrum, rhos = pca.report([study.units[image_id] for image_id in pca.ids])
        spectra.append(spectrum.assign(benchmark=benchmark, layer=name))
        correlations |= {f"{benchmark}/{name}/{kind}": rhos[kind] for kind in rhos}
        if name == stage:
            panels[f"{benchmark}, ρ={rhos['resampled'][0]:.2f}"] = spectrum
plots.plot_components(panels, columns=3)

# %% [markdown]
# ## Projecting colour out
#
# The paper's mitigation stacks the five directions of highest $I_k$ as the columns of $U$, and gives the detector
# $f - UU^\top f$ in place of each feature $f$. We select them on real charts, and score only ink. Two controls
# remove five random components, or the five of highest variance. To prevent leakage, a projected detector
# raises an error on any image that was used to select its directions.

# %% tags=["remove-input"]
notebook.render_source(gorilla.mitigated)

# %%
projections = {
    f"{name}+{choice}": gorilla.mitigated(
        post_hoc[name], train, *get_groups("real chart"), choice, directions, seed
    ).score
    for name in to_project
    for choice in gorilla.CHOICES
}

# %% [markdown]
# ## Scoring
#
# Every OOD set is compared with the same ID images. The colours of the grid are scored only by the detectors
# in `curves`.

# %%
grid_scorers = {name: scorers[name] for name in curve_methods}
grid_detectors = [post_hoc[name] for name in curve_methods if name in post_hoc]
minimal = detectors.layers_for(grid_detectors, backbone.stages, means=[stage])
rows = []
for name in ["clean", *set_table["set"]]:
    if name == "clean" or name in features:
        inputs = features.get(name, test)
        set_scorers = scorers | ({} if "chart" in name else projections)
    elif set_scorers := grid_scorers:
        inputs = oodlib.extract(backbone, study.sets[name].images(), layers=minimal)
    role = "id" if name == "clean" else "ood"
    rows += [
        runs.score_rows(method, study.name, role, inputs.ids, score(inputs)).assign(
            set=name
        )
        for method, score in set_scorers.items()
    ]
scores = pd.concat(rows, ignore_index=True).sort_values("method", kind="stable")
scores["score"] = scores.groupby("method").score.transform(runs.compact)
scores["unit"] = scores.id.map(study.units)

predictions = pd.DataFrame(
    {"id": test.ids, "label": test.labels, "predicted": test.logits.argmax(axis=1)}
).assign(unit=lambda table: table.id.map(study.units))
accuracy = evaluation.summarise_replicates(
    pd.DataFrame([evaluation.bootstrap_balanced_accuracy(predictions)])
)
print(
    f"Balanced accuracy on ID images: {reporting.format_estimate(accuracy.iloc[0])}"
)

# %% [markdown]
# ## The results
#
# The effect is there if a detector's AUROC is higher for similar colours than for dissimilar ones. The 95% confidence
# intervals resample lesions or patients, each with all its counterfactuals, but do not cover variance between seeds.

# %% mystnb={"image": {"alt": "AUROC of each detector for similar and dissimilar colours"}} tags=["hide-input"]
compared = [
    name
    for name in ("real chart", "laid ink", "square", "real stain")
    if all(get_groups(name))
]
unprojected = scores[scores.method.isin(method_names)]
by_benchmark = {
    name: evaluation.bootstrap_similarity_groups(unprojected, set_table, name)
    for name in compared
}
plots.plot_similarity_groups(
    {
        name: {
            g: evaluation.summarise_replicates(replicates[g].loc[method_names])
            for g in ("similar", "dissimilar")
        }
        for name, replicates in by_benchmark.items()
    }
)

# %% [markdown]
# With the artefact's shape and position fixed, AUROC is a function of colour alone. Each point has its artefact's colour.

# %% mystnb={"image": {"alt": "AUROC against the distance of the artefact's colour from the region of interest"}} tags=["hide-input"]
benchmark = example_sets.benchmark.iloc[0]
curve_sets = set_table[set_table.benchmark == benchmark]
if curve_methods:
    selected = scores[scores.method.isin(curve_methods)]
    by_colour = evaluation.summarise_replicates(
        evaluation.bootstrap_sets(selected, curve_sets["set"].to_dict())
    )
    curve = {
        get_display_name(name): by_colour.loc[name].join(curve_sets)
        for name in curve_methods
    }
    label = f"RGB distance from the region of interest ({benchmark})"
    display(plots.plot_colour_curves(curve, "to_region", label))

# %% [markdown]
# A smaller gap may only mean a worse detector, so the projection is judged by both AUROCs.

# %% tags=["hide-input"]
if projections:
    selected = scores[scores.method.isin([*to_project, *projections])]
    replicates = evaluation.bootstrap_similarity_groups(
        selected, set_table, "laid ink"
    )
    order = sorted(selected.method.unique())
    columns = {
        g.capitalize(): evaluation.summarise_replicates(replicates[g].loc[order])
        for g in replicates
    }
    caption = f"AUROC on composited ink, at {scale} scale."
    display(reporting.render_estimates(columns, caption))

# %% [markdown]
# ## The record

# %%
record_directory = run.save(
    {"scores": scores, "sets": study.about, "predictions": predictions}
    | {"components": pd.concat(spectra)},
    device=backbone.device,
    checksums={
        "weights": backbone.checksum,
        "data": {"train": study.train.checksum(), "test": study.test.checksum()}
        | {name: study.sets[name].images().checksum() for name in main_sets["set"]},
    },
    results={
        "balanced_accuracy": float(accuracy.value[0]),
        "layer": stage,
        "stages": stages,
        "images": {"train": len(train), "test": len(test)},
        "region": study.region.tolist(),
        "background": study.background.tolist(),
        "training_seconds": round(history.seconds, 1),
    },
    figures={"masks": plots.plot_alpha_masks(masked, photographs=False)}
    if keep_figure
    else {},
    arrays={"correlations": correlations},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Set `jitter` to 0.8. Which detectors' gaps shrink, and what happens to accuracy?
# 2. Set `layer` to `layer4`. Does colour still matter that deep in the network?
# 3. Set `directions` to 20. When does the projection start to hide the artefact itself?
