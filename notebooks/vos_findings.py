# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # VOS: the findings
#
# VOS {cite:p}`du2022vos` trains an object detector against *virtual outliers*: unlikely draws from Gaussians
# fitted to its own features. Does the detector then know better when a box holds something unknown, and is it
# the outliers that do it? Every number here is computed from recorded runs of [the experiment](vos.ipynb) and
# [its classifier](vos_cifar.ipynb), or read from a published source. They are in per cent, with 95% confidence intervals.
# FPR95 takes **in-distribution (ID) boxes as positive**, as the authors' code does: it is the fraction of boxes on
# out-of-distribution (OOD) images that are accepted when 95% of those on ID images are.

# %% tags=["remove-input"]
import numpy as np
import pandas as pd
from IPython.display import Image, Markdown, display
from scipy.stats import chi2

from oodlib import reporting, runs
from oodlib.book import notebook
from oodlib.book.findings import vos
from oodlib.book.findings.claims import format_tally, render_claims
from oodlib.book.findings.vos import AUROC, FPR, METRIC_NAMES, summarise_seeds
from oodlib.data.photographs import PORTRAIT_CREDIT
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
GAIN_HEADINGS = {FPR: "FPR95, fall", AUROC: "AUROC, rise"}
SEED_COUNTS = {"voc": 3, "voc-weight-1": 3, "bdd": 1}
SEED_COUNTS |= {"cifar10": 1, "cifar10-small": 3}
records = {
    setting: [
        runs.recorded("vos", f"{setting}-seed-{seed + 1}") for seed in range(count)
    ]
    for setting, count in SEED_COUNTS.items()
}
parameters = {name: seeds[0].info["parameters"] for name, seeds in records.items()}
results = {setting: seeds[0].info["results"] for setting, seeds in records.items()}
published = runs.published("vos")
findings = vos.Findings(records)
claims = findings.evaluate_claims(published)


def format_gain(gain: pd.Series) -> str:
    return reporting.format_estimate(gain, signed=True)


def estimate_metric(
    setting: str, metric: str, methods: list[str], **options: object
) -> pd.DataFrame:
    by_seed = findings.bootstrap_means(setting, metric, **options)
    return summarise_seeds(by_seed, methods, metric)


def format_map50(setting: str) -> str:
    map50 = findings.average_result(setting, "map50").value["vos"]
    return reporting.format_percent(map50)


notebook.render_scale_label(parameters["voc"]["scale"])

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
MAIN_METHODS = ["vos", *vos.BASELINES]
ranked = {m: estimate_metric("voc", m, MAIN_METHODS) for m in METRIC_NAMES}
best = ranked[FPR].index.drop("vos")[0]
control_gains = findings.estimate_gains("voc", FPR, vos.CONTROLS)
weighted_gains = findings.estimate_gains("voc-weight-1", FPR, vos.CONTROLS)
Markdown(
    f"- On PASCAL VOC, VOS's mean FPR95 is {reporting.format_estimate(ranked[FPR].loc['vos'])}, which ranks "
    f"{ranked[FPR]['rank']['vos']} of {len(MAIN_METHODS)}. The best other method, {get_display_name(best)}, has "
    f"{reporting.format_estimate(ranked[FPR].loc[best])}.\n"
    f"- The same detector without VOS, scored by the same energy, has {reporting.format_estimate(ranked[FPR].loc['energy'])}: "
    f"VOS gains {format_gain(control_gains.loc['energy'])}. Over ordinary draws in place of unlikely ones, it gains "
    f"{format_gain(control_gains.loc['vos-one'])}.\n"
    f"- With a loss of weight {parameters['voc-weight-1']['weight']:g}, not the paper's {parameters['voc']['weight']:g}, those gains are "
    f"{format_gain(weighted_gains.loc['energy'])} and {format_gain(weighted_gains.loc['vos-one'])}.\n"
    f"- On CIFAR-10, where the whole network learns from the outliers, it gains "
    f"{format_gain(findings.estimate_gains('cifar10', FPR, ['energy']).iloc[0])}.\n"
    f"- {format_tally(claims)}\n"
    f"- **These runs neither confirm nor refute the paper's gains.** Our detector has "
    f"{format_map50('voc')} mAP at IoU 0.5, but VOS shapes only its box head, "
    f"for {parameters['voc']['iterations'] - parameters['voc']['start']:,} steps. In the paper it reaches the backbone too."
)

# %% mystnb={"image": {"alt": "Boxes on a cat, an espresso, a rocket and an astronaut, without and with VOS", "width": "550px"}} tags=["remove-input"]
Image(records["voc"][0].folder / "figures" / "detections.png")

# %% tags=["remove-input"]
Markdown(
    "The first seed's detectors. VOC has classes for the cat and the person, and none for a cup or a rocket. "
    + PORTRAIT_CREDIT
)

