"""Every code block of the README and the manual.

Python blocks run as written, on generated images, with small random networks in place of downloads
and with short training. Shell blocks run with recording stand-ins for their programs, and each
recorded call is checked against the real parser. The README's own-images example runs for real.
"""

import io
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import pytest
import timm
import torch
import yaml
from synthetic_files import write_images
from torch import nn

import oodlib
from oodlib import cli, data, detectors, oco, runs, training, vos
from oodlib._core.storage import get_book_root
from oodlib.book import sweep

ROOT = get_book_root()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("book/*.md"))]
PROGRAMS = ("accelerate", "make", "oodlib", "papermill", "torchrun")


def list_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def list_pages(language):
    return [pytest.param(page, id=page.name) for page in PAGES if list_blocks(page, language)]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = {"train": 72, "held_out": 21, "tune": 6, "test": 6}
    for seed, (name, count) in enumerate(counts.items()):
        write_images(tmp_path / "photos" / name, count, seed, class_count=3)
    for seed, name in enumerate(("photos/new", "photos/ood", "photos/textures", "photos/blurred")):
        write_images(tmp_path / name, 4, 10 + seed)
    return tmp_path


@pytest.fixture
def small_models(monkeypatch):
    create_model, take_steps = timm.create_model, training.take_steps

    def create_timm_model(name, pretrained=False, **options):
        with training.seeded(0):
            if name.startswith("vit"):
                return create_model("test_vit", depth=1, **options)
            return create_model("test_resnet", zero_init_last=False, **options)

    def create_clip(name, pretrained):
        vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2}
        # The recorded prompts have 512 dimensions.
        text = {"width": 512, "heads": 8, "layers": 1, "mlp_ratio": 0.125}
        with training.seeded(0):
            clip = open_clip.CLIP(16, vision, text)
        clip.visual.preprocess_cfg = asdict(open_clip.transform.PreprocessCfg())
        return clip

    def take_few_steps(*arguments, schedule, **options):
        return take_steps(*arguments, schedule=schedule[:3], **options)

    monkeypatch.setattr(timm, "create_model", create_timm_model)
    monkeypatch.setattr(open_clip, "create_model", create_clip)
    monkeypatch.setattr(training, "take_steps", take_few_steps)
    yield
    oodlib.features.extraction._SHARED_BACKBONE.clear()


def save_record(out, parameters, arrays, checksums=(), results=()):
    run = runs.Run("example", parameters | {"scale": "demo", "out": out})
    details = {"checksums": dict(checksums), "results": dict(results), "arrays": arrays}
    run.save({"scores": runs.NO_SCORES}, device="cpu", **details)


def prepare_library(namespace, block, monkeypatch):
    if "module" not in namespace:
        features = oodlib.extract("resnet18.a1_in1k", "photos/train")
        namespace |= {
            "module": nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)),
            "model": "resnet18.a1_in1k",
            "images": "photos/test",
            "directions": np.eye(2, 32),
            "other": detectors.create("maxlogit").score,
            **{name: getattr(features, name) for name in ("embeddings", "logits", "labels")},
            **dict(zip(("weight", "bias"), features.head, strict=True)),
        }


def prepare_prompts(namespace, block, monkeypatch):
    if "runs.recorded" in block:
        record = runs.recorded("locoop", "1000-classes-1-shot-seed-1")
        record.info["checksums"]["weights"] = namespace["backbone"].checksum
        recorded = {("locoop", record.folder.name): record}
        monkeypatch.setattr(runs, "recorded", lambda *key: recorded[key])


def prepare_slots(namespace, block, monkeypatch):
    if "runs.load" in block:
        backbone, model, table = (namespace[name] for name in ("backbone", "model", "table"))
        parameters = {"model": backbone.origin["name"], "precision": "float32", "image_size": 224}
        details = {"weights": backbone.checksum}, {"sizes": asdict(model.sizes)}
        save_record("runs/oco/my-run", parameters, oco.as_arrays(model, table), *details)


