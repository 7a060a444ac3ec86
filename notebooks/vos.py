# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # VOS: the experiment
#
# A detector that was trained on cars and cats will put a confident box around a moose. Examples of the unknown
# would teach it better, but by definition there are none. VOS {cite:p}`du2022vos` synthesises them, where that is
# easy: not as images, but as *features* just beyond those of the known classes. This notebook is the code
# behind [the findings](vos_findings.ipynb).

# %% tags=["hide-input"]
from dataclasses import asdict

import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown, display
from torch import nn

from oodlib import data, evaluation, metrics, reporting, runs, training, vos
from oodlib._core import devices
from oodlib._core.validation import check_range
from oodlib.book import notebook
from oodlib.data.photographs import PORTRAIT_CREDIT, load_object_photographs
from oodlib.features.backbone import hash_weights
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; it fills in each None below
dataset = "voc"  # voc or bdd
model = None  # a timm backbone, such as regnetx_040.pycls_in1k
precision = None  # float32 or bfloat16
variants = None  # all, or a comma list; plain and vos always run
baselines = "msp,odin,mahalanobis,gram"  # or none, or other detectors' names
held_out = None  # test images that are held out to select the threshold
test_images = None  # how many of the others to test on; 0 is all
least_boxes = None  # classes with fewer training boxes are dropped
side = None  # an image's short side, in pixels
aspect = None  # resize every image to this width-to-height ratio; 0 keeps its own
finest = None  # the stride of the pyramid's finest level
anchors = None  # their sizes in strides, as a list
width = None  # the pyramid's channels
pool = None  # RoIAlign's output size
hidden = None  # the dimension of the features that VOS models
proposals = None  # regions in an image
sampled = None  # how many of them a step trains on
freeze_backbone = None  # train the proposals, then a head on cached regions
proposal_epochs = None  # of that first stage
proposal_seed = 0  # also seeds the pyramid's initial weights
iterations = None
start = None  # iterations before the VOS loss starts; by default two thirds
batch_size = 16
rate = 0.02  # the peak learning rate
weight_decay = None  # by default the paper's for the backbone
queue = None  # features stored for each class
weight = 0.1  # of the uncertainty loss
candidates = 10000
keep = 1  # the least likely candidates that become outliers
draws = None  # how often each class is sampled in a step
photos = None  # a directory of your own images to detect objects in
keep_model = None  # save the detector trained with VOS with the record
keep_figure = True  # save the figure of detections with the record
seed = 1
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/vos
overwrite = False  # let this run replace another's record

# %% tags=["hide-input"]
if dataset == "bdd":
    parameters.apply_scale_defaults(
        held_out=(24, 25, 500),
        least_boxes=(1, 40, 1),
        aspect=(1.0, 1.75, 0.0),
        finest=(16, 8, 4),
        anchors=([2.5, 4.0], [1.25, 2.0, 3.2], [8.0]),
        proposal_epochs=(6, 20, 0),
        iterations=(150, 450, 90_000),
        queue=(50, 100, 300),
    )
parameters.apply_scale_defaults(
    model=("resnet18.a1_in1k", "resnet50.tv_in1k", "resnet50.tv_in1k"),
    precision=("float32", devices.list_native_precisions(device)[-1], "float32"),
    variants=("all", "all", "plain,vos"),
    held_out=(24, 500, 500),
    test_images=(0, 2000, 0),
    least_boxes=(1, 1, 1),
    side=(128, 384, 800),
    aspect=(1.0, 1.0, 0.0),
    finest=(16, 16, 4),
    anchors=([2.5, 4.0], [2.0, 3.2, 5.0], [8.0]),
    width=(32, 128, 256),
    pool=(3, 5, 7),
    hidden=(64, 1024, 1024),
    proposals=(32, 128, 1000),
    sampled=(16, 64, 512),
    freeze_backbone=(True, True, False),
    proposal_epochs=(6, 5, 0),
    iterations=(150, 3000, 18_000),
    queue=(50, 1000, 1000),
    draws=(1, 1, 8),
    keep_model=(False, False, True),
)
if start is None and isinstance(iterations, int):
    start = 2 * iterations // 3
