"""The saved-detector format: tensors in safetensors, and the rest as JSON in its metadata."""

import json
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from oodlib._core.storage import StrPath, write_atomically

FORMAT = 2
_READABLE_FORMATS = ("1", "2")

State = dict[str, Any]


def extract_prefixed(state: State, prefix: str) -> State:
    """Remove the entries whose key starts with ``prefix``, and return them without it."""
    return {key.removeprefix(prefix): state.pop(key) for key in [*state] if key.startswith(prefix)}


def write_detector_file(path: StrPath, name: str, options: State, state: State) -> None:
    """Write a detector's name, options and state atomically."""
    tensors = {
        key: value.cpu().contiguous() for key, value in state.items() if isinstance(value, Tensor)
    }
    json_state = {key: value for key, value in state.items() if key not in tensors}
    description = json.dumps({"name": name, "options": options, "learned": json_state})
    metadata = {
        "format": str(FORMAT),
        "detector": description,
        "checksum": _compute_checksum(description, tensors),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        save_file(tensors, temporary_path, metadata)
        temporary_path.chmod(default_mode)  # safetensors restricts the file to its owner


def read_detector_file(path: StrPath) -> tuple[int, str, State, State]:
    """Return the format version, name, options and state of a saved detector."""
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"path must be a detector file, but {path} is not a file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    if "detector" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a saved detector")
    if metadata.get("format") not in _READABLE_FORMATS:
        raise ValueError(
            f"{path} has format {metadata.get('format')}, but this oodlib reads up to {FORMAT}; "
            "upgrade oodlib"
        )
    if metadata.get("checksum") != _compute_checksum(metadata["detector"], tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    description = json.loads(metadata["detector"])
    state = description["learned"] | tensors
    return int(metadata["format"]), description["name"], description["options"], state


def _compute_checksum(description: str, tensors: dict[str, Tensor]) -> str:
    """Return the CRC-32 of the JSON description and the tensors."""
    checksum = zlib.crc32(description.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().data, zlib.crc32(key.encode(), checksum))
    return f"{checksum:08x}"
