# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Speed: the findings
#
# We set out to be at least twice as fast as the best alternative on every path. This page shows where we met that
# target, and the bottleneck where we did not. Every number comes from recorded runs of [the side-by-side notebook](speed.ipynb)
# and of [the one on scale](speed_scale.ipynb).

# %% tags=["remove-input"]
import pandas as pd
from IPython.display import Markdown, display

from oodlib import detectors, reporting, runs
from oodlib.book import notebook
from oodlib.book.findings import speed
from oodlib.reporting import plots
from oodlib.reporting.display_names import get_display_name

plots.use_theme()
record, scale_record, book_record = (
    runs.recorded("speed", name) for name in ("paths", "scale", "book")
)
machine, parameters = record.info["results"], record.info["parameters"]
timings = record.tables["timings"]
large_size, small_size = timings[timings.path == "All detectors"]["size"]
large_set, small_set = timings[timings.path == "Rerun"]["size"]

small_sizes = small_size, small_set
main, small = speed.compute_speedups(timings, small_sizes)
earlier, avx2 = (
    speed.compute_speedups(other.tables["timings"], small_sizes)[0]
    for other in (runs.recorded("speed", f"paths-{n}") for n in ("earlier", "avx2"))
)
missed = speed.find_missed_targets(main)
BFLOAT16_PATH = "Folders, bfloat16"

rows = scale_record.tables["rows"]
largest = rows[rows.rows == rows.rows.max()].set_index("method")
latencies = pd.concat(r.tables["waits"] for r in (scale_record, book_record))
latencies = latencies.set_index("what").seconds


def format_speedup(path: str) -> str:
    """Return the speedup of `path` as text."""
    return f"{main.ratio[path]:.3g}×"


def format_seconds(value: float) -> str:
    """Return a duration in minutes, seconds or milliseconds."""
    if value >= 120:
        return f"{value / 60:.1f} min"
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.2g} ms"


def render_timings(speedups: pd.DataFrame) -> object:
    """Return a table of each path's times, speedup and hotspot."""
    hotspots = speedups.hottest.str.split(".").str[-1]
    columns = {
        "Baseline": speedups.baseline.map(format_seconds),
        "Ours": speedups.ours.map(format_seconds),
        "Ratio": speedups.ratio.map("{:.3g}×".format),
        "Our hotspot": (hotspots + speedups.share.map(", {:.0%}".format)).fillna(""),
    }
    return reporting.render_text_table(pd.DataFrame(columns))


notebook.render_scale_label(parameters["scale"])

# %% [markdown]
# ## In short

# %% tags=["remove-input"]
Markdown(
    f"""
- **The machine** has {machine["threads"]} cores of an {machine["cpu"]}, with {machine["instructions"]} and
  {"with" if machine["bfloat16"] else "without"} bfloat16. **Nothing has run on a GPU.**
- **Training** gains the most: a step is {format_speedup("LoCoOp step")} faster than the paper's for LoCoOp, and
  {format_speedup("OCO step")} for OCO. VOS's outliers are sampled {format_speedup("VOS outliers")} faster.
- **The detectors** that pytorch-ood also has are together {format_speedup("All detectors")} faster than in pytorch-ood, mostly through the two
  Gaussian ones.
- **From image directories to a results table** we are only {format_speedup("Folders, float32")} as fast as pytorch-ood at its best, as the same network dominates
  both. A second table, from the cache, is {format_speedup("Rerun")} faster than the first.
- **Of {len(main)} targets, {len(missed)} are missed:** {"; ".join(missed.index)}. [Other runs](#other-runs) show how much the ratios vary.
- **At ImageNet's size,** {len(largest)} detectors fit on {rows.rows.max():,} rows in at most {largest["bytes"].max() / 1e9:.1f} GB.
"""
)

# %% [markdown]
# ## Side by side

# %% mystnb={"image": {"alt": "How many times faster each path is than its baseline, beside its target"}} tags=["remove-input"]
errors = main.drop(BFLOAT16_PATH, errors="ignore").filter(like="error").max()
display(
    plots.plot_speedups(main.sort_values("ratio", ascending=False)),
    Markdown(
        f"In float32 unless stated otherwise. The detectors use synthetic embeddings: {large_size}. The image directories have {large_set}, or {small_set} "
        f"with one pass per detector. Each time is the median of {parameters['repeats']} runs, or of fewer once they exceed ten seconds; the "
        f"directories are timed once. The two implementations agree: standardised scores to {errors.score_error:.0e}, AUROCs to "
        f"{errors.auroc_error:.0e}, gradients to {errors.gradient_error:.0e} and VOS's mean radius to {errors.radius_error:.1%}."
    ),
)

# %% tags=["remove-input"]
render_timings(main)

# %% [markdown]
# ### Remaining bottlenecks

