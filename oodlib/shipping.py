"""Inference with a saved detector and its backbone, from images to predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from tqdm import tqdm

from oodlib import detectors
from oodlib._core.devices import Device, resolve_device
from oodlib._core.storage import StrPath
from oodlib.data.files import is_image_file, iter_files
from oodlib.data.images import convert_to_images, read_files
from oodlib.data.pixels import Decoding
from oodlib.features.backbone import Backbone, Transform, load_backbone
from oodlib.features.dino import load_dino
from oodlib.features.extraction import extract
from oodlib.features.pipeline import convert_to_tuples

_CHUNK_SIZE = 256


class Prediction(NamedTuple):
    """An image's score, and whether it reaches the threshold."""

    path: str
    score: float
    in_distribution: bool


@dataclass(frozen=True)
class Shipped:
    """A calibrated detector with the backbone that it was fitted on, as :func:`load` returns.

    Attributes:
        detector: The fitted detector, with its threshold.
        backbone: The feature extractor, with the preprocessing used for fitting.
    """

    detector: detectors.Detector
    backbone: Backbone

    def score(self, images: Any, cache: bool = False) -> np.ndarray:
        """Score images.

        Args:
            images: Any input of :func:`~oodlib.extract`: a directory, one image, ``Images`` or a
                Dataset. Files are decoded with the settings used for fitting.
            cache: Whether to cache the features on disk.

        Returns:
            Scores of shape (n_images,). Higher means in-distribution.

        Raises:
            ValueError: An image is unreadable, or the preprocessing differs from that of fitting.
        """
        assert self.detector.backbone_ is not None
        images = convert_to_images(images, repeatable=cache)
        images = images.with_decoding(self._get_decoding(images.decoding.bit_depth))
        layers = self.detector.backbone_["layers"]
        return self.detector.score(
            extract(self.backbone, images, layers=layers, cache=cache, progress=False)
        )

    def _get_decoding(self, bit_depth: int | None) -> Decoding:
        """Return the saved decoding. ``bit_depth`` applies only if it has none."""
        assert self.detector.backbone_ is not None
        saved = Decoding(**self.detector.backbone_["decoding"])
        return (
            replace(saved, bit_depth=saved.bit_depth or bit_depth) if saved.use_metadata else saved
        )

    def score_files(
        self, path: StrPath, skip_unreadable: bool = False, bit_depth: int | None = None
    ) -> Iterator[tuple[list[Prediction], list[str]]]:
        """Score image files in chunks, so that memory does not grow with their number.

        Args:
            path: One image, or a directory. Files that are not images are skipped.
            skip_unreadable: Whether to skip unreadable images too, instead of raising an error.
            bit_depth: The significant bits of 16-bit files, if the detector was fitted on none.

        Yields:
            For each chunk, a list of ``(path, score, in_distribution)`` named tuples, and a list
            with a message for each skipped file.

        Raises:
            ValueError: ``path`` contains no images, an image is unreadable, or ``bit_depth``
                conflicts with the detector's.
        """
        path, threshold = Path(path).expanduser(), self.detector.threshold_
        assert threshold is not None
        decoding = self._get_decoding(bit_depth)
        if bit_depth not in (None, saved_depth := decoding.bit_depth or 16):
            raise ValueError(f"bit_depth must be the detector's, {saved_depth}, got {bit_depth}")
        is_directory = path.is_dir()
        root, files = (path, iter_files(path)) if is_directory else (path.parent, iter([path]))
        if is_directory and not any(map(is_image_file, iter_files(path))):
            raise ValueError(f"path={path} contains no images")
        total = sum(1 for _ in iter_files(path)) if is_directory else 1
        with tqdm(desc="scoring", total=total, unit="file", delay=1, mininterval=1) as bar:
            while names := [f.relative_to(root).as_posix() for f in islice(files, _CHUNK_SIZE)]:
                ignored = [n for n in names if is_directory and not is_image_file(root / n)]
                images = read_files(root, [n for n in names if n not in ignored], decoding=decoding)
                errors = images.faults() if skip_unreadable else {}
                images = images.take(i for i, name in enumerate(images.ids) if name not in errors)
                pairs = zip(images.ids, self.score(images).tolist() if images else [], strict=True)
                messages = [*errors.values(), *(f"{root / n} is not an image" for n in ignored)]
                yield [Prediction(n, s, s >= threshold) for n, s in pairs], messages
                bar.update(len(names))


