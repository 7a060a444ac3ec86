"""Saving and loading a trained model and its co-occurrence table in a run record."""

from typing import NamedTuple

import numpy as np
import torch

from oodlib import runs
from oodlib._core.devices import Device
from oodlib.features.dino import DinoBackbone, load_dino
from oodlib.oco.model import Sizes, SlotModel
from oodlib.oco.patterns import Table


class Trained(NamedTuple):
    """The components that OCO needs to score an image."""

    backbone: DinoBackbone
    model: SlotModel
    table: Table


def as_arrays(model: SlotModel, table: Table) -> dict[str, dict[str, np.ndarray]]:
    """Convert a model and its table to the arrays that :func:`load_trained` reads.

    Args:
        model: The trained model.
        table: Its co-occurrence table.

    Returns:
        The ``arrays`` argument of :meth:`oodlib.runs.Run.save`.
    """
    weights = {name: value.numpy(force=True) for name, value in model.state_dict().items()}
    return {"model": weights, "table": {"patterns": table.patterns}}


def load_trained(record: runs.Record, device: Device = "auto") -> Trained:
    """Load the trained model from a record of the ``oco`` notebook.

    Args:
        record: From a run with ``keep_model=True``.
        device: The device for the backbone and the model.

    Returns:
        A named tuple of ``backbone``, ``model`` (in evaluation mode) and ``table``.

    Raises:
        ValueError: The record has no model, or the backbone's checksum differs from the record's.
    """
    if not {"model", "table"} <= set(record.arrays):
        raise ValueError(f"record {record.folder} has no slot model; run oco with keep_model True")
    options = record.info["parameters"]
    backbone = load_dino(options["model"], device, options["precision"], options["image_size"])
    if backbone.checksum != (expected := record.info["checksums"]["weights"]):
        raise ValueError(
            f"record {record.folder} was trained on other weights: "
            f"expected backbone checksum {expected}, got {backbone.checksum}"
        )
    model = SlotModel(Sizes(**record.info["results"]["sizes"]))
    model.load_state_dict({k: torch.tensor(v) for k, v in record.arrays["model"].items()})
    table = Table(record.arrays["table"]["patterns"])
    return Trained(backbone, model.to(backbone.device).eval(), table)
