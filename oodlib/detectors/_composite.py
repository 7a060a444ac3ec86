"""The base class of detectors that contain other detectors."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

from oodlib.detectors._base import Detector
from oodlib.detectors._registry import restore_detector
from oodlib.detectors._serialization import State, extract_prefixed


class Composite(Detector):
    """A detector with nested detectors in ``parts_``.

    In the state, ``parts_`` lists each part's name and options, and the keys of part ``i`` have
    the prefix ``"i:"``.
    """

    _state_attributes = {"parts_"}

    def state_dict(self) -> State:
        state = super().state_dict()
        if parts := state.get("parts_"):
            state["parts_"] = [[part.name, asdict(part)] for part in parts]
            for index, part in enumerate(parts):
                state |= {f"{index}:{key}": value for key, value in part.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        if "parts_" in (state := dict(state)):
            state["parts_"] = [
                restore_detector(name, options, extract_prefixed(state, f"{index}:"))
                for index, (name, options) in enumerate(state["parts_"])
            ]
        return super().load_state_dict(state)

    @property
    def _reads_logits(self) -> bool:
        # A linear probe, if there is one, replaces the head of the features.
        return self._head is None and any(part._reads_logits for part in self.parts_)
