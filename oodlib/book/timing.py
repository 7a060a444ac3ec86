"""Time and memory measurement, and synthetic inputs, for the speed notebooks."""

import cProfile
import os
import platform
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import torch
from torch import Tensor

from oodlib._core.devices import list_native_precisions
from oodlib.data import Images

_MAX_SECONDS, _SAMPLE_SECONDS = 10, 0.02


class Timing(NamedTuple):
    """The median wall time, the number of runs, and the return value of the last run."""

    seconds: float
    runs: int
    result: Any


def measure_time(
    function: Callable[..., Any], repeats: int, prepare: Callable[[], tuple[Any, ...]] = tuple
) -> Timing:
    """Time ``function(*prepare())`` up to ``repeats`` times, stopping after 10 s in total."""
    seconds: list[float] = []
    while len(seconds) < repeats and sum(seconds) < _MAX_SECONDS:
        arguments, start_time = prepare(), time.perf_counter()
        result = function(*arguments)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return Timing(statistics.median(seconds), len(seconds), result)


def find_hotspot(function: Callable[[], Any]) -> dict[str, Any]:
    """Profile one call; return the function with the highest self time, and its fraction."""
    with cProfile.Profile() as profile:
        function()
    entries = profile.getstats()
    top = max(entries, key=lambda entry: entry.inlinetime)
    name = getattr(top.code, "co_qualname", None) or re.findall(r"(\w+)(?:'|>$)", str(top.code))[0]
    return {"hottest": name, "share": top.inlinetime / sum(e.inlinetime for e in entries)}


def measure_memory(function: Callable[[], Any]) -> tuple[Timing, int]:
    """Return the timing of one call, and this process's peak resident memory in bytes.

    On Linux this excludes memory-mapped files, whose pages the kernel can reclaim.
    """
    process, stop_event, samples = psutil.Process(), threading.Event(), []

    def sample_memory() -> None:
        memory = process.memory_info()
        samples.append(memory.rss - getattr(memory, "shared", 0))

    def run_sampler() -> None:
        while not stop_event.wait(_SAMPLE_SECONDS):
            sample_memory()

    threading.Thread(target=run_sampler).start()
    try:
        timing = measure_time(function, 1)
    finally:
        stop_event.set()
    sample_memory()
    return timing, max(samples)


@contextmanager
def use_empty_cache() -> Iterator[Path]:
    """Yield a temporary directory, and point ``OODLIB_CACHE`` into it within the context."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ):
        os.environ["OODLIB_CACHE"] = f"{directory}/cache"
        yield Path(directory)


def generate_clusters(
    rows: Tensor, classes: int, width: int, seed: int
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Return rectified Gaussian embeddings for row indices, their labels, and a linear head."""
    generator, labels = torch.Generator().manual_seed(seed), rows % classes
    centres = torch.randn(classes, width, generator=generator)
    generator.manual_seed(seed + 1 + int(rows[0]))
    noise = torch.randn(len(rows), width, generator=generator) * torch.linspace(0.3, 1.5, width)
    head = centres * 20 / width, torch.linspace(-0.1, 0.1, classes)
    return (centres[labels] + noise).relu_(), labels, head


def write_photos(images: Images, count: int, directory: Path) -> Path:
    """Write evenly spaced images as 500 x 375 JPEG files, ImageNet's usual size, by class."""
    for index in range(count):
        image, label = images[index * len(images) // count]
        (directory / f"{label}").mkdir(parents=True, exist_ok=True)
        # The comment makes repeated images distinct, or the cache would deduplicate them.
        path = directory / f"{label}" / f"{index:06}.jpg"
        image.resize((500, 375)).save(path, quality=90, comment=str(index))
    return directory


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Return the hardware description that a record stores."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "bfloat16": "bfloat16" in list_native_precisions(device),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }
