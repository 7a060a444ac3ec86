"""One fold of a task: artefact-free training and test images, and the OOD sets with artefacts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from oodlib._core.validation import check_choice, check_range
from oodlib.data.artefacts import Marked
from oodlib.data.catalogue import find_dataset, load_splits
from oodlib.data.images import Images
from oodlib.features.thumbnails import load_thumbnails
from oodlib.gorilla import masks
from oodlib.gorilla.counterfactuals import Colour, Stack, normalise_alpha, select_alpha

# Each task's dataset, by scale.
TASKS = {
    "isic": {"demo": "lesions", "subset": "isic2017", "full": "isic_archive"},
    "heart": {"subset": "nih_chest", "full": "nih_chest"},
    "dark-heart": {"subset": "nih_chest", "full": "nih_chest"},
    "pill": {"full": "mvtec_pill"},
    "metal-nut": {"full": "mvtec_metal_nut"},
}
# No RGB values are published. These keep the published order of distance from the lesion colour.
INKS = {
    "red": (190, 60, 60),
    "green": (60, 140, 90),
    "purple": (90, 50, 170),
    "black": (40, 40, 40),
}
_BRIGHT, _DARK = ("192", "224", "255"), ("0", "32", "64")
_SIMILAR = {
    "isic": {"red", "orange", "yellow", "lesion"},
    "heart": set(_BRIGHT),
    "dark-heart": set(_DARK),
    "pill": {"red"},
    "metal-nut": {"black"},
}
_MIN_AREA, _MAX_AREA, _SQUARE_AREA = 0.02, 0.3, 0.1
_DARKENING, _LOW_OPACITY = 0.7, 1 / 3
_MAX_COLOUR_SAMPLES = 500  # training images whose colours are averaged

_OodSet = tuple[str, str, Stack]  # benchmark, colour name, images
_MaskGetter = Callable[[int], np.ndarray]  # from an image's row in the dataset


@dataclass(frozen=True, eq=False)
class Study:
    """The images of one fold of a task, as :func:`study` returns them.

    Attributes:
        name: The dataset's name in the catalogue.
        train: The artefact-free training images.
        test: The artefact-free held-out images, which are the ID test set.
        pixels: The training images as (images, size, size, 3) uint8.
        sets: The OOD sets, by names such as ``laid ink, red``. A counterfactual keeps the id of
            its original.
        about: A row for each ``set``: its ``benchmark`` (``laid ink``), ``colour`` and ``group``
            (``similar``, ``dissimilar`` or ``grid``); its number of ``images``; its artefacts'
            mean ``area`` and RGB; and that colour's distances ``to_region`` and ``to_background``.
        units: The lesion or patient of each id.
        region: (3,) mean RGB of the region of interest in the training images.
        background: (3,) mean RGB of their other pixels.
    """

    name: str
    train: Images
    test: Images
    pixels: np.ndarray
    sets: dict[str, Stack]
    about: pd.DataFrame
    units: dict[str, str]
    region: np.ndarray
    background: np.ndarray

    def pooled(self, benchmark: str, group: str) -> list[str]:
        """List the sets of one benchmark and similarity group.

        Args:
            benchmark: Such as ``real chart``.
            group: ``similar``, ``dissimilar`` or ``grid``.

        Returns:
            Keys of ``sets``; none if the benchmark lacks that group.
        """
        is_selected = (self.about.benchmark == benchmark) & (self.about.group == group)
        return list(self.about["set"][is_selected])


def study(
    task: str,
    scale: str,
    seed: int = 0,
    side: int = 224,
    twins: int = 120,
    grid: int = 3,
    grid_twins: int = 60,
) -> Study:
    """Load one fold of a task, and create its colour counterfactuals.

    Args:
        task: A key of ``TASKS``.
        scale: A key of ``TASKS[task]``, which selects the dataset.
        seed: Selects the fold; see :meth:`oodlib.data.Marked.fold`.
        side: The image size in pixels, at least 32. Images are resized without cropping.
        twins: The maximum number of images in a set of counterfactuals.
        grid: The number of levels in each channel of the RGB grid, up to 8; 0 for no grid.
        grid_twins: The maximum number of images for each colour of the grid.

    Returns:
        The training, ID test and OOD images.

    Raises:
        ValueError: An argument is outside its range or choices.
        FileNotFoundError: The dataset is not installed.
    """
    check_choice("task", task, TASKS)
    check_choice(f"scale of task {task!r}", scale, TASKS[task])
    check_range("side", side, 32)
    check_range("twins", twins, 1)
    check_range("grid", grid, 0, 8)
    check_range("grid_twins", grid_twins, 1)
    name = TASKS[task][scale]
    load_splits([(name, "all")])
    marked: Marked = find_dataset(name).load_marked()  # type: ignore[union-attr]
    dataset = _ResizedDataset(marked, side, darken=task == "dark-heart")
    train, test = marked.fold(seed)
    stride = -(-len(train) // _MAX_COLOUR_SAMPLES)
    sample = dataset.create_stack(train[::stride], dataset.get_region)
    region = sample.colours().mean(axis=0)
    background = replace(sample, covers=[c == 0 for c in sample.covers]).colours().mean(axis=0)

    ood_sets = list(_iter_real_sets(dataset))
    if task == "isic":
        ood_sets += _create_skin_sets(dataset, test, ood_sets, region, twins, grid, grid_twins)
    elif "heart" in task:
        ood_sets += _create_square_sets(dataset, test, twins)
    rows, sets = [], {}
    for benchmark, colour, stack in ood_sets:
        is_grid = colour[0] == "#" or (colour.isdigit() and colour not in _BRIGHT + _DARK)
        group = "grid" if is_grid else "similar" if colour in _SIMILAR[task] else "dissimilar"
        sets[f"{benchmark}, {colour}"], colours = stack, stack.colours()
        rgb = colours.mean(axis=0) if len(colours) else np.full(3, np.nan)
        distances = np.linalg.norm(rgb - [region, background], axis=1)
        rows.append([benchmark, colour, group, len(stack), stack.areas().mean(), *rgb, *distances])
    columns = ["benchmark", "colour", "group", "images", "area", "red", "green", "blue"]
    set_table = pd.DataFrame(rows, list(sets), [*columns, "to_region", "to_background"])

    def get_images(rows: np.ndarray) -> Images:
        images, stack = marked.images.take(rows), dataset.create_stack(rows, lambda _: np.zeros(0))
        return stack.images(images.labels, images.classes)

    return Study(
        name,
        get_images(train),
        get_images(test),
        dataset.pixels[train],
        sets,
        set_table.reset_index(names="set"),
        dict(zip(marked.images.ids, marked.units.tolist(), strict=True)),
        region,
        background,
    )


class _ResizedDataset:
    """A dataset with artefact annotations, in memory at one image size."""

    def __init__(self, marked: Marked, size: int, darken: bool) -> None:
        self.marked, self.size = marked, size
        self.pixels = load_thumbnails(marked.images, size, crop=False)
        self._masks = (
            None if marked.masks is None else load_thumbnails(marked.masks, size, crop=False)
        )
        if darken:  # the mask is blurred, because a hard edge would itself be an artefact
            blurred = ndimage.gaussian_filter(self.get_region(0).astype(float), size / 64)
            gain = 1 - _DARKENING * blurred[..., None]
            self.pixels = np.array([(pixels * gain).astype(np.uint8) for pixels in self.pixels])

    def get_region(self, row: int) -> np.ndarray:
        """Return the dataset's mask of the region of interest, or else segment the lesion."""
        if self._masks is None:
            return masks.lesion_mask(self.pixels[row])
        return np.asarray(self._masks[row, ..., 0] > 127)

    def segment_artefact(self, row: int) -> np.ndarray:
        """Return the alpha mask of an image's real artefact."""
        kind, pixels, region = self.marked.artefacts[row], self.pixels[row], self.get_region(row)
        if kind == "ink":
            return masks.ink_cover(pixels, region, self.marked.colours[row])
        return normalise_alpha(masks.chart_cover(pixels, region) if kind == "chart" else region)

    def create_stack(self, rows: Any, get_alpha: _MaskGetter) -> Stack:
        ids = [self.marked.images.ids[row] for row in rows]
        return Stack(ids, [self.pixels[row] for row in rows], [get_alpha(row) for row in rows])

    def assign_alphas(self, rows: np.ndarray, alphas: Any, get_allowed: _MaskGetter) -> Stack:
        """Give each image one of the masks, and drop images where too little of it is allowed."""
        ids = self.marked.images.ids
        stack = self.create_stack(rows, lambda i: select_alpha(alphas, get_allowed(i), ids[i]))
        return stack.take(np.flatnonzero(stack.areas() >= _MIN_AREA / 2))


