# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Post-hoc detectors: the findings
#
# Which detector should you put on a trained ImageNet classifier? This page ranks them on real images, with a
# ResNet-50 and a ViT-B/16. Every number is computed from two recorded runs of [the experiment](detectors.ipynb)
# or read from a published table, in per cent, with 95% confidence intervals. [The primer](primer.ipynb) explains the
# metrics and what a tie means.

# %% tags=["remove-input"]
from collections.abc import Iterable

import pandas as pd
from IPython.display import Markdown, display
from scipy.stats import binomtest

from oodlib import evaluation, reporting, runs
from oodlib.book import notebook
from oodlib.book.findings.detectors import CLAIMS, Findings, format_claim
from oodlib.reporting import format_estimate, format_percent, plots
from oodlib.reporting.display_names import FAMILIES, get_display_name

plots.use_theme()
RESNET, VIT = "ResNet-50", "ViT-B/16"
LABELS = {m: get_display_name(m) for m in ("auroc", "fpr95_id", "fpr95_ood")}
records = {
    RESNET: runs.recorded("detectors", "resnet50"),
    VIT: runs.recorded("detectors", "vit_b16"),
}
results = {backbone: record.info["results"] for backbone, record in records.items()}
published = runs.published("detectors")
findings = Findings(records)
ood_sets, near, far = findings.ood_sets, findings.near_sets, findings.far_sets
rankings = {backbone: findings.rank_methods(backbone) for backbone in records}


def format_names(methods: Iterable[str]) -> str:
    *first, last = map(get_display_name, methods)
    return f"{', '.join(first)} and {last}" if first else last


def format_correlation(first: pd.Series, second: pd.Series) -> str:
    return f"{first.corr(second, method='spearman'):.2f}".replace("-", "−")


notebook.render_scale_label(records[RESNET].info["parameters"]["scale"])

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
lines = []
for backbone, table in rankings.items():
    ties = table.index[table.tied][1:]
    ending = (
        f"tied with {format_names(ties)}" if len(ties) else "and none ties with it"
    )
    lines.append(
        f"- On the {backbone}, **{get_display_name(table.index[0])}** has the best mean AUROC of {len(table)} detectors, "
        f"{format_estimate(table.iloc[0])}, {ending}. The MSP baseline has {format_estimate(table.loc['msp'])}."
    )
ranks = pd.concat([table["rank"] for table in rankings.values()], axis=1)
worst_rank = ranks.dropna().max(axis=1).astype(int)
safest = worst_rank.index[worst_rank == worst_rank.min()]
lines.append(
    f"- The safest choice across both is **{format_names(safest)}**, never below rank {worst_rank.min()}."
)
on_far = {b: findings.rank_methods(b, datasets=far) for b in records}
correlation = format_correlation(*(table.value for table in on_far.values()))
lines.append(
    f"- A ranking does not transfer from one backbone to the other (rank correlation {correlation}), so "
    "measure on your own. [The controls](#two-controls) show that resolution and compression move "
    "the results too."
)
Markdown("\n".join(lines))

# %% [markdown]
# ## What was run

# %% tags=["remove-input"]
counts, classes = results[RESNET]["images"], results[RESNET]["classes"]
id_name = records[RESNET].scores.query("role == 'id'").dataset.iloc[0]
lines = [
    f"Each detector was fitted on {counts['train']:,} training images, {counts['train'] // classes} for each of "
    f"{classes:,} classes, with its default settings; nothing was tuned. It was tested on {counts[id_name]:,} "
    f"validation images against {format_names([f'`{name}` ({counts[name]})' for name in ood_sets])}.\n",
    "ID accuracy is higher than on all of ImageNet, as these images are easier:\n",
]
accuracies = published.query("metric == 'accuracy'").set_index("model").value
for backbone, record in records.items():
    model = record.info["parameters"]["model"]
    accuracy, image_count = results[backbone]["id_accuracy"], counts[id_name]
    low, high = binomtest(round(accuracy * image_count), image_count).proportion_ci()
    estimate = pd.Series({"value": accuracy, "low": low, "high": high})
    lines.append(
        f"- {backbone} (`{model}`): {format_estimate(estimate)}, against a published {accuracies[model]:.1f}."
    )
Markdown("\n".join(lines))

# %% [markdown]
# The ViT was pretrained on the classes of `imagenet21k`, so that set is not OOD for it. Its results there
# are marked † and are in none of its means. ODIN, Gram and FeatureNorm were run on the ResNet only.
#
# ## The ranking
#
# To compare the backbones on equal terms, the figure uses the far-OOD sets. (We did not check how far their
# plants and scenes overlap the ViT's pretraining classes.) The dotted line is chance.

