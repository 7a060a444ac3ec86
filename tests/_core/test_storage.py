"""Atomic writes."""

import os
import signal
import subprocess
import sys

from oodlib import detectors
from oodlib._core import storage


def test_save_removes_the_temporary_files_of_a_killed_writer(tmp_path):
    script = (
        "import os, sys; from oodlib._core.storage import write_atomically\n"
        "with write_atomically(sys.argv[1]) as path: path.touch(); os.kill(os.getpid(), 9)"
    )
    target = tmp_path / "out/detector.safetensors"
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -signal.SIGKILL
    with storage.write_atomically(target.with_name("concurrent")) as path:
        path.touch()
        detectors.create("msp").save(target)
    assert sorted(os.listdir(target.parent)) == ["concurrent", "detector.safetensors"]
