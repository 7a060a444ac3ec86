"""Image datasets: the catalogue, file readers and synthetic scenes. Independent of any model."""

from oodlib.data.artefacts import Marked
from oodlib.data.benchmarks import Benchmark, benchmark
from oodlib.data.boxes import Annotated
from oodlib.data.catalogue import load
from oodlib.data.classes import choose_classes
from oodlib.data.corruptions import corrupt
from oodlib.data.csv_manifest import from_csv
from oodlib.data.detection import DetectionBenchmark, detection_benchmark
from oodlib.data.formats import read_bdd, read_coco, read_open_images, read_voc
from oodlib.data.images import Images, from_folder
from oodlib.data.transforms import (
    central_crop,
    jigsaw,
    random_crop,
    random_flip,
    reencode,
    transplant,
)

__all__ = [
    "Annotated",
    "Benchmark",
    "DetectionBenchmark",
    "Images",
    "Marked",
    "benchmark",
    "central_crop",
    "choose_classes",
    "corrupt",
    "detection_benchmark",
    "from_csv",
    "from_folder",
    "jigsaw",
    "load",
    "random_crop",
    "random_flip",
    "read_bdd",
    "read_coco",
    "read_open_images",
    "read_voc",
    "reencode",
    "transplant",
]
