"""MCM and GL-MCM: maximum concept matching on CLIP's global and local features."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodlib._core.devices import apply_linear
from oodlib._core.validation import check_range
from oodlib.features.container import Features

_MAX_ELEMENTS_PER_BATCH = 2**22


def compute_mcm(unit_features: Tensor, text: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the maximum softmax of the cosine similarities to the classes' text features."""
    return apply_linear(unit_features, text / temperature).softmax(dim=-1).amax(dim=-1)


class Matches(NamedTuple):
    """The result of :func:`match`. Higher scores are more in-distribution.

    Attributes:
        mcm: (images,) MCM scores, from the global feature.
        gl: (images,) GL-MCM scores, which add the highest MCM score of a patch.
        predicted: (images,) indices of the class that is most similar to the global feature.
    """

    mcm: np.ndarray
    gl: np.ndarray
    predicted: np.ndarray


@torch.no_grad()
def match(
    features: Features, text: Any, temperature: float = 1.0, local_weight: float = 1.0
) -> Matches:
    """Compute the MCM and GL-MCM scores of CLIP image features.

    The computation is always in float32: scores concentrate near ``1 / classes``, where half
    precision produces ties.

    Args:
        features: Features extracted with ``tokens=True``: (images, dimensions) embeddings and
            (images, patches, dimensions) tokens.
        text: (classes, dimensions) unit text features, such as the output of :class:`PromptedText`.
        temperature: The softmax temperature.
        local_weight: The weight of the patch term in GL-MCM.

    Returns:
        Both scores and the predicted class of each image.

    Raises:
        ValueError: ``features`` has no tokens, ``text`` has the wrong shape or fewer than two
            classes, or ``temperature`` is not positive and finite.

    Example:
        >>> import numpy as np
        >>> from oodlib import Features, locoop
        >>> embeddings = np.array([[1.0, 0.0], [0.6, 0.8]])
        >>> features = Features(embeddings, tokens=embeddings[:, None])
        >>> matches = locoop.match(features, text=np.eye(2))
        >>> matches.predicted.tolist(), [round(score, 2) for score in matches.mcm.tolist()]
        ([0, 1], [0.73, 0.55])
    """
    text = torch.as_tensor(text).float()
    if features.tokens is None:
        raise ValueError("features.tokens is required for GL-MCM, got None; use tokens=True")
    _, patch_count, width = features.tokens.shape
    if text.ndim != 2 or len(text) < 2 or text.shape[1] != width:
        raise ValueError(f"text must be (two or more classes, {width}), got {tuple(text.shape)}")
    check_range("temperature", temperature, strict=True)
    batch_size, batches = max(1, _MAX_ELEMENTS_PER_BATCH // (patch_count * max(text.shape))), []
    for start in range(0, len(features), batch_size):
        pooled, patches = (
            torch.tensor(array[start : start + batch_size]).to(text)
            for array in (features.embeddings, features.tokens)
        )
        mcm = compute_mcm(pooled, text, temperature)
        local_mcm = compute_mcm(patches, text, temperature).amax(dim=1)
        batches.append((mcm, mcm + local_weight * local_mcm, (pooled @ text.T).argmax(dim=1)))
    return Matches(*(torch.cat(column).cpu().numpy() for column in zip(*batches, strict=True)))
