"""Readers for the official annotation formats of VOC, COCO, BDD100K and Open Images."""

__lazy_modules__ = ["pandas"]

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from PIL import Image

from oodlib._core.storage import StrPath
from oodlib.data.boxes import Annotated, Objects
from oodlib.data.files import iter_image_files
from oodlib.data.images import infer_bit_depth, read_files

BDD_CLASSES = (
    *("bicycle", "bus", "car", "motorcycle", "pedestrian", "rider"),
    *("traffic light", "traffic sign", "train", "truck"),
)
_BDD_2018_RENAMES = {"bike": "bicycle", "motor": "motorcycle", "person": "pedestrian"}


def read_voc(devkit: StrPath, split: str, years: Sequence[int] = (2007,)) -> Annotated:
    """Read a PASCAL VOC split.

    Args:
        devkit: The ``VOCdevkit`` directory.
        split: A list in ``ImageSets/Main``, such as ``"trainval"``.
        years: The editions to concatenate.

    Returns:
        The images with their boxes. Difficult objects are flagged as ignored.

    Raises:
        FileNotFoundError: The split list or an annotation file does not exist.
        ValueError: An annotation file is malformed, or the split is empty.
    """
    root, objects = Path(devkit).expanduser(), {}
    for year in years:
        list_path = root / f"VOC{year}" / "ImageSets" / "Main" / f"{split}.txt"
        for stem in list_path.read_text("utf-8-sig").split():
            name = f"VOC{year}/JPEGImages/{stem}.jpg"
            objects[name] = read_voc_objects(root / name)[1]
    return load_annotated(root, objects)


def read_voc_objects(image: Path) -> tuple[tuple[int, int], Objects]:
    """Return an image's (width, height) and objects from its VOC XML file."""
    path = image.parents[1] / "Annotations" / f"{image.stem}.xml"
    with _wrap_parse_errors(path, "VOC"):
        root, rows = ElementTree.parse(path), []
        for node in root.findall("object"):
            keys = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (float(node.findtext(f"bndbox/{k}", "")) for k in keys)
            difficult = node.findtext("difficult", "").strip() == "1"
            # VOC coordinates are 1-based and inclusive.
            box = left - 1, top - 1, right, bottom
            rows.append((node.findtext("name", "").strip(), box, difficult))
        width, height = (int(root.findtext(f"size/{key}", "")) for key in ("width", "height"))
        return (width, height), Objects.from_rows(rows)


def read_coco(folder: StrPath, annotations: StrPath) -> Annotated:
    """Read a dataset in COCO format.

    Args:
        folder: The image directory.
        annotations: A JSON file such as ``instances_val2017.json``.

    Returns:
        The listed images with their boxes. Crowds are flagged as ignored.

    Raises:
        FileNotFoundError: ``annotations`` does not exist.
        ValueError: ``annotations`` is malformed or lists no images.
    """
    with _wrap_parse_errors(annotations, "COCO"):
        content = json.loads(Path(annotations).expanduser().read_bytes())
        names = {category["id"]: category["name"] for category in content["categories"]}
        rows = {image["id"]: list[tuple[str, list[float], bool]]() for image in content["images"]}
        for item in content.get("annotations", ()):
            # A filtered file may retain the annotations of images that it no longer lists.
            if item["image_id"] in rows:
                left, top, width, height = item["bbox"]
                box, is_crowd = [left, top, left + width, top + height], bool(item.get("iscrowd"))
                rows[item["image_id"]].append((names[item["category_id"]], box, is_crowd))
        objects = {
            image["file_name"]: Objects.from_rows(rows[image["id"]]) for image in content["images"]
        }
    return load_annotated(folder, objects, sorted(set(names.values())))