# %% tags=["remove-input"]
searches = main.loc[["KNN", "NNGuide"]]
bfloat16_note = (
    f"bfloat16 shortens the forward pass, but changed an AUROC by {100 * main.auroc_error[BFLOAT16_PATH]:.2f} points where we "
    "allow 0.1, so it is not `extract`'s default."
    if machine["bfloat16"]
    else ""
)
Markdown(
    f"""
- **An exact search is one matrix product,** which both implementations must compute; ours is called `mkldnn_convolution`. It is
  {main.share["NNGuide"]:.0%} of our NNGuide. The two searches' products alone take {format_seconds((searches.ours * searches.share).sum())},
  where the target for all detectors allows {format_seconds(main.baseline["All detectors"] / main.target["All detectors"])}.
- **ViM's covariance,** `scatter`, is {main.share["ViM"]:.0%} of its time. We sum and decompose it in float64, at half the speed of
  pytorch-ood's float32, because the residual lies along its *smallest* principal components. When fitted with other detectors it is computed only once.
- **The network** is about {machine["network_share"][large_set]:.0%} of our time from image directories to a results table. Decoding shares its cores, in both
  implementations. {bfloat16_note}
"""
)

# %% [markdown]
# ### On small inputs

# %% tags=["remove-input"]
slower = speed.find_missed_targets(small)
overhead = (slower.ours - slower.baseline).sort_values()
display(
    Markdown(
        f"With {small_size}, and {small_set}, we aimed never to be slower. On {len(slower)} of these {len(small)} paths we are, by a median of "
        f"{format_seconds(overhead.median())} and at most {format_seconds(overhead.iloc[-1])} ({overhead.index[-1]}). That is the cost of validating the "
        "input, and of statistics in float64."
    ),
    render_timings(small),
)

# %% [markdown]
# ## Other runs
#
# The machine is shared. The earlier run was made on it an hour before, ahead of a change to how means and scores are gathered. The
# last column is from another machine, with AVX2 alone, and from before ReAct, ViM, the covariance and the searches were tuned.

# %% tags=["remove-input"]
ratios = pd.DataFrame(
    {
        "Target": main.target,
        "This run": main.ratio,
        "Earlier": earlier.ratio,
        "AVX2": avx2.ratio,
    }
).loc[main.index]
same_kernel_ratios = main.same_kernels / main.ours
display(
    reporting.render_text_table(
        ratios.map("{:.3g}×".format, na_action="ignore").fillna("not run")
    ),
    Markdown(
        f"So a ratio near its target may fall either way. pytorch-ood's DICE took {format_seconds(main.baseline['DICE'])} in this run and "
        f"{format_seconds(earlier.baseline['DICE'])} in the earlier one, so its ratio here is optimistic, as is the total's. Part of our gain is a matrix "
        f"product that uses AVX-512. When the baseline uses it too, a step is {same_kernel_ratios['LoCoOp step']:.3g}× faster for LoCoOp and "
        f"{same_kernel_ratios['OCO step']:.3g}× for OCO."
    ),
)

# %% [markdown]
# ## At ImageNet's size

# %% mystnb={"image": {"alt": "Time to fit and peak memory of each detector against the number of training rows"}} tags=["remove-input"]
scale_parameters = scale_record.info["parameters"]
totals = rows.groupby("rows").fit.sum()
unmeasured = [
    get_display_name(name)
    for name in detectors.names()
    if name not in largest.index and detectors.create(name).fit_needs is not None
]
display(
    plots.plot_scaling(rows),
    Markdown(
        f"A line for each detector, on synthetic rows of {scale_parameters['width']} dimensions and {scale_parameters['classes']:,} classes that are "
        f"memory-mapped from the cache; the three highest are named. Memory is the whole process's peak, against a limit of 8 GB. "
        f"All together fit in {format_seconds(totals.iloc[-1])}, which is {totals.iloc[-1] / totals.iloc[-2]:.1f} times as long as on a tenth "
        f"of the rows. Those that read intermediate layers are not measured: {', '.join(unmeasured)}."
    ),
)

# %% [markdown]
# ## Command latency
#
# `own_data` runs under papermill with ResNet-18, first with an empty cache and then for other detectors. `oodlib score` keeps
# no cache. `oodlib book` builds the whole demo, downloads aside.

# %% tags=["remove-input"]
targets = {
    command: f"{format_seconds(limit)}: {speed.classify_latency(command, latencies[command])}"
    for command, limit in speed.LATENCY_TARGETS.items()
}
reporting.render_text_table(
    pd.DataFrame({"Time": latencies.map(format_seconds), "Target": targets})
    .loc[latencies.index]
    .fillna("")
)

# %% [markdown]
# ## GPUs and clusters

# %% tags=["remove-input"]
throughput = scale_record.info["results"]["device"]
rates = " and ".join(
    f"{rate:.1f} {name.replace(',', ' in')}"
    for name, rate in throughput.items()
    if name.startswith("images")
)
Markdown(
    f"""
The targets for one H100 are 6,000 images per second from JPEG files through ViT-B/16, and 12 ms for a LoCoOp step on 1,000 classes.
**Neither has been measured.** This CPU gives {rates},
and takes {format_seconds(throughput["LoCoOp step, ms"] / 1000)} for the step.
"""
)

# %% [markdown]
# | | State |
# |---|---|
# | Features, detectors and the four training loops keep their tensors on the device | Tested against a mock device that rejects mixed-device operations; never on a GPU |
# | JPEG decoding on the GPU, in bfloat16 | Its orientation, colours and resizing are tested against Pillow's with TorchCodec's CPU decoder; never on a GPU |
# | LoCoOp's text tower as a CUDA graph | Never run |
# | Several processes | Tested with two on the CPU; never on several GPUs or machines |
# | Sweeps on Slurm | Run on one node, and resumed after a job was cancelled |
#
# [Run at scale](../book/scale.md) has the commands, among them the one that measures your GPU.
