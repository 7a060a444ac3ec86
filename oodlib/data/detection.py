"""VOS's object-detection benchmarks, at each scale."""

from dataclasses import dataclass

from oodlib._core.storage import SCALES
from oodlib._core.validation import check_choice, check_range
from oodlib.data.boxes import Annotated
from oodlib.data.catalogue import find_dataset, load_splits
from oodlib.data.detection_sets import BoxedFullSet, BoxedSubset
from oodlib.data.images import Images
from oodlib.data.scenes import DemoSet

# The ID set, its training and test splits, and the OOD sets.
_DEMO = ("scenes", "train", "test", ["new_glyphs", "backgrounds"])
_SPECS = {
    ("demo", "voc"): _DEMO,
    ("demo", "bdd"): _DEMO,
    ("subset", "voc"): (
        *("voc2007", "trainval", "test"),
        ["coco_not_voc", "openimages_not_voc", "flickr_not_voc"],
    ),
    ("subset", "bdd"): ("bdd100k", "train", "val", ["coco_not_bdd"]),
    ("full", "voc"): ("voc0712", "trainval", "test", ["coco_ood_voc", "openimages_ood"]),
    ("full", "bdd"): ("bdd100k_all", "train", "val", ["coco_ood_bdd", "openimages_ood"]),
}


@dataclass(frozen=True)
class DetectionBenchmark:
    """In-distribution (ID) images with boxes, and OOD image sets that contain no ID object.

    Attributes:
        name: The catalogue name of the ID dataset.
        train: The training split.
        held_out: The last images of the dataset's test split, for threshold selection.
        test: The test images, disjoint from ``held_out``.
        ood: The OOD sets, by name.
        dropped: The training box counts of the classes dropped as too rare, by class name.
    """

    name: str
    train: Annotated
    held_out: Annotated
    test: Annotated
    ood: dict[str, Images]
    dropped: dict[str, int]


def detection_benchmark(
    scale: str, dataset: str = "voc", held_out: int = 500, test: int = 0, least_boxes: int = 1
) -> DetectionBenchmark:
    """Load an object-detection benchmark.

    Args:
        scale: ``"demo"``, ``"subset"`` or ``"full"``. The demo uses the synthetic scenes.
        dataset: ``"voc"`` (PASCAL VOC) or ``"bdd"`` (BDD100K).
        held_out: The number of images held out from the end of the test split.
        test: The number of remaining test images to keep, from the start. 0 keeps all.
        least_boxes: The minimum number of training boxes per class. A rarer class is treated as
            background.

    Returns:
        The benchmark. Its images are decoded on access.

    Raises:
        ValueError: An argument is out of range, or fewer than two classes remain.
        FileNotFoundError: Files are missing. The message gives the download command.
    """
    check_choice("scale", scale, SCALES)
    check_choice("dataset", dataset, ("voc", "bdd"))
    name, *splits, ood_names = _SPECS[scale, dataset]
    loaded = load_splits([(name, split) for split in splits] + [(ood, "test") for ood in ood_names])
    entry = find_dataset(name)
    assert isinstance(entry, DemoSet | BoxedSubset | BoxedFullSet)
    train, test_split = (entry.load_annotated(split) for split in splits)
    check_range("held_out", held_out, 1, len(test_split) - 1)
    check_range("test", test)
    counts = train.counts()
    classes = [label for label, count in counts.items() if count >= max(1, least_boxes)]
    if len(classes) < 2:
        raise ValueError(f"fewer than two classes have {least_boxes=} training boxes: {counts}")
    test_split, rows = test_split.of_classes(classes), range(len(test_split))
    return DetectionBenchmark(
        name,
        train.of_classes(classes),
        test_split.take(rows[-held_out:]),
        test_split.take(rows[:-held_out][: test or None]),
        dict(zip(ood_names, loaded[2:], strict=True)),
        {label: count for label, count in counts.items() if label not in classes},
    )
