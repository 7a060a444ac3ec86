"""The rank and world size that ``torchrun`` or ``accelerate launch`` set for this process."""

import os


def count_processes() -> int:
    """Return the world size: the number of processes on all nodes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_process_rank() -> int:
    """Return the global rank. Rank 0 writes the checkpoints and the record."""
    return int(os.environ.get("RANK", 0)) if count_processes() > 1 else 0


def get_local_rank() -> int | None:
    """Return the rank within this node, which is the GPU index; None for a single process."""
    return int(os.environ.get("LOCAL_RANK", 0)) if count_processes() > 1 else None