if weight_decay is None:
    weight_decay = 5e-5 if str(model).startswith("regnet") else 1e-4
config = parameters.check_values(
    dataset=("voc", "bdd"), model=str, precision=devices.PRECISIONS, variants=str,
    baselines=str, held_out=int, test_images=int, least_boxes=int, side=int, aspect=float,
    finest=int, anchors=list, width=int, pool=int, hidden=int, proposals=int, sampled=int,
    freeze_backbone=bool, proposal_epochs=int, proposal_seed=int, iterations=int, start=int,
    batch_size=int, rate=float, weight_decay=float, queue=int, weight=float, candidates=int,
    keep=int, draws=int, photos=str | None, keep_model=bool, keep_figure=bool,
)  # fmt: skip
user_images = None if photos is None else data.from_folder(photos)
# A path may be private, so the record identifies the photos by their checksum.
run = runs.Run("vos", config | {"photos": user_images and user_images.checksum()})
layout = vos.Layout(
    side, aspect, finest, tuple(anchors), width, pool, hidden, proposals, sampled, precision
)  # fmt: skip
recipe = vos.Recipe(
    iterations, start, batch_size, rate, weight_decay, freeze_backbone
)
settings = vos.Settings(queue, weight, candidates, keep, draws)
check_range("proposal_seed", proposal_seed)
if freeze_backbone:
    check_range("proposal_epochs (with freeze_backbone)", proposal_epochs, 1)
    check_range("aspect (with freeze_backbone)", aspect, strict=True)
variants = ",".join(["plain", "vos", *vos.choose_variants(variants)])
post_hoc = vos.choose_baselines(baselines, seed)
notebook.render_scale_label(scale)

# %% [markdown]
# ## The idea, in two dimensions
#
# A classifier's logits $f_k$ give it an in-distribution score, the negative *energy*
# $\ln \sum_k e^{f_k}$. But ordinary training only separates the classes from each other, and the score keeps
# growing far from all of them.
#
# VOS keeps a queue of each class's latest features and fits Gaussians to them: a mean $\mu_k$ each, and one
# shared covariance $\Sigma$. Of $N$ draws from each, the least likely becomes a *virtual outlier*. A second
# loss then asks a logistic head to tell real features from these, by their energy alone.

# %%
angles = torch.tensor([0.25, 0.583, 0.917]) * 2 * torch.pi
centres = 2.2 * torch.stack([angles.cos(), angles.sin()], dim=1)


