"""Catalogue entries with per-image artefact annotations."""

__lazy_modules__ = ["pandas"]

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from tqdm import tqdm

from oodlib._core.storage import get_data_root
from oodlib.data.artefacts import Marked
from oodlib.data.files import iter_image_files
from oodlib.data.full import FullSet
from oodlib.data.images import Images, hash_read_pixels, load_benchmark_files
from oodlib.data.subset import FileRecord, SubsetSet, download_files

_ISIC_LIST_SOURCE = (
    "HarryAnthony/Invisible_Gorilla_Effect",
    "127fbda9dea3fd8000fd0b900a96e01d6a8f9e8f",
)
_CHART_COLOURS = {name: name for name in ("red", "orange", "yellow", "blue", "green", "black")}
_ISIC_LISTS = {
    "annotations/Training data/training_data.txt": ("none", ""),
    **{
        f"annotations/Ink_annotations/{name}.txt": ("ink", name)
        for name in ("red", "green", "purple", "black")
    },
    **{
        f"annotations/Colour_chart/below_10p_coverage/{name}.txt": ("chart", colour)
        for name, colour in (_CHART_COLOURS | {"white": "grey"}).items()
    },
}
_ISIC_CLASSES = ["benign", "malignant"]
_MVTEC_CLASSES = {
    "pill": ["good", "contamination", "crack", "faulty_imprint", "scratch"],
    "metal_nut": ["good", "bent", "flip", "scratch"],
}
# File numbers in test/color, keyed by the colour that Anthony et al. annotated.
_STAIN_FILE_NUMBERS = {
    "pill": {"red": [0, 5, 6, 7, 14, *range(16, 22), 24], "yellow": [1, 2, 3, 4, 22, 23]},
    "metal_nut": {"black": [0, *range(6, 12), 21], "blue": [*range(1, 6), 16, 17, 18]},
}


@dataclass(frozen=True)
class IsicSubset(SubsetSet):
    """ISIC 2017. The list's ``same_lesion`` column links the lesions that occur twice."""

    def load(self, split: str) -> Images:
        images = super().load(split)
        return images.take(np.flatnonzero(["/images/" in name for name in images.ids]))

    def load_marked(self) -> Marked:
        """Return the artefact-free images and those with ink or a chart of a single colour."""
        images = self.load("all")
        annotations = _read_annotations(self, images)
        parsed = annotations.artefact.str.extract(r"^(none|ink|chart)_?((?!mixed)[a-z]*)$")
        groups = [lesion or Path(name).stem for name, lesion in annotations.same_lesion.items()]  # type: ignore[arg-type]
        mask_files = [name.replace("/images/", "/masks/") for name in images.ids]
        masks = load_benchmark_files(get_data_root(), mask_files)
        marked = Marked(images, parsed[0].to_numpy(), parsed[1].to_numpy(), np.array(groups), masks)
        return marked.take(np.flatnonzero(parsed[0].notna()))


@dataclass(frozen=True)
class ChestSubset(SubsetSet):
    """NIH chest X-rays. Each file name starts with the patient id."""

    def load_marked(self) -> Marked:
        """Return the images with one shared mask: the ellipse inscribed in the mean heart box.

        Only enlarged hearts have a bounding box, so per-image masks would leak the label.
        """
        images = self.load("all")
        heart_boxes = _read_annotations(self, images).heart_box
        boxes = np.array([box.split() for box in heart_boxes if box], float)
        mask = Image.new("RGB", (256, 256))
        ImageDraw.Draw(mask).ellipse((boxes.mean(axis=0) / 4).tolist(), "white")
        patients = np.array([Path(name).name.partition("_")[0] for name in images.ids])
        annotations = np.full(len(images), "none"), np.full(len(images), "")
        return Marked(images, *annotations, patients, _create_masks(images.ids, lambda name: mask))


@dataclass(frozen=True)
class IsicArchive(FullSet):
    """The isic-cli downloads under ``directory``, with the paper's image lists in ``lists``."""

    def list_files(self, split: str | None = None) -> list[str]:
        self._check_split(split or "all")
        lists = [f"{self.directory}/lists/{name}" for name in _ISIC_LISTS]
        if missing := [name for name in lists if not (get_data_root() / name).exists()]:
            return missing
        return list(self._read_lists().file)

    def load(self, split: str) -> Images:
        self._check_split(split)
        return self.load_marked().images

    def load_marked(self) -> Marked:
        """Return the listed images, without artefact-free ones that have no diagnosis."""
        table = self._read_lists()
        metadata = _read_isic_metadata(get_data_root() / self.directory).reindex(table.index)
        if metadata.group.isna().any():
            raise FileNotFoundError(
                f"no metadata.csv under {get_data_root() / self.directory} has a row for "
                f"{metadata.index[metadata.group.isna()][0]}; keep the files that isic-cli wrote"
            )
        labels = metadata.label.to_numpy(int)
        images = load_benchmark_files(get_data_root(), list(table.file), labels, _ISIC_CLASSES)
        annotations = table.artefact.to_numpy(), table.colour.to_numpy(), metadata.group.to_numpy()
        is_usable = (labels >= 0) | (annotations[0] != "none")
        return Marked(images, *annotations).take(np.flatnonzero(is_usable))

    def download_files(self) -> None:
        """Download the paper's lists, and raise with instructions if images are missing."""
        rows = [
            FileRecord(
                f"{self.directory}/lists/{name}",
                "",
                "",
                *_ISIC_LIST_SOURCE,
                f"data/ISIC/{name}",
                0,
                "",
            )
            for name in [*_ISIC_LISTS, "download_ISIC_datasets.sh"]
        ]
        if missing := [row for row in rows if not (get_data_root() / row.file).exists()]:
            download_files(*_ISIC_LIST_SOURCE, missing, tqdm(disable=True))
        self._ensure_images()

    def _read_lists(self) -> pd.DataFrame:
        """Return each id's artefact, colour and file, without ids that have two annotations."""
        root, list_directory = get_data_root(), get_data_root() / self.directory / "lists"
        rows = [
            (name, *annotation)
            for path, annotation in _ISIC_LISTS.items()
            for name in re.findall(r"ISIC_\d+", (list_directory / path).read_text("utf-8"))
        ]
        table = pd.DataFrame(rows, columns=["id", "artefact", "colour"]).drop_duplicates()
        table = table[(table.artefact != "none") | ~table.id.duplicated(keep=False)]
        table = table.drop_duplicates("id", keep=False).set_index("id").sort_index()
        paths = {
            p.stem: p.relative_to(root) for p in sorted(iter_image_files(root / self.directory))
        }
        expected = (paths.get(name, Path(self.directory, f"{name}.jpg")) for name in table.index)
        return table.assign(file=[path.as_posix() for path in expected])


