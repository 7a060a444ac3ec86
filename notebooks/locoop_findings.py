# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # LoCoOp: the findings
#
# LoCoOp {cite:p}`miyai2023locoop` learns a prompt for CLIP from a few images of each class, and teaches it to
# be uncertain about their backgrounds. Does that detect out-of-distribution (OOD) images better than CoOp, which
# learns the prompt without that term, or than no learning at all? Every number here is computed from recorded
# runs of [the experiment](locoop.ipynb) or read from the paper's poster, our source for all *published*
# results. They are in per cent, with 95% confidence intervals, and FPR95 takes in-distribution (ID) images as
# positive, as the published results do.

# %% tags=["remove-input"]
import pandas as pd
from IPython.display import Image, Markdown, display

from oodlib import reporting, runs
from oodlib.book import notebook
from oodlib.book.findings import locoop
from oodlib.book.findings.claims import format_tally, render_claims
from oodlib.book.findings.locoop import (
    ACCURACY,
    AUROC,
    FAR_SETS,
    FPR,
    IMAGENET_1K,
    LEARNED,
    LOCOOP,
    LONG_RUN,
    ONE_SHOT,
    SCORES,
    SIXTEEN_SHOT,
    ZERO_SHOT,
)
from oodlib.data.photographs import PORTRAIT_CREDIT
from oodlib.evaluation import combine_seeds, summarise_replicates
from oodlib.reporting import format_estimate, get_display_name, plots

plots.use_theme()
RECORD_NAMES = {
    IMAGENET_1K: ["1000-classes-1-shot-seed-1"],
    ONE_SHOT: [f"100-classes-1-shot-seed-{seed}" for seed in (1, 2, 3)],
    LONG_RUN: ["100-classes-1-shot-long-seed-1"],
    SIXTEEN_SHOT: [f"100-classes-16-shots-seed-{seed}" for seed in (1, 2, 3)],
}
records = {
    setting: [runs.recorded("locoop", name) for name in names]
    for setting, names in RECORD_NAMES.items()
}
results = {setting: records[setting][0].info["results"] for setting in records}
(imagenet_record,) = records[IMAGENET_1K]
patches = imagenet_record.tables["patches"]
findings = locoop.Findings.bootstrap_records(records)
claims = findings.evaluate_claims(records)

(NEAR_SET,) = results[IMAGENET_1K]["near"]
BASELINES = ["odin", "vim", "knn", "npos-mcm", "npos-gl"]
METHODS = ZERO_SHOT + LEARNED
PUBLISHED_ROWS = {m: f"{get_display_name(m)} (zero-shot)" for m in ZERO_SHOT}
PUBLISHED_ROWS |= {m: f"{get_display_name(m)} (1-shot)" for m in LEARNED}
published_table = runs.published("locoop").replace({"metric": {"fpr95": FPR}})
published = {
    key: rows.set_index("method").value / 100
    for key, rows in published_table.groupby(["metric", "dataset"])
}
notebook.render_scale_label(imagenet_record.info["parameters"]["scale"])

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
headline = findings.estimate_metric(IMAGENET_1K, FPR, METHODS)
published_fpr = {m: published[FPR, "average"][PUBLISHED_ROWS[m]] for m in METHODS}
sixteen_shot = findings.estimate_metric(SIXTEEN_SHOT, FPR, METHODS)
one_shot = findings.estimate_metric(ONE_SHOT, FPR, LEARNED)
near_auroc = findings.estimate_metric(IMAGENET_1K, AUROC, METHODS, [NEAR_SET])
paired_gains = {score: findings.estimate_paired_gains(score, FPR) for score in SCORES}
wins = {score: gains.value > 0 for score, gains in paired_gains.items()}


def format_with_published(method: str) -> str:
    value = reporting.format_percent(published_fpr[method])
    return f"{format_estimate(headline.loc[method])} (published: {value})"


