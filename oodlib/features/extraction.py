"""Feature extraction in one forward pass."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from oodlib._core.devices import Device, resolve_device
from oodlib._core.hashing import hash_object, hash_package
from oodlib._core.processes import count_processes, get_process_rank
from oodlib._core.validation import check_choice, check_range
from oodlib.data.images import Images, convert_to_images
from oodlib.features.backbone import Backbone, LayerRequest, Transform, load_backbone
from oodlib.features.cache import Batches, load_cached_columns
from oodlib.features.container import Features, Source
from oodlib.features.decoding import decode_batches, prepare_image
from oodlib.features.inspection import describe_pipeline
from oodlib.features.summaries import SUMMARIES

Step = Callable[[Tensor], Mapping[str, Tensor]]

# The source files that affect cached rows. Editing any other file keeps the cache valid.
_EXTRACTION_CODE = (
    "_core/devices.py",
    "features/*.py",
    "data/pixels.py",
    "data/transforms.py",
    "data/corruptions.py",
    "detectors/odin.py",
    "detectors/projection.py",
)
# The last model that was loaded by name, with the digest of its state at that time.
_SHARED_BACKBONE: dict[tuple[str, torch.device, str], tuple[Backbone, str | None]] = {}


def extract(
    model: str | nn.Module | Backbone,
    images: Any,
    *,
    transform: Transform | None = None,
    tokens: bool = False,
    layers: LayerRequest | Sequence[str] = (),
    device: Device = "auto",
    precision: str = "float32",
    batch_size: int | None = None,
    cache: bool = True,
    progress: bool = True,
) -> Features:
    """Run images through a network once, and return their features.

    Args:
        model: A timm model name, an ``nn.Module`` or a loaded backbone. The embedding of a module
            is the input of its final ``nn.Linear``, or its output if it has none.
        images: A directory, one image, :class:`~oodlib.data.Images`, or a torch Dataset of images
            or ``(image, label)`` pairs. Float tensors are treated as already preprocessed.
        transform: Maps an RGB PIL image to the model's float input. It must be deterministic. It
            is required unless the model is a timm model, or forwards its input to one.
        tokens: Also keep the last layer's patch tokens, without class or register tokens.
        layers: Names of intermediate layers whose full feature maps to keep; or, to save space, a
            mapping from a summary (``"map"``, ``"mean"``, ``"norm"``, ``"gram"``, ``"nan"``,
            ``"extremes"``) to such names.
        device: ``"auto"`` selects CUDA, then MPS, then the CPU.
        precision: ``"bfloat16"`` is over twice as fast on hardware that supports it, and changes
            the features by about 1%. A loaded backbone keeps its device and precision.
        batch_size: By default 8 on a CPU, where small batches are fastest, and 128 elsewhere.
        cache: Store the result on disk and memory-map it. Only images whose content is new to
            this pipeline are computed. Under ``torchrun``, the processes share that work. A module
            or transform that holds an unpicklable object is never cached.
        progress: Show a progress bar after one second.

    Returns:
        Features with ``embeddings`` (images, dimensions), ``logits`` (images, classes) if the
        model has a head, ``labels`` if the images have them, and the requested tokens and layers.

    Raises:
        ValueError: ``images`` is empty or has an unreadable image; a layer does not exist or is
            never called; the model or ``transform`` is not deterministic; or an output is not
            finite.

    Example:
        >>> import torch
        >>> import oodlib
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 3))
        >>> features = oodlib.extract(model, torch.rand(5, 8), device="cpu", cache=False)
        >>> features.embeddings.shape, features.logits.shape
        ((5, 4), (5, 3))
    """
    images = convert_to_images(images, repeatable=cache)
    if not len(images):
        raise ValueError("images must not be empty, got no images")
    if batch_size is not None:
        check_range("batch_size", batch_size, 1)
    request = _parse_layer_request(layers)
    load = _get_shared_backbone if isinstance(model, str) else load_backbone
    backbone = load(model, device, precision).with_transform(transform)  # type: ignore[arg-type]
    first_input = prepare_image(backbone, images, images.ids[0])
    pipeline, cache_key, head = describe_pipeline(backbone, images, first_input)
    batch_size = batch_size or (8 if backbone.device.type == "cpu" else 128)
    cache_key = cache_key if cache else None
    source = Source(backbone, images, cache_key, pipeline, batch_size, head, progress)

    step = partial(backbone.forward, tokens=tokens, layers=request)
    with torch.no_grad():
        names = list(step(backbone.normalise_batch(first_input[None])))
    layer_columns = {f"{summary}/{name}" for summary in request for name in request[summary]}
    if missing := layer_columns - set(names):
        raise ValueError(f"the model never calls these layers: {sorted(missing)}")
    digests = images.digests()
    columns = _compute_columns(source, digests, step, names, "features")
    return Features(
        columns["embeddings"],
        logits=columns.get("logits"),
        labels=images.labels,
        head=head,
        ids=images.ids,
        tokens=columns.get("tokens"),
        layers={
            summary: {name: columns[f"{summary}/{name}"] for name in request[summary]}
            for summary in request
        },
        source=source,
        image_keys=_compute_image_keys(images, digests),
    )


def run_pass(source: Source, step: Step, names: Sequence[str], title: str) -> dict[str, np.ndarray]:
    """Return the outputs ``names`` of ``step`` for every image, using the cache if enabled."""
    check_source(source)
    return _compute_columns(source, source.images.digests(), step, names, title)


def check_source(source: Source) -> None:
    """Raise ``ValueError`` if the backbone has changed since the features were extracted."""
    first_input = prepare_image(source.backbone, source.images, source.images.ids[0])
    pipeline, cache_key, _ = describe_pipeline(source.backbone, source.images, first_input)
    mismatch = source.pipeline.find_mismatch(pipeline)
    if mismatch or source.cache_key not in (None, cache_key):
        raise ValueError(
            f"the backbone has changed since these features were extracted, and has "
            f"{mismatch or 'other code or attributes'}; extract them again"
        )


def _get_shared_backbone(name: str, device: Device, precision: str) -> Backbone:
    """Return the last backbone loaded by name if it matches and is unmodified, or load it."""
    key = name, resolve_device(device), precision
    backbone, state = _SHARED_BACKBONE.get(key, (None, None))
    if backbone is None or state != hash_object(vars(backbone)):
        _SHARED_BACKBONE.clear()
        backbone = load_backbone(*key)
        _SHARED_BACKBONE[key] = backbone, hash_object(vars(backbone))
    return backbone


def _compute_image_keys(images: Images, digests: Sequence[bytes]) -> np.ndarray:
    """Return 64-bit hashes of each image's content and group, (images, 2)."""
    groups = map(images.get_group or (lambda image_id: None), images.ids)
    pairs = (
        digest[:8]
        + (digest if group is None else hashlib.sha256(ascii(group).encode()).digest())[:8]
        for digest, group in zip(digests, groups, strict=True)
    )
    return np.frombuffer(b"".join(pairs), "<i8").reshape(-1, 2)