def train_toy_model(outlier_weight: float) -> tuple[nn.Module, vos.Queues]:
    net = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )  # fmt: skip
    queues, uncertainty = vos.Queues(classes=3, length=200, dim=2), vos.Uncertainty(3)
    optimizer = torch.optim.Adam([*net.parameters(), *uncertainty.parameters()], 0.01)
    for _ in range(400):
        labels = torch.randint(3, (96,))
        features = centres[labels] + 0.4 * torch.randn(96, 2)
        queues.push(features, labels)
        loss = nn.functional.cross_entropy(net(features), labels)
        if queues.full:
            outliers = vos.sample_outliers(*queues.gaussians(), 10_000, keep=10)
            outlier_logits = net(outliers.flatten(0, 1).float())
            loss += outlier_weight * uncertainty.loss(net(features), outlier_logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return net.requires_grad_(False), queues


# %% mystnb={"image": {"alt": "Three clusters in a plane. Without VOS the accepted region runs on outwards; with VOS, rings of virtual outliers close it around each cluster."}} tags=["hide-input"]
toy_figure, panels = plots.create_figure(3.3, 1, 2, sharey=True)
ticks = torch.linspace(-6, 6, 241)
grid = torch.stack(torch.meshgrid(ticks, ticks, indexing="xy"), dim=2)
for axes, variant, loss_weight in zip(panels, ("plain", "vos"), (0, 1), strict=True):
    with training.seeded(seed):
        toy_net, queues = train_toy_model(loss_weight)
        outliers = vos.sample_outliers(*queues.gaussians(), 10_000, keep=40)
    points = queues.stored.flatten(0, 1)
    level = metrics.threshold_at_tpr(toy_net(points).logsumexp(dim=1).numpy())
    energy = toy_net(grid).logsumexp(dim=2)
    axes.contourf(ticks, ticks, energy, [level, np.inf], colors="#cfe6f5")
    axes.scatter(*points.T, s=2, color=plots.ID_COLOUR, label="in-distribution")
    if loss_weight:
        x, y = outliers.flatten(0, 1).T
        axes.scatter(x, y, s=9, marker="x", lw=0.8, c="k", label="virtual outliers")
    axes.set(title=get_display_name(variant), aspect="equal", xticks=[], yticks=[])
toy_figure.legend(
    *axes.get_legend_handles_labels(),
    loc="outside lower center",
    ncols=2,
    markerscale=2,
)
toy_figure

# %% [markdown]
# The shaded region is what each network accepts, at the threshold that accepts 95% of the in-distribution points. The figure
# is optimistic in two ways. Here a whole network lies after the features, where the detector has one
# linear layer, whose energy is convex and so can never close around a cluster. And in two dimensions the
# outliers lie well clear of the data, as they do not in a thousand.
#
# ## Drawing the outliers directly
#
# The paper's code draws all $N$ candidates, for every class at every step. But a draw's likelihood depends
# only on its squared Mahalanobis radius $r^2$, which is $\chi^2$-distributed and independent of its direction.
# So with $F$ that distribution, $U$ uniform, $z$ standard normal and $LL^\top = \Sigma$, the least likely of
# $N$ draws is
#
# $$ v = \mu_k + r \, L z / \lVert z \rVert, \qquad r^2 = F^{-1}(U^{1/N}). $$
#
# [The speed notebook](speed.ipynb) times the two ways.

# %% tags=["remove-input"]
notebook.render_source(vos.sample_outliers)

# %% [markdown]
# In training, each class's term in the energy has a learned weight $w_k \ge 0$:

# %% tags=["remove-input"]
notebook.render_source(vos.Uncertainty.forward, vos.Uncertainty.loss)

# %% [markdown]
# ## A detector
#
# In-distribution (ID) images have boxes around the objects of the known classes. Out-of-distribution (OOD)
# images hold none of those.

# %% mystnb={"image": {"alt": "Five sample images from the ID set and from each OOD set"}}
benchmark = data.detection_benchmark(
    scale, dataset, held_out, test_images, least_boxes
)
image_sets = {benchmark.name: benchmark.test.images} | benchmark.ood
roles = {name: "ood" if name in benchmark.ood else "id" for name in image_sets}
if benchmark.dropped:
    print("Too few boxes, so left as background:", benchmark.dropped)
plots.plot_gallery(image_sets)

# %% [markdown]
# Faster R-CNN {cite:p}`ren2015faster` builds a pyramid of feature maps {cite:p}`lin2017fpn`, proposes regions
# that may hold an object, and hands each region's features to a *box head*. The head's last hidden layer is
# what VOS models.
#
# The paper trains all of it at once. With `freeze_backbone`, the pyramid and the proposals are trained first, on
# the backbone's cached maps. Then each image's regions are cached, and only a new box head learns.

# %%
detector = vos.new_detector(
    model, benchmark.train.classes, layout, proposal_seed, device
)
if freeze_backbone:
    vos.train_proposals(detector, benchmark.train, proposal_epochs, proposal_seed)

# %% [markdown]
# ## One checkpoint, many variants
#
# Training is shared up to the iteration where VOS starts. From there each variant goes on with the same
# batches, so that any difference between them is the variant's own.
#
# | Variant | Learns to reject |
# |---|---|
# | `plain` | nothing. Energy and the [post-hoc baselines](detectors.ipynb) score this network |
# | `vos`, `vos-mlp` | virtual outliers, with the logistic head or the revised paper's MLP |
# | `vos-one` | ordinary draws ($N = 1$): the control, which tells whether *unlikely* matters |
# | `mixup`, `noise` | the mean of two classes' features; standard normal noise |
# | `negatives-random`, `-all`, `-background` | regions on no object: as many as on objects, all, or those that touch none |
# | `gan` | what a small GAN generates {cite:p}`lee2018training`; features here, images in the paper |
# | `godin` | nothing, but it divides its logits by a learned scalar {cite:p}`hsu2020generalized` |
#
# CSI {cite:p}`tack2020csi`, the paper's last baseline, is not built.
#
# The paper tests only boxes whose confidence reaches a threshold, the one with the best F1 on the test images.
# We choose it on held-out images, and keep the paper's choice to compare.

# %%
tables, reports, branches, methods = [], {}, {}, []
for branch in vos.train_detectors(
    detector, benchmark.train, variants, recipe, settings, seed
):
    fitted = None
    if branch.variant == "plain" and post_hoc:
        fitted = vos.Baselines(branch.net, post_hoc, benchmark.train, freeze_backbone)
    detections = {
        name: vos.detect(branch, images, freeze_backbone, fitted)
        for name, images in image_sets.items()
    }
    validation = vos.detect(branch, benchmark.held_out.images, freeze_backbone)
    threshold = vos.assess(validation, benchmark.held_out).threshold
    quality = vos.assess(detections[benchmark.name], benchmark.test)
    for name, boxes in detections.items():
        confident = boxes[boxes.confidence >= min(threshold, quality.threshold)]
        tables.append(vos.score_rows(confident, branch.variant, name, roles[name]))
    methods += vos.methods_of(boxes)

    # The cutoff accepts 95% of the held-out boxes, for use on unseen images.
    main_method = vos.methods_of(validation)[0]
    id_scores = validation[validation.confidence >= threshold][main_method]
    reports[branch.variant] = {
        "map": quality.map,
        "map50": quality.map50,
        "threshold": threshold,
        "test_threshold": quality.threshold,
        "cutoff": metrics.threshold_at_tpr(id_scores) if len(id_scores) else 0.0,
        "started": branch.started,
        "training_seconds": round(branch.history.seconds, 1),
    }
    if branch.variant in ("plain", "vos"):
        branches[branch.variant] = branch

all_scores = pd.concat(tables, ignore_index=True).astype(
    {"method": pd.CategoricalDtype(methods)}
)
image_table = pd.concat(
    pd.DataFrame({"dataset": name, "role": roles[name], "id": images.ids})
    for name, images in image_sets.items()
)
report = pd.DataFrame(reports).T
scores = evaluation.filter_by_confidence(all_scores, report.threshold)
headings = {"map": "mAP", "map50": "mAP at 0.5", "threshold": "Threshold"}
headings["test_threshold"] = "Test-split threshold"
reporting.render_estimates(
    {h: report[k].astype(float).to_frame("value") for k, h in headings.items()}
)

# %% [markdown]
# ## What it sees
#
# A box is rejected if it scores below 95% of the held-out boxes. Here are images from each set in which the
# detector finds something, evenly spaced from the lowest score to the highest.


# %% mystnb={"image": {"alt": "Boxes on ID and OOD images, without and with VOS. Accepted boxes are blue, and rejected ones green."}}
def predict_boxes(variant: str, images: data.Images) -> pd.DataFrame:
    boxes, result = vos.detect(branches[variant], images), reports[variant]
    boxes = boxes[boxes.confidence >= result["threshold"]]
    return boxes.assign(accepted=boxes[vos.methods_of(boxes)[0]] >= result["cutoff"])


def plot_predictions(images: data.Images) -> object:
    return plots.plot_detections(
        images, {get_display_name(v): predict_boxes(v, images) for v in branches}
    )


for name, images in image_sets.items():
    vos_scores = scores[(scores.dataset == name) & (scores.method == "vos")]
    ranked = vos_scores.groupby("id").score.min().sort_values().index
    if len(ranked):
        ranks = np.linspace(0, len(ranked) - 1, min(4, len(ranked)), dtype=int)
        examples = images.take(map(images.ids.index, ranked[ranks]))
        display(Markdown(f"`{name}`"), plot_predictions(examples))

# %% [markdown]
# These photographs may be published, so the record keeps them. The demo's detector was trained only on glyphs;
# [the findings](vos_findings.ipynb) show one that learned on real images. Any `photos` of your own follow.

# %% mystnb={"image": {"alt": "Boxes on a cat, an espresso, a rocket and an astronaut, without and with VOS"}}
figure, extra = plot_predictions(load_object_photographs()), {}
display(figure, Markdown(PORTRAIT_CREDIT))
if user_images:
    extra["photos"] = predict_boxes("vos", user_images)
    display(plot_predictions(user_images.take(range(min(3, len(user_images))))))

# %% [markdown]
# ## The results
#
# In the paper's protocol, every box on an ID image counts as ID, right or wrong, and every box on an OOD image
# as OOD. FPR95 takes **ID boxes as positive**: it is the fraction of OOD boxes that are accepted when 95% of ID
# boxes are. The confidence intervals come from resampling images, each with all its boxes.
#
# That fraction can fall merely because a detector finds more OOD boxes that are easy to reject. So the last column
# counts the OOD boxes that are accepted: the false positives.
#
# VOS's code scores by the plain energy, and its paper by the logistic head. That head starts with a random sign,
# which the demo's few steps may not correct.

# %% tags=["hide-input"]
columns = {}
for metric, heading in (("fpr95_id", "FPR95"), ("auroc", "AUROC")):
    replicates = evaluation.bootstrap_box_metric(scores, image_table, metric, seed)
    defined = replicates[0].notna().groupby("dataset").all()
    if defined.any():
        means = evaluation.average_datasets(replicates, defined.index[defined])
        columns[heading] = evaluation.summarise_replicates(means, metric)
false_positives = evaluation.bootstrap_box_counts(
    evaluation.select_accepted(scores), image_table, seed
)
columns["False positives in 100 OOD images"] = evaluation.summarise_replicates(
    evaluation.average_datasets(false_positives, benchmark.ood)
)
caption = f"Means over the OOD sets, at {scale} scale."
if not defined.all():
    caption += f" FPR95 and AUROC leave out {', '.join(defined.index[~defined])}, where a variant has no box."
reporting.render_estimates(columns, caption)

# %% [markdown]
# ## The record

# %%
datasets = {"train": benchmark.train, "held_out": benchmark.held_out}
datasets |= {benchmark.name: benchmark.test} | benchmark.ood
unsure = all_scores.drop(scores.index)  # boxes below the held-out threshold
record_directory = run.save(
    {"scores": scores, "unsure": unsure, "images": image_table} | extra,
    device=next(detector.parameters()).device,
    checksums={
        "weights": hash_weights(detector.backbone),
        "data": {name: images.checksum() for name, images in datasets.items()},
    },
    results={
        "variants": reports,
        "images": {name: len(images) for name, images in datasets.items()},
        "classes": list(benchmark.train.classes),
        "training_boxes": benchmark.train.counts(),
        "dropped": benchmark.dropped,
        "layout": asdict(layout),
    },
    figures={"detections": figure} if keep_figure else {},
    arrays=vos.as_arrays(branches["vos"]) if keep_model else {},
)
print(record_directory)

# %% [markdown]
# ## Try it
#
# 1. Set `candidates` to 100, then to a billion. It costs nothing; does it change anything?
# 2. Set `weight` to 1. What happens to the false positives, and to mAP?
# 3. Set `queue` to 100000, and read the error. The paper's code would train on without VOS, and give no warning.
