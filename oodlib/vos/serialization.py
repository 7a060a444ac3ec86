"""Conversion of detections and detector weights to and from a run record."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from oodlib import runs
from oodlib._core.devices import Device
from oodlib.training import History
from oodlib.vos.detection import new_detector
from oodlib.vos.detector import Layout
from oodlib.vos.inference import CORNERS, methods_of
from oodlib.vos.regularisers import OutlierLoss, Settings
from oodlib.vos.variants import Branch


def score_rows(boxes: pd.DataFrame, variant: str, dataset: str, role: str) -> pd.DataFrame:
    """Convert detections to a record's long-format score table.

    Args:
        boxes: The output of :func:`detect`.
        variant: The variant that detected them.
        dataset: The name of the image set.
        role: ``"id"`` or ``"ood"``.

    Returns:
        A row for each box and method, with float32 scores and corners rounded to whole pixels.
    """
    rounded = boxes.round(dict.fromkeys(CORNERS, 0))
    table = rounded.assign(dataset=dataset, role=role, variant=variant)
    id_columns = ["dataset", "role", "id", "variant", "name", "confidence", *CORNERS]
    rows = table.melt(id_columns, methods_of(boxes), var_name="method", value_name="score")
    return rows.astype({"score": np.float32})


def as_arrays(branch: Branch) -> dict[str, dict[str, np.ndarray]]:
    """Export a detector's weights for a run record, which :func:`load_trained` can read.

    Args:
        branch: A detector trained with the variant ``vos``.

    Returns:
        The state of the detector and its uncertainty head as arrays, under the key ``detector``.
    """
    state = _combine_modules(branch).state_dict()
    return {"detector": {key: value.contiguous().numpy(force=True) for key, value in state.items()}}


def load_trained(record: runs.Record, device: Device = "auto") -> Branch:
    """Load the VOS-trained detector from a run record.

    Args:
        record: A run of the ``vos`` notebook with ``keep_model`` set.
        device: The device of the result. It must support float64.

    Returns:
        The variant ``vos``, with an empty training history.

    Raises:
        ValueError: The record has no detector weights.
    """
    if "detector" not in record.arrays:
        raise ValueError(f"record {record.folder} has no detector; run vos with keep_model=True")
    results = record.info["results"]
    layout = Layout(**results["layout"] | {"anchors": tuple(results["layout"]["anchors"])})
    net = new_detector(record.info["parameters"]["model"], results["classes"], layout, 0, device)
    loss = OutlierLoss("vos", len(results["classes"]), Settings()).to(next(net.parameters()))
    branch = Branch("vos", net, loss, results["variants"]["vos"]["started"], History())
    state = {key: torch.tensor(value) for key, value in record.arrays["detector"].items()}
    _combine_modules(branch).load_state_dict(state)
    return branch


def _combine_modules(branch: Branch) -> nn.Module:
    """Return one module that holds the branch's network and regulariser."""
    assert branch.regulariser is not None
    return nn.ModuleDict({"net": branch.net, "regulariser": branch.regulariser})
