# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the papers: the experiment
#
# Can one recipe halve the false positives of all four papers' methods? This notebook takes the record of one paper's
# run, and compares against it on the same images, with the same backbone and no other training images. It is the code behind
# [the findings](beyond_findings.ipynb).

# %% tags=["hide-input"]
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jupytext
import numpy as np
import pandas as pd

import oodlib
from oodlib import data, detectors, evaluation, gorilla, locoop, reporting, runs, vos
from oodlib._core import devices
from oodlib._core.storage import get_book_root
from oodlib._core.validation import check_choice, check_range
from oodlib.book import notebook
from oodlib.book.execution import execute_notebook
from oodlib.detectors import normal_scores
from oodlib.reporting.display_names import get_display_name

RECORDS = {
    "locoop": "100-classes-16-shots-seed-1",
    "oco": "dinov2-seed-1",
    "vos": "voc-seed-1",
    "gorilla": "resnet18-seed-0",
}
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; sets the default of each None below
against = "locoop"  # or oco, vos, gorilla
record = None  # that notebook's record; by default the book's at subset scale, else a new run
stage = "test"  # or tune, which scores candidates on the training images alone
inside = None  # maximum number of ID test images; 0 is all
outside = None  # maximum number of images of each OOD set; 0 is all
boxed_images = None  # maximum number of training images with boxes; 0 is all
words = None  # maximum number of candidate negative labels; 0 is all
seed = 0
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/beyond
overwrite = False  # allow replacing the record of a different run

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    inside=(0, 0, 0), outside=(0, 0, 0), boxed_images=(0, 1000, 0), words=(200, 0, 0)
)
checked = parameters.check_values(
    against=tuple(RECORDS), record=str | None, stage=("test", "tune"), inside=int,
    outside=int, boxed_images=int, words=int,
)  # fmt: skip
for name in ("inside", "outside", "boxed_images", "words"):
    check_range(name, checked[name])
if against == "oco":  # Its record has no training features to tune on.
    check_choice("stage for against='oco'", stage, ["test"])
# Identify the record by its digest, so that no local path is stored.
record_digest = record and runs.load(record).info["files"]["scores.parquet"]
run = runs.Run("beyond", checked | {"record": record_digest})
notebook.render_scale_label(scale)

# %% [markdown]
# ## The recipe
#
# A detector's score means little until it is compared with those of held-out in-distribution (ID) images. So we map each score
# to a scale on which those are standard normal, and add up scores that fail in different ways. `fusion` does that for a
# few post-hoc detectors, and the paper's own score then joins it as an equal. Nothing is learned from an image that is tested on.

# %% tags=["remove-input"]
notebook.render_source(normal_scores, detectors.fusion.Fusion._fit)

# %% [markdown]
# ## The baseline
#
# Every fifth ID image of its record is held out from testing. These reference images give the scale of the record's scores.

# %%
if record is None and scale != "subset":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "paper.ipynb")
        script = get_book_root() / f"notebooks/{against}.py"
        jupytext.write(jupytext.read(script), path)
        overrides = {"scale": scale, "device": device, "out": "r"}
        overrides |= {"baselines": "none"} if against in ("locoop", "vos") else {}
        execute_notebook(path, overrides, path.parent)
        baseline = runs.load(path.parent / "r")
elif record:
    baseline = runs.load(record)
else:
    baseline = runs.recorded(against, RECORDS[against])
config, checksums = baseline.info["parameters"], baseline.info["checksums"]
check_choice("the notebook of record", baseline.info["notebook"], [against])
check_choice("the scale of record", config["scale"], [scale])
is_native = config["precision"] in devices.list_native_precisions(device)
precision = config["precision"] if is_native else "float32"
tables, results = {}, {"rival": config, "precision": precision, "apart": []}


def sample_evenly(items: object, max_count: int) -> list:
    count = min(max_count or len(items), len(items))
    return [items[i] for i in np.linspace(0, len(items) - 1, count, dtype=int)]


