# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Crossing the papers: the experiment
#
# Two questions that need more than one paper. Do LoCoOp, OCO and VOS suffer the Invisible Gorilla Effect? And do VOS's virtual
# outliers help a prompt, or a head on slots? Both use small backbones. [The findings](beyond_findings.ipynb#crossing-the-papers)
# give the answers on real images.

# %% tags=["hide-input"]
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

import oodlib
from oodlib import (
    data,
    detectors,
    evaluation,
    gorilla,
    locoop,
    oco,
    reporting,
    runs,
    training,
    vos,
)
from oodlib._core.validation import check_range
from oodlib.book import notebook

parameters = notebook.Parameters(globals())

# %% tags=["parameters"]
scale = "demo"  # demo, subset or full; sets the default of each None below
question = "outliers"  # or colour
clip_model = "ViT-B-32-quickgelu"
slot_model = "vit_small_patch14_dinov2.lvd142m"
side = None  # image size for the slot model; a multiple of 14
classes = None  # for outliers: all, or a class count
shots = None  # training images of each class, for the prompt
images = None  # maximum size of each OOD or colour counterfactual set
slot_epochs = None
steps = None  # training steps of each head
seeds = None  # training runs of each head
seed = 0
device = "auto"  # auto, cpu or cuda
out = None  # the record's directory; by default under runs/beyond
overwrite = False  # allow replacing the record of a different run

# %% tags=["hide-input"]
parameters.apply_scale_defaults(
    side=(56, 112, 224),
    classes=("all", 20, 100),
    shots=(4, 16, 16),
    images=(20, 100, 1000),
    slot_epochs=(2, 8, 20),
    steps=(4, 60, 500),
    seeds=(1, 3, 3),
)
checked = parameters.check_values(
    question=("outliers", "colour"), clip_model=str, slot_model=str, side=int,
    classes=int | str, shots=int, images=int, slot_epochs=int, steps=int, seeds=int,
)  # fmt: skip
check_range("shots", shots, 2)
for name in ("images", "slot_epochs", "steps", "seeds"):
    check_range(name, checked[name], 1)
run = runs.Run("beyond", checked)
torch_device = vos.variants.resolve_float64_device(device)
clip = locoop.load_clip(clip_model, torch_device)
dino = oco.load_dino(slot_model, torch_device, size=side)
notebook.render_scale_label(scale)

# %% [markdown]
# ## Virtual outliers for any head
#
# A `body` makes features, and a `head` their logits. As in VOS, the outliers are the least likely of 10,000 samples from each class's
# Gaussian, and a logistic loss on the energy separates them from ID features. Runs of one seed share their initial weights and their batches, and differ in
# that loss's `weight` alone. We centre the energy first. CLIP's is about 30, and the loss would otherwise pull it to 0, and the prompt with it.


# %%
class OutlierObjective(nn.Module):
    """Cross-entropy, plus VOS's uncertainty loss once the queues are full."""

    def __init__(
        self, body: nn.Module, head: nn.Module, queues: vos.Queues, weight: float
    ) -> None:
        super().__init__()
        self.body, self.head, self.queues, self.weight = body, head, queues, weight
        self.uncertainty = vos.Uncertainty(len(queues.stored))

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        self.queues.push(features := self.body(inputs), labels)
        if not (self.weight and self.queues.full):
            return functional.cross_entropy(self.head(features), labels)
        outliers = vos.sample_outliers(*self.queues.gaussians())[:, 0].to(features)
        logits = self.head(torch.cat([features, outliers]))
        id_logits, ood_logits = logits.tensor_split([len(labels)])
        offset = id_logits.detach().logsumexp(dim=1).mean()
        ood_loss = self.uncertainty.loss(id_logits - offset, ood_logits - offset)
        return functional.cross_entropy(id_logits, labels) + self.weight * ood_loss


def train_head(
    create_modules: Callable[[], tuple[nn.Module, nn.Module]],
    train: oodlib.Features,
    weight: float,
    run_index: int,
) -> Callable[[oodlib.Features], oodlib.Features]:
    """Train a head, and return a function that adds its logits to features."""
    inputs, labels = torch.tensor(train.embeddings), torch.tensor(train.labels).long()
    with training.seeded(seed, run_index):
        body, head = create_modules()
        counts = labels.bincount()
        queues = vos.Queues(len(counts), int(counts.min()), body(inputs[:1]).shape[1])
        net = OutlierObjective(body, head, queues, weight).to(torch_device)
    training.take_steps(
        net, torch.optim.Adam(net.parameters()), lambda rows, _: (inputs[rows], labels[rows]),
        examples=len(labels), batch_size=min(256, len(labels)),
        schedule=np.linspace(5e-3, 0, steps, endpoint=False).tolist(), seed=seed + run_index,
    )  # fmt: skip
    classify = torch.no_grad()(nn.Sequential(body, head))
    return lambda test: oodlib.Features(
        test.embeddings, classify(torch.tensor(test.embeddings, device=torch_device))
    )