def read_bdd(folder: StrPath, labels: StrPath) -> Annotated:
    """Read BDD100K's detection labels, in the 2020 or the 2018 format.

    Args:
        folder: The image directory.
        labels: A JSON file such as ``det_val.json``.

    Returns:
        The listed images with the boxes of the ten detection classes, under their 2020 names.
        Crowds are flagged as ignored.

    Raises:
        FileNotFoundError: ``labels`` does not exist.
        ValueError: ``labels`` is malformed or lists no images.
    """
    objects = {}
    with _wrap_parse_errors(labels, "BDD100K"):
        for frame in json.loads(Path(labels).expanduser().read_bytes()):
            rows = []
            for item in frame.get("labels") or ():
                name = _BDD_2018_RENAMES.get(item["category"], item["category"])
                if name in BDD_CLASSES:
                    box = [item["box2d"][key] for key in ("x1", "y1", "x2", "y2")]
                    rows.append((name, box, bool((item.get("attributes") or {}).get("crowd"))))
            objects[frame["name"]] = Objects.from_rows(rows)
    return load_annotated(folder, objects, BDD_CLASSES)


def read_open_images(folder: StrPath, boxes: StrPath, descriptions: StrPath) -> Annotated:
    """Read a dataset in Open Images format.

    The class hierarchy is not expanded, so a ``Woman`` is not also a ``Person``.

    Args:
        folder: The image directory.
        boxes: The CSV file of bounding boxes.
        descriptions: The CSV file of class ids and names.

    Returns:
        The images in ``folder`` that ``boxes`` annotates. Group-of boxes are flagged as ignored.

    Raises:
        FileNotFoundError: A path does not exist.
        ValueError: A CSV file is malformed, or ``boxes`` annotates no image in ``folder``.
    """
    root, corners = Path(folder).expanduser(), ["XMin", "YMin", "XMax", "YMax"]
    paths = {path.stem: path for path in iter_image_files(root)}
    options: dict[str, Any] = {"dtype": str, "index_col": False, "skipinitialspace": True}
    with _wrap_parse_errors(descriptions, "Open Images"):
        pairs = pd.read_csv(descriptions, names=["key", "name"], keep_default_na=False, **options)
        # Class ids look like /m/01g317, which excludes the header row of later editions.
        names = {k.strip(): name.strip() for k, name in pairs.values if k[:1] == "/" and name}
        if not names:
            raise ValueError("each line must contain a class id, a comma and a class name")
    objects, columns = {}, ["ImageID", "LabelName", "IsGroupOf", *corners]
    with _wrap_parse_errors(boxes, "Open Images"):
        table = pd.read_csv(boxes, usecols=lambda column: column in columns, **options)
        if set(table) != set(columns):
            raise ValueError(f"the header must have the comma-separated columns {columns}")
        for stem, rows in table[table.ImageID.isin(paths)].groupby("ImageID"):
            if unnamed := set(rows.LabelName) - set(names):
                raise ValueError(f"class {unnamed.pop()} has no name in {descriptions}")
            with Image.open(path := paths[str(stem)]) as image:
                pixels = rows[corners].to_numpy(float) * np.tile(image.size, 2)
            is_group = rows.IsGroupOf.to_numpy(float) == 1
            items = zip(rows.LabelName.map(names), pixels, is_group, strict=True)
            objects[path.relative_to(root).as_posix()] = Objects.from_rows(items)
    return load_annotated(root, objects, sorted(set(names.values())))


def load_annotated(
    directory: StrPath, objects: Mapping[str, Objects], classes: Sequence[str] = ()
) -> Annotated:
    """Return the annotated files in ``directory``. ``classes`` defaults to those present."""
    if not objects:
        raise ValueError(f"the annotations list no image in {directory}")
    classes = list(classes) or sorted({name for item in objects.values() for name in item.names})
    # Boxes are annotated on a file's first page.
    images = infer_bit_depth(read_files(Path(directory).expanduser(), list(objects)))
    images = replace(images, ids=list(objects))
    return Annotated(images, list(objects.values()), classes)


@contextmanager
def _wrap_parse_errors(path: StrPath, format_name: str) -> Iterator[None]:
    """Re-raise parsing errors as a ``ValueError`` that names the file and the format."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, ElementTree.ParseError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not in the format of {format_name}: {cause}") from error