def split_images(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the test images, and the ids of the held-out reference images."""
    images = table[["dataset", "role", "id"]].query("role != 'shifted'")
    images = images.drop_duplicates()
    reference_ids, parts = images[images.role == "id"].id.tolist()[::5], []
    images = images[~images.id.isin(reference_ids)]
    for (role, _), rows in images.groupby(["role", "dataset"]):
        max_count = inside if role == "id" else outside
        parts.append(rows.loc[sample_evenly(rows.index, max_count)])
    return pd.concat(parts), reference_ids


def load_scores(
    method: str, images: pd.DataFrame, reference_ids: list[str]
) -> pd.DataFrame:
    """Return a method's recorded rows for `images`, with their `normal` scores."""
    check_choice("method", method, baseline.scores.method.unique())
    rows = baseline.scores[baseline.scores.method == method].astype({"method": str})
    reference = rows[(rows.role == "id") & rows.id.isin(reference_ids)].score
    rows = images.merge(rows)
    return rows.assign(normal=normal_scores(rows.score, reference))


def append_fused_rows(
    paper: pd.DataFrame, fused: np.ndarray, **others: np.ndarray
) -> pd.DataFrame:
    methods = {"fusion": fused, "fusion+paper": fused + paper.normal} | others
    rows = [paper.assign(method=name, score=methods[name]) for name in methods]
    return pd.concat([paper, *rows], ignore_index=True).drop(columns="normal")


def verify_checksum(images: object, name: str) -> object:
    actual, expected = images.checksum(), checksums["data"][name]
    if actual != expected:
        raise ValueError(
            f"record expects {name} with checksum {expected}, got {actual}"
        )
    return images


# %% [markdown]
# ## Choosing the members
#
# With `stage` at `tune`, only training images are read. A third of their classes serves as OOD, in turn, and a quarter of
# the other images as the ID validation split. The record keeps each candidate's normal scores, so the findings can rank every sum of them.

# %%
CANDIDATES = ["mahalanobis++", "rmds++", "energy", "nnguide", "fdbd"]


def iter_tuning_rows(train: oodlib.Features) -> Iterator[pd.DataFrame]:
    image_ids, image_indices = np.unique(train.ids, return_inverse=True)
    folds = np.random.default_rng(seed).permutation(len(image_ids))[image_indices] % 4
    for fold in range(3):
        is_ood, held_out = train.labels % 3 == fold, folds == fold
        fit_split, test = train.take(~is_ood & ~held_out), train.take(held_out)
        fusion = detectors.create("fusion", members=",".join(CANDIDATES), seed=seed)
        roles = np.where(is_ood[held_out], "ood", "id")
        score_members = fusion.fit(fit_split).score_members(test)
        for name, values in zip(CANDIDATES, score_members, strict=True):
            rows = runs.score_rows(name, "training", roles, test.ids, values)
            yield rows.assign(fold=fold)


# %% [markdown]
# ## Against LoCoOp
#
# `fusion` is fitted on CLIP's global features of LoCoOp's own shots, under a linear probe. LoCoOp's prompt still names the
# class, so ID accuracy is unchanged.
#
# Negative labels {cite:p}`jiang2024neglabel` ask whether an image is nearer to the classes' names or to thousands of other
# nouns. That is external knowledge, so it gets rows of its own, one of them without any noun that shares a word with an OOD class.


# %%
def compare_with_locoop() -> pd.DataFrame:
    benchmark = data.benchmark(scale, "locoop")
    classes = locoop.choose_classes(
        benchmark.train, config["classes"], config["rename"]
    )
    images = benchmark.train.of_classes(list(classes))
    shots = images.few_shot(config["shots"], config["seed"])
    backbone = locoop.load_clip(config["model"], device, precision)
    train = oodlib.extract(backbone, verify_checksum(shots, "shots"))
    if stage == "tune":
        return pd.concat(iter_tuning_rows(train))

    paper = load_scores("locoop-gl", *split_images(baseline.scores))
    sets, parts = {benchmark.name: benchmark.test} | benchmark.ood, []
    for name, rows in paper.groupby("dataset", sort=False):
        indices = pd.Index(sets[name].ids).get_indexer(rows.id)
        parts.append(oodlib.extract(backbone, sets[name].take(indices)))
    test = oodlib.concatenate(parts)
    fused = detectors.create("fusion", seed=seed).fit(train).score(test)

    nouns = sample_evenly(locoop.general_words(), words)
    negatives = locoop.NegativeLabels(backbone, list(classes.values()), nouns)
    ood_names = [name for images in benchmark.ood.values() for name in images.classes]
    unfiltered, filtered = (
        normal_scores(negatives.score(test, without), negatives.score(train, without))
        for without in ([], ood_names)
    )
    # As in LoCoOp's chapter, means exclude the near-OOD sets.
    results.update(apart=benchmark.near, train=len(train), words=len(negatives.words))
    others = {
        "Negative labels": unfiltered,
        "All three": fused + paper.normal + unfiltered,
        "All three, no OOD names": fused + paper.normal + filtered,
    }
    return append_fused_rows(paper, fused, **others)


# %% [markdown]
# ## Against OCO
#
# OCO's record already holds the members' scores, on a linear probe of the same backbone's class token, fitted on the same images.
# So here their scales come from the reference images, and no network runs.


# %%
def compare_with_oco() -> pd.DataFrame:
    test_images, reference_ids = split_images(baseline.scores)
    members = detectors.create("fusion").members.split(",")
    all_images = baseline.scores[["dataset", "role", "id"]].drop_duplicates()
    reference_images = all_images.query("role == 'id' and id in @reference_ids")
    parts, reference = (
        [load_scores(name, images, reference_ids) for name in members]
        for images in (test_images, reference_images)
    )
    fused = normal_scores(
        sum(p.normal for p in parts), sum(p.normal for p in reference)
    )
    results.update(train=baseline.info["results"]["images"]["train"])
    rows = append_fused_rows(load_scores("oco", test_images, reference_ids), fused)
    rows.loc[rows.method == "fusion", "correct"] = parts[0].correct.to_numpy()
    return rows[["method", "dataset", "role", "id", "score", "correct"]]


# %% [markdown]
# ## Against VOS
#
# The boxes are those that the detector trained with VOS found, so its mAP is unchanged. A box's feature is the mean of the
# backbone's last feature map over it, with ImageNet's weights. `fusion` is fitted on the ground-truth boxes of training images.


# %%
def compare_with_vos() -> pd.DataFrame:
    keys = "dataset", "held_out", "test_images", "least_boxes"
    benchmark = data.detection_benchmark(scale, *(config[key] for key in keys))
    layout = baseline.info["results"]["layout"] | {"precision": precision}
    layout = vos.Layout(**layout | {"anchors": tuple(layout["anchors"])})
    annotated = verify_checksum(benchmark.train, "train")
    net = vos.new_detector(config["model"], annotated.classes, layout, device=device)
    annotated = annotated.take(sample_evenly(range(len(annotated)), boxed_images))
    ground_truth = pd.concat(
        pd.DataFrame(objects.boxes, columns=vos.inference.CORNERS).assign(id=image_id, name=objects.names)
        for image_id, objects in zip(annotated.images.ids, annotated.objects, strict=True)
    )  # fmt: skip
    train = vos.describe(net, annotated.images, ground_truth)
    results.update(train=len(annotated), boxes=len(train))
    if stage == "tune":
        return pd.concat(iter_tuning_rows(train))

    tables["images"], reference_ids = split_images(baseline.tables["images"])
    paper = load_scores("vos", tables["images"], reference_ids)
    sets = {benchmark.name: benchmark.test.images} | benchmark.ood
    parts = [
        vos.describe(net, sets[name], rows).embeddings
        for name, rows in paper.groupby("dataset", sort=False)
    ]
    fusion = detectors.create("fusion", seed=seed).fit(train)
    return append_fused_rows(paper, fusion.score(oodlib.Features(np.vstack(parts))))


# %% [markdown]
# ## Against the nuisance projection
#
# A record holds no classifier, so it is trained again with the record's settings, and the paper's mitigation is applied to it anew. That
# mitigation needs real artefacts, labelled by colour. We need none: a linear probe learns to tell the training images from copies with a
# random stroke, half of them in about the lesion's colour. It is outlier exposure {cite:p}`hendrycks2019exposure` with
# synthetic outliers. Tuning tests it, and `fusion` with and without intermediate layers, on discs instead of strokes. It chose the probe alone.

# %% tags=["remove-input"]
notebook.render_source(gorilla.scribble_probe)


# %%
def compare_with_gorilla() -> pd.DataFrame:
    check_choice("the task of record", config["task"], ["isic"])
    study_seed, image_size = config["seed"], config["side"]
    study = gorilla.study("isic", scale, study_seed, image_size, config["twins"], 0)
    keys = "model", "pretrained", "epochs", "optimiser", "rate", "batch_size"
    recipe = gorilla.Recipe(
        *map(config.get, keys), "free", config["jitter"], precision
    )
    labels = verify_checksum(study.train, "train").labels
    net, _ = gorilla.train_classifier(
        study.pixels, labels, recipe, study_seed, device
    )
    backbone = oodlib.load_backbone(net, device)

    def extract_layers(images: data.Images) -> oodlib.Features:
        return oodlib.extract(backbone, images, layers={"mean": backbone.stages})

    def fit_scorers(train: oodlib.Features) -> dict:
        layers = ",".join(backbone.stages)
        layer_fusion = detectors.create("fusion", members="", layers=layers)
        return {
            "fusion": detectors.create("fusion", seed=seed).fit(train).score,
            "Layers": layer_fusion.fit(train).score,
            "Scribble probe": gorilla.scribble_probe(train, study.region, seed),
        }

    train = extract_layers(study.train)
    if stage == "tune":
        held_out = np.random.default_rng(seed).permutation(len(train)) % 4 == 0
        scorers, clean = fit_scorers(train.take(~held_out)), train.take(held_out)
        synthetic = gorilla.scribbled(clean, study.region, seed + 1, discs=True)
        sets = dict(zip(["clean", "near", "any"], [clean, *synthetic], strict=True))
    else:
        charts = [
            [extract_layers(study.sets[name].images()) for name in study.pooled("real chart", group)]
            for group in ("similar", "dissimilar")
        ]  # fmt: skip
        layer = baseline.info["results"]["layer"]
        detector = gorilla.paper_detector("mahalanobis", backbone, layer)
        projected = gorilla.mitigated(
            detector, train, *charts, count=config["directions"]
        )
        scorers = fit_scorers(train) | {
            "mahalanobis": detector.fit(train).score,
            "mahalanobis+projection": projected.score,
        }
        tables["sets"] = study.about[study.about.benchmark.str.endswith("ink")]
        sets = {"clean": extract_layers(study.test)}
        for name in tables["sets"]["set"]:
            sets[name] = extract_layers(study.sets[name].images())
    results.update(train=len(train))
    rows = pd.concat(
        runs.score_rows(method, study.name, "id" if name == "clean" else "ood", test.ids, score(test)).assign(set=name)
        for method, score in scorers.items()
        for name, test in sets.items()
    )  # fmt: skip
    return rows.assign(unit=rows.id.map(study.units), fold=0)


# %% [markdown]
# ## The results
#
# FPR95 takes ID images as positive. The 95% confidence intervals come from a bootstrap of the test images, and cover no other seed.

# %%
scores = {
    "locoop": compare_with_locoop,
    "oco": compare_with_oco,
    "vos": compare_with_vos,
    "gorilla": compare_with_gorilla,
}[against]()


def bootstrap_set_mean(metric: str) -> pd.DataFrame:
    """Return each method's bootstrap replicates, averaged over the OOD sets."""
    if stage == "tune":
        by_set = evaluation.bootstrap_metric(scores.assign(unit=scores.id), metric)
    elif against == "gorilla":
        groups = evaluation.bootstrap_similarity_groups(
            scores, tables["sets"], "laid ink", metric
        )
        return (groups["similar"] + groups["dissimilar"]) / 2
    elif against == "vos":
        by_set = evaluation.bootstrap_box_metric(
            scores, tables["images"], metric, seed
        )
    else:
        by_set = evaluation.bootstrap_metric(scores, metric, seed)
    far_sets = set(by_set.index.unique("dataset")) - set(results["apart"])
    return evaluation.average_datasets(by_set, far_sets)


columns = {
    get_display_name(m): evaluation.summarise_replicates(bootstrap_set_mean(m), m)
    for m in ("fpr95_id", "auroc")
}
reporting.render_estimates(columns, f"Means over the OOD sets, at {scale} scale.")

# %% [markdown]
# ## The record

# %%
scores["score"] = scores.groupby("method").score.transform(runs.compact)
record_directory = run.save(
    {"scores": scores} | tables,
    device=devices.resolve_device(device),
    checksums={"rival": baseline.info["files"]["scores.parquet"]} | checksums,
    results=results | {"members": detectors.create("fusion").members},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Run [LoCoOp](locoop.ipynb) with four shots and with sixteen, and give each directory as `record`. What does `fusion` gain from them?
# 2. Set `stage` to `tune`. Would these images have chosen the same members?
