# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the papers: the findings
#
# So what should you use? We tried one recipe against all four papers: put a few simple scores on one scale, and add them up. The
# target was **half the false positives** of our own reproduction of each method. Every number comes from recorded runs of
# [the experiment](beyond.ipynb), in per cent with 95% confidence intervals. FPR95 takes in-distribution (ID) images as positive.

# %% tags=["remove-input"]
import pandas as pd
from IPython.display import Markdown, display

from oodlib import evaluation, reporting, runs
from oodlib.book import notebook
from oodlib.book.findings import beyond
from oodlib.book.findings.beyond import BASELINES, FUSED, PROPOSED
from oodlib.evaluation import combine_seeds, summarise_replicates
from oodlib.reporting import format_estimate, format_percent, plots

plots.use_theme()
FPR, AUROC = "fpr95_id", "auroc"
NAMES = {"locoop": "LoCoOp", "oco": "OCO", "vos": "VOS", "gorilla": "Projection"}
INK_NAMES = {"laid ink": "composited ink", "faint ink": "low-opacity ink"}
records = {paper: runs.recorded("beyond", paper) for paper in NAMES}
results = {paper: record.info["results"] for paper, record in records.items()}
fprs = {paper: beyond.bootstrap_set_mean(records[paper], FPR) for paper in NAMES}
ratios = {p: beyond.estimate_ratios(fprs[p], BASELINES[p]) for p in NAMES}


def format_ratio(ratio: pd.Series) -> str:
    return "{value:.2f} [{low:.2f}, {high:.2f}]".format(**ratio)


def render_comparison(paper: str) -> object:
    """Return a table of every method in the comparison with one paper."""
    record, order = records[paper], fprs[paper][0].sort_values(ascending=False).index
    aurocs = beyond.bootstrap_set_mean(record, AUROC)
    columns = {
        "FPR95": summarise_replicates(fprs[paper]).apply(format_estimate, axis=1),
        "Ratio to the paper's": ratios[paper].apply(format_ratio, axis=1),
        "AUROC": summarise_replicates(aurocs).apply(format_estimate, axis=1),
    }
    images = record.tables.get("images", record.scores)
    key = "set" if paper == "gorilla" else "dataset"
    counts = images.groupby(["role", key], observed=True).id.nunique()
    caption = f"Means over the OOD sets. {counts['id'].sum():,} ID and {counts['ood'].sum():,} OOD images; "
    caption += f"ours is fitted on {results[paper]['train']:,}."
    return reporting.render_text_table(pd.DataFrame(columns).loc[order], caption)


notebook.render_scale_label(records["gorilla"].info["parameters"]["scale"])

# %% [markdown]
# ## In short

# %% mystnb={"image": {"alt": "Mean FPR95 of each paper's method and of ours, with confidence intervals"}} tags=["remove-input"]
summaries = {
    label: summarise_replicates(
        pd.DataFrame({NAMES[p]: fprs[p].loc[methods[p]] for p in NAMES}).T
    )
    for label, methods in (("Ours", PROPOSED), ("The paper's method", BASELINES))
}
headline = pd.DataFrame({NAMES[p]: ratios[p].loc[PROPOSED[p]] for p in NAMES})
columns = {
    label: summary.apply(format_estimate, axis=1)
    for label, summary in reversed(summaries.items())
}
columns["Ratio"] = headline.apply(format_ratio)
columns["Halved?"] = headline.apply(beyond.classify_ratio)
display(
    plots.plot_ranking(summaries, "Mean FPR95 (%); lower is better"),
    reporting.render_text_table(
        pd.DataFrame(columns),
        "Mean FPR95 on the same images. The ratio's confidence interval is paired; each comparison has one trained model, so none covers the seed.",
    ),
)

