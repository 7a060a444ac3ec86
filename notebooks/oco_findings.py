# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # OCO: the findings
#
# OCO {cite:p}`dai2026oco` splits an image into slots, lets each vote for a class, and scores the image by
# whether training ever gave that combination of votes. Does that detect out-of-distribution (OOD) images better
# than a score on the whole image, and is it the combinations that do it? Every number here is computed from
# recorded runs of [the experiment](oco.ipynb) or is *published*, which here means read from the paper's poster.
# They are in per cent, with 95% confidence intervals. FPR95 takes **OOD images as positive**, as the authors' code
# does: it is the share of in-distribution (ID) images that are rejected when 95% of OOD images are.

# %% tags=["remove-input"]
import pandas as pd
from IPython.display import Image, Markdown, display

from oodlib import evaluation, reporting, runs
from oodlib.book import notebook
from oodlib.book.findings import oco
from oodlib.book.findings.claims import format_tally, render_claims
from oodlib.book.findings.oco import ACCURACY, AUROC, DINOV2, FPR95, STANDARD
from oodlib.data.photographs import PORTRAIT_CREDIT
from oodlib.reporting import format_estimate, format_percent, plots
from oodlib.reporting.display_names import OCO_VARIANTS, get_display_name

plots.use_theme()
records = {
    setting: [runs.recorded("oco", f"{stem}-seed-{seed}") for seed in (1, 2, 3)]
    for setting, stem in oco.RECORD_STEMS.items()
}
results = {setting: seeds[0].info["results"] for setting, seeds in records.items()}
findings = oco.Findings(records)
claims = findings.evaluate_claims()

METRICS = {metric: get_display_name(metric) for metric in (AUROC, FPR95)}
CONTROLS = list(OCO_VARIANTS)[1:]
NEAR = results[DINOV2]["near"]
FAR = [name for name in oco.OOD_SETS if name not in NEAR]
published_rows = runs.published("oco").replace(
    {
        "table": {"ood": STANDARD, "fs-ood": oco.FULL_SPECTRUM},
        "model": {"ViT": oco.DINO},
        "metric": {"fpr95": FPR95},
        "method": {get_display_name(method): method for method in oco.METHODS},
    }
)
published = {
    key: (rows.set_index("method").value / 100).to_frame()
    for key, rows in published_rows.groupby(["model", "metric", "table", "benchmark"])
}
notebook.render_scale_label(records[DINOV2][0].info["parameters"]["scale"])

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
accuracy = {
    setting: oco.summarise_seeds(findings.bootstrap_methods(setting, ACCURACY))
    for setting in (*oco.MAIN_SETTINGS, *oco.SMOOTHED)
}
lines = [
    f"- {format_tally(claims)} **These runs neither confirm nor refute the paper.** They have a tenth of the "
    "classes, and with DINOv2 the baselines nearly saturate that task, so the published gain cannot occur."
]
for backbone in oco.BACKBONES:
    table = findings.rank_methods(backbone, AUROC, STANDARD)
    best = table.index.drop("oco")[0]
    lines.append(
        f"- With **{backbone}**, OCO's mean AUROC is {format_estimate(table.loc['oco'])}, which ranks "
        f"{table['rank']['oco']} of {len(table)}. {get_display_name(best)} has {format_estimate(table.loc[best])}. "
        f"OCO's ID accuracy is {format_percent(accuracy[backbone].value['oco'])}%, and that of the "
        f"baselines' linear probe {format_percent(accuracy[backbone].value['msp'])}%."
    )
typical = {s: findings.compute_fractions(s).typical for s in records}
control_gains = {
    setting: oco.compute_gains(findings.bootstrap_methods(setting), CONTROLS)
    for setting in oco.MAIN_SETTINGS
}
table_gain = {s: gains.loc["oco-empty"] for s, gains in control_gains.items()}
on_slots = {b: findings.rank_slot_detectors(b) for b in oco.BACKBONES}
slot_auroc = on_slots[DINOV2].value.map(format_percent)
lines += [
    f"- Much of that gap lies in our slots, not in OCO's score. On the same slots (DINOv2, first seed), OCO has "
    f"{slot_auroc['oco']}, Energy {slot_auroc['energy']} and Mahalanobis++ {slot_auroc['mahalanobis++']}.",
    f"- With DINOv2, {format_percent(typical[DINOV2])}% of ID images have a pattern that is in the co-occurrence "
    f"table, and the table changes AUROC by {format_estimate(table_gain[DINOV2], signed=True)}. On 20 classes it is "
    f"{format_percent(typical[oco.TWENTY_CLASSES])}%, and {format_estimate(table_gain[oco.TWENTY_CLASSES], signed=True)}.",
    "- Our slots learn from "
    f"{results[DINOV2]['images']['train']:,} labelled images of {results[DINOV2]['sizes']['classes']} classes, and the "
    "paper's from all of ImageNet. That probably handicaps OCO, which trains a network, more than the baselines.",
]
Markdown("\n".join(lines))