@dataclass(frozen=True)
class MVTecSet(FullSet):
    """One MVTec AD category. Its splits are merged, because only ``test`` has defects."""

    @property
    def _class_names(self) -> list[str]:
        return _MVTEC_CLASSES[Path(self.directory).name]

    def list_files(self, split: str | None = None) -> list[str]:
        self._check_split(split or "all")
        images = self._list_images()
        defective = (name for name in images if _get_defect_type(name) != "good")
        return [*images, *map(_get_mask_path, defective)]

    def load(self, split: str) -> Images:
        self._check_split(split)
        return self.load_marked().images

    def load_marked(self) -> Marked:
        """Return the paper's classes, with colour defects as stains and no other defect types."""
        files, classes = self._list_images(), self._class_names
        defects = map(_get_defect_type, files)
        labels = np.array([classes.index(name) if name in classes else -1 for name in defects])
        images = load_benchmark_files(get_data_root(), files, labels, classes)

        def read_mask(name: str) -> Image.Image:
            is_good = _get_defect_type(name) == "good"
            return Image.new("RGB", (1, 1)) if is_good else images.read(_get_mask_path(name))

        stains = self._get_stain_colours()
        colours = np.array([stains.get(name, "") for name in files])
        artefacts = np.where(labels < 0, "stain", "none")
        return Marked(images, artefacts, colours, np.array(files), _create_masks(files, read_mask))

    def download_files(self) -> None:
        """Raise with download instructions if files are missing."""
        self._ensure_images()

    def _get_stain_colours(self) -> dict[str, str]:
        return {
            f"{self.directory}/test/color/{number:03}.png": colour
            for colour, numbers in _STAIN_FILE_NUMBERS[Path(self.directory).name].items()
            for number in numbers
        }

    def _list_images(self) -> list[str]:
        root, files = get_data_root(), []
        for subdirectory in ["train/good", *(f"test/{c}" for c in self._class_names)]:
            directory = root / self.directory / subdirectory
            paths = sorted(iter_image_files(directory)) if directory.is_dir() else []
            files += [p.relative_to(root).as_posix() for p in paths or [directory / "000.png"]]
        return files + list(self._get_stain_colours())


def _get_defect_type(file: str) -> str:
    return PurePosixPath(file).parent.name


def _get_mask_path(file: str) -> str:
    path = PurePosixPath(file)
    return f"{path.parents[2]}/ground_truth/{path.parent.name}/{path.stem}_mask.png"


def _create_masks(ids: Sequence[str], read_mask: Callable[[str], Image.Image]) -> Images:
    return Images(ids, read_mask, partial(hash_read_pixels, read_mask))


def _read_annotations(entry: SubsetSet, images: Images) -> pd.DataFrame:
    table = pd.read_csv(entry.list_path, dtype=str, keep_default_na=False, index_col="file")
    return table.loc[list(images.ids)]


def _read_isic_metadata(directory: Path) -> pd.DataFrame:
    """Return each id's label and group: the patient if known, else the lesion, else the id."""
    # Older downloads have benign_malignant, newer ones diagnosis_1.
    label_columns, frames = ["diagnosis_1", "benign_malignant"], []
    for path in sorted([*directory.rglob("metadata.csv"), *directory.glob("*/metadata.csv")]):
        try:
            frame = pd.read_csv(path, dtype=str, skipinitialspace=True, index_col=False)
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        frame = frame.rename(columns=str.strip).apply(lambda column: column.str.strip())
        if "isic_id" not in frame:
            raise ValueError(f"the first line of {path} must name isic_id, with commas between")
        frames.append(frame)
    columns = ["isic_id", "patient_id", "lesion_id", *label_columns]
    table = pd.concat([pd.DataFrame(columns=columns), *frames])[columns].groupby("isic_id").first()
    patients = table.patient_id.fillna(table.groupby("lesion_id").patient_id.transform("first"))
    diagnosis = table[label_columns[0]].fillna(table[label_columns[1]]).astype(str).str.lower()
    groups = patients.fillna(table.lesion_id).fillna(table.index.to_series())
    labels = pd.Index(_ISIC_CLASSES).get_indexer(pd.Index(diagnosis))
    return pd.DataFrame({"group": groups, "label": labels})
