"""The registry of every dataset that the book uses."""

from oodlib._core.storage import get_data_root
from oodlib._core.validation import check_choice
from oodlib.data.artefact_sets import ChestSubset, IsicArchive, IsicSubset, MVTecSet
from oodlib.data.detection_sets import (
    BoxedFullSet,
    BoxedSubset,
    read_bdd_objects,
    read_voc_lists,
    read_voc_objects,
)
from oodlib.data.formats import read_bdd
from oodlib.data.full import FullSet, UnlistedSet
from oodlib.data.images import Images
from oodlib.data.lesions import DemoLesions
from oodlib.data.scenes import GLYPHS, DemoSet
from oodlib.data.subset import SubsetSet

Entry = DemoSet | SubsetSet | FullSet

_IMAGENET_TERMS = "non-commercial research and education only (image-net.org)"
_DTD_TERMS = "for research purposes; no licence is named"
_SUN_TERMS = "web photographs copyrighted by their owners; we know of no licence"
_PLACES365_TERMS = "the terms of Places: non-commercial research and education only"
_FLICKR_TERMS = "Flickr photographs copyrighted by their owners, under Flickr's terms of use"
_OPEN_IMAGES_TERMS = "listed by Open Images as CC BY 2.0, without warranty"
_CIFAR_TERMS = "web images copyrighted by their owners; no licence is named"
_BDD_TERMS = "the BDD100K licence: education, research and not-for-profit use"
_ISIC_TERMS = "the terms at challenge.isic-archive.com"
_ISIC_ARCHIVE_TERMS = "each image's licence is on its page at isic-archive.com"
_VOS_LINKS = "the README of github.com/deeplearning-wisc/vos"
_SCENES_PER_CLASS = {"train": 40, "tune": 4, "test": 15}
_TEXTURES = ("images_classic/texture", "1OSz1m3hHfVWbRdmMwKbUzoU8Hg9UKcam")
_SHIFTED = [
    ("imagenet_v2", "ImageNet-V2", _FLICKR_TERMS, 10_000, "1akg2IiE22HcbvTBpwXQoD7tgfPCdkoho"),
    ("imagenet_c", "ImageNet-C", _IMAGENET_TERMS, 10_000, "1JeXL9YH4BO8gCJ631c5BHbaSsl-lekHt"),
    ("imagenet_r", "ImageNet-R", _FLICKR_TERMS, 30_000, "1EzjMN2gq-bVV7lg-MEAdeuBuz-7jbGYU"),
]
IMAGENET = SubsetSet(
    "imagenet",
    "ImageNet-1K: train, tune and test from its training set; val from its validation set",
    _IMAGENET_TERMS,
)
_ENTRIES: list[Entry] = [
    DemoSet("scenes", "eight glyph classes", tuple(GLYPHS)[:8], _SCENES_PER_CLASS),
    DemoSet("new_glyphs", "eight other glyph classes", tuple(GLYPHS)[8:16], {"test": 10}),
    DemoSet("backgrounds", "the photographs without a glyph", ("nothing",), {"test": 60}),
    DemoLesions(
        "lesions", "synthetic lesions, some with artefacts", ("benign", "malignant"), {"all": 120}
    ),
    IMAGENET,
    SubsetSet("imagenet_val", "ImageNet-1K: 5 validation images of each class", _IMAGENET_TERMS),
    SubsetSet("imagenet21k", "ImageNet-21K classes outside ImageNet-1K", _IMAGENET_TERMS),
    SubsetSet("dtd", "Describable Textures, 10 of 47 classes", _DTD_TERMS),
    SubsetSet("sun", "SUN scenes, 5 categories, downscaled", _SUN_TERMS),
    SubsetSet(
        "inat_plants",
        "iNaturalist photographs of 7 plant species",
        "each photograph keeps its photographer's licence, often non-commercial",
    ),
    SubsetSet("miniplaces", "Places scenes, 11 categories, at 128 px", _PLACES365_TERMS),
    SubsetSet(
        "openimages_not_voc",
        "Open Images photographs without PASCAL VOC's classes (model-labelled); mostly fruit",
        _OPEN_IMAGES_TERMS,
    ),
    SubsetSet("imagenet_v2_easy", "ImageNet-V2, 239 classes, probably easy images", _FLICKR_TERMS),
    SubsetSet("coco_unlabelled", "COCO 2017 photographs, without labels", _FLICKR_TERMS),
    SubsetSet("coco_val2017", "COCO 2017's validation images, complete", _FLICKR_TERMS),
    SubsetSet("coco_val_not_voc", "coco_val2017 without PASCAL VOC's classes", _FLICKR_TERMS),
    SubsetSet("coco_val_not_bdd", "coco_val2017 without BDD100K's classes", _FLICKR_TERMS),
    SubsetSet("cifar10", "CIFAR-10, complete", _CIFAR_TERMS),
    SubsetSet("cifar100", "CIFAR-100's test images", _CIFAR_TERMS),
    SubsetSet("coco_not_voc", "COCO photographs without PASCAL VOC's classes", _FLICKR_TERMS),
    SubsetSet("coco_not_bdd", "COCO photographs without BDD100K's classes", _FLICKR_TERMS),
    SubsetSet(
        "flickr_not_voc",
        "Flickr crops at 299 px without PASCAL VOC's classes (model-labelled)",
        _FLICKR_TERMS,
    ),
    BoxedSubset("voc2007", "All of PASCAL VOC 2007, with boxes", _FLICKR_TERMS, read_voc_objects),
    BoxedSubset("voc2012", "PASCAL VOC 2012 trainval, with boxes", _FLICKR_TERMS, read_voc_objects),
    BoxedSubset("bdd100k", "300 BDD100K road scenes, with boxes", _BDD_TERMS, read_bdd_objects),
    IsicSubset(
        "isic2017",
        "ISIC 2017's skin lesions at 256 x 192, with lesion masks and artefact annotations",
        f"{_ISIC_TERMS}; cite Codella et al.",
    ),
    SubsetSet(
        "isic2020", "ISIC 2020's training set, 256 px", f"{_ISIC_TERMS}; cite Rotemberg et al."
    ),
    SubsetSet("isic_sydney_ink", "Six ISIC lesions with red or green ink", _ISIC_ARCHIVE_TERMS),
    SubsetSet(
        "ham10000", "Most of HAM10000, 224 px", "non-commercial use only; cite Tschandl et al."
    ),
    ChestSubset(
        "nih_chest",
        "NIH chest X-rays with an enlarged heart or no finding",
        "the NIH Clinical Center's terms; credit it, and cite Wang et al.",
    ),
    FullSet(
        "imagenet_1k",
        "ImageNet-1K (ILSVRC 2012)",
        _IMAGENET_TERMS,
        "1.33 million images",
        "images_largescale/imagenet_1k",
        instructions=(
            "ImageNet's terms allow no automatic download. Register at image-net.org, get the "
            "ILSVRC 2012 training and validation images, and unpack or link them as "
            "{directory}/train/WNID/*.JPEG and {directory}/val/*.JPEG (or val/WNID/*.JPEG)."
        ),
        list_name="imagenet",
        splits=("train", "val", "test"),
        classes=lambda: IMAGENET.classes,  # WordNet ids in sorted order are the class indices
    ),
    FullSet(
        "ssb_hard",
        "SSB-hard, from ImageNet-21K",
        _IMAGENET_TERMS,
        "49,000 images",
        "images_largescale/ssb_hard",
        archive_id="1PzkA-WGG8Z18h0ooL_pDdz9cO-DCIouE",
    ),
    FullSet(
        "ninco",
        "NINCO",
        "CC BY 4.0; its images keep their sources' terms",
        "5,879 images",
        "images_largescale/ninco",
        archive_id="1Z82cmvIB0eghTehxOGP5VTdLt7OD3nk6",
    ),
    FullSet(
        "inaturalist",
        "iNaturalist plants",
        "the terms of iNaturalist 2017: non-commercial research and education only",
        "10,000 images",
        "images_largescale/inaturalist",
        archive_id="1zfLfMvoUD0CUlKNnkk7LgxZZBnTBipdj",
    ),
    FullSet("textures", "Describable Textures", _DTD_TERMS, "5,160 images", *_TEXTURES),
    FullSet(
        "openimage_o",
        "OpenImage-O",
        _OPEN_IMAGES_TERMS,
        "17,632 images",
        "images_largescale/openimage_o",
        archive_id="1VUFXnB_z70uHfdgJG2E_pjYOcEgqM7tE",
        splits=("val", "test"),
    ),
    *(
        FullSet(
            name,
            description,
            terms,
            f"{count:,} images",
            f"images_largescale/{name}",
            archive,
            classes=lambda: IMAGENET.classes,
        )
        for name, description, terms, count, archive in _SHIFTED
    ),
    UnlistedSet(
        "coco2017",
        "COCO 2017's training images, without labels",
        _FLICKR_TERMS,
        "118,287 images",
        "coco/train2017",
        instructions="Get train2017.zip from cocodataset.org, and unpack or link it as "
        "{directory}/*.jpg.",
        splits=("train",),
    ),
    UnlistedSet(
        "textures_all", "Describable Textures, all", _DTD_TERMS, "5,640 images", *_TEXTURES
    ),
    UnlistedSet(
        "sun_curated",
        "SUN scenes outside ImageNet's classes, curated by Huang and Li",
        _SUN_TERMS,
        "10,000 images",
        "images_largescale/sun",
        archive_id="1ISK0STxWzWmg-_uUr4RQ8GSLFW7TZiKp",
    ),
    UnlistedSet(
        "places_curated",
        "Places scenes outside ImageNet's classes, curated by Huang and Li",
        _PLACES365_TERMS,
        "10,000 images",
        "images_largescale/places",
        archive_id="1fZ8TbPC4JGqUCm-VtvrmkYxqRNp2PoB3",
    ),
    BoxedFullSet(
        "voc0712",
        "PASCAL VOC 2007 and 2012, with boxes",
        _FLICKR_TERMS,
        "21,503 images",
        "VOCdevkit",
        instructions=(
            "Get PASCAL VOC's trainval archives of 2007 and 2012 and its test archive of 2007, and "
            "unpack or link them as {directory}/VOC2007 and {directory}/VOC2012."
        ),
        sources={
            "trainval": ["", *(f"VOC{year}/ImageSets/Main/trainval.txt" for year in (2007, 2012))],
            "test": ["", "VOC2007/ImageSets/Main/test.txt"],
        },
        reader=read_voc_lists,
    ),
    BoxedFullSet(
        "bdd100k_all",
        "BDD100K's road scenes, with boxes",
        _BDD_TERMS,
        "80,000 images",
        "bdd100k",
        instructions=(
            "Get BDD100K's 100K Images and Detection 2020 Labels from bdd-data.berkeley.edu, and "
            "unpack or link them as {directory}/images/100k and {directory}/labels/det_20."
        ),
        sources={s: [f"images/100k/{s}", f"labels/det_20/det_{s}.json"] for s in ("train", "val")},
        reader=read_bdd,
    ),
    *(
        BoxedFullSet(
            f"coco_ood_{name.lower()}",
            f"COCO 2017's validation images without {name}'s classes, curated by Du et al.",
            _FLICKR_TERMS,
            "a list of images",
            "coco",
            instructions=(
                "Unpack or link val2017.zip from cocodataset.org as {directory}/val2017/*.jpg, and "
                f"put {file}, which {_VOS_LINKS} links to, in {{directory}}/annotations."
            ),
            sources={"test": ["val2017", f"annotations/{file}"]},
        )
        for name, file in (
            ("VOC", "instances_val2017_ood_rm_overlap.json"),
            ("BDD", "instances_val2017_ood_wrt_bdd_rm_overlap.json"),
        )
    ),
    BoxedFullSet(
        "openimages_ood",
        "Open Images photographs without VOC's or BDD's classes, curated by Du et al.",
        _OPEN_IMAGES_TERMS,
        "a list of images",
        "OpenImages/ood_classes_rm_overlap",
        instructions=(
            f"Get the OpenImages archive that {_VOS_LINKS} links to, and unpack it so that "
            "{directory} contains images and COCO-Format."
        ),
        sources={"test": ["images", "COCO-Format/val_coco_format.json"]},
    ),
    IsicArchive(
        "isic_archive",
        "The ISIC Archive's images that Anthony et al. list as clean, inked or with a chart",
        "each image's licence is in its metadata.csv; the lists are under the MIT licence",
        "lists of images",
        "isic",
        instructions=(
            "Install isic-cli, and run `isic image download --collections ID {directory}/ID` for "
            "the collections that {directory}/lists/download_ISIC_datasets.sh names. Keep each "
            "metadata.csv beside its images."
        ),
        splits=("all",),
    ),
    *(
        MVTecSet(
            f"mvtec_{name}",
            f"MVTec AD's {name.replace('_', ' ')}s, with defect masks",
            "CC BY-NC-SA 4.0",
            f"{count} images",
            f"mvtec_anomaly_detection/{name}",
            instructions=(
                "Get MVTec AD from mvtec.com, and unpack or link it so that {directory} contains "
                "train, test and ground_truth."
            ),
            splits=("all",),
        )
        for name, count in (("pill", 434), ("metal_nut", 335))
    ),
    UnlistedSet(
        "svhn",
        "Street View House Numbers, OpenOOD's copy",
        "non-commercial use only",
        "26,032 images",
        "images_classic/svhn",
        archive_id="1DQfc11HOtB1nEwqS4pWUFp8vtQ3DczvI",
    ),
    UnlistedSet(
        "places365",
        "Places365's validation images, OpenOOD's copy",
        _PLACES365_TERMS,
        "36,500 images",
        "images_classic/places365",
        archive_id="1Ec-LRSTf6u5vEctKX9vRp9OA6tqnJ0Ay",
    ),
    *(
        UnlistedSet(
            name,
            f"{description}, prepared by Liang et al. for ODIN",
            _SUN_TERMS,
            f"{count:,} images",
            f"images_classic/{name}",
            instructions=(
                f"Get the archive of {archive} that the README of github.com/facebookresearch/odin "
                "links to, and unpack or link it under {directory}."
            ),
        )
        for name, description, count, archive in (
            ("lsun_crop", "LSUN scenes, cropped", 10_000, "LSUN (crop)"),
            ("lsun_resize", "LSUN scenes, resized", 10_000, "LSUN (resize)"),
            ("isun", "iSUN scenes, resized", 8_925, "iSUN"),
        )
    ),
]
CATALOGUE: dict[str, Entry] = {entry.name: entry for entry in _ENTRIES}