# %% mystnb={"image": {"alt": "Four photographs, each with its six slots in colour and their votes", "width": "550px"}} tags=["remove-input"]
Image(records[DINOV2][0].folder / "figures" / "slots.png")

# %% tags=["remove-input"]
Markdown(
    "The slots of the first DINOv2 run, each with its vote. None of these objects is among its classes, so every "
    f"vote is wrong. {PORTRAIT_CREDIT}"
)

# %% [markdown]
# ## Is the model really trained?
#
# The baselines read the backbone's class token, and OCO only its patch tokens. A probe on the *mean* patch
# token shows how much that alone matters. With so few images the slots overfit, so both backbones also ran
# with *smoothed* labels. The paper does not do that, so those runs count towards no verdict.

# %% tags=["remove-input"]
columns = {}
for setting in oco.MAIN_SETTINGS:
    column = accuracy[setting].loc[["oco", "msp"]]
    column = column.rename({"msp": "Probe on the class token"})
    patch_probe = results[setting]["id_accuracy"]["mean patch"]
    column.loc["Probe on the mean patch", "value"] = patch_probe
    column.loc["OCO minus the first probe"] = findings.compute_accuracy_gain(setting)
    if setting in oco.BACKBONES:
        column.loc["OCO, smoothed"] = accuracy[f"{setting}, smoothed"].loc["oco"]
    columns[setting] = column
reporting.render_estimates(columns, "ID accuracy. OCO's is the mean of three seeds.")

# %% [markdown]
# ## Comparison with the published results
#
# Each figure is a mean over five OOD sets. Ours are small samples of the published sets, or substitutes for them,
# and our task has a tenth of the classes. So compare the order of the methods, not the numbers. The published
# "ViT" is taken to be DINO ViT-B/16, the only other backbone that the authors' code loads.
#
# ### The standard benchmark

# %% mystnb={"image": {"alt": "Mean AUROC of twelve methods with DINOv2, ours with intervals beside the published values"}} tags=["remove-input"]
ranking = findings.rank_methods(DINOV2, AUROC, STANDARD)
reference = published[DINOV2, AUROC, STANDARD, "Mean"]
reference = reference.reindex(columns=["value", "low", "high"])
summaries = {"Here": ranking, "Published": reference}
plots.plot_ranking(summaries, "Mean AUROC with DINOv2 (%)")


# %% tags=["remove-input"]
def display_comparison(benchmark: str) -> None:
    for backbone in oco.BACKBONES:
        columns = {}
        for metric, heading in METRICS.items():
            column = findings.rank_methods(backbone, metric, benchmark)
            smoothed = findings.rank_methods(
                f"{backbone}, smoothed", metric, benchmark
            )
            unranked = smoothed.loc[["oco"]].assign(rank=0, tied=False)
            unranked.index = ["OCO, smoothed"]
            columns[f"{heading}, here"] = pd.concat([column, unranked])
            reference = published[backbone, metric, benchmark, "Mean"]
            columns[f"{heading}, published"] = reference.reindex(oco.METHODS).dropna()
        display(reporting.render_estimates(columns, f"{backbone}, {benchmark}."))


display_comparison(STANDARD)

# %% tags=["remove-input"]
LEADERBOARD_KEY = "ViT-B/16 (torchvision)", AUROC, "leaderboard-ood"
leaderboard = sum(
    len(sets) * published[*LEADERBOARD_KEY, f"{group}-OOD mean"].value
    for group, sets in (("Near", NEAR), ("Far", FAR))
) / len(oco.OOD_SETS)
Markdown(
    "The published tables have no Mahalanobis variant. On OpenOOD's leaderboard, with a supervised ViT-B/16, "
    + " and ".join(
        f"{get_display_name(method)} averages {format_percent(leaderboard[method])}"
        for method in oco.EXTRA_BASELINES
    )
    + " over the same five sets: more than either of OCO's published results."
)

