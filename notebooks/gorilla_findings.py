# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The Invisible Gorilla Effect: the findings
#
# {cite:t}`anthony2026gorilla` report that out-of-distribution (OOD) detectors detect an artefact more often when its
# colour is *similar* to that of the classifier's region of interest, here a skin lesion. Real groups of artefacts
# differ in more than colour, so we also compare *colour counterfactuals*: the same real artefact in several colours.
# Every number here is computed from recorded runs of [the experiment](gorilla.ipynb), or is *published*: read from the
# authors' poster. They are in per cent, with 95% confidence intervals over both images and models. A *gap* is the AUROC
# for similar colours minus that for dissimilar ones, so the paper's effect is a **positive gap**.

# %% tags=["remove-input"]
import pandas as pd
from IPython.display import Image, Markdown, display

from oodlib import evaluation, reporting, runs
from oodlib._core.validation import split_list
from oodlib.book import notebook
from oodlib.book.findings import gorilla
from oodlib.book.findings.claims import format_tally, render_claims
from oodlib.book.findings.gorilla import (
    CONFIDENCE,
    COUNTERFACTUALS,
    FEATURE,
    INKS,
    MAIN,
)
from oodlib.reporting import plots
from oodlib.reporting.display_names import GORILLA_FAMILIES, get_display_name

plots.use_theme()
SEED_COUNTS = {
    "resnet18": 5,
    "light": 5,
    "heavy": 5,
    "scratch": 3,
    "vgg16": 1,
    "vit": 1,
}
SEED_COUNTS |= {"heart": 3, "dark-heart": 3}
GROUPS = ("similar", "dissimilar")
METHODS = [name for family in GORILLA_FAMILIES.values() for name in family]
records = {
    setting: [runs.recorded("gorilla", f"{setting}-seed-{s}") for s in range(count)]
    for setting, count in SEED_COUNTS.items()
}
parameters = {
    setting: seeds[0].info["parameters"] for setting, seeds in records.items()
}
results = records[MAIN][0].info["results"]
published = runs.published("gorilla")
ALIASES = {"MCP": "msp", "RejectClass": "reject-class"}
ALIASES["OutlierExposure"] = "outlier-exposure"
published["name"] = published.method.map(ALIASES).fillna(published.method.str.lower())

findings = gorilla.Findings(records)
claims, curve_methods = findings.evaluate_claims(), findings.curve_methods
accuracies = {setting: findings.bootstrap_accuracy(setting) for setting in records}


def get_published(benchmark: str, key: str, table: str = "poster4") -> pd.DataFrame:
    rows = published[
        published.table.str.startswith(table) & (published.benchmark == benchmark)
    ]
    aurocs = rows.pivot(index="name", columns="group", values="value") / 100
    aurocs["gap"] = aurocs.similar - aurocs.dissimilar
    return gorilla.add_family_means(aurocs[[key]]).rename(columns={key: "value"})


def summarise_gaps(
    benchmark: str, methods: list[str], setting: str = MAIN
) -> pd.DataFrame:
    return findings.summarise_group(setting, benchmark, "gap", methods)


def format_gap(
    benchmark: str, method: str = "mahalanobis", setting: str = MAIN
) -> str:
    estimate = summarise_gaps(benchmark, [method], setting).iloc[0]
    return reporting.format_estimate(estimate, signed=True)


def format_mean(by_seed: list, signed: bool = True) -> str:
    return reporting.format_estimate(gorilla.estimate_mean(by_seed), signed)


def summarise_rows(rows: dict[str, list]) -> pd.DataFrame:
    return pd.DataFrame({name: gorilla.estimate_mean(rows[name]) for name in rows}).T


# %% [markdown]
# ## In short

# %% tags=["remove-input"]
display(notebook.render_scale_label(parameters[MAIN]["scale"]))
published_gap = get_published("isic_ink", "gap").value["mahalanobis"]
DISTANCES = ["to_region", "to_background"]
Markdown(
    f"- **On real colour charts** the feature detectors' mean gap is {format_gap('real chart', FEATURE)}, and the "
    f"confidence detectors' {format_gap('real chart', CONFIDENCE)}.\n"
    f"- **On counterfactuals,** where only colour differs, Mahalanobis's gap is {format_gap(COUNTERFACTUALS)} for ink, against the published "
    f"{reporting.format_percent(published_gap, signed=True)} on real ink. For the same charts in the lesion's colour and in black it is "
    f"{format_gap('recoloured chart')}. Trained from scratch, its gap for ink is {format_gap(COUNTERFACTUALS, setting='scratch')}.\n"
    f"- **Over a grid of colours,** its AUROC changes by "
    f"{format_mean(findings.bootstrap_slope('laid ink', 'mahalanobis', True, DISTANCES))} per 100 RGB levels "
    "of distance from the lesion's colour, at equal contrast with the skin.\n"
    f"- **Projection** changes its AUROC for dissimilar ink by {format_mean(findings.bootstrap_projection('dissimilar'))}.\n"
    f"- {format_tally(claims)} **These runs neither confirm nor refute the paper.** Our classifiers are small and weak "
    f"(balanced accuracy {format_mean(accuracies[MAIN], signed=False)}), the counterfactuals' colours are synthetic, and we have no real red ink."
)