Markdown(
    f"- On all 1,000 ImageNet classes with one shot and one seed, **LoCoOp-GL** has a mean FPR95 of "
    f"{format_with_published('locoop-gl')}. CoOp-GL has {format_with_published('coop-gl')}, and zero-shot GL-MCM {format_with_published('gl-mcm')}.\n"
    f"- On 100 classes with 16 shots and three seeds, LoCoOp-GL has {format_estimate(sixteen_shot.loc['locoop-gl'])}, "
    f"CoOp-GL {format_estimate(sixteen_shot.loc['coop-gl'])} and GL-MCM {format_estimate(sixteen_shot.loc['gl-mcm'])}. "
    f"With one shot there, LoCoOp-GL has {format_estimate(one_shot.loc['locoop-gl'])}.\n"
    f"- The published results have no near-OOD set. On ours, with 1,000 classes, LoCoOp-GL's AUROC is "
    f"{format_estimate(near_auroc.loc['locoop-gl'])} against GL-MCM's {format_estimate(near_auroc.loc['gl-mcm'])}.\n"
    f"- Under GL-MCM, LoCoOp is ahead of CoOp in {wins['gl'].sum()} of our {len(wins['gl'])} paired runs, and "
    f"under MCM in {wins['mcm'].sum()}. The size of the gap varies much with the seed.\n"
    f"- {format_tally(claims)} The headline comparison, 16 shots on 1,000 classes, has not been run."
)

# %% mystnb={"image": {"alt": "Four photographs with the patches that count as background greyed out, under a hand-written prompt and under LoCoOp's", "width": "550px"}} tags=["remove-input"]
Image(imagenet_record.folder / "figures" / "background.png")

# %% tags=["remove-input"]
Markdown(
    "Greyed patches are those that LoCoOp would use as OOD examples, among the 1,000 classes and the word above "
    f"each photograph. {PORTRAIT_CREDIT}"
)

# %% [markdown]
# ## Comparison with the published results: 1,000 classes

# %% mystnb={"image": {"alt": "Mean FPR95 of six methods, ours with confidence intervals beside the published values"}} tags=["remove-input"]
counts = results[IMAGENET_1K]["images"]
display(
    Markdown(
        f"CLIP ViT-B/16, trained for the paper's {results[IMAGENET_1K]['steps']:,} steps and tested on "
        f"{counts['imagenet']:,} ID images against "
        + ", ".join(f"`{name}` ({counts[name]})" for name in FAR_SETS)
        + ". These are small samples of the published sets, or substitutes for them, so expect the same pattern "
        "and not the same numbers. This section's confidence intervals cover the test images, but not the seed."
    )
)
reference = pd.DataFrame({"value": published_fpr}).reindex(columns=headline.columns)
plots.plot_ranking(
    {"Here": headline, "Published": reference}, "Mean FPR95 (%); lower is better"
)

# %% tags=["remove-input"]
columns = {}
for metric, heading in ((FPR, "FPR95"), (AUROC, "AUROC")):
    columns[f"{heading}, published"] = published[metric, "average"].to_frame()
    columns[f"{heading}, here"] = findings.estimate_metric(
        IMAGENET_1K, metric, METHODS
    )
columns["ID accuracy, here"] = findings.estimate_metric(
    IMAGENET_1K, ACCURACY, METHODS
)
reporting.render_estimates(
    {heading: column.rename(PUBLISHED_ROWS) for heading, column in columns.items()},
    "The published table, as means over its four OOD sets. It lists NPOS-MCM twice, with symbols that it "
    "does not explain. The rows not run have smaller counterparts below.",
)

# %% tags=["remove-input"]
for metric in (FPR, AUROC):
    columns = {}
    for name in [*FAR_SETS, NEAR_SET]:
        column, rows = (
            findings.estimate_metric(IMAGENET_1K, metric, METHODS, [name]),
            {},
        )
        for method in METHODS:
            rows[label := get_display_name(method)] = column.loc[method]
            if name in FAR_SETS:
                value = published[metric, FAR_SETS[name]][PUBLISHED_ROWS[method]]
                rows[f"{label}, published"] = pd.Series({"value": value})
        columns[FAR_SETS.get(name, "Near OOD")] = pd.DataFrame(rows).T
    caption = f"{get_display_name(metric)} on each set. Near OOD is {NEAR_SET}, which has no published result."
    display(reporting.render_estimates(columns, caption))

