"""Determine a backbone's :class:`Pipeline` and cache key by running fixed inputs through it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from oodlib._core.devices import use_ieee_float32
from oodlib._core.hashing import hash_arrays, hash_object
from oodlib.data.images import Images
from oodlib.features.backbone import Backbone
from oodlib.features.pipeline import (
    OUTPUT_TOLERANCES,
    Pipeline,
    Sketch,
    compute_sketch,
    format_preprocessing,
    is_close,
)

LinearHead = tuple[np.ndarray, np.ndarray]

# A random horizontal flip goes undetected with probability 2 ** -15.
_TRANSFORM_REPEATS = 16


class Inspection(NamedTuple):
    """A pipeline, its cache key (None if it cannot be determined), and any linear head."""

    pipeline: Pipeline
    cache_key: str | None
    head: LinearHead | None


class _ModelInspection(NamedTuple):
    state: str | None
    input_shape: tuple[int, ...]
    weights: str
    output_sketches: tuple[Sketch, ...]
    output_digest: str
    head: LinearHead | None


_MODEL_INSPECTIONS: WeakKeyDictionary[nn.Module, _ModelInspection] = WeakKeyDictionary()


def describe_pipeline(backbone: Backbone, images: Images, first_input: Tensor) -> Inspection:
    """Return the pipeline, cache key and linear head of the backbone's current state."""
    input_shape = tuple(first_input.shape)
    model = _probe_model(backbone, input_shape)
    uses_settings = not first_input.is_floating_point()
    input_sketches = None
    if backbone.transform is not None:
        input_sketches = _probe_preprocessing(backbone, input_shape)
        if input_sketches is None:
            raise ValueError(
                f"transform must be deterministic and return one shape, got {backbone.transform!r}"
            )
    elif uses_settings:
        input_sketches = _probe_preprocessing(backbone, input_shape)
    if images.transform is not None:
        is_preprocessed = not uses_settings and backbone.transform is None
        sketches = _probe_preprocessing(backbone, input_shape, images.transform, is_preprocessed)
        if sketches is not None and sketches != input_sketches:
            input_sketches, uses_settings = sketches, False
    pipeline = Pipeline(
        weights=model.weights,
        precision=backbone.precision,
        input_shape=input_shape,
        output_sketches=model.output_sketches,
        preprocessing=format_preprocessing(backbone.preprocessing) if uses_settings else None,
        input_sketches=input_sketches,
        bit_depth=images.decoding.bit_depth,
    )
    digests = [model.state, hash_object((type(backbone), backbone.transform))]
    key: list[Any] = [
        backbone.name,
        backbone.precision,
        backbone.preprocessing,
        repr(images.decoding),
    ]
    if backbone.name is None or backbone.transform is not None:
        # User code may also read files or the environment.
        key += [model.output_digest, backbone.transform and input_sketches]
    cache_key = None if None in digests else json.dumps([*key, *digests], sort_keys=True)
    return Inspection(pipeline, cache_key, model.head)


def _probe_model(backbone: Backbone, input_shape: tuple[int, ...]) -> _ModelInspection:
    """Run fixed noise through the model, check determinism, and fingerprint the outputs."""
    model = backbone.model.eval()
    cached = _MODEL_INSPECTIONS.get(model) if backbone.name else None
    if cached and cached.state and (hash_object(model), input_shape) == cached[:2]:
        return cached
    noise = np.random.RandomState(0).rand(2, *input_shape).astype(np.float32)
    try:
        with torch.no_grad():
            inputs = backbone.normalise_batch(torch.from_numpy(noise))
            outputs, singles = (backbone.forward(batch.clone()) for batch in (inputs, inputs[:1]))
            head = _get_linear_head(backbone.find_last_layer(inputs), outputs)
    except (RuntimeError, IndexError, AssertionError) as error:
        raise ValueError(
            f"the model fails on inputs of shape {input_shape}; check transform or the "
            f"preprocessing's input_size. It raised: {error}"
        ) from error
    arrays = [output.cpu().numpy() for output in outputs.values()]
    for array, single in zip(arrays, singles.values(), strict=True):
        rows = np.nan_to_num([array[0], single[0].cpu().numpy()], posinf=0, neginf=0).astype(float)
        if len(array) != 2:
            raise ValueError(f"the model must return a row for each input, got {array.shape} for 2")
        if not is_close(rows[0], rows[1], OUTPUT_TOLERANCES[backbone.precision]):
            raise ValueError(
                "the model is not deterministic: its output for one input differs between calls or "
                "batches. Disable dropout and batch statistics in eval mode"
            )
    sketches = tuple(map(compute_sketch, arrays))
    # Hash after the forward passes, which initialise any lazily built buffers.
    state = hash_object(model)
    result = _ModelInspection(
        state, input_shape, backbone.checksum, sketches, hash_arrays(*arrays), head
    )
    _MODEL_INSPECTIONS[model] = result
    return result


def _probe_preprocessing(
    backbone: Backbone,
    input_shape: tuple[int, ...],
    dataset_transform: Callable[[Any], Any] | None = None,
    is_preprocessed: bool = False,
) -> tuple[Sketch, ...] | None:
    """Return sketches of two preprocessed images, or None if they are random or inapplicable.

    One has the network's size, which tests the normalisation alone, and the other is resized.
    """
    height, width = (1, 1, *input_shape)[-2:]
    is_custom = dataset_transform is not None or backbone.transform is not None

    def probe_image(image: Image.Image) -> Sketch:
        try:
            picture = dataset_transform(image) if dataset_transform else image
            prepared = backbone.prepare(picture)
        except Exception:  # a transform need not accept every size, nor RGB images
            return ()
        # A Dataset may do part of its preprocessing outside its transform.
        if prepared.shape != input_shape or (is_preprocessed and not prepared.is_floating_point()):
            return ()
        return compute_sketch(backbone.normalise_batch(prepared[None]).cpu().numpy())

    pattern = Image.fromarray(np.random.RandomState(0).randint(256, size=(24, 24, 3), dtype="u1"))
    sizes = (width, height), (2 * width + 8, height + height // 4)
    samples = [pattern.resize(size, Image.Resampling.NEAREST) for size in sizes]
    with torch.random.fork_rng([]):
        sketches = tuple(map(probe_image, samples))
        repeats = (probe_image(samples[bool(sketches[1])]) for _ in range(_TRANSFORM_REPEATS))
        is_random = is_custom and any(repeat != sketches[bool(sketches[1])] for repeat in repeats)
    return sketches if any(sketches) and not is_random else None


def _get_linear_head(layer: Any, outputs: dict[str, Tensor]) -> LinearHead | None:
    """Return the layer's weight and bias, if they map these embeddings to these logits."""
    if "logits" not in outputs or not isinstance(layer, nn.Linear | nn.Conv2d):
        return None
    weight = layer.weight.flatten(1)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
    embeddings, logits = outputs["embeddings"], outputs["logits"]
    if weight.shape[1] != embeddings.shape[1]:
        return None
    with use_ieee_float32():
        error = (embeddings @ weight.T + bias - logits).abs().max()
    if error > 1e-3 * logits.abs().max():
        return None
    return weight.cpu().numpy().copy(), bias.cpu().numpy().copy()