# %% [markdown]
# ## The artefacts
#
# The classifiers tell benign lesions from malignant ones, and train only on images without an artefact. This copy of
# ISIC 2017 {cite:p}`codella2018isic` has real charts of both groups, but no red ink, which is the paper's one similar
# ink. So we derive a mask of each real artefact, and make three kinds of ink counterfactual:
#
# - *recoloured*: real purple ink, given another colour in its original image;
# - *composited* (`laid` in the sets' names): the same artefacts on clean held-out images, so that nothing else is OOD;
# - *low-opacity* (`faint`): composited at a third of the opacity, nearer to how real ink looks.
#
# *Ink counterfactuals* below is the mean of the three. Red is the similar colour; green, purple and black are the dissimilar. The
# poster gives no RGB values for its inks, so ours are our own choice, and stronger than real ink.

# %% mystnb={"image": {"alt": "Derived masks of real ink and charts, each in its mean colour"}} tags=["remove-input"]
display(Image(records[MAIN][0].folder / "figures" / "masks.png", width=550))

# %% [markdown]
# These are evenly spaced masks, not chosen ones, each in its artefact's mean colour. Those of black ink also catch
# rulers and shadows, and are not used for counterfactuals. The images themselves may not be published here; a `subset` build of the
# experiment shows them.
#
# Real ink is translucent, so by the mean colour under our masks it can lie nearer to the lesion than the charts that the
# paper calls similar. We keep the paper's groups all the same.

# %% tags=["remove-input"]
sets = findings.average_sets(MAIN)
sets = sets[
    sets.benchmark.str.match("real|laid ink|faint")
    & (sets.group != "grid")
    & (sets.images > 1)
]
lesion = ", ".join(f"{level:.0f}" for level in results["region"])
published_lesion = published[published.table == "poster2_roi"].value
Markdown(
    f"The mean lesion is RGB ({lesion}); the paper's is ({', '.join(f'{v:.0f}' for v in published_lesion)}). "
    "Distances are in RGB levels.\n\n"
    "| Set | The paper's group | Images | Area | From lesion | From skin |\n|---|---|--:|--:|--:|--:|\n"
    + "\n".join(
        f"| {r.Index} | {r.group} | {r.images:.0f} | {r.area:.0%} | {r.to_region:.0f} | {r.to_background:.0f} |"
        for r in sets.itertuples()
    )
)

# %% [markdown]
# ## Similar against dissimilar

# %% mystnb={"image": {"alt": "AUROC of each detector for similar and dissimilar colours, on ink counterfactuals and on real charts"}} tags=["remove-input"]
plots.plot_similarity_groups(
    {
        benchmark.capitalize(): {
            g: findings.summarise_group(MAIN, benchmark, g, METHODS) for g in GROUPS
        }
        for benchmark in (COUNTERFACTUALS, "real chart")
    }
)

# %% [markdown]
# An AUROC below the dotted line ranks images with artefacts as *more* in-distribution (ID) than clean ones; no sign is
# flipped. There, a positive gap only means that the similar colour moves the score less. The
# published values are read off the poster's plots. Its families hold more detectors than ours, so its means here are
# over the same ones.

# %% tags=["remove-input"]
rows = [f"{family} family" for family in GORILLA_FAMILIES] + METHODS
columns = {
    "Ink counterfactuals": summarise_gaps(COUNTERFACTUALS, rows),
    "Published, ink": get_published("isic_ink", "gap").reindex(rows).dropna(),
    "Real charts": summarise_gaps("real chart", rows),
    "Published, charts": get_published("isic_chart", "gap").reindex(rows).dropna(),
}
display(reporting.render_estimates(columns, "Gaps in AUROC.", missing="–"))
aurocs = {
    benchmark: pd.concat(
        {
            key: findings.summarise_group(MAIN, benchmark, key, ["mahalanobis"])
            for key in findings.bootstrap_groups(MAIN, benchmark)
        }
    ).droplevel(1)
    for benchmark in (
        *INKS,
        "recoloured chart",
        "laid chart",
        "real chart",
        "real ink",
    )
}
for name, benchmark in (("ink", "isic_ink"), ("charts", "isic_chart")):
    aurocs[f"published, {name}"] = pd.DataFrame(
        {g: get_published(benchmark, g).loc["mahalanobis"] for g in (*GROUPS, "gap")}
    ).T
