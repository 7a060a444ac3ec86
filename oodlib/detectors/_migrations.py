"""Migrations of saved detectors, which preserve their scores and predictions."""

from dataclasses import asdict

from oodlib._core.hashing import hash_arrays
from oodlib.data.pixels import PUBLISHED_DECODING
from oodlib.detectors._serialization import State, extract_prefixed
from oodlib.features.pipeline import Pipeline, format_preprocessing


def migrate_format_1(name: str, options: State, state: State) -> tuple[State, State]:
    """Return the options and state of a detector and its parts in format 2."""
    state, parts = dict(state), []
    for index, (part_name, part_options) in enumerate(state.get("parts_", ())):
        part_state = extract_prefixed(state, f"{index}:")
        part_options, part_state = migrate_format_1(part_name, part_options, part_state)
        parts.append([part_name, part_options])
        state |= {"parts_": parts} | {f"{index}:{k}": v for k, v in part_state.items()}
    if name in ("msp", "odin", "openmax"):  # their scores and thresholds were probabilities
        options = options | {"log_odds": False}
    if name == "lof":
        state["k_"] = options["k"]
    if name == "projected":  # format 1 stored image ids instead of content hashes
        state["chosen_ids_"] = state.pop("chosen_on_")

    fitted_on, backbone = dict(state.get("fitted_on_") or {}), state.get("backbone_")
    weights = fitted_on.pop("backbone weights", None)
    if fitted_on:
        state["fitted_on_"] = fitted_on
    head = [state[key].numpy() for key in ("head_weight_", "head_bias_") if key in state]
    if backbone:
        state["backbone_"] = backbone | {"decoding": asdict(PUBLISHED_DECODING)}
    pipeline = Pipeline(
        weights=weights,
        preprocessing=format_preprocessing(backbone["preprocessing"]) if backbone else None,
        bit_depth=16 if backbone else None,
        head=hash_arrays(*head) if head else None,
    )
    return options, state | {"pipeline_": asdict(pipeline)}