def load(
    path: StrPath,
    weights: StrPath | None = None,
    device: Device = "auto",
    transform: Transform | None = None,
) -> Shipped:
    """Load a saved detector together with the backbone that it names.

    Args:
        path: The file that :meth:`Detector.save` wrote.
        weights: The backbone's safetensors file, if the detector was fitted on custom weights.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        transform: The custom transform used for fitting, if any. The file stores no code, so
            such a detector cannot score image files without it.

    Returns:
        The detector and backbone, ready to score images.

    Raises:
        FileNotFoundError: ``path`` or ``weights`` does not exist.
        ValueError: The file is corrupt, has no threshold or backbone, or names other weights.
    """
    detector = detectors.load(path)
    if detector.threshold_ is None:
        raise ValueError(f"{path} has no threshold; call .calibrate(held_out) before .save")
    if not (origin := dict((detector.backbone_ or {}).get("origin") or {})):
        raise ValueError(
            f"{path} names no backbone: it was fitted on arrays or a custom module, or before "
            "oodlib 0.5. Refit it on a named model, or load it with detectors.load"
        )
    assert detector.backbone_ is not None and detector.pipeline_ is not None
    loader, name = origin.pop("loader"), origin.pop("name")
    if loader == "weights" and weights is None:
        raise ValueError(f"{path} was fitted on custom weights for {name}; pass that file too")
    if loader == "dino" and weights is None:
        backbone: Backbone = load_dino(_check_timm_name(name), device, **origin)
    else:
        backbone = open_backbone(name, weights, device, **origin)
    if backbone.checksum != detector.pipeline_["weights"]:
        raise ValueError(f"{path} was fitted on other weights than {weights or name}")
    stored = detector.backbone_["preprocessing"].items()
    settings = {key: convert_to_tuples(value) for key, value in stored}
    return Shipped(detector, backbone.with_preprocessing(settings).with_transform(transform))


def open_backbone(
    name: str, weights: StrPath | None = None, device: Device = "auto", **options: Any
) -> Backbone:
    """Load a timm or CLIP backbone by name, optionally with custom weights.

    Args:
        name: A timm model, or a CLIP model such as ``ViT-B-16-quickgelu``.
        weights: A safetensors file of a state dict. ``name`` then selects only timm's
            architecture and preprocessing.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        **options: Options of the loader, such as ``precision``.

    Returns:
        The backbone.

    Raises:
        FileNotFoundError: ``weights`` does not exist.
        ValueError: ``name`` is unknown, or ``weights`` is corrupt or does not match it.
    """
    if weights is not None:
        return _load_weights(_check_timm_name(name), Path(weights).expanduser(), device, **options)
    if name.startswith("ViT-"):
        from oodlib.features.clip import load_clip  # needs open_clip, which GPU images lack

        return load_clip(name, device, **options)
    return load_backbone(_check_timm_name(name), device, **options)


def _check_timm_name(name: str) -> str:
    # timm also accepts a directory or a hub repository, and might unpickle a file from it.
    if ":" in name or not timm.is_model(name):
        raise ValueError(
            f"model {name!r} is not one of timm's models, nor a CLIP such as ViT-B-32-quickgelu; "
            "for a custom checkpoint, pass the file as weights and its architecture as the model"
        )
    return name


def _load_weights(name: str, file: Path, device: Device, precision: str = "float32") -> Backbone:
    if not file.is_file():
        raise FileNotFoundError(f"weights must be an existing file, got {file}")
    try:
        state = load_file(file)
    except SafetensorError:
        raise ValueError(
            f"weights={file} is corrupt, or is not a safetensors file. Loading a .pt or .pth file "
            "can run code, so convert a trusted one with safetensors.torch.save_model"
        ) from None
    for prefix in ("module.", "_orig_mod."):  # added by DistributedDataParallel and torch.compile
        consume_prefix_in_state_dict_if_present(state, prefix)
    first_layer = getattr(timm.get_pretrained_cfg(name), "first_conv", None)
    is_greyscale = state.get(f"{first_layer}.weight", np.empty((0, 3))).shape[1] == 1
    model: Any = timm.create_model(name, in_chans=1 if is_greyscale else 3)
    head_weight = state.get(f"{model.pretrained_cfg.get('classifier')}.weight")
    model.reset_classifier(0 if head_weight is None else len(head_weight))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"weights={file} does not fit {name}: {str(error)[:400]}") from None
    backbone = Backbone(model, resolve_device(device), name, precision)
    backbone.origin = {"loader": "weights", "name": name, "precision": precision}
    return backbone