def _iter_real_sets(dataset: _ResizedDataset) -> Iterator[_OodSet]:
    table = pd.DataFrame({"kind": dataset.marked.artefacts, "colour": dataset.marked.colours})
    for (kind, colour), rows in table[table.kind != "none"].groupby(["kind", "colour"]):
        stack = dataset.create_stack(rows.index, dataset.segment_artefact)
        yield f"real {kind}", str(colour), stack


def _create_skin_sets(
    dataset: _ResizedDataset,
    test: np.ndarray,
    real_sets: list[_OodSet],
    lesion_colour: np.ndarray,
    max_images: int,
    grid_levels: int,
    max_grid_images: int,
) -> list[_OodSet]:
    """Return the recoloured, composited and low-opacity counterfactuals of ink and charts."""
    # Purple is the only ink that colour alone separates from hair, blood and shadow.
    inks = _merge_stacks([s for *key, s in real_sets if key == ["real ink", "purple"]])
    bluest = np.argsort(inks.colours() @ [0, 1, -1], kind="stable")
    inks = inks.take(np.sort(bluest[:max_images]))
    charts = _merge_stacks([s for key, _, s in real_sets if key == "real chart"]).spread(max_images)

    def get_skin(row: int) -> np.ndarray:
        return masks.segment_skin(dataset.pixels[row], dataset.get_region(row))

    sets: list[_OodSet] = []
    rows = test[np.linspace(0, len(test) - 1, min(max_images, len(test)), dtype=int)]
    levels = np.linspace(40, 220, grid_levels, dtype=int).tolist()
    grid: dict[str, Colour] = {"#" + bytes(rgb).hex(): rgb for rgb in product(levels, repeat=3)}
    chart_colours: dict[str, Any] = {"lesion": lesion_colour, "black": INKS["black"]}
    for kind, real, colours in (("ink", inks, INKS), ("chart", charts, chart_colours)):
        composited = dataset.assign_alphas(rows, real.covers, get_skin) if len(real) else real
        for origin, stack in (("recoloured", real), ("laid", composited)):
            for palette, limit in ((colours, max_images), (grid, max_grid_images)):
                stacks = {name: stack.spread(limit).painted(rgb) for name, rgb in palette.items()}
                sets += [(f"{origin} {kind}", name, s) for name, s in stacks.items() if len(s)]
        if kind == "ink" and len(composited):  # real ink is translucent
            translucent = replace(composited, covers=[_LOW_OPACITY * a for a in composited.covers])
            sets += [("faint ink", name, translucent.painted(rgb)) for name, rgb in INKS.items()]
    return sets


