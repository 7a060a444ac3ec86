# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Scores, thresholds and metrics
#
# Images like those that a model was trained on are *in distribution* (ID); the rest are *out of
# distribution* (OOD). A *detector* gives each image a *score*, and in this book **a higher score always
# means more ID**. How do we tell whether a detector is good? This page answers with real scores: the
# KNN detector on a ResNet-50, for ImageNet images against textures, at subset scale.

# %% tags=["hide-input"]
import numpy as np
from sklearn.metrics import roc_curve

from oodlib import metrics, runs
from oodlib.reporting import plots

plots.use_theme()
scores = runs.recorded("detectors", "resnet50").scores


def get_scores(method: str) -> tuple[np.ndarray, np.ndarray]:
    rows = scores[scores.method == method]
    is_id, is_ood = rows.role == "id", rows.dataset == "dtd"
    return rows.score[is_id].to_numpy(), rows.score[is_ood].to_numpy()


# %% [markdown]
# ## A threshold trades two errors
#
# To decide, we accept the images at or above a *threshold*. A high one rejects ID images; a low one
# accepts OOD ones. The convention is the highest threshold that accepts at least 95% of ID images.

# %% mystnb={"image": {"alt": "Histograms of ID and OOD scores that overlap around a threshold"}}
id_scores, ood_scores = get_scores("knn")
threshold = metrics.threshold_at_tpr(id_scores, tpr=0.95)
plots.plot_predictions(id_scores, ood_scores, threshold, "KNN score")

# %% [markdown]
# In use, set the threshold on ID images that the detector was not fitted on. The ones that it was fitted
# on score too high, so a threshold set on them rejects more than 5% of unseen ID images.
# [`calibrate`](../book/library.md) also corrects for a small sample.
#
# ## AUROC: all thresholds at once
#
# Moving the threshold traces the *ROC curve*. The area under it, *AUROC*, is the chance that a random ID
# image outscores a random OOD one, with a tie counting half. Chance is 50%, and a perfect detector has 100%.
#
# ## FPR95 has two meanings
#
# *FPR95* is the false-positive rate when the true-positive rate is 95%; lower is better. But papers
# disagree on which class is the positive one.
#
# | Positive | The threshold | FPR95 is the share of | Used by |
# |---|---|---|---|
# | ID | accepts 95% of ID | OOD images accepted | MCM, LoCoOp, VOS |
# | OOD | rejects 95% of OOD | ID images rejected | OpenOOD v1.5, pytorch-ood, OCO |
#
# They are two different points of one curve, so neither can be converted to the other. This book's default
# is ID positive, and it labels every FPR95 that takes OOD as positive.

# %% mystnb={"image": {"alt": "An ROC curve with the two meanings of FPR95 marked at different points"}} tags=["hide-input"]
is_id = np.r_[np.ones(len(id_scores)), np.zeros(len(ood_scores))]
fpr, tpr, _ = (100 * rate for rate in roc_curve(is_id, np.r_[id_scores, ood_scores]))
fpr95_id, fpr95_ood = (
    100 * metrics.fpr_at_tpr(id_scores, ood_scores, positive=role)
    for role in ("id", "ood")
)

figure, axes = plots.create_figure(3.8)
axes.fill_between(fpr, tpr, color=plots.get_colour("knn"), alpha=0.08)
axes.plot(fpr, tpr, color=plots.get_colour("knn"))
axes.plot(
    [0, fpr95_id],
    [95, 95],
    color=plots.ID_COLOUR,
    linewidth=4,
    label=f"FPR95, ID positive: {fpr95_id:.1f}% of OOD accepted",
)
axes.plot(
    [5, 5],
    [100, 100 - fpr95_ood],
    color=plots.OOD_COLOUR,
    linewidth=4,
    label=f"FPR95, OOD positive: {fpr95_ood:.1f}% of ID rejected",
)
axes.set(
    xlabel="OOD images accepted (%)",
    ylabel="ID images accepted (%)",
    xlim=(0, 100),
    ylim=(0, 101),
)
axes.legend(
    loc="lower right",
    title=f"Shaded area, AUROC: {metrics.auroc(id_scores, ood_scores):.1%}",
)
figure

# %% [markdown]
# ## AUPR depends on the mix
#
# *AUPR* is the average precision, with ID (AUPR-In) or OOD (AUPR-Out) as the positive class. Chance is
# that class's share of the images, so AUPR means little without the two counts.

# %%
for sample in (ood_scores, ood_scores[::10]):
    aupr_in, aupr_out = (metrics.aupr(id_scores, sample, p) for p in ("id", "ood"))
    counts = f"{len(id_scores)} ID, {len(sample):3} OOD"
    print(f"{counts}: In {aupr_in:.1%}, Out {aupr_out:.1%}")

# %% [markdown]
# ## Is a difference real?
#
# Other test images would have given other numbers. The *bootstrap* estimates how much: resample the test
# images with replacement many times, and take the middle 95% of these *replicates* as the *confidence interval*.
# To compare two detectors, resample the *same* images for both and take the difference. A hard image is hard
# for both, so this *paired* interval can show a gap that two overlapping intervals hide.

# %%
first, second = get_scores("gen"), get_scores("msp")
estimates = {
    "GEN": metrics.interval(*first),
    "MSP": metrics.interval(*second),
    "GEN minus MSP": metrics.compare(first, second),
}
for name, (value, low, high) in estimates.items():
    print(f"{name:>13}: AUROC {value:6.1%}  [{low:.1%}, {high:.1%}]")

# %% [markdown]
# In the book's tables the best entry is **bold**, and an entry <u>ties</u> with it when the paired interval of
# their difference contains zero. A tie means "undecided at this size", not "equal". The intervals cover the choice
# of test images only: not of the OOD categories, the training images or the network. Nor are they widened for
# the number of comparisons, so treat a narrow win among many as a hint.
#
# Next: [which detectors work](detectors_findings.ipynb).