# %% [markdown]
# ### The full-spectrum benchmark

# %% tags=["remove-input"]
counts = results[DINOV2]["images"]
display(
    Markdown(
        f"Here {counts['imagenet_corrupted']:,} corrupted copies of the test images and "
        f"{counts['imagenet_v2_easy']} images from ImageNet-V2 count as ID too."
    )
)
display_comparison(oco.FULL_SPECTRUM)

# %% [markdown]
# ### Set by set
#
# Means hide losses. These are the same results for each OOD set, with the published ones under ours.

# %% mystnb={"code_prompt_hide": "Hide the tables", "code_prompt_show": "Show the tables"} tags=["remove-input", "hide-output"]
SUFFIXES = ("", ", published")
ROW_ORDER = [get_display_name(m) + suffix for m in oco.METHODS for suffix in SUFFIXES]
for backbone, benchmark, metric in pd.MultiIndex.from_product(
    [oco.BACKBONES, (STANDARD, oco.FULL_SPECTRUM), METRICS]
):
    columns = {}
    for name, published_name in oco.OOD_SETS.items():
        column = findings.rank_methods(backbone, metric, benchmark, [name])
        reference = published[backbone, metric, benchmark, published_name]
        reference = reference.rename(lambda m: f"{get_display_name(m)}, published")
        both = pd.concat([column.rename(get_display_name), reference])
        order = [label for label in ROW_ORDER if label in both.index]
        heading = f"{name.replace('_', ' ')} ({published_name})"
        columns[heading] = both.fillna({"tied": 0}).loc[order]
    caption = f"{backbone}, {benchmark}, {METRICS[metric]}."
    display(reporting.render_estimates(columns, caption))

# %% [markdown]
# ## What the scenarios do
#
# An image is *single* if its slots all vote alike, *typical* if they disagree in a pattern that a training image
# gave too, and otherwise *atypical*.

# %% mystnb={"image": {"alt": "The share of single, typical and atypical images among ID, shifted, near-OOD and far-OOD images, in three settings"}} tags=["remove-input"]
GROUPS = {"ID": oco.ID_SETS, "corrupted": ["imagenet_corrupted"]}
GROUPS |= {"near OOD": NEAR, "far OOD": FAR}
fractions = {
    f"{s.removeprefix('DINOv2, ')}: {group}": findings.compute_fractions(s, sets)
    for s in oco.MAIN_SETTINGS
    for group, sets in GROUPS.items()
}
label = "Share of the images (%), over three seeds"
plots.plot_fractions(pd.DataFrame(fractions).T, label)

# %% tags=["remove-input"]
scenarios = pd.concat(record.tables["scenarios"] for record in records[DINOV2])
flipped = scenarios.groupby("role").flipped.mean()
patterns = ", ".join(f"{results[s]['patterns']:,} ({s})" for s in oco.MAIN_SETTINGS)
Markdown(
    f"The first seed's tables hold this many patterns: {patterns}. The slots start from noise, in testing too. "
    f"With DINOv2, another noise seed moves {format_percent(flipped['id'])}% of ID images and "
    f"{format_percent(flipped['ood'])}% of OOD images to another scenario.\n\n"
    "The next figure compares ID and OOD images *within* each scenario, for the first DINOv2 seed and with the "
    "OOD sets pooled. The baselines are scored on the same images. Such a figure is published, but we do not "
    "have its values."
)

# %% mystnb={"image": {"alt": "AUROC of OCO, Energy and Mahalanobis++ within each scenario"}} tags=["remove-input"]
record, COMPARED = records[DINOV2][0], ["oco", "energy", "mahalanobis++"]
rows = record.scores.query("method in @COMPARED and role != 'shifted'")
rows = rows.merge(record.tables["scenarios"][["dataset", "id", "scenario"]])
summaries = {}
for scenario in oco.SCENARIOS:
    subset = rows[rows.scenario == scenario]
    sizes = subset[subset.method == "oco"].role.value_counts()
    label = f"{scenario}\n{sizes['id']:,} ID\n{sizes['ood']:,} OOD"
    replicates = evaluation.bootstrap_metric(subset.assign(dataset=subset.role))
    summaries[label] = evaluation.summarise_replicates(replicates).droplevel(1)
curves = {method: pd.concat(summaries).xs(method, level=1) for method in COMPARED}
plots.plot_sweep({"": curves}, "AUROC (%)", joined=False)

# %% [markdown]
# The controls change only the scoring, on the very same votes.

