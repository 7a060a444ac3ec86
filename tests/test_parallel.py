"""Two processes under torchrun, compared with a single process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import numpy as np
import pytest
import torch
import training_runs
from helpers import write_photos
from safetensors.torch import load_file

from oodlib import data, runs, training
from oodlib.features import cache


@pytest.fixture(scope="module")
def distributed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed_run")
    photos = write_photos(directory / "photos")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODLIB_CACHE", str(directory / "cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        subprocess.run(
            [*command, training_runs.__file__, photos, directory], check=True, timeout=600
        )
    return data.from_folder(photos), [
        load_file(directory / f"{rank}.safetensors") for rank in (0, 1)
    ]


def test_distributed_extraction_computes_every_image_once(distributed_run):
    images, ranks = distributed_run
    expected = training_runs.extract_features(images, "cpu")["embeddings"]
    for outputs in ranks:
        torch.testing.assert_close(outputs["extract_features/embeddings"], expected)
    rows = torch.cat([outputs["extract_features/rows"] for outputs in ranks])
    assert sorted(rows.tolist()) == list(range(11))


@pytest.mark.parametrize("run", training_runs.TRAININGS, ids=lambda run: run.__name__)
def test_distributed_training_matches_single_process(distributed_run, run):
    images, (first, second) = distributed_run
    for key, expected in run(images, torch.device("cpu")).items():
        name = f"{run.__name__}/{key}"
        assert torch.equal(first[name], second[name]), name
        # torchvision samples anchors per image, so sharding changes the random numbers.
        if run is not training_runs.train_vos_detector:
            torch.testing.assert_close(first[name], expected, rtol=2e-3, atol=2e-3, msg=name)


def test_every_process_resumes_from_the_checkpoint(distributed_run):
    for outputs in distributed_run[1]:
        assert torch.equal(outputs["resumed/stem"], outputs["train_gorilla_classifier/stem"])


def test_rank_starts_with_its_shard_and_can_finish_alone(monkeypatch):
    rank, digests = ContextVar("rank"), [bytes([index]) * 32 for index in range(7)]
    monkeypatch.setattr(cache, "count_processes", lambda: 3)
    monkeypatch.setattr(cache, "get_process_rank", rank.get)

    def run_as_rank(number, recipe):
        rank.set(number)
        computed = []

        def compute_rows(rows):
            computed.extend(rows.tolist())
            return ((row[None], {"x": row[None] + 1.0}) for row in rows)

        columns = cache.load_cached_columns(recipe, digests, ["x"], compute_rows)
        assert columns["x"].tolist() == [*range(1, 8)]
        return computed

    assert run_as_rank(1, "serial") == [1, 4, 2, 5, 0, 3, 6]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(sum(pool.map(run_as_rank, range(3), ["shared"] * 3), [])) == [*range(7)]


def test_batch_smaller_than_world_size_raises(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="batch size of 4 processes must be at least 4, got 3"):
        training.train(None, None, None, examples=9, batch_size=3, rates=[1], seed=0)


def test_only_rank_zero_writes_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    scores = runs.score_rows("msp", "set", "id", ["a"], np.ones(1))
    for rank, written in (("1", False), ("0", True)):
        monkeypatch.setenv("RANK", rank)
        run = runs.Run("test", {"scale": "demo", "out": str(tmp_path / "record")})
        run.save({"scores": scores}, device="cpu", checksums={}, results={})
        assert (tmp_path / "record").exists() == written
    assert runs.load(tmp_path / "record").info["processes"] == 2
