"""Loading of learned prompts from a record of the LoCoOp experiment."""

from collections.abc import Sequence

from oodlib import runs
from oodlib._core.devices import Device
from oodlib.features.clip import ClipBackbone, load_clip
from oodlib.locoop.text import PromptedText


def load_prompt(
    record: runs.Record,
    name: str = "locoop",
    class_names: Sequence[str] | None = None,
    device: Device = "auto",
    precision: str = "float32",
) -> tuple[ClipBackbone, PromptedText]:
    """Load a record's CLIP model and one of its learned prompts.

    Args:
        record: A record of the ``locoop`` notebook.
        name: The prompt, ``"locoop"`` or ``"coop"``.
        class_names: The classes to apply the context to; by default the record's.
        device: The device for the model.
        precision: The image encoder's precision, as for :func:`load_clip`.

    Returns:
        The backbone, and its text encoder with the learned context.

    Raises:
        ValueError: The record has no prompt ``name``, or its checksum of the weights differs from
            the loaded model's.
    """
    prompts = record.arrays.get("prompts", {})
    if name not in prompts:
        raise ValueError(f"{record.folder} has no prompt {name!r}; name must be in {list(prompts)}")
    backbone = load_clip(record.info["parameters"]["model"], device, precision)
    if backbone.checksum != (expected := record.info["checksums"]["weights"]):
        raise ValueError(
            f"record {record.folder} was trained with other weights: "
            f"expected checksum {expected}, got {backbone.checksum}"
        )
    if class_names is None:
        class_names = record.info["results"]["class_names"]
    return backbone, PromptedText(backbone.clip, backbone.tokenizer, class_names, prompts[name])