def find_dataset(name: str) -> Entry:
    """Return the catalogue entry called ``name``."""
    check_choice("dataset", name, CATALOGUE)
    return CATALOGUE[name]


def load(name: str, split: str = "test") -> Images:
    """Load one split of a catalogue dataset.

    Args:
        name: A dataset name, as printed by ``oodlib data list``.
        split: The split, such as ``"train"``, ``"val"`` or ``"test"``.

    Returns:
        The images, decoded on access.

    Raises:
        ValueError: ``name`` or ``split`` is unknown.
        FileNotFoundError: Files are missing. The message gives the download command.

    Example:
        >>> from oodlib import data
        >>> images = data.load("scenes", "train")
        >>> images
        Images(320 images, 8 classes)
        >>> images.few_shot(2, seed=0).labels[:4].tolist()
        [0, 0, 1, 1]
    """
    return load_splits([(name, split)])[0]


def load_splits(pairs: list[tuple[str, str]]) -> list[Images]:
    """Load (name, split) pairs, and report all incomplete datasets in one error."""
    invalid = {
        name: files
        for name, split in pairs
        if (files := find_dataset(name).find_invalid_files(split))
    }
    if invalid:
        raise FileNotFoundError(
            f"files are missing or corrupt under {get_data_root()} (OODLIB_DATA), such as "
            f"{next(iter(invalid.values()))[0]}. Run: oodlib data get {' '.join(invalid)}"
        )
    return [find_dataset(name).load(split) for name, split in pairs]
