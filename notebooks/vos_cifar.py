# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # VOS in a classifier
#
# [Virtual outliers](vos.ipynb) need only features and a linear class layer, so the module that serves the
# detector serves a classifier too. As in the paper {cite:p}`du2022vos`, this notebook trains a wide ResNet
# {cite:p}`zagoruyko2016wide` from scratch, with and without them. [The findings](vos_findings.ipynb) have its
# results on CIFAR-10 {cite:p}`krizhevsky2009learning`.

# %% tags=["hide-input"]
import pandas as pd

from oodlib import Features, data, evaluation, reporting, runs, vos
from oodlib._core import devices
from oodlib.book import notebook
from oodlib.reporting import plots

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
precision = None  # float32 or bfloat16
variants = "plain,vos"  # or all, or also vos-mlp, vos-one, mixup, noise, gan, godin
baselines = "msp,mahalanobis"  # or none, or others that need only features and logits
depth = None
width = None
dropout = None
epochs = None
start = None  # epochs before the VOS loss starts; by default two fifths of them
batch_size = None
rate = 0.1  # the initial learning rate
queue = None  # features stored for each class
weight = 0.1  # of the uncertainty loss
candidates = 10000
keep = 1  # the least likely candidates that become outliers
seed = 1
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/vos_cifar
overwrite = False  # let this run replace another's record

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    precision=("float32", devices.list_native_precisions(device)[-1], "float32"),
    depth=(10, 16, 40),
    width=(1, 2, 2),
    dropout=(0.0, 0.0, 0.3),
    epochs=(30, 10, 100),
    batch_size=(32, 128, 128),
    queue=(40, 1000, 1000),
)
if start is None and isinstance(epochs, int):
    start = 2 * epochs // 5
config = parameters.check_values(
    precision=devices.PRECISIONS, variants=str, baselines=str, depth=int, width=int,
    dropout=float, epochs=int, start=int, batch_size=int, rate=float, queue=int,
    weight=float, candidates=int, keep=int,
)  # fmt: skip
run = runs.Run("vos_cifar", config)
recipe = vos.ClassifierRecipe(
    depth, width, dropout, epochs, start, batch_size, rate, precision
)
settings = vos.Settings(queue, weight, candidates, keep, draws=1)
post_hoc = vos.choose_baselines(baselines, seed)
for name, baseline in post_hoc.items():
    if {"layers", "images"} & {*baseline.score_needs}:
        raise ValueError(f"baselines can use only features and logits, got {name}")
notebook.render_scale_label(scale)

# %% [markdown]
# ## The images
#
# The network sees each image's central square, resized to 32 pixels.

# %% mystnb={"image": {"alt": "Five sample images from the in-distribution set and from each out-of-distribution set"}}
benchmark = data.benchmark(scale, "cifar")
image_sets = {benchmark.name: benchmark.test} | benchmark.ood
plots.plot_gallery(image_sets)

# %% [markdown]
# ## Training
#
# The queues fill from the first step. The variants share all that comes before VOS starts, and after it they
# see the same batches.

# %% tags=["remove-input"]
notebook.render_source(vos.variants.Objective.forward)

# %%
tables, reports = [], {}
for branch in vos.train_classifiers(
    benchmark.train, variants, recipe, settings, seed, device
):
    head = branch.net.head.requires_grad_(False)
    scorers = post_hoc if branch.variant == "plain" else {}
    if scorers:
        layer = head.layer.weight, head.layer.bias
        train_features = Features(
            branch.net.features(benchmark.train),
            labels=benchmark.train.labels,
            head=layer,
        )
        for baseline in scorers.values():
            baseline.fit(train_features)

    for name, images in image_sets.items():
        features, is_id = branch.net.features(images), name == benchmark.name
        by_method = {m: s.cpu().numpy() for m, s in branch.scores(features).items()}
        for method, baseline in scorers.items():
            by_method[method] = baseline.score(Features(features, head=layer))
        predictions = head.compute_logits(features).argmax(dim=1).cpu().numpy()
        correct = is_id and predictions == images.labels
        role = "id" if is_id else "ood"
        for method, values in by_method.items():
            table = runs.score_rows(method, name, role, images.ids, values)
            tables.append(table.assign(correct=correct))
        if is_id:
            reports[branch.variant] = {
                "accuracy": float(correct.mean()),
                "started": branch.started,
                "training_seconds": round(branch.history.seconds, 1),
            }
scores = pd.concat(tables, ignore_index=True)

# %% [markdown]
# ## The results
#
# FPR95 takes in-distribution (ID) images as positive: it is the fraction of out-of-distribution (OOD) images that
# are accepted when 95% of ID images are. The confidence intervals cover the test images, but not another seed.

# %% tags=["hide-input"]
columns = {
    heading: evaluation.summarise_replicates(
        evaluation.average_datasets(
            evaluation.bootstrap_metric(scores, metric, seed), benchmark.ood
        ),
        metric,
    )
    for metric, heading in (("fpr95_id", "FPR95"), ("auroc", "AUROC"))
}
columns["Accuracy"] = evaluation.summarise_replicates(
    evaluation.bootstrap_accuracy(scores, seed)
)
reporting.render_estimates(
    columns, f"WRN-{depth}-{width}. Means over the OOD sets, at {scale} scale."
)

# %% [markdown]
# ## The record

# %%
datasets = {"train": benchmark.train} | image_sets
record_directory = run.save(
    {"scores": scores},
    device=features.device,
    checksums={
        "data": {name: images.checksum() for name, images in datasets.items()}
    },
    results={
        "variants": reports,
        "images": {name: len(images) for name, images in datasets.items()},
    },
)
print(record_directory)