# %% mystnb={"image": {"alt": "Mean far-OOD AUROC with intervals for each detector on both backbones"}} tags=["remove-input"]
plots.plot_ranking(on_far, "Mean far-OOD AUROC (%)", line=50)

# %% [markdown]
# ### ResNet-50


# %% tags=["remove-input"]
def display_means(backbone: str) -> None:
    columns = {LABELS[m]: findings.rank_methods(backbone, m) for m in LABELS}
    caption = f"{backbone}: mean over {', '.join(findings.unseen_sets[backbone])}."
    display(reporting.render_estimates(columns, caption))


def display_sets(backbone: str) -> None:
    unseen, columns = findings.unseen_sets[backbone], {}
    for name in ood_sets:
        table = findings.rank_methods(backbone, datasets=[name])
        heading = name if name in unseen else f"{name}†"
        columns[heading] = table.loc[rankings[backbone].index]
    note = "" if unseen == ood_sets else " † Seen in pretraining, and in no mean."
    caption = f"{backbone}: AUROC on each set.{note}"
    display(reporting.render_estimates(columns, caption))


display_means(RESNET)

# %% mystnb={"code_prompt_hide": "Hide each OOD set", "code_prompt_show": "Show each OOD set"} tags=["remove-input", "hide-output"]
display_sets(RESNET)

# %% [markdown]
# ### ViT-B/16

# %% tags=["remove-input"]
display_means(VIT)

# %% mystnb={"code_prompt_hide": "Hide each OOD set", "code_prompt_show": "Show each OOD set"} tags=["remove-input", "hide-output"]
display_sets(VIT)

# %% [markdown]
# ### Below chance
#
# Some detectors rank OOD images *above* ID ones. We do not flip their sign. ASH and SCALE presume non-negative
# activations, which a ViT lacks, and the other shaping methods and GradNorm were designed around differently
# trained networks. The tests compare these scores with pytorch-ood's or with the literal formula.

# %% tags=["remove-input"]
lines = [
    f"- On the {b}, clearly below chance: {format_names(table.index[table.high < 0.5])}."
    for b, table in rankings.items()
]
ratios = pd.Series(results[RESNET]["jigsaw_ratios"])
lines.append(
    f"- FeatureNorm presumes a block whose norm is higher for an image than for its jigsaw. On this "
    f"ResNet, {(ratios > 1).sum()} of {len(ratios)} blocks are like that; its rule picks "
    f"`{ratios.idxmax()}`, with a ratio of {ratios.max():.2f}."
)
Markdown("\n".join(lines))

# %% [markdown]
# ### OODD, ranked apart
#
# OODD learns from the images that it scores, which no other detector here may do. Each OOD set is shuffled
# with the ID images into one stream, and the results are means over the shuffles.

# %% tags=["remove-input"]
columns = {}
for metric, label in LABELS.items():
    rows = {b: findings.bootstrap_methods(b, metric).loc["oodd"] for b in records}
    columns[label] = evaluation.summarise_replicates(pd.DataFrame(rows).T)
caption = "OODD. The intervals hold each stream fixed."
display(reporting.render_estimates(columns, caption))
by_shuffle, unseen = [], findings.unseen_sets[RESNET]
for _, rows in records[RESNET].scores.query("method == 'oodd'").groupby("shuffle"):
    means = evaluation.average_datasets(evaluation.bootstrap_metric(rows), unseen)
    by_shuffle.append(means.loc["oodd", 0])
Markdown(
    f"Over {len(by_shuffle)} shuffles, the ResNet's mean AUROC runs from {format_percent(min(by_shuffle))} to "
    f"{format_percent(max(by_shuffle))}. Each stream holds many OOD images of a few kinds, which suits OODD; expect "
    "less where outliers are rare or varied."
)

# %% [markdown]
# ## What the scores look like
#
# These are the ResNet's best detector, its worst, and two common baselines. OOD mass to the right of the dashed
# line is accepted.

# %% mystnb={"image": {"alt": "Score histograms of four detectors for the ID set and each OOD set"}} tags=["remove-input"]
order = rankings[RESNET].index
plots.plot_distributions(
    records[RESNET].scores,
    list(dict.fromkeys([order[0], "msp", "energy", order[-1]])),
)

# %% [markdown]
# ## Near against far
#
# Near-OOD images are photographs of objects, like ImageNet's, but of other classes. Only the ResNet can be
# judged on them.