# %% [markdown]
# **We beat three of the four, but halve only OCO's FPR95, and we do not beat LoCoOp.**
# *Ours* is [`fusion`](../book/library.md#add-up-scores) plus the paper's own score. The paper's classifier or boxes are kept, so ID accuracy
# and mAP are exactly the paper's. On skin the OOD images have small artefacts, and there the recipe does not transfer: ours is a linear probe
# trained on synthetic artefacts that are drawn on the training images (*Scribble probe* in the tables).
#
# ## How the recipe was chosen


# %% tags=["remove-input"]
def load_tuning_fprs(paper: str) -> pd.Series:
    scores = runs.recorded("beyond", f"tuning-{paper}").scores
    return beyond.compute_subset_fprs(scores)


tuning = pd.DataFrame(
    {
        "CLIP's shots": load_tuning_fprs("locoop"),
        "VOC's boxes": load_tuning_fprs("vos"),
    }
)
tuning = tuning.assign(Mean=tuning.mean(axis=1)).sort_values("Mean")
is_shown = [rank < 4 or " + " not in name for rank, name in enumerate(tuning.index)]
skin_tuning = load_tuning_fprs("gorilla").sort_values()
display(
    Markdown(
        f"We ranked all {len(tuning)} sums of five candidates on *training* images, with some classes held out as OOD, and froze the best sum of two or more. "
        "It is no better there than a linear probe's energy alone. "
        f"Nothing was tuned on DINOv2. For skin we ranked {len(skin_tuning)} sums on discs drawn on training images, after 33 unrecorded trials "
        "of layers and projections on such images. Each test set was then scored once."
    ),
    reporting.render_text_table(
        tuning[is_shown].map(format_percent),
        "FPR95 on held-out classes: the best sums, and each candidate alone.",
    ),
    reporting.render_text_table(
        skin_tuning.map(format_percent).to_frame("Discs"), "FPR95 on skin."
    ),
)

# %% [markdown]
# ## Against LoCoOp
#
# CLIP ViT-B/16 with 16 shots of 100 classes, against the four far-OOD sets. *All three* adds negative labels to ours. They are external
# knowledge, so they do not count towards the target. Neither helps: scores from so few shots are much weaker than LoCoOp's, and so is our
# simplified form of negative labels, which has a smaller vocabulary than NegLabel's and none of its grouping.

# %% tags=["remove-input"]
by_set = beyond.bootstrap_by_set(records["locoop"], FPR)
near = summarise_replicates(
    evaluation.average_datasets(by_set, results["locoop"]["apart"])
)
display(
    render_comparison("locoop"),
    Markdown(
        f"On the near-OOD set, which is in no mean, FPR95 goes from {format_estimate(near.loc['locoop-gl'])} to {format_estimate(near.loc[FUSED])}. The "
        f"{results['locoop']['words']:,} negative labels are nouns of ImageNet-12K, which is rich in plants and contains that set's kind of classes."
    ),
)

# %% [markdown]
# ## Against OCO
#
# DINOv2 ViT-B/14 on 100 classes, against all five OOD sets. Our reproduction of OCO is weak, so this is a low bar: most of
# [its own baselines](oco_findings.ipynb) clear it too.

# %% tags=["remove-input"]
accuracy = summarise_replicates(evaluation.bootstrap_accuracy(records["oco"].scores))
display(
    render_comparison("oco"),
    Markdown(
        f"`fusion` alone needs no slots. Its linear probe has an ID accuracy of {format_estimate(accuracy.loc['fusion'])}, "
        f"and OCO {format_estimate(accuracy.loc['oco'])}."
    ),
)

# %% [markdown]
# ## Against VOS
#
# The boxes that VOS's detector finds on PASCAL VOC and on three OOD sets. `fusion` reads the frozen backbone under each box.

# %% tags=["remove-input"]
render_comparison("vos")

# %% [markdown]
# ## Against the nuisance projection
#
# One ResNet-18 on ISIC 2017, against real, recoloured, composited and low-opacity ink. The projection needs real charts labelled by colour; we use no OOD
# image, though our strokes presume that an artefact is local. The further target was a gap under 2 points between similar and
# dissimilar colours, with no loss on the similar ones. *Layers* adds up Mahalanobis scores of the network's intermediate layers.