# %% tags=["remove-input"]
reporting.render_estimates(
    control_gains,
    "Points of mean AUROC by which OCO is ahead of each control.",
)

# %% [markdown]
# ### The score or the slots?
#
# OCO changes two things at once: how an image is represented, and how that is scored. Running the baselines on
# its pooled slots separates them.

# %% tags=["remove-input"]
columns = {}
for name, ranking in on_slots.items():
    columns[f"{name}, slots"] = ranking
    replicates = findings.bootstrap_methods(name)[0].loc[ranking.index.drop("oco")]
    summary = evaluation.summarise_replicates(replicates, AUROC)
    columns[f"{name}, class token"] = summary
reporting.render_estimates(columns, "Mean AUROC, for the first seed.")

# %% [markdown]
# ## An ID object in a mismatched context
#
# The centre of an ID image is composited over another image of its class, or over one of a distant class. The
# outer ring is then the context, though it may also hold the edge of its own object.

# %% tags=["remove-input"]
columns, methods = {}, ["oco", "msp", "energy", "mahalanobis++"]
for backbone in oco.BACKBONES:
    by_seed = [rows.loc[methods] for rows in findings.bootstrap_contexts(backbone)]
    columns[backbone] = oco.summarise_seeds(by_seed, AUROC)
reporting.render_estimates(
    columns,
    f"AUROC between {counts['familiar_context']} objects in matching contexts and the same in mismatched ones. "
    "At 50, the context makes no difference.",
)

# %% [markdown]
# ## How many slots, and which training?
#
# Each count has a separate pretraining and three seeds, with DINOv2. These are test scores, so nothing was
# chosen from them. *No reconstruction* drops that loss from the second stage, and *no pretraining* drops the
# first stage.

# %% mystnb={"image": {"alt": "OCO's mean AUROC on near-OOD and far-OOD sets for 2 to 10 slots"}} tags=["remove-input"]
curves = {}
for group, sets in (("Near OOD", NEAR), ("Far OOD", FAR)):
    points = {}
    for count, setting in oco.SLOT_SETTINGS.items():
        by_seed = findings.bootstrap_methods(setting, datasets=sets)
        points[count] = oco.summarise_seeds(by_seed).loc["oco"]
    curves[group] = pd.DataFrame(points).T
plots.plot_sweep({"Slots": curves}, "Mean AUROC (%)")

# %% tags=["remove-input"]
names = [*oco.SLOT_SETTINGS.values(), *oco.ABLATIONS]
columns = {
    heading: oco.summarise_seeds(findings.bootstrap_settings(names, metric))
    for metric, heading in (METRICS | {ACCURACY: "ID accuracy"}).items()
}
columns["Typical ID images"] = pd.DataFrame({"value": typical})
reporting.render_estimates(
    {h: table.loc[names].rename({DINOV2: "6 slots"}) for h, table in columns.items()},
    "Means over the three seeds, on the standard benchmark.",
)

# %% [markdown]
# ## The claims
#
# Claims 1 to 4 are published, and 5 to 7 are implied. Each is split into gaps that it says are positive, in points of
# mean AUROC unless it names another measure, and is judged by [the rules](../book/index.md#the-scoreboard). The intervals
# cover the test images and, by Student's t, three seeds. The share of typical images falls as the classes grow, so
# the claims about the co-occurrence table use the run with the fewest.

# %% tags=["remove-input"]
render_claims(claims)

# %% [markdown]
# ## Speed

