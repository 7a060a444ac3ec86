"""A record's rows for a detector that learns from the images that it scores."""

import copy
from collections.abc import Mapping

import numpy as np
import pandas as pd

from oodlib.detectors.neighbours import OODD
from oodlib.features.container import Features, concatenate
from oodlib.runs import score_rows

_SHUFFLE_COUNT = 3


def score_streams(
    detector: OODD, sets: Mapping[str, Features], roles: Mapping[str, str]
) -> pd.DataFrame:
    """Return the scores of each OOD set, shuffled three times with all the other roles' sets."""
    id_names, rows = [name for name, role in roles.items() if role != "ood"], []
    for against in (name for name in roles if name not in id_names):
        names = [*id_names, against]
        stream = concatenate([sets[name] for name in names])
        ends = np.cumsum([len(sets[name]) for name in names])
        for shuffle in range(_SHUFFLE_COUNT):
            shuffled = copy.copy(detector)
            shuffled.seed += shuffle
            for name, scores in zip(names, np.split(shuffled.score(stream), ends), strict=False):
                part = score_rows(detector.name, name, roles[name], sets[name].ids, scores)
                rows.append(part.assign(against=against, shuffle=shuffle))
    return pd.concat(rows, ignore_index=True)