class PromptHead(nn.Module):
    """CoOp's head: scaled cosine similarities to the text features of a learned context."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.text = locoop.PromptedText(clip.clip, clip.tokenizer, names)

    def forward(self, features: Tensor) -> Tensor:
        return clip.logit_scale * functional.normalize(features) @ self.text().T


# %% [markdown]
# ## Do they help a prompt, or slots?
#
# The prompt starts from "a photo of a", on CLIP's global features. The slots are trained once as in OCO, without pretraining, and then
# frozen; a new linear head learns on their weighted sum. Each head is scored by its energy, as in VOS.


# %%
def iter_outlier_rows() -> Iterator[pd.DataFrame]:
    benchmark = data.benchmark(scale, "locoop")
    selected = data.choose_classes(benchmark.train, classes)
    benchmark = benchmark.of_classes(selected, held_out=1)
    names = list(selected.values())
    sets = {benchmark.name: benchmark.test} | benchmark.ood
    for name, dataset in sets.items():
        max_count = images * (3 if name == benchmark.name else 1)
        stride = -(-len(dataset) // max_count)
        sets[name] = dataset.take(range(0, len(dataset), stride))

    slots = oco.new_model(dino, len(names), seed, slot_width=128, decoder_width=128)
    stage = oco.Stage(2 * slot_epochs, 32, 2e-3, positions=16, views=1)
    oco.train(
        slots, dino, benchmark.train, benchmark.train.first_of_each(2), stage, seed
    )

    def pool_slots(dataset: data.Images) -> oodlib.Features:
        votes = oco.vote(slots, oco.Tokens(dino, dataset), seed)
        return oco.as_features(slots, votes, dataset.labels)

    heads = {
        "Prompt": (
            lambda dataset: oodlib.extract(clip, dataset),
            benchmark.train.few_shot(shots, seed),
            lambda: (nn.Identity(), PromptHead(names)),
        ),
        "Slots": (
            pool_slots,
            benchmark.train,
            lambda: (nn.Identity(), nn.Linear(128, len(names))),
        ),
    }
    for head_name, (extract, train_images, create_modules) in heads.items():
        train = extract(train_images)
        test_features = {name: extract(dataset) for name, dataset in sets.items()}
        for run_index, weight in product(range(seeds), (0, 0.1, 1)):
            classify = train_head(create_modules, train, weight, run_index)
            method = f"{head_name}, weight {weight}"
            for name, dataset in sets.items():
                outputs, is_id = classify(test_features[name]), name == benchmark.name
                energy = detectors.create("energy").score(outputs)
                role = "id" if is_id else "ood"
                rows = runs.score_rows(method, name, role, dataset.ids, energy)
                correct = is_id and outputs.logits.argmax(axis=1) == dataset.labels
                yield rows.assign(seed=run_index, correct=correct)


# %% [markdown]
# ## Do the three methods overlook some colours?
#
# Each learns the two classes of [the Invisible Gorilla study's](gorilla.ipynb) clean skin images, and then scores colour counterfactuals, which differ only in their ink's
# colour. LoCoOp and OCO are the detectors `locoop` and `oco`. VOS trains a hidden layer and a head on a frozen ResNet-18, as its chapter does
# on boxes.


# %%
def iter_colour_rows() -> Iterator[pd.DataFrame]:
    study = gorilla.study("isic", scale, seed, 2 * side, images // 2, grid=0)
    tables["sets"] = study.about[
        study.about.benchmark.isin(["laid ink", "faint ink"])
    ]
    sets = {"clean": study.test.take(range(min(len(study.test), 3 * images // 2)))}
    sets |= {name: study.sets[name].images() for name in tables["sets"]["set"]}
    resnet = oodlib.load_backbone("resnet18.a1_in1k", torch_device)
    resnet = resnet.with_preprocessing(
        {"input_size": (3, side, side), "crop_pct": 1.0}
    )

    shot_features = oodlib.extract(clip, study.train.first_of_each(shots))
    prompt = detectors.create("locoop", shots=shots, seed=seed).fit(shot_features)
    slots = detectors.create("oco", epochs=slot_epochs, seed=seed)
    slots.fit(oodlib.extract(dino, study.train, tokens=True))
    classify = train_head(
        lambda: (nn.Sequential(nn.Linear(512, 128), nn.ReLU()), nn.Linear(128, 2)),
        oodlib.extract(resnet, study.train), weight=0.1, run_index=0,
    )  # fmt: skip
    for name, dataset in sets.items():
        by_method = {
            "locoop": prompt.score(oodlib.extract(clip, dataset, tokens=True)),
            "oco": slots.score(oodlib.extract(dino, dataset, tokens=True)),
            "vos": detectors.create("energy").score(
                classify(oodlib.extract(resnet, dataset))
            ),
        }
        for method, values in by_method.items():
            role = "id" if name == "clean" else "ood"
            rows = runs.score_rows(method, study.name, role, dataset.ids, values)
            yield rows.assign(set=name, unit=rows.id.map(study.units))


# %% [markdown]
# ## The results

# %%
tables = {}
iter_rows = iter_colour_rows if question == "colour" else iter_outlier_rows
scores = pd.concat(iter_rows(), ignore_index=True)
if question == "colour":
    columns = evaluation.bootstrap_similarity_groups(
        scores, tables["sets"], "laid ink"
    )
    caption = "AUROC on composited ink"
else:
    first_run = scores[scores.seed == 0]
    by_set = evaluation.bootstrap_metric(first_run, seed=seed)
    columns = {"AUROC": by_set.groupby("method").mean()}
    columns["ID accuracy"] = evaluation.bootstrap_accuracy(first_run, seed)
    caption = "Means over the OOD sets, for the first seed"
columns = {key: evaluation.summarise_replicates(columns[key]) for key in columns}
reporting.render_estimates(columns, f"{caption}, at {scale} scale.")

# %%
scores["score"] = scores.groupby("method").score.transform(runs.compact)
record_directory = run.save(
    {"scores": scores} | tables,
    device=torch_device,
    checksums={"weights": {"clip": clip.checksum, "slots": dino.checksum}},
    results={},
)
print(record_directory)