def _compute_columns(
    source: Source, digests: Sequence[bytes], step: Step, names: Sequence[str], title: str
) -> dict[str, np.ndarray]:
    """Return the columns ``names``, from the cache if ``source`` has a cache key."""
    compute = partial(_compute_batches, source, step, title)
    if source.cache_key is not None:
        key = f"{source.cache_key}\n{hash_package(*_EXTRACTION_CODE)}"
        return load_cached_columns(key, digests, names, compute)
    batches = [batch for _, batch in compute(np.arange(len(source.images)))]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def _parse_layer_request(layers: LayerRequest | Sequence[str]) -> dict[str, list[str]]:
    """Return ``layers`` as a mapping from a summary to a non-empty list of layer names."""
    request = layers if isinstance(layers, Mapping) else {"map": layers}
    for summary in request:
        check_choice("each key of layers", summary, SUMMARIES)
    return {
        summary: [names] if isinstance(names, str) else list(names)
        for summary, names in request.items()
        if names
    }


def _compute_batches(source: Source, step: Step, title: str, rows: np.ndarray) -> Batches:
    """Yield ``(rows, outputs)`` batches of ``step``, with ``title`` on the progress bar."""
    total = max(len(rows), len(source.images) // count_processes())
    is_visible = source.progress and get_process_rank() == 0
    options: dict[str, Any] = {"delay": 1, "mininterval": 1} if is_visible else {"disable": True}
    with tqdm(desc=title, total=total, initial=total - len(rows), unit="image", **options) as bar:
        batches = decode_batches(source.backbone, source.images, rows, source.batch_size)
        for block, pixels in batches:
            with torch.no_grad():
                outputs = step(source.backbone.normalise_batch(pixels))
            batch = {name: output.cpu().numpy() for name, output in outputs.items()}
            for name, values in batch.items():
                is_finite = np.isfinite(values).reshape(len(block), -1).all(axis=1)
                if not is_finite.all():
                    image_id = source.images.ids[block[is_finite.argmin()]]
                    raise ValueError(f"the model returned NaN or infinite {name} for {image_id!r}")
            yield block, batch
            bar.update(len(block))