table = pd.concat(aurocs).rename(index=str.capitalize, level=0)
columns = {
    g.capitalize(): table.xs(g, level=1) for g in ("dissimilar", "similar", "gap")
}
reporting.render_estimates(
    columns, "Mahalanobis's AUROC on each kind of artefact.", missing="no images"
)

# %% tags=["remove-input"]
fprs = [
    evaluation.bootstrap_similarity_groups(
        r.scores[r.scores.method.isin(curve_methods)],
        r.tables["sets"],
        "laid ink",
        "fpr80_id",
    )
    for r in records[MAIN]
]
by_group = {g.capitalize(): [by_key[g] for by_key in fprs] for g in GROUPS}
reporting.render_estimates(
    {
        g: gorilla.summarise_seeds(by_group[g], curve_methods).clip(0, 1)
        for g in by_group
    },
    "The paper's other metric, on composited ink: the fraction of OOD images accepted when 80% of ID images are (FPR80, ID positive).",
)

# %% [markdown]
# ## AUROC as a function of colour
#
# Each point is the same artefacts on the same clean images, in that point's colour: a grid over the RGB cube. The
# four inks are there too, on more of the images.

# %% mystnb={"image": {"alt": "AUROC of four detectors against the distance of composited ink's colour from the lesion's"}} tags=["remove-input"]
panels = {
    get_display_name(method): findings.summarise_curve(MAIN, "laid ink", method)
    for method in curve_methods
}
plots.plot_colour_curves(
    panels, "to_region", "RGB distance of composited ink from the mean lesion"
)

# %% tags=["remove-input"]
published_inks = published.query(
    "table == 'poster2_ink_colours' and name == 'mahalanobis'"
).set_index("group")
columns = {
    ink.capitalize(): findings.summarise_curve(MAIN, ink, "mahalanobis")
    .set_index("colour")
    .loc[published_inks.index]
    for ink in INKS
}
reporting.render_estimates(
    columns | {"Published, real ink": published_inks[["value"]] / 100},
    "Mahalanobis's AUROC for each ink.",
)

# %% [markdown]
# A colour far from the lesion's may also be far from the skin's, and so simply have more contrast. Regressing on both
# distances, over the grid, separates the two. The paper's effect would be a negative first column.

# %% tags=["remove-input"]
benchmarks = "laid ink", "recoloured ink", "laid chart", "recoloured chart"
columns = {
    f"From the {origin}": summarise_rows(
        {
            f"{get_display_name(m)}, {b}": findings.bootstrap_slope(b, m, True, order)
            for m in curve_methods[:2]
            for b in benchmarks
        }
    )
    for origin, order in (("lesion", DISTANCES), ("skin", DISTANCES[::-1]))
}
reporting.render_estimates(
    columns,
    "Change in AUROC per 100 RGB levels of one distance, with the other held fixed.",
)

# %% [markdown]
# ## Other layers, and other networks
#
# The paper searched over layers, and we do not know how it picked those that it reports. We fixed the network's second
# stage beforehand, and show the others.

# %% tags=["remove-input"]
by_layer = {}
for method in curve_methods[:3]:
    names = {
        method if s == findings.layer else f"{method}@{s}": s
        for s in results["stages"]
    }
    table = summarise_gaps(COUNTERFACTUALS, list(names))
    by_layer[get_display_name(method)] = table.rename(index=names)
caption = "Gaps on ink counterfactuals, at each stage of the ResNet-18."
display(reporting.render_estimates(by_layer, caption))

NETWORKS = {
    MAIN: "ResNet-18",
    "scratch": "ResNet-18 from scratch",
    "vgg16": "VGG16",
    "vit": "ViT-B/32",
}
columns = {
    heading: pd.DataFrame(
        {
            text: summarise_gaps(benchmark, [method], s).iloc[0]
            for s, text in NETWORKS.items()
        }
    ).T
    for heading, benchmark, method in (
        ("Mahalanobis", COUNTERFACTUALS, "mahalanobis"),
        ("Feature family", COUNTERFACTUALS, FEATURE),
        ("Confidence family", COUNTERFACTUALS, CONFIDENCE),
        ("Feature family, real charts", "real chart", FEATURE),
    )
}
display(
    reporting.render_estimates(
        columns,
        "Gaps on ink counterfactuals, and in the last column on real charts. A single model's interval uses the ResNets' between-model variance.",
    )
)
fold_count, changes = SEED_COUNTS["scratch"], {}
for method in ("mahalanobis", FEATURE):
    scratch, pretrained = (
        findings.bootstrap_method(setting, COUNTERFACTUALS, "gap", method)[
            :fold_count
        ]
        for setting in ("scratch", MAIN)
    )
    changes[method] = format_mean(gorilla.subtract_by_seed(scratch, pretrained))