# %% tags=["remove-input"]
scores, sets, rows = records["gorilla"].scores, records["gorilla"].tables["sets"], {}
for ink in sets.benchmark.unique():
    groups = evaluation.bootstrap_similarity_groups(scores, sets, ink)
    if "gap" in groups:
        gaps = beyond.estimate_colour_gaps(groups)
        cells = gaps.apply(format_estimate, axis=1, signed=True)
        label = INK_NAMES.get(ink, ink).capitalize()
        rows[label] = [*cells, beyond.classify_colour_gaps(gaps)]
headings = ["Projection's gap", "Our gap", "Our gain on similar", "Target"]
display(
    render_comparison("gorilla"),
    reporting.render_text_table(
        pd.DataFrame(rows, headings).T,
        "In points of AUROC; a gap is similar minus dissimilar.",
    ),
)

# %% [markdown]
# ## Crossing the papers
#
# These come from [their own notebook](crossed.ipynb), with small backbones: CLIP ViT-B/32, DINOv2 ViT-S/14 and ResNet-18.
#
# ### Do LoCoOp, OCO and VOS overlook some colours?

# %% tags=["remove-input"]
colour = runs.recorded("beyond", "colour")
scores, sets = colour.scores, colour.tables["sets"]
for ink in sets.benchmark.unique():
    groups = evaluation.bootstrap_similarity_groups(scores, sets, ink)
    columns = {g.capitalize(): summarise_replicates(groups[g]) for g in groups}
    caption = f"AUROC on {INK_NAMES.get(ink, ink)}, one seed. The effect would be a gap above zero."
    display(reporting.render_estimates(columns, caption))

# %% [markdown]
# **They overlook every colour.** None is clearly better than chance on either group, and no gap is clearly above zero. So there is no sign of the
# effect, but near-chance scores could hardly show one. These methods ask *which class* an image shows, and a lesion with ink beside it is still a lesion. Two classes
# are also far fewer than they were made for. To catch artefacts, read the intermediate layers.
#
# ### Do virtual outliers help a prompt or a slot head?

# %% tags=["remove-input"]
outlier_record = runs.recorded("beyond", "outliers")
seeds = [rows for _, rows in outlier_record.scores.groupby("seed")]
replicates = {
    heading: [
        evaluation.bootstrap_metric(s, metric).groupby("method").mean() for s in seeds
    ]
    for heading, metric in (("AUROC", AUROC), ("FPR95", FPR))
}
replicates["ID accuracy"] = [evaluation.bootstrap_accuracy(s) for s in seeds]
means, changes = {}, {}
for heading, by_seed in replicates.items():
    means[heading] = summarise_replicates(combine_seeds(by_seed)).clip(0, 1)
    differences = [beyond.subtract_controls(table) for table in by_seed]
    changes[heading] = summarise_replicates(combine_seeds(differences))
display(
    reporting.render_estimates(
        means,
        f"Energy scores on {outlier_record.info['parameters']['classes']} ImageNet classes, as means over the OOD sets and {len(seeds)} seeds.",
    ),
    reporting.render_estimates(
        changes, "The paired change from weight 0, over images and seeds."
    ),
)

# %% [markdown]
# **Perhaps a prompt; not slots.** The prompt's detection metrics tend to improve, and the slots' do not, but every confidence interval includes zero. This is a second
# run: in the first we had not centred CLIP's energy, and the loss destroyed the prompt's score.
#
# ## Limits
#
# - The test sets are small samples, and each comparison has one trained model.
# - The scale of a recorded score comes from a fifth of the record's ID test images, which are then excluded from testing. That is a few ID images more than
#   the papers' methods saw, though none to train on.
# - Adding scores helps only if each is of some use. A poor one degrades the sum, as OCO's does.
# - On skin, the probe is better than the projection, but not equally good on all colours.