# %% mystnb={"image": {"alt": "Far-OOD and near-OOD AUROC of each detector on the ResNet"}} tags=["remove-input"]
on_near = findings.rank_methods(RESNET, datasets=near)
display(
    plots.plot_ranking(
        {"Far OOD": on_far[RESNET], "Near OOD": on_near},
        "AUROC on the ResNet-50 (%)",
        line=50,
    )
)
means = [findings.bootstrap_methods(RESNET, datasets=sets) for sets in (far, near)]
gaps = evaluation.summarise_replicates(means[0] - means[1]).drop("oodd")
Markdown(
    f"Near OOD is clearly harder for {(gaps.low > 0).sum()} of {len(gaps)} detectors, and clearly easier for "
    f"{(gaps.high < 0).sum()}. The best near-OOD AUROC is {format_estimate(on_near.iloc[0])}, and the lead goes to "
    f"{format_names(on_near.index[on_near.tied])}. The rank correlation between near and far is "
    f"{format_correlation(on_near.value, on_far[RESNET].value)}."
)

# %% [markdown]
# ## How far a ranking transfers
#
# ### From one backbone to the other


# %% mystnb={"image": {"alt": "Lines from each detector's rank on the ResNet to its rank on the ViT"}} tags=["remove-input"]
def display_rank_changes(pair: dict[str, pd.DataFrame], basis: str) -> None:
    first, second = (table["rank"] for table in pair.values())
    largest = (first - second).abs().idxmax()
    display(plots.plot_rank_changes(pair))
    text = (
        f"{basis}, the rank correlation is {format_correlation(first, second)}. {get_display_name(largest)} moves furthest, from rank "
        f"{first[largest]} to {second[largest]}."
    )
    display(Markdown(text))


shared = on_far[VIT].index
means = {b: findings.bootstrap_methods(b, datasets=far).loc[shared] for b in records}
pair = {b: evaluation.summarise_replicates(means[b], "auroc") for b in records}
display_rank_changes(
    pair, f"By far-OOD AUROC, among the {len(shared)} detectors that ran on both"
)

# %% [markdown]
# ### From one FPR95 to the other

# %% mystnb={"image": {"alt": "Lines from each detector's rank by ID-positive FPR95 to its rank by OOD-positive FPR95"}} tags=["remove-input"]
pair = {
    "ID positive": findings.rank_methods(RESNET, "fpr95_id"),
    "OOD positive": findings.rank_methods(RESNET, "fpr95_ood"),
}
display_rank_changes(pair, "On the ResNet")
ranks = (findings.rank_methods(VIT, m)["rank"] for m in ("fpr95_id", "fpr95_ood"))
Markdown(f"On the ViT it is {format_correlation(*ranks)}.")

# %% [markdown]
# ## Do the papers' claims hold here?
#
# Each paper claims to improve on an earlier score. A claim *holds* if the paired interval of the gain in mean
# AUROC lies above zero, *does not hold* if it lies below, and is otherwise *undecided* at this size. A verdict is
# about these checkpoints and default settings, which are mostly not the paper's.

# %% tags=["remove-input"]
lines = [f"| Claim | {' | '.join(records)} |", "|---|---|---|"]
for method in CLAIMS:
    checks = (findings.evaluate_claim(method, backbone) for backbone in records)
    cells = ["**{}** {}".format(*c) if c else "not tested" for c in checks]
    lines.append(f"| {format_claim(method)} | {' | '.join(cells)} |")
Markdown("\n".join(lines))

# %% [markdown]
# ## Two controls
#
# The sets differ in size, shape and compression as well as in content, and a detector could be reading those.
#
# ### OOD images, re-encoded
#
# Each OOD image is cropped square, resized to 224 px and saved at JPEG quality 75, as the training images were.
# (The ID test images are resized without cropping instead, and less compressed.) A detector that reads content should change
# little.