Markdown(
    f"On the same {fold_count} folds, and at a balanced accuracy of only {format_mean(accuracies['scratch'], signed=False)}, "
    f"training from scratch changes Mahalanobis's gap by {changes['mahalanobis']}, and the feature family's by {changes[FEATURE]}."
)

# %% [markdown]
# ## The bright and the dark heart
#
# Here the classifier detects enlarged hearts in chest X-rays {cite:p}`wang2017chestxray`, and the artefact is a grey
# square. A second classifier sees every heart darkened. If the region of interest decides, the two curves have
# opposite slopes.

# %% mystnb={"image": {"alt": "AUROC against the brightness of a square, for classifiers trained with bright and with dark hearts"}} tags=["remove-input"]
HEARTS = {"heart": "bright heart", "dark-heart": "dark heart"}
panels = {
    f"{get_display_name(method)}, {text}": findings.summarise_curve(
        setting, "square", method, curve_methods[:2]
    )
    for method in curve_methods[:2]
    for setting, text in HEARTS.items()
}
plots.plot_colour_curves(panels, "red", "Brightness of the square")

# %% [markdown]
# ## The mechanism
#
# $I_k$ is how well principal component $k$ alone separates similar artefacts from dissimilar ones. The paper's
# explanation needs it to grow with the component's variance. The dotted line is the 95th percentile of $I_k$ when the
# group labels are permuted.

# %% mystnb={"image": {"alt": "Importance of each principal component against its variance, at each stage, on real charts"}} tags=["remove-input"]
spectra = pd.concat([record.tables["components"] for record in records[MAIN]])
by_layer = spectra[spectra.benchmark == "real chart"].groupby("layer", sort=False)
display(plots.plot_components(dict(iter(by_layer)), columns=3))
rho = published.query("metric == 'spearman_rho'").value.item()
Markdown(
    f"The figure has all five models, on real charts. Below is Spearman's correlation, with the p-value of a "
    f"permutation test. The published value is {rho}.\n\n| Stage | Real charts | Recoloured ink |\n|---|---|---|\n"
    + "\n".join(
        f"| `{stage}` | "
        + " | ".join(
            findings.evaluate_components(b, stage)[1]
            for b in ("real chart", "recoloured ink")
        )
        + " |"
        for stage in results["stages"]
    )
)

# %% [markdown]
# ## The two mitigations
#
# One retrains with light or heavy colour jitter. The other projects out the five components of highest $I_k$, chosen
# on real charts and tested here on ink; its controls remove five at random, or the five of highest variance. A
# projection leaves the classifier, and so its accuracy, as it was.

# %% mystnb={"image": {"alt": "Both AUROCs of five detectors on ink counterfactuals under jitter and projection, beside the classifier's accuracy"}} tags=["remove-input"]
MITIGATIONS = {
    "Baseline": (MAIN, ""),
    "Light jitter": ("light", ""),
    "Heavy jitter": ("heavy", ""),
    "Projection": (MAIN, "+projection"),
    "Random five": (MAIN, "+random"),
    "Top variance": (MAIN, "+variance"),
}
projected = split_list(parameters[MAIN]["projected"])


def summarise_mitigations(method: str, key: str) -> pd.DataFrame:
    rows = {
        text: findings.summarise_group(
            s, COUNTERFACTUALS, key, [method + suffix]
        ).iloc[0]
        for text, (s, suffix) in MITIGATIONS.items()
    }
    return pd.DataFrame(rows).T


panels = {
    get_display_name(m): {g: summarise_mitigations(m, g) for g in GROUPS}
    for m in projected
}
table = summarise_rows({text: accuracies[s] for text, (s, _) in MITIGATIONS.items()})
panels["Balanced accuracy"] = {"accuracy": table}
plots.plot_similarity_groups(
    panels, "AUROC on ink counterfactuals, and ID accuracy (%)", columns=3
)