def prepare_outliers(namespace, block, monkeypatch):
    if "Queues" in block:
        batch = {"features": torch.randn(10_000, 128), "labels": torch.arange(10_000) % 10}
        namespace |= batch | {"layer": nn.Linear(128, 10), "step": 1, "start": 0, "loss": 0}
    elif "read_coco" in block:
        write_images(Path("new"), 2)
        for name in ("train", "held_out"):
            files = [f"{name}/{file}" for file in data.from_folder(f"photos/{name}").ids[:6]]
            boxes = [{"image_id": i, "category_id": 1, "bbox": [6, 6, 30, 24]} for i in range(6)]
            images = [{"id": index, "file_name": file} for index, file in enumerate(files)]
            content = {"images": images, "annotations": boxes}
            content["categories"] = [{"id": 1, "name": "tile"}]
            Path(f"{name}.json").write_text(json.dumps(content))
        layout, settings = vos.Layout, vos.Settings
        monkeypatch.setattr(vos, "Layout", lambda **fields: layout(**fields | {"side": 64}))
        monkeypatch.setattr(vos, "Settings", lambda **fields: settings(**fields | {"queue": 2}))
    else:
        trained, layout = namespace["trained"], namespace["layout"]
        results = {"layout": asdict(layout), "classes": list(namespace["train"].classes)}
        results["variants"] = {"vos": {"started": 0}}
        parameters, arrays = {"model": "resnet50.tv_in1k"}, vos.as_arrays(trained)
        save_record("runs/vos/my-run", parameters, arrays, results=results)


def prepare_own(namespace, block, monkeypatch):
    import safetensors.torch

    namespace |= {"safetensors": safetensors, "model": nn.Linear(2, 2)}


def prepare_architecture(namespace, block, monkeypatch):
    namespace |= {name: oodlib.Features(np.eye(3)) for name in ("train", "test")}


@pytest.mark.usefixtures("workspace", "small_models")
@pytest.mark.parametrize("page", list_pages("python"))
def test_python_blocks_run(page, monkeypatch):
    namespace, prepare = {"__name__": __name__}, globals().get(f"prepare_{page.stem}")
    for index, block in enumerate(list_blocks(page, "python")):
        if prepare:
            prepare(namespace, block, monkeypatch)
        exec(compile(block, f"{page.name}, block {index}", "exec"), namespace)


def check_papermill_call(arguments):
    from papermill.cli import papermill

    options = papermill.make_context("papermill", arguments).params
    names = [name for name, _ in (*options["parameters"], *options["parameters_raw"])]
    names += [name for text in options["parameters_yaml"] for name in yaml.safe_load(text)]
    grid = {name: [0] for name in names if name not in ("out", "overwrite")}
    assert sweep.list_points(str(ROOT / options["notebook_path"]), grid, Path("out"))


def check_oodlib_call(arguments):
    options = cli._build_parser().parse_args(arguments)
    if arguments[0] == "sweep":
        assert sweep.list_points(options.notebook, {n: [0] for n, _ in options.p}, Path("out"))
    elif arguments[:2] == ["data", "get"]:
        assert {*options.names} <= {*data.catalogue.CATALOGUE, "subset", "full"}


@pytest.mark.parametrize("page", list_pages("bash"))
def test_shell_blocks_make_valid_calls(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()
    for program in (tmp_path / name for name in PROGRAMS):
        program.write_text(f"#!/bin/sh\nprintf '%s\\0' {program.name} \"$@\" '' >> calls\n")
        program.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for block in list_blocks(page, "bash"):
        subprocess.run(["bash", "-euc", block], check=True, env=environment)
    calls = [call.split("\0") for call in Path("calls").read_text().split("\0\0")[:-1]]
    assert calls
    for program, *arguments in calls:
        if program == "papermill":
            check_papermill_call(arguments)
        elif program == "oodlib":
            check_oodlib_call(arguments)
        elif program == "make":
            subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True)


def test_readme_ranks_and_scores_own_images(workspace):
    [block] = [text for text in list_blocks(ROOT / "README.md", "bash") if "own_data" in text]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-euc", f"oodlib notebooks notebooks > /dev/null\n{block}"]
    output = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    predictions = pd.read_csv(io.StringIO(output))
    assert list(predictions) == ["path", "score", "in_distribution"] and len(predictions) == 4
    assert "Acceptance by class" in (workspace / "results/report.html").read_text("utf-8")
