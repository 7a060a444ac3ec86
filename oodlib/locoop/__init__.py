"""LoCoOp: few-shot prompt learning for CLIP, with background patches as OOD examples."""

from oodlib.data.classes import choose_classes
from oodlib.features.clip import ClipBackbone, load_clip
from oodlib.locoop.detector import LoCoOp
from oodlib.locoop.negatives import NegativeLabels, general_words
from oodlib.locoop.npos import fine_tune
from oodlib.locoop.patches import background_masks, count_against_boxes
from oodlib.locoop.prompts import Recipe, learn_prompt
from oodlib.locoop.scores import Matches, match
from oodlib.locoop.serialization import load_prompt
from oodlib.locoop.text import PromptedText

__all__ = [
    "ClipBackbone",
    "LoCoOp",
    "Matches",
    "NegativeLabels",
    "PromptedText",
    "Recipe",
    "background_masks",
    "choose_classes",
    "count_against_boxes",
    "fine_tune",
    "general_words",
    "learn_prompt",
    "load_clip",
    "load_prompt",
    "match",
]