# %% tags=["remove-input"]
columns = {
    text: summarise_rows(
        {
            m: findings.bootstrap_projection("dissimilar", m, suffix[1:])
            for m in projected
        }
    )
    for text, (_, suffix) in MITIGATIONS.items()
    if suffix
}
values = get_published("isic_ink", "dissimilar", "poster6_projection").value
columns["Published"] = pd.DataFrame(
    {"value": {m: values[f"{m}+projection"] - values[m] for m in projected}}
)
caption = "Change in the AUROC for dissimilar ink counterfactuals."
display(reporting.render_estimates(columns, caption))
columns = {
    text: summarise_gaps(COUNTERFACTUALS, [FEATURE, *GORILLA_FAMILIES["Feature"]], s)
    for text, (s, suffix) in MITIGATIONS.items()
    if not suffix
}
reporting.render_estimates(columns, "Gaps on ink counterfactuals.")

# %% [markdown]
# ## The claims
#
# Each claim is judged by [the rules](../book/index.md#the-scoreboard). All use the pretrained ResNet-18. The checks, the layer and
# the counterfactuals' colours were fixed before any score of a real artefact was seen, with one correction since: claim 8
# compares absolute gaps, so that one which changes its sign and grows does not count as shrunk.
#
# Claim 8 makes many comparisons, so it uses 99% intervals. For claim 10,
# note that Mahalanobis has no positive gap here to shrink.

# %% tags=["remove-input"]
render_claims(claims)

# %% [markdown]
# ## How our runs differ

# %% tags=["remove-input"]
CLASSIFIERS = NETWORKS | {
    "light": "ResNet-18, light jitter",
    "heavy": "ResNet-18, heavy jitter",
}
CLASSIFIERS |= {setting: f"ResNet-18, {text}" for setting, text in HEARTS.items()}
lines = [
    "| Classifier | Models | Image size | Epochs | Balanced accuracy | The weakest model |",
    "|---" * 6 + "|",
]
for setting, text in CLASSIFIERS.items():
    by_model = evaluation.summarise_replicates(pd.DataFrame(accuracies[setting]))
    lowest = reporting.format_estimate(by_model.loc[by_model.value.idxmin()])
    if len(by_model) > 1:
        cells = f"{format_mean(accuracies[setting], signed=False)} | {lowest}"
    else:
        cells = f"{lowest} | "
    lines.append(
        f"| {text} | {len(by_model)} | {parameters[setting]['side']} | {parameters[setting]['epochs']} | {cells} |"
    )
table = published[published.table.str.startswith("poster4")]
unimplemented = sorted(set(table.method[~table.name.isin(METHODS)]), key=str.lower)
scored = {
    text: set(records[s][0].scores.method.unique()) for s, text in NETWORKS.items()
}
skipped = {
    text: [get_display_name(m) for m in METHODS if m not in scored[text]]
    for text in scored
}
Markdown(
    "\n".join(lines)
    + f"""

- **Sources.** We worked from the poster, the abstract and the authors' code, and not the full paper. Claims 4, 5, 6 and 9
  are from a third party's summary.
- **Less data and training.** Each model has about {results["images"]["train"]} training images. The paper trains
  from scratch with SGD for 600 epochs at 224 pixels, with 25 seeds. We fine-tune pretrained weights with AdamW, except
  in the runs from scratch: ImageNet's, and for the ViT CLIP's. The ResNet's learning rate was selected on images with
  rulers, which no result uses; the other networks' were not tuned, and the runs from scratch keep the ResNet's. A model near 50% has learned little of any region of
  interest, so its gaps say little about the paper's idea.
- **Labels.** Which images are clean or inked is from Anthony et al. and Bissoto et al. ([credits](../book/data.md)).
  Most charts' colours are model-labelled, and they are not limited to the paper's small charts.
- **Lesions.** ISIC 2017 holds some lesions twice, under two names. We paired them by matching their pixels, and no fold
  or bootstrap replicate splits a pair that we found. This copy names no patients.
- **X-rays** are the NIH's, not CheXpert's, and are not screened for support devices. Every image has the same ellipse
  darkened, since only enlarged hearts have a box.
- **Detectors.** {len(METHODS)} of the paper's {len(METHODS) + len(unimplemented)} are implemented, at one setting each, where the
  paper searched over many. Not implemented: {", ".join(unimplemented)}. [The manual](../book/artefacts.md) has our
  choices. Skipped for time: {"; ".join(f"{', '.join(names)} ({text})" for text, names in skipped.items() if names)}.
- **Statistics.** Five models are too few for the paper's Wilcoxon test ever to reach 5%. Our intervals resample lesions
  or patients, each with all its counterfactuals, and add Student's t over the models. They take the masks as given.
- **Never run:** MVTec AD on real images, the paper's ISIC lists, and its risk-coverage measure.
"""
)
