"""Classification benchmarks composed of catalogue datasets, at each scale."""

__lazy_modules__ = ["timm"]

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import timm

from oodlib._core.storage import SCALES
from oodlib._core.validation import check_choice
from oodlib.data.catalogue import load_splits
from oodlib.data.images import Images


@dataclass(frozen=True)
class _Spec:
    """A benchmark's ID dataset and test splits, and its other datasets by name or (name, split)."""

    name: str
    splits: Sequence[str]
    near: Sequence[str]
    far: Sequence[str]
    shifted: Sequence[str] = ()
    extras: Mapping[str, tuple[str, str]] = field(default_factory=dict)


_DEMO = _Spec("scenes", ["test"], ["new_glyphs"], ["backgrounds"])
_OPENOOD = _Spec(
    "imagenet_1k", ["test"], ["ssb_hard", "ninco"], ["inaturalist", "textures", "openimage_o"]
)
_SPECS = {
    "openood": {
        "demo": _DEMO,
        "subset": _Spec(
            "imagenet", ["val"], ["imagenet21k"], ["dtd", "sun", "inat_plants", "miniplaces"]
        ),
        "full": _OPENOOD,
    },
    "locoop": {
        "demo": _DEMO,
        "subset": _Spec(
            "imagenet", ["test"], ["imagenet21k"], ["inat_plants", "sun", "miniplaces", "dtd"]
        ),
        "full": _Spec(
            "imagenet_1k",
            ["val", "test"],  # OpenOOD's two splits of the official validation set
            [],
            ["inaturalist", "sun_curated", "places_curated", "textures_all"],
        ),
    },
    "cifar": {
        "demo": _DEMO,
        "subset": _Spec("cifar10", ["test"], ["cifar100"], ["dtd", "miniplaces"]),
        "full": _Spec(
            "cifar10",
            ["test"],
            [],
            ["textures_all", "svhn", "places365", "lsun_crop", "lsun_resize", "isun"],
        ),
    },
    "oco": {
        "demo": replace(
            _DEMO, extras={"tune": ("scenes", "tune"), "unlabelled": ("scenes", "train")}
        ),
        "subset": _Spec(
            "imagenet",
            ["test"],
            ["imagenet21k"],
            ["inat_plants", "dtd", "openimages_not_voc"],
            ["imagenet_v2_easy"],
            {"tune": ("imagenet", "tune"), "unlabelled": ("coco_unlabelled", "train")},
        ),
        "full": replace(
            _OPENOOD,
            shifted=["imagenet_v2", "imagenet_c", "imagenet_r"],
            extras={"tune": ("imagenet_1k", "val"), "unlabelled": ("coco2017", "train")},
        ),
    },
}
_FROM_IMAGENET_21K = ("imagenet21k", "ssb_hard")
# OOD labels that are synonyms of ImageNet class names.
_SYNONYMS = {"drill rig": "drilling rig"}