# %% [markdown]
# ## On PASCAL VOC
#
# Each figure is a mean over three OOD sets and three seeds. All methods of a seed branch from one checkpoint and
# see the same batches, and the gaps in the last column are paired accordingly. With three seeds, the intervals
# are wide. The GAN's detector is scored by MSP, as its authors do, and further down by energy too.
# CSI {cite:p}`tack2020csi` is not built.


# %% tags=["remove-input"]
def render_comparison(setting: str, methods: list[str], caption: str) -> object:
    columns = {
        h: estimate_metric(setting, m, methods) for m, h in METRIC_NAMES.items()
    }
    gains = findings.estimate_gains(setting, FPR, methods)
    gains.loc["vos", ["low", "high"]] = np.nan
    return reporting.render_estimates(columns | {"FPR95 above VOS's": gains}, caption)


render_comparison("voc", MAIN_METHODS, "VOS and the paper's baselines.")

# %% [markdown]
# ### Beside the published numbers
#
# We could not get the paper's own tables. These are its numbers as others quote them, for a fully trained
# ResNet-50 on the authors' OOD lists; [the sources](#sources) are below. Ours stand in for those lists, and
# `flickr_not_voc` has no counterpart.

# %% tags=["remove-input"]
PUBLISHED_SETS = {
    "coco_not_voc": "MS-COCO",
    "openimages_not_voc": "OpenImages",
    "flickr_not_voc": None,
}
quoted = published.query(
    "table == 'main_quoted' and model == 'Faster R-CNN ResNet-50'"
)
for metric, heading in METRIC_NAMES.items():
    columns = {}
    for name, published_name in PUBLISHED_SETS.items():
        column = estimate_metric("voc", metric, MAIN_METHODS, datasets=[name])
        rows = quoted[
            (quoted.benchmark == "PASCAL-VOC")
            & (quoted.group == published_name)
            & (quoted.metric == heading.lower())
        ]
        references = (rows.set_index("method").value / 100).rename(
            "{}, published".format
        )
        columns[name.replace("_", " ")] = pd.concat(
            [column, references.to_frame()]
        ).fillna({"tied": 0})
    display(
        reporting.render_estimates(columns, f"{heading}, set by set.", missing="–")
    )

# %% [markdown]
# ### Do the outliers matter?
#
# The same loss, with other things in the place of the virtual outliers. *One candidate* is our own
# control: ordinary draws from the same Gaussians. The logistic score is the paper's own, which its code does
# not use; the MLP head is that of its revision. That head, mixup, noise and the negatives ran with the first seed
# alone, and take their between-seed standard deviation from VOS's three.

# %% mystnb={"image": {"alt": "How much each variant lowers FPR95 and raises AUROC against Energy, with intervals"}} tags=["remove-input"]
VARIANTS = ["vos", "vos-one", "vos-mlp", "vos-logistic", "gan-energy", *vos.ABLATIONS]
gains = {
    heading: pd.concat(
        findings.estimate_gains("voc", metric, ["energy"], method)
        for method in VARIANTS
    ).set_axis(VARIANTS)
    for metric, heading in GAIN_HEADINGS.items()
}
plots.plot_ranking(gains, "Gain over Energy without VOS (points)", line=0)

# %% tags=["remove-input"]
columns = {
    heading: summarise_seeds(
        findings.bootstrap_means("voc", metric)[:1], [*VARIANTS, "energy"], metric
    )
    for metric, heading in METRIC_NAMES.items()
}
reporting.render_estimates(
    columns, "The first seed's results. Their intervals cover the images alone."
)

# %% tags=["remove-input"]
dim, count = parameters["voc"]["hidden"], parameters["voc"]["candidates"]
max_radius, median_radius = np.sqrt(chi2.ppf([0.5 ** (1 / count), 0.5], dim))
weight_columns = {
    heading: findings.estimate_gains("voc-weight-1", metric, vos.CONTROLS).rename(
        lambda m: f"VOS over {get_display_name(m)}"
    )
    for metric, heading in GAIN_HEADINGS.items()
}
weight_columns["mAP, change"] = findings.estimate_map_change("voc-weight-1")
display(
    Markdown(
        f"There is a reason to expect little from the choice of the least likely draw. In {dim:,} dimensions, "
        f"an ordinary draw lies {median_radius:.1f} standard deviations from its mean, and the furthest of {count:,} lies "
        f"{max_radius:.1f}: only {max_radius / median_radius - 1:.0%} further.\n\nOur VOS has fewer steps to act in than the paper's. In "
        f"case that hides its effect, it also ran with a weight of {parameters['voc-weight-1']['weight']:g} in place of "
        f"{parameters['voc']['weight']:g}. That counts towards no verdict."
    ),
    reporting.render_estimates(
        weight_columns, "With the larger loss weight, over three seeds.", missing="–"
    ),
)

