# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your own images
#
# Point this notebook at folders of your own. It ranks the detectors on them, and leaves a report and one file that says
# yes or no to a new image.
#
# ```bash
# papermill notebooks/own_data.ipynb out.ipynb \
#     -p train photos/train -p ood photos/ood -p out results
# oodlib score results/detector.safetensors photos/new
# ```
#
# [The manual](../book/own.md) says what the folders may hold. Without any, the notebook runs on an example.

# %% tags=["hide-input"]
from IPython.display import Markdown, display

from oodlib import detectors, metrics, own, runs, shipping
from oodlib._core import devices
from oodlib.book import notebook
from oodlib.reporting import plots

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
train = None  # class folders, a flat folder, or a CSV of path, label and group
test = None  # more such images; by default a quarter of train
ood = None  # folders or CSV files of OOD images, with commas between
model = "resnet18.a1_in1k"  # a timm name, or a CLIP: ViT-B-32-quickgelu
weights = None  # a safetensors file of your own, for that timm model
precision = "float32"  # or bfloat16, where the hardware has it
methods = "default"  # or all, or names; locoop and oco may be among them
options = None  # of the methods, as in {knn: {k: 10}}
tpr = 0.95  # the fraction of unseen in-distribution images to accept
crop = False  # the model's centre crop, instead of the whole image
group_duplicates = True  # keep near duplicates within one split
bit_depth = None  # of 16-bit files that declare none; by default from their values
audit = False  # test the winner for colour bias
skip_unreadable = False  # count such images and go on
most = 5000  # images to draw from test, and from each OOD set
scale = "demo"  # without train: demo scenes, or ten ImageNet classes
seed = 0
device = "auto"  # auto, cpu or cuda
out = None  # the results' folder; by default under runs/own_data
overwrite = False  # let this run replace another's results

# %% tags=["hide-input"]
checked = parameters.check_values(
    train=str | None, test=str | None, ood=str | list | None, model=str,
    weights=str | None, methods=str, options=dict | None, tpr=float, audit=bool,
    skip_unreadable=bool, most=int, precision=devices.PRECISIONS, crop=bool,
    group_duplicates=bool, bit_depth=int | None,
)  # fmt: skip
if not train and (test or ood):
    raise ValueError("test and ood need train too")
detectors.images_to_calibrate(tpr)
run = runs.Run(
    "own_data", checked, own.Report.FILES, ["train", "test", "ood", "weights"]
)
chosen = own.choose(methods, options, seed)
label = (
    ""
    if train
    else "Demo, on generated scenes."
    if scale == "demo"
    else "An example, at subset scale."
)
if not train:
    display(notebook.render_scale_label("demo" if scale == "demo" else "subset"))

# %% [markdown]
# ## The images
#
# `train` and `test` are in-distribution (ID). Any other set is out-of-distribution (OOD).

# %%
sets = own.read_sets(train, test, ood, bit_depth) if train else own.example(scale)
collection = own.gather(sets, most, skip_unreadable, seed)
own.show_samples(collection)

# %% [markdown]
# ## Four parts
#
# An image that helped to make a choice would bias its evaluation, so each has one role. Some *fit* the detectors, and a head if
# the network's own is for other classes. Some *pick* the winner, some *calibrate* its threshold, and the rest are what
# we *report* on. An image that repeats an earlier one is left out. Near duplicates, such as the frames of a video,
# form a *group*, which stays within one part.

# %%
backbone = shipping.open_backbone(model, weights, device, precision=precision)
shared, features = own.extract_for(chosen, backbone, collection, crop)
collection = collection.split(
    shared.embeddings, tpr, bool(weights), seed, group_duplicates
)
collection.counts()

# %% [markdown]
# ## A threshold with a coverage guarantee
#
# Sort the scores of $n$ calibration images, and take the $k$-th lowest as the threshold, with
#
# $$ k = \lfloor (n + 1)(1 - \mathrm{tpr}) \rfloor. $$
#
# An unseen ID image is equally likely to take any of the $n + 1$ ranks among them, so it falls below the threshold with
# a chance of at most $k / (n + 1)$. That is an average over calibration sets: with few images, your own threshold may
# accept several points more or less. Nothing is guaranteed about OOD images.
#
# With under 200 calibration images, the winner is also cross-validated: equally large folds take turns as the
# calibration part, and the same formula is applied to all their scores.

# %% tags=["remove-input"]
notebook.render_source(metrics.compute_conformal_threshold)

# %% [markdown]
# ## The ranking

# %%
contest = own.rank(chosen, features, collection, tpr, seed)
clean = collection.images.take(collection.rows("report"))
audit_table = own.colour_audit(contest.winner, clean) if audit else None
report = own.Report(collection, contest, tpr, label, audit_table)
display(report.summary(), report.render_class_table(), report.table())

# %% [markdown]
# ## Where it goes wrong

# %% mystnb={"image": {"alt": "Histograms of the scores of each set, with the threshold"}} tags=["hide-input"]
for heading, figure in report.figures.items():
    display(Markdown(f"**{heading}**"), figure)
report.render_errors()

# %% [markdown]
# ## The files

# %%
output_directory = run.save(
    {"scores": contest.scores}
    | ({"audit": audit_table.reset_index()} if audit else {}),
    device=backbone.device,
    checksums={"weights": backbone.checksum, "data": collection.images.checksum()},
    results={
        "winner": contest.winner.detector.name,
        "threshold": contest.winner.detector.threshold_,
        "ranked_against": contest.basis,
        "classes": list(collection.images.classes),
        "left_out": contest.left_out,
        "images_left_out": len(collection.problems),
    },
    extras=report.writers(),
)
print(*(output_directory / name for name in report.FILES), sep="\n")

# %% [markdown]
# ## Try it
#
# 1. Set `model` to `ViT-B-32-quickgelu`. Does the backbone matter more than the detector?
# 2. Set `audit` to `True`. Is there a colour that the winner overlooks?
# 3. Set `tpr` to 0.999, and read the error.
