import numpy as np

from oodlib import data
from oodlib.data import catalogue


def load_unverified(name, split="test"):
    return catalogue.find_dataset(name).load(split)  # no image is read, so no file is required


def test_class_subset_holds_out_other_classes_and_removes_id_classes_from_ood_sets():
    ood = {name: load_unverified(name) for name in ("imagenet21k", "openimages_not_voc", "dtd")}
    shifted = {"imagenet_v2_easy": load_unverified("imagenet_v2_easy")}
    train, test = load_unverified("imagenet", "train"), load_unverified("imagenet")
    benchmark = data.Benchmark("imagenet", train, test, ood, ["imagenet21k"], shifted)
    chosen = data.choose_classes(benchmark.train, 100)
    subset = benchmark.of_classes(chosen, held_out=2)
    assert subset.near == ["imagenet_other_classes", "imagenet21k"]
    assert [len(images) for images in subset.ood.values()] == [1800, 593 - 11, 169 - 59, 700]
    excluded = {name.split("/")[2] for name in subset.ood["imagenet_other_classes"].ids}
    assert len(excluded) == 900 and not excluded & set(chosen)
    for images in (subset.train, subset.test, subset.shifted["imagenet_v2_easy"]):
        expected = np.take([*chosen], images.labels).tolist()
        assert [name.split("/")[2] for name in images.ids] == expected
    assert len(subset.shifted["imagenet_v2_easy"]) == 49

    subset = benchmark.of_classes(data.choose_classes(train, "tench,goldfish"), held_out=0)
    assert not subset.shifted and subset.near == ["imagenet21k"] and list(subset.ood) == list(ood)