# %% [markdown]
# ## More shots and more seeds: 100 classes

# %% tags=["remove-input"]
steps = {setting: results[setting]["steps"] for setting in results}
counts = results[SIXTEEN_SHOT]["images"]
display(
    Markdown(
        f"Here ID is every tenth class, with {counts['imagenet']:,} test images. That is an easier task, not to "
        f"be compared with the published one. The paper's schedule is only {steps[ONE_SHOT]} steps at 1 shot and "
        f"{steps[SIXTEEN_SHOT]:,} at 16, so one seed also ran *long*, for {steps[LONG_RUN]:,}. The baselines are fitted on "
        f"{counts['train']:,} images with CLIP *frozen*, so they are not the published fine-tuned ones."
    )
)
groups = [(ONE_SHOT, ZERO_SHOT, "zero-shot"), (SIXTEEN_SHOT, BASELINES, "frozen")]
groups += [
    (setting, LEARNED, setting) for setting in (ONE_SHOT, LONG_RUN, SIXTEEN_SHOT)
]
column_metrics = {
    "FPR95": (FPR, FAR_SETS),
    "AUROC": (AUROC, FAR_SETS),
    "Near-OOD AUROC": (AUROC, [NEAR_SET]),
    "ID accuracy": (ACCURACY, FAR_SETS),
}
columns = {
    heading: pd.concat(
        findings.estimate_metric(setting, metric, methods, sets).rename(
            {method: f"{get_display_name(method)} ({label})" for method in methods}
        )
        for setting, methods, label in groups
    )
    for heading, (metric, sets) in column_metrics.items()
}
reporting.render_estimates(
    columns,
    "Means over the four far-OOD sets. The 1-shot and 16-shot rows average three seeds, and their "
    "confidence intervals cover the seeds too.",
)

# %% [markdown]
# CoOp and LoCoOp of one seed share their shots, initial context and batches. So the cleanest view of the
# background term is their gap, seed by seed.


# %% tags=["remove-input"]
columns = {
    "FPR95 under MCM": paired_gains["mcm"],
    "FPR95 under GL-MCM": paired_gains["gl"],
    "ID accuracy": findings.estimate_paired_gains("mcm", ACCURACY),
}
reporting.render_estimates(
    columns, "Points by which LoCoOp is ahead of CoOp; 100 classes unless stated."
)

# %% [markdown]
# ### How much λ and K matter
#
# One hyperparameter changes at a time, at 1 shot, over the three seeds. λ = 0 is CoOp, and K = 0 makes every patch
# background. These are test scores, so nothing was chosen from them: all other runs keep the paper's values.
# The figure shows each seed's change from those, averaged, in points.


# %% mystnb={"image": {"alt": "The change in mean FPR95 of LoCoOp under both scores as lambda and K vary"}} tags=["remove-input"]
def bootstrap_seeds(field: str, method: str, metric: str) -> list[pd.DataFrame]:
    return [
        locoop.bootstrap_sweep(r, field, method, metric) for r in records[ONE_SHOT]
    ]


def estimate_change(field: str, method: str) -> pd.DataFrame:
    default = results[ONE_SHOT]["recipe"][field]
    changes = [table - table.loc[default] for table in sweeps[method][field]]
    return summarise_replicates(combine_seeds(changes))


SYMBOLS = {"ood_weight": "λ", "top_k": "K"}
sweeps = {m: {f: bootstrap_seeds(f, m, FPR) for f in SYMBOLS} for m in LOCOOP}
curves = {SYMBOLS[f]: {m: estimate_change(f, m) for m in LOCOOP} for f in SYMBOLS}
plots.plot_sweep(curves, "Change in mean FPR95")


