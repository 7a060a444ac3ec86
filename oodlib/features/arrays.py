"""Arrays that may be too large for memory."""

import math
import os
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from oodlib._core.storage import get_cache_root

_MAX_BYTES_IN_MEMORY = 2**29


def stack_blocks(blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Concatenate blocks of rows. A large result is memory-mapped from a temporary file."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MAX_BYTES_IN_MEMORY:
        return np.concatenate(list(blocks))
    # The system's temporary directory is often backed by RAM.
    get_cache_root().mkdir(parents=True, exist_ok=True)
    directory = get_cache_root() if os.access(get_cache_root(), os.W_OK) else None
    with tempfile.TemporaryFile(dir=directory) as file:  # deleted once it is no longer mapped
        file.writelines(block.tobytes() for block in blocks)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)