@dataclass(frozen=True)
class Benchmark:
    """In-distribution (ID) training and test images, with out-of-distribution (OOD) test sets.

    Attributes:
        name: The catalogue name of the ID dataset.
        train: The ID training images.
        test: The ID test images.
        ood: The OOD sets, by name.
        near: The names of the near-OOD sets. The others are far-OOD.
        shifted: Covariate-shifted ID sets by name, for the full-spectrum benchmark.
        tune: The ID validation split, for hyperparameter selection, or None.
        unlabelled: Unlabelled pretraining images, or None.
    """

    name: str
    train: Images
    test: Images
    ood: dict[str, Images]
    near: list[str]
    shifted: dict[str, Images] = field(default_factory=dict)
    tune: Images | None = None
    unlabelled: Images | None = None

    def seen_by(self, checkpoint: str) -> list[str]:
        """List the OOD sets whose classes occur in a checkpoint's pretraining data.

        Args:
            checkpoint: A timm model name. Its pretrained tag identifies the pretraining data.

        Returns:
            The names of the affected OOD sets.
        """
        if timm.is_model(checkpoint):  # a name without a tag resolves to the default tag
            checkpoint = getattr(timm.get_pretrained_cfg(checkpoint), "tag", None) or checkpoint
        uses_in21k = any(tag in checkpoint for tag in ("in21k", "in22k", "in12k"))
        return [name for name in self.ood if uses_in21k and name in _FROM_IMAGENET_21K]

    def of_classes(self, chosen: Mapping[str, str], held_out: int) -> Self:
        """Restrict the benchmark to a subset of its ID classes.

        OOD images labelled as a selected class are dropped, as is any set that becomes empty.

        Args:
            chosen: Class names by class id, as returned by :func:`choose_classes`.
            held_out: The number of test images of each excluded class that form the near-OOD set
                ``NAME_other_classes``.

        Returns:
            The restricted benchmark, with classes numbered in the order of ``chosen``.

        Raises:
            ValueError: ``chosen`` has a class that the ID dataset lacks.
        """
        keys, class_names = list(chosen), {name.casefold() for name in chosen.values()}
        excluded = self.test.of_classes([key for key in self.test.classes if key not in chosen])
        ood = {f"{self.name}_other_classes": excluded.first_of_each(held_out)}
        near = [*ood, *self.near]
        ood |= {name: _exclude_classes(images, class_names) for name, images in self.ood.items()}
        shifted = {
            name: replace(images, classes=[*images.classes, *set(keys) - set(images.classes)])
            for name, images in self.shifted.items()
        }
        return replace(
            self,
            train=self.train.of_classes(keys),
            test=self.test.of_classes(keys),
            tune=self.tune and self.tune.of_classes(keys),
            ood={name: images for name, images in ood.items() if images},
            near=[name for name in near if ood[name]],
            shifted={
                name: subset for name in shifted if (subset := shifted[name].of_classes(keys))
            },
        )


def benchmark(scale: str, suite: str = "openood") -> Benchmark:
    """Load a classification benchmark.

    Args:
        scale: ``"demo"`` (synthetic, no download), ``"subset"`` or ``"full"``.
        suite: ``"openood"`` for ImageNet classifiers, ``"locoop"`` for CLIP, ``"cifar"`` for VOS,
            or ``"oco"``, the only suite with shifted, validation and unlabelled images.

    Returns:
        The benchmark. Its images are decoded on access.

    Raises:
        ValueError: ``scale`` or ``suite`` is unknown.
        FileNotFoundError: Files are missing. The message gives the download command.

    Example:
        >>> from oodlib import data
        >>> demo = data.benchmark("demo")
        >>> demo.test
        Images(120 images, 8 classes)
        >>> list(demo.ood), demo.near
        (['new_glyphs', 'backgrounds'], ['new_glyphs'])
    """
    check_choice("suite", suite, _SPECS)
    check_choice("scale", scale, SCALES)
    spec = _SPECS[suite][scale]
    requested = [(spec.name, split) for split in ("train", *spec.splits)]
    requested += [(name, "test") for name in (*spec.near, *spec.far, *spec.shifted)]
    requested += spec.extras.values()
    sets = dict(zip(requested, load_splits(requested), strict=True))
    parts = [sets[spec.name, split] for split in spec.splits]
    test = replace(
        parts[0],
        ids=[image_id for part in parts for image_id in part.ids],
        labels=np.concatenate([np.asarray(part.labels) for part in parts]),
    )
    return Benchmark(
        spec.name,
        sets[spec.name, "train"],
        test,
        {name: sets[name, "test"] for name in (*spec.near, *spec.far)},
        list(spec.near),
        {name: sets[name, "test"] for name in spec.shifted},
        **{role: sets[key] for role, key in spec.extras.items()},
    )


def _exclude_classes(images: Images, excluded: set[str]) -> Images:
    """Drop the images with a label in ``excluded``. A class may join several labels with ``|``."""
    if images.labels is None:
        return images
    label_lists = (label.casefold().split("|") for label in images.classes)
    is_kept = [excluded.isdisjoint(map(_SYNONYMS.get, names, names)) for names in label_lists]
    return images.take(np.flatnonzero(np.take(is_kept, images.labels)))