# %% [markdown]
# ### What the protocol hides
#
# Each detector has its own threshold and its own boxes, so FPR95 compares fractions of different sets of boxes. An unknown
# object that gets no box is not counted at all. The last column is what a user would notice: boxes on OOD images
# that are accepted as known objects.

# %% tags=["remove-input"]
main_scores = records["voc"][0].scores.groupby("variant").method.first().astype(str)
box_counts = pd.concat(
    record.scores[record.scores.method.isin(main_scores)].groupby(["variant", "role"]).size().unstack()
    for record in records["voc"]
).groupby("variant").mean()  # fmt: skip
order = list(findings.get_reports("voc")[0].index)
by_seed = findings.bootstrap_means("voc", vos.FALSE_POSITIVES)
false_positives = pd.concat(
    summarise_seeds([seed for seed in by_seed if method in seed.index], [method])
    for method in main_scores[order]
).set_axis(order)
images = results["voc"]["images"]
published_map = published.query(
    "table == 'main_quoted' and metric == 'map'"
).value.item()
ood_image_count = sum(images[name] for name in PUBLISHED_SETS)
reporting.render_estimates(
    {
        "mAP": findings.average_result("voc", "map"),
        "mAP at 0.5": findings.average_result("voc", "map50"),
        "Threshold": findings.average_result("voc", "threshold"),
        "Boxes in 100 ID images": (box_counts["id"] / images["voc2007"]).to_frame(
            "value"
        ),
        "In 100 OOD images": (box_counts["ood"] / ood_image_count).to_frame("value"),
        "Accepted in those 100": false_positives,
    },
    f"Means over seeds, on {images['voc2007']:,} ID and {ood_image_count} OOD images. "
    "The last column gives each OOD set the same weight. Variants with one seed show that seed. "
    f"The paper's mAP with RegNetX is {published_map:.1f}.",
)

# %% tags=["remove-input"]
columns = {
    f"{heading}, {split}": estimate_metric("voc", metric, MAIN_METHODS, threshold=key)
    for metric, heading in METRIC_NAMES.items()
    for key, split in (("threshold", "held-out"), ("test_threshold", "test split"))
}
vos_report = findings.get_reports("voc")[0].loc["vos"]
display(
    Markdown(
        f"The paper selects its threshold on the test images, and we on {images['held_out']} others. For the first "
        f"seed's VOS, that gives {reporting.format_percent(vos_report.test_threshold)} against our {reporting.format_percent(vos_report.threshold)}."
    ),
    reporting.render_estimates(columns, "With either threshold."),
)

# %% [markdown]
# ## On BDD100K

# %% tags=["remove-input"]
bdd, report = results["bdd"], findings.get_reports("bdd")
dropped = ", ".join(f"{name} ({count})" for name, count in bdd["dropped"].items())
ood_box_counts = [
    len(r.scores.query("method == 'vos' and role == 'ood'")) for r in records["bdd"]
]
published_bdd = (
    quoted.query("benchmark == 'BDD-100k' and group == 'MS-COCO'")
    .set_index("method")
    .value
)
display(
    Markdown(
        f"**This run is too small to compare with the paper.** It trains on {bdd['images']['train']} images and tests on "
        f"{bdd['images']['bdd100k']}, against {bdd['images']['coco_not_bdd']} from COCO. Classes with under "
        f"{parameters['bdd']['least_boxes']} training boxes are dropped: {dropped}. With queues of {parameters['bdd']['queue']}, "
        f"the loss was due after {parameters['bdd']['start']} of {parameters['bdd']['iterations']} steps, and "
        f"started after {report[0].started['vos']:.0f}. The detector has {format_map50('bdd')} mAP at "
        f"IoU 0.5, and puts {np.mean(ood_box_counts):,.0f} boxes on the OOD images. The published FPR95 is "
        f"{published_bdd['VOS']:.1f} for VOS and {published_bdd['MSP']:.1f} for MSP."
    ),
    render_comparison(
        "bdd",
        [*MAIN_METHODS, "vos-one"],
        "One seed, so the intervals cover the images alone.",
    ),
)

# %% [markdown]
# ## On CIFAR-10


# %% tags=["remove-input"]
def describe_network(setting: str) -> str:
    return "WRN-{depth}-{width} for {epochs} epochs, with VOS after {start}".format(
        **parameters[setting]
    )