# %% tags=["remove-input"]
speed = runs.recorded("speed", "paths")
speed_parameters, timings = speed.info["parameters"], speed.tables["timings"]
REFERENCE, OURS = "The paper's step", "Ours, a view an epoch"
TWO_VIEWS = "Ours, two views"
names = {REFERENCE: "papers-step-seed-1", OURS: "fast-step-4-views-seed-1"}
names[TWO_VIEWS] = "fast-step-2-views-seed-1"
names |= {f"{OURS}, seed {n}": f"fast-step-4-views-seed-{n}" for n in (2, 3)}
variants = {label: runs.recorded("oco", name) for label, name in names.items()}
parameters = variants[OURS].info["parameters"]
minutes = {
    label: record.info["results"]["training_seconds"]["training"] / 60
    for label, record in variants.items()
}
display(
    Markdown(
        f"[Timed side by side](speed_findings.ipynb) at the paper's sizes, in float32 on {speed.info['results']['threads']} "
        f"CPU cores, with a batch of {speed_parameters['slot_batch']}. Our step reads "
        f"cached tokens and reconstructs {speed_parameters['positions']} of them per image.\n\n"
        + reporting.format_speedups(timings[timings.path == "OCO step"])
        + f"\n\nDoes the approximation cost anything? We trained both ways from the same weights and batches, at the "
        f"paper's sizes, for {parameters['epochs']} epochs on {parameters['classes']} classes without pretraining. The "
        f"paper's way, with new crops in every epoch and every position, took {minutes[REFERENCE]:.1f} minutes on one core, and "
        f"ours {minutes[OURS]:.1f}, not counting the filling of the cache."
    )
)
columns = {}
for metric, heading in (METRICS | {ACCURACY: "ID accuracy"}).items():
    # The mean is over the OOD sets.
    means = {v: oco.bootstrap_record(r, metric).mean() for v, r in variants.items()}
    for label in (OURS, TWO_VIEWS):
        means[f"{label}, minus the paper's"] = means[label] - means[REFERENCE]
    columns[heading] = evaluation.summarise_replicates(pd.DataFrame(means).T)
reporting.render_estimates(
    columns,
    "The first three rows share a seed; the next two show how much a seed matters. The intervals cover the "
    "test images alone.",
)

# %% [markdown]
# With a cached view for each epoch, the two variants see nearly the same crops, and only the sampled positions
# differ. With two views, the cache also reduces augmentation. The main DINOv2 runs have two, which may cost OCO
# some AUROC there too. We added the runs with more views after seeing that loss.

# %% [markdown]
# ## How this differs from the paper

# %% tags=["remove-input"]
parameters = records[DINOV2][0].info["parameters"]
CHANGED = ["pretraining_epochs", "epochs", "views", "seen", "positions"]
dino_changes = ", ".join(
    f"`{key}` {records[oco.DINO][0].info['parameters'][key]}" for key in CHANGED
)
dropped = {name: count for name, count in results[DINOV2]["dropped"].items() if count}
Markdown(
    f"- **Fewer classes and images.** ID is every tenth ImageNet class, with {counts['train']:,} training and "
    f"{counts['imagenet']:,} test images, all from ImageNet's training set. The backbones saw those, without "
    "labels. The OOD sets are "
    + ", ".join(f"`{name}` ({counts[name]:,})" for name in oco.OOD_SETS)
    + f". The second has {parameters['held_out']} images of each other class. We dropped OOD images that are labelled "
    "as an ID class: "
    + " and ".join(f"{count} from `{name}`" for name, count in dropped.items())
    + ". See [the data](../book/data.md).\n"
    "- **A milder shift.** Nothing substitutes for ImageNet-R, which is most of the published shifted images.\n"
    f"- **Shorter pretraining.** {parameters['pretraining_epochs']} epochs on {counts['unlabelled']:,} COCO images, "
    f"unflipped, at a learning rate of {parameters['pretraining_rate']:g}; the paper has 200 on all of COCO. Our three seeds "
    "start from one pretraining, as theirs would, so the intervals do not cover it.\n"
    f"- **Shorter training.** {parameters['epochs']} epochs in batches of {parameters['batch_size']}, at a learning rate of "
    f"{parameters['rate']:g}. Instead of drawing new crops, epochs cycle through {parameters['views']} cached views of each "
    f"image, and the table is built from the last.\n"
    f"- **A cheaper step.** The decoder is {parameters['decoder_width']} wide, not 2,048. In each step the slots see "
    f"{parameters['seen']} random patches of an image, and {parameters['positions']} are reconstructed. In testing they see all.\n"
    f"- **DINO** learns more slowly, and has {dino_changes}. The 20-class runs have "
    f"{records[oco.TWENTY_CLASSES][0].info['parameters']['epochs']} epochs.\n"
    "- **Precision.** The backbone and the training are in bfloat16, the slots in testing in float32, and the "
    "scores in float64.\n"
    f"- **Choices.** These settings, and each run's best epoch, were chosen by the accuracy and the masks on "
    f"{counts['tune']} validation ID images, never by an OOD score. But we had seen test results of a few earlier runs when we raised the learning rate, made the paper's loss the default and gave DINO its own settings. The baselines have "
    "[our default options](../book/detectors.md); the published ones are not stated. CoRP's are its authors' for ResNet-50, and suit these backbones badly.\n"
    "- **Never run:** the `full` scale beyond a miniature, and anything on a GPU."
)
