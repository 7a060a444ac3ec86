"""Digests of the package and of live objects."""

import subprocess
import sys

from oodlib._core import hashing


def test_package_digest_covers_templates_and_not_bytecode(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / "__pycache__").mkdir()
    digests = []
    for name in ("module.py", "report.html", "__pycache__/module.pyc"):
        (tmp_path / name).write_text("content")
        digests.append(hashing.hash_package.__wrapped__())
    assert digests[0] != digests[1] == digests[2]


def test_object_digest_is_equal_in_another_process():
    script = (
        "import timm, torch; from oodlib._core.hashing import hash_object; torch.manual_seed(0)\n"
        "print(hash_object([timm.create_model(name) for name in ('test_vit', 'test_resnet')]))"
    )
    command = [sys.executable, "-c", script]
    [digest] = {subprocess.check_output(command, text=True).strip() for _ in range(2)}
    assert len(digest) == 32