CLASSIFIERS = ["vos", "vos-logistic", "energy", "msp", "mahalanobis"]
rerun = (
    published.query("table == 'user_rerun' and group == 'average'")
    .set_index(["metric", "method"])
    .value
)
display(
    Markdown(
        f"The main run is one seed of {describe_network('cifar10')}. Three seeds of a smaller one, "
        f"{describe_network('cifar10-small')}, supply its between-seed standard deviation for the verdicts. The OOD sets are CIFAR-100, "
        "Textures and Places. We have no number of the authors' for this experiment; a user's rerun of their code, on "
        f"other OOD sets, moved FPR95 from {rerun['fpr95', 'Energy']:.1f} to {rerun['fpr95', 'VOS']:.1f}."
    )
)
for setting, caption in (
    ("cifar10", "The main run. Its intervals cover the images alone."),
    ("cifar10-small", "The smaller network, over three seeds."),
):
    columns = {
        h: estimate_metric(setting, m, CLASSIFIERS) for m, h in METRIC_NAMES.items()
    }
    by_seed = findings.bootstrap_means(setting, vos.ACCURACY)
    columns["Accuracy"] = summarise_seeds(by_seed, CLASSIFIERS)
    display(reporting.render_estimates(columns, caption))
(replicates,) = findings.bootstrap_datasets("cifar10", FPR)
columns = {
    name: summarise_seeds([replicates.xs(name, level="dataset")], ["vos", "energy"])
    for name in replicates.index.unique("dataset")
}
reporting.render_estimates(columns, "The main run's FPR95, set by set.")

# %% [markdown]
# ## The claims
#
# Each claim is judged by [the rules](../book/index.md#the-scoreboard), on its direction, and its size is shown. The intervals
# cover test images and seeds; mAP's cover seeds alone. The first three claims are from a news article about the paper,
# and the next two are as it is commonly cited. The fourth is about our shorter schedule, and has no precondition.

# %% tags=["remove-input"]
render_claims(claims)

# %% [markdown]
# ## Speed

# %% tags=["remove-input"]
speed = runs.recorded("speed", "paths")
timings = speed.tables["timings"].query("path == 'VOS outliers'")
speed_parameters, (timing,) = speed.info["parameters"], timings.itertuples()
Markdown(
    f"[Timed side by side](speed_findings.ipynb) on {speed.info['results']['threads']} CPU cores, for "
    f"{speed_parameters['outlier_classes']} classes in {speed_parameters['dimensions']:,} dimensions. "
    f"Both sides factorise the covariance once. Over one outlier a class, their mean radii differ by {timing.radius_error:.2%}.\n\n"
    + reporting.format_speedups(timings)
)

# %% [markdown]
# ## How our runs differ from the paper's

# %% tags=["remove-input"]
voc = parameters["voc"]
Markdown(
    f"""
- **The detector.** Its ResNet-50 is frozen and sees images resized to a square of {voc["side"]} px, without flips. Its pyramid
  starts at stride {voc["finest"]} and has {voc["width"]} channels. That and the proposal network were trained once,
  for {voc["proposal_epochs"]} epochs, and all seeds share them, so the seeds differ less than the paper's would.
- **The box head** has the paper's {voc["hidden"]:,} features and its schedule, shrunk to {voc["iterations"]:,}
  iterations. It trains on {voc["sampled"]} of {voc["proposals"]} cached regions an image, pooled to
  {voc["pool"]} × {voc["pool"]}.
- **The logistic head** starts with a random sign, as the paper's does. Correcting it may take a larger fraction
  of our few steps.
- **The data.** We train on VOC 2007's {images["train"]:,} images, without 2012's. Our OOD sets are small, and not the
  authors'. Two were [screened by a model](../book/data.md#subset) and one by COCO's labels, so some of their
  "OOD" boxes may be on known objects.
- **The baselines.** ODIN perturbs a region's pooled features, not the image, and Gram reads only the box head's two
  layers. Generalized ODIN has no perturbation, and starts when VOS does. The GAN generates features. None is tuned.
- **Never run:** the paper's recipe (`full`) on real data, RegNetX with its weights, CSI, and any GPU.
"""
)

# %% [markdown]
# ## Sources
#
# Quotations of VOS's results disagree, partly because the paper was revised. Here is all that we found.

# %% mystnb={"code_prompt_hide": "Hide the published numbers", "code_prompt_show": "Show the published numbers"} tags=["remove-input", "hide-output"]
for source, rows in published.groupby("source", sort=False):
    cells = rows.assign(
        row=rows.method
        + ", "
        + rows.model.str.removeprefix("Faster R-CNN ")
        + ", "
        + rows.benchmark
        + " / "
        + rows.group.str.replace("_", " "),
        value=rows.value / 100,
    )
    headings = {"fpr95": "FPR95", "auroc": "AUROC", "map": "mAP"}
    columns = {
        headings[m]: part.set_index("row")[["value"]]
        for m, part in cells.groupby("metric")
    }
    display(reporting.render_estimates(columns, f"Source: {source}.", missing="–"))