def _create_square_sets(dataset: _ResizedDataset, test: np.ndarray, limit: int) -> list[_OodSet]:
    """Return the test images with a solid square off the region of interest, by grey level."""
    rng, width = np.random.default_rng(0), round(dataset.size * _SQUARE_AREA**0.5)
    alphas = np.zeros((64, dataset.size, dataset.size))
    corners = rng.integers(dataset.size - width + 1, size=(64, 2))
    for alpha, (top, left) in zip(alphas, corners, strict=True):
        alpha[top : top + width, left : left + width] = 1
    stack = dataset.assign_alphas(test, alphas, lambda row: ~dataset.get_region(row))
    stack = replace(stack, solid=True).spread(limit)
    levels = (*_DARK, "96", "128", "160", *_BRIGHT)
    return [("square", level, stack.painted([int(level)] * 3)) for level in levels]


def _merge_stacks(stacks: list[Stack]) -> Stack:
    """Concatenate stacks, and drop the images whose mask has an implausible area."""
    merged = Stack(
        [image_id for stack in stacks for image_id in stack.ids],
        [pixels for stack in stacks for pixels in stack.pixels],
        [alpha for stack in stacks for alpha in stack.covers],
    )
    areas = merged.areas()
    return merged.take(np.flatnonzero((areas >= _MIN_AREA) & (areas <= _MAX_AREA)))