# %% tags=["remove-input"]
def summarise_sweeps(by_field: dict[str, list[pd.DataFrame]]) -> pd.DataFrame:
    return pd.concat(
        summarise_replicates(combine_seeds(by_field[field])).rename(
            f"{symbol} = {{:g}}".format
        )
        for field, symbol in SYMBOLS.items()
    ).clip(0, 1)


accuracies = {f: bootstrap_seeds(f, "locoop-gl", ACCURACY) for f in SYMBOLS}
columns = {
    f"FPR95, {get_display_name(m)}": summarise_sweeps(sweeps[m]) for m in LOCOOP
}
columns["ID accuracy"] = summarise_sweeps(accuracies)
reporting.render_estimates(columns, "The same runs, as means over the seeds.")

# %% [markdown]
# ## Is the background really background?
#
# PASCAL VOC's annotators drew boxes around the objects {cite:p}`everingham2010voc`. We take test images whose
# objects are all of one class, add the names of those classes to ImageNet's, and see where the selected patches
# lie. A box also contains some background, so the fraction outside the boxes understates it.

# %% tags=["remove-input"]
columns = {
    f"{prompt} prompt": summarise_replicates(
        locoop.bootstrap_patch_fractions(patches, prompt)
    )
    for prompt in ("Hand-written", "LoCoOp")
}
reporting.render_estimates(
    columns,
    f"Fractions of the patches of {patches.id.nunique()} images, "
    f"with K = {results[IMAGENET_1K]['recipe']['top_k']}.",
)

# %% [markdown]
# ## The claims
#
# Each claim is split into gaps that it says are positive, in points of mean FPR95 unless it names another
# metric, and is judged by [the rules](../book/index.md#the-scoreboard).
#
# Claims about 1 shot are measured on 1,000 classes, and those about 16 shots on 100. The intervals cover the test
# images and, by Student's t, the seeds. Three seeds make that wide. The single 1,000-class seed uses the
# standard deviation of the three 1-shot seeds on 100 classes, which train for fewer steps and so probably overstate it.

# %% tags=["remove-input"]
render_claims(claims)

# %% [markdown]
# ## Speed

# %% tags=["remove-input"]
speed = runs.recorded("speed", "paths")
setup, timings = speed.info["results"], speed.tables["timings"]
lines = [
    f"[Timed side by side](speed_findings.ipynb) in float32 on {setup['threads']} CPU cores, with {setup['classes']} "
    f"classes, {setup['context']} context vectors and a batch of {setup['batch_size']}, forward and backward.\n",
    reporting.format_speedups(
        timings[timings.path.isin(["Text tower", "LoCoOp step"])]
    ),
    f"\nThe 1,000-class LoCoOp run trained for {results[IMAGENET_1K]['training_seconds']['locoop'] / 60:.0f} minutes "
    "on one core.",
]
Markdown("\n".join(lines))

# %% [markdown]
# ## How this differs from the paper

# %% tags=["remove-input"]
views = {setting: results[setting]["recipe"]["views"] for setting in results}
Markdown(
    "- **Other images.** The ID test images are held-out ImageNet *training* images, which no prompt was "
    "trained on. The OOD sets have few categories each; see [the data](../book/data.md). The shots were "
    "already cropped to 224 px.\n"
    f"- **Cached crops.** The paper draws a new crop of each shot in every epoch. We reuse {views[IMAGENET_1K]} crops of each "
    f"on 1,000 classes, and on 100 classes {views[ONE_SHOT]} at 1 shot and {views[SIXTEEN_SHOT]} at 16.\n"
    "- **Precision.** The paper's code is in float16 throughout. Our image encoder is in bfloat16. The text encoder, "
    "loss and scores are in float32, but for the matrix products of the text encoder's backward pass, in bfloat16.\n"
    "- **Resizing.** Every row resizes bicubically, as LoCoOp does; the published zero-shot rows come from code "
    "that resizes bilinearly.\n"
    "- **Never run:** 16 shots or a second seed on 1,000 classes, fine-tuned CLIP on real images, and anything "
    "on a GPU. [Learn a prompt](../book/prompts.md#the-baselines) says how our baselines differ from NPOS's code."
)
