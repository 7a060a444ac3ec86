"""Zero-shot OOD scores from negative labels, after NegLabel (Jiang et al., 2024)."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from timm.data import ImageNetInfo

from oodlib.features.clip import ClipBackbone
from oodlib.features.container import Features
from oodlib.locoop.text import PromptedText


def general_words() -> list[str]:
    """Return a general vocabulary of candidate negative labels.

    Returns:
        The first WordNet lemma of each class of timm's ImageNet-12K, sorted and deduplicated.
    """
    lemmas = ImageNetInfo("imagenet-12k").label_descriptions()
    return sorted({lemma.partition(",")[0].strip() for lemma in lemmas})


class NegativeLabels:
    """Score images by the log-odds of the ID class names against negative labels.

    The negative labels are the half of ``words`` with the lowest maximum cosine similarity to a
    class name. Nothing is trained.

    Args:
        backbone: The CLIP model, from :func:`load_clip`.
        class_names: The name of each ID class.
        words: Candidate negative labels, such as :func:`general_words`.

    Attributes:
        words: The selected negative labels, from the least similar to the most.
    """

    def __init__(
        self, backbone: ClipBackbone, class_names: Sequence[str], words: Sequence[str]
    ) -> None:
        with torch.no_grad():
            text = PromptedText(backbone.clip, backbone.tokenizer, [*class_names, *words])().cpu()
        classes, candidates = text.split([len(class_names), len(words)])
        indices = (candidates @ classes.T).amax(dim=1).argsort()[: -(-len(words) // 2)]
        self.words = [words[index] for index in indices.tolist()]
        self._class_weights = backbone.logit_scale * classes
        self._negative_weights = backbone.logit_scale * candidates[indices]

    def score(self, features: Features, without: Iterable[str] = ()) -> np.ndarray:
        """Compute the log-odds that each image is in-distribution.

        Args:
            features: Features from the same backbone, with (images, dimensions) embeddings.
            without: Names to exclude. A negative label is ignored if it shares a word of at least
                three characters with one of them, in any case.

        Returns:
            (images,) scores. Higher is more in-distribution.
        """
        excluded = {word for name in without for word in _split_words(name)}
        mask = torch.tensor([excluded.isdisjoint(_split_words(label)) for label in self.words])
        batches = torch.tensor(features.embeddings).split(4096)
        positive, negative = (
            torch.cat([(batch @ weights.T).logsumexp(dim=1) for batch in batches])
            for weights in (self._class_weights, self._negative_weights[mask])
        )
        return (positive - negative).double().numpy()


def _split_words(name: str) -> list[str]:
    """Return the case-folded words of ``name`` that have at least three characters."""
    return re.findall(r"[^\W_]{3,}", name.casefold())