# %% mystnb={"image": {"alt": "The change in mean AUROC of each detector when OOD images are re-encoded"}} tags=["remove-input"]
changes, downscaled, lines = {}, {}, []
for backbone, record in records.items():
    by_dataset, replicates_128px = evaluation.bootstrap_controls(
        record.scores, record.tables["controls"]
    )
    unseen = findings.unseen_sets[backbone]
    reencoded = evaluation.average_datasets(by_dataset, unseen)
    original = findings.bootstrap_methods(backbone).drop("oodd")
    change = evaluation.summarise_replicates(reencoded - original)
    changes[backbone] = change = change.sort_values("value")
    summary = evaluation.summarise_replicates(replicates_128px)
    downscaled[backbone] = summary.sort_values("value", ascending=False)
    largest = change.value.abs().idxmax()
    median = format_percent(change.value.median(), signed=True)
    lines.append(
        f"On the {backbone}, the median change is {median} points, and the largest is "
        f"{get_display_name(largest)}'s {format_estimate(change.loc[largest], signed=True)}. The rank correlation with the original "
        f"ranking is {format_correlation(reencoded[0], original[0])}, and {get_display_name(reencoded[0].idxmax())} comes first."
    )
display(plots.plot_ranking(changes, "Change in mean AUROC (points)", line=0))
Markdown("\n\n".join(lines))

# %% [markdown]
# The detectors that measure distance to the training images lose most. Re-encoding makes OOD images resemble
# those in compression, more than the ID test images do, which is the likely cause.
#
# ### ID against itself at 128 px
#
# Here the "OOD" images are the ID test images, downscaled and compressed like `miniplaces`. The content is the same, so
# anything far from the dotted line is a reaction to resolution and compression, and part of that detector's result on
# `miniplaces` may be too. The intervals resample each image together with its copy.

# %% mystnb={"image": {"alt": "AUROC of each detector for ID images against their own 128 pixel copies"}} tags=["remove-input"]
display(
    plots.plot_ranking(downscaled, "AUROC of ID against ID at 128 px (%)", line=50)
)
lines = []
for backbone, table in downscaled.items():
    distance = (table.value - 0.5).abs()
    best = rankings[backbone].index[0]
    lines.append(
        f"On the {backbone}, {(distance <= 0.05).sum()} of {len(table)} detectors are within 5 points of chance. "
        f"{get_display_name(distance.idxmax())} is furthest, at {format_estimate(table.loc[distance.idxmax()])}; the winner, "
        f"{get_display_name(best)}, is at {format_estimate(table.loc[best])}."
    )
Markdown("\n\n".join(lines))

# %% [markdown]
# So most detectors, the winners among them, fail this control: they score a blurred image as somewhat OOD.
#
# ## How this differs from the published benchmark
#
# - **Fewer, easier images.** The validation images here are easier than ImageNet's as a whole, which biases
#   every number optimistically. The OOD sets have few categories each, and some are substitutes; see [the data](../book/data.md).
# - **A small training set.** Per-class statistics rest on few images, which probably hurts Gram and
#   the neighbour methods most. OpenMax's records fit a Weibull tail to each class's own 30 images, which understates it;
#   [today's default](../book/detectors.md#logits) pools such classes. The `k` of KNN and OODD shrinks to match. NNGuide keeps OpenOOD's bank size
#   and `k`, so it searches a random part of the training set for more neighbours than a class has there. ReAct
#   and KL-matching are fitted on the training images too, where OpenOOD uses validation images.
# - **No tuning.** OpenOOD picks each detector's settings on OOD validation images; we keep the defaults.
# - **Other weights.** Many of the papers use torchvision's first ResNet-50. Ours was trained with a binary
#   cross-entropy loss and heavy augmentation {cite:p}`wightman2021resnet`.

# %% tags=["remove-input"]
ranked = {name for r in records.values() for name in r.scores.method.unique()}
unranked = [
    t for family in FAMILIES.values() for n, t in family.items() if n not in ranked
]
Markdown(
    f"Not in this ranking: {', '.join(unranked)}. "
    "Fusion is tested in [its own chapter](beyond_findings.ipynb), and the others [on skin images](gorilla_findings.ipynb)."
)

# %% [markdown]
# Our numbers therefore cannot confirm the published ones. For orientation, here is OpenOOD's leaderboard for another
# ViT-B/16, one without ImageNet-21K pretraining, on the full benchmark's far-OOD sets.

# %% tags=["remove-input"]
leaderboard = (
    published.query("metric == 'auroc'")
    .set_index("method")
    .sort_values("value", ascending=False)
)
replicates = findings.bootstrap_methods(VIT, datasets=far)
ours = evaluation.summarise_replicates(replicates.loc[leaderboard.index])
columns = {
    "Published: torchvision's ViT, full": leaderboard[["value"]] / 100,
    "Here: timm's ViT, subset": ours,
}
caption = f"Mean far-OOD AUROC; the rank correlation is {format_correlation(ours.value, leaderboard.value)}."
reporting.render_estimates(
    columns, f"{caption} Source: {leaderboard.source.iloc[0]}."
)
