"""Inspection of the patches that LoCoOp selects as background."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from oodlib.data import Images, voc
from oodlib.features.clip import ClipBackbone
from oodlib.features.extraction import extract
from oodlib.locoop.prompts import select_background
from oodlib.locoop.text import PromptedText


@torch.no_grad()
def background_masks(
    backbone: ClipBackbone,
    images: Images,
    subjects: Sequence[str],
    class_names: Sequence[str],
    context: Any,
    top_k: int,
) -> np.ndarray:
    """Compute the patches that training would select as background under a prompt.

    Args:
        backbone: The CLIP model, from :func:`load_clip`.
        images: The images to inspect.
        subjects: The class name of each image. Names that are not in ``class_names`` are added as
            classes, which needs no training because all classes share the context.
        class_names: The name of each ID class.
        context: Text or (context length, width) learned vectors; see :class:`PromptedText`.
        top_k: A patch is background if its image's class is not among its ``top_k`` classes.

    Returns:
        (images, rows, columns) booleans, true for background patches.
    """
    names = [*class_names, *sorted(set(subjects) - set(class_names))]
    text = PromptedText(backbone.clip, backbone.tokenizer, names, context)()
    tokens = extract(backbone, images, tokens=True).tokens
    assert tokens is not None
    labels = torch.tensor([names.index(subject) for subject in subjects], device=text.device)
    masks = [
        select_background(torch.tensor(patches).to(text)[None] @ text.T, label[None], top_k)
        for patches, label in zip(tokens, labels, strict=True)
    ]
    grid_size = math.isqrt(tokens.shape[1])
    return torch.cat(masks).cpu().numpy().reshape(-1, grid_size, grid_size)


def count_against_boxes(masks: np.ndarray, annotations: Sequence[voc.Annotation]) -> pd.DataFrame:
    """Count each image's selected patches against its ground-truth boxes.

    The patches tile the image's central square. A patch is in a box if its centre is.

    Args:
        masks: (images, rows, columns) booleans, from :func:`background_masks`.
        annotations: The size and boxes of each image.

    Returns:
        A row for each image, with the number of all ``patches``, of those ``selected`` by the
        mask, of those ``outside`` every box, and of those that are ``both``.

    Raises:
        ValueError: ``masks`` and ``annotations`` differ in length.
    """
    offsets = (np.arange(masks.shape[1]) + 0.5) / masks.shape[1] - 0.5
    rows = []
    for mask, annotation in zip(masks, annotations, strict=True):
        x, y = (extent / 2 + min(annotation.size) * offsets for extent in annotation.size)
        left, top, right, bottom = annotation.boxes.T[..., None, None]
        in_box = (left <= x) & (x < right) & (top <= y[:, None]) & (y[:, None] < bottom)
        background = ~in_box.any(axis=0)
        rows.append((mask.size, mask.sum(), background.sum(), (mask & background).sum()))
    return pd.DataFrame(rows, columns=["patches", "selected", "outside", "both"])
