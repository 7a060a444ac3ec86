# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Reproduce the papers in full
#
# `-p scale full` gives each experiment its paper's data and schedule. **None has been run at that scale,** other than on
# miniatures of the data's layout, so the hours here are estimates. [Get the data](../book/data.md#full) says where each set
# comes from, and [Run at scale](../book/scale.md) how to spread a run over GPUs, or seeds over a cluster.
#
# | Experiment | Data | Approximate disk space |
# |---|---|---|
# | Post-hoc detectors | ImageNet-1K, and OpenOOD's five OOD sets | 170 GB |
# | LoCoOp | ImageNet-1K, iNaturalist, SUN, Places, Textures | 165 GB |
# | OCO | as for the detectors, with ImageNet-V2, -C and -R, and COCO 2017 | 200 GB |
# | VOS | PASCAL VOC or BDD100K, and its lists of COCO and Open Images | 10 GB or 15 GB |
# | The Invisible Gorilla | the ISIC Archive's listed images, MVTec AD, Textures | up to 100 GB |
#
# ```bash
# oodlib data get full    # then download manually the datasets that it lists
# full() { papermill notebooks/$1.ipynb out.ipynb -p scale full "${@:2}"; }
# full detectors -p skip gram,mbm,odin
# full locoop -p baselines none    # and -p shots 16
# full locoop                      # with its fine-tuned baselines
# full oco
# full vos                         # and -p dataset bdd
# full gorilla                     # and -p task pill, or metal-nut
# ```
#
# ## How long it should take
#
# We count each network's floating-point operations on one image, and take a training step as three such passes. A GPU is
# *assumed* to sustain a fixed float32 throughput, under half of an H100's nominal one, and its host's CPUs to decode
# images at a fixed rate. The slower of the two determines the time. Expect an error of a factor of two or three; small
# batches, as in VOS and the Invisible Gorilla study, are at the slow end.

# %% tags=["hide-input"]
import pandas as pd
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from oodlib import oco, reporting, vos

FLOPS, DECODE_RATE = 30e12, 2000


def count_flops(network: object, *shape: int) -> float:
    with FlopCounterMode(display=False) as counter:
        network(torch.empty(shape, device="meta"))
    return counter.get_total_flops()


with torch.device("meta"):  # shapes only, no allocation
    resnet18, resnet50, clip = (
        count_flops(timm.create_model(name).eval(), 1, 3, 224, 224)
        for name in ("resnet18", "resnet50", "vit_base_patch16_224")
    )
    dino = timm.create_model("vit_base_patch14_dinov2", img_size=224)
    dino = count_flops(dino, 1, 3, 224, 224)
    sizes = oco.model.Sizes(256, 768, 1000)
    parameter_count = sum(p.numel() for p in oco.model.Decoder(sizes).parameters())
    decoder = 2 * parameter_count * sizes.slots * sizes.patches
    rcnn = fasterrcnn_resnet50_fpn(weights_backbone=None)
    detector = count_flops(
        lambda x: rcnn.rpn.head([*rcnn.backbone(x).values()]), 1, 3, 640, 864
    )
    detector += count_flops(rcnn.roi_heads.box_head, vos.Layout().sampled, 256, 7, 7)

IMAGENET, COCO, ISIC = 1_281_167, 118_287, 10_000
# 12 layers of width 512, forward and backward, about 5 tokens per class, batch size 32.
text_flops = 2 * 2 * 12 * 12 * 512**2 * 5 * 1000 / 32
kB = 1e3
# Each stage is (images processed, FLOPs per image, cached bytes per image).
workloads = {
    "Detectors, ResNet-50": [(IMAGENET + 2 * 140_000, resnet50, 12 * kB)],
    "LoCoOp and CoOp, 1 shot": [
        (2 * 50 * 1000, clip + text_flops, 0),
        (86_000, clip, 200 * kB),
    ],
    "LoCoOp and CoOp, 16 shots": [
        (2 * 50 * 16_000, clip + text_flops, 0),
        (86_000, clip, 200 * kB),
    ],
    "LoCoOp's two fine-tuned baselines": [
        (2 * 100 * IMAGENET, clip * (1 + 2 * 2 / 12), 0)
    ],
    "OCO, with its baselines": [
        (
            oco.PRETRAINING.epochs * COCO + oco.Stage().epochs * IMAGENET,
            dino + 3 * decoder,
            0,
        ),
        (3 * (IMAGENET + 190_000), dino, 1 * kB),
    ],
    "VOS and its control, VOC": [(16 * 18_000 * 4 / 3, 3 * detector, 0)],
    "VOS and its control, BDD100K": [(16 * 90_000 * 4 / 3, 3 * detector, 0)],
    f"Gorilla, a seed, per {ISIC:,} training images": [
        (3 * 600 * ISIC, 3 * resnet18, 0)
    ],
}


def format_hours(stages: list[tuple]) -> str:
    seconds = sum(n * max(flops / FLOPS, 1 / DECODE_RATE) for n, flops, _ in stages)
    return f"{seconds / 3600:.{1 if seconds < 36_000 else 0}f}"


estimates = {
    name: {
        "Images processed": f"{sum(count for count, _, _ in stages) / 1e6:.1f} million",
        "GPU hours": format_hours(stages),
        "Cache": f"{max(1, sum(count * size for count, _, size in stages) / 1e9):.0f} GB",
    }
    for name, stages in workloads.items()
}
reporting.render_text_table(
    pd.DataFrame(estimates).T,
    f"Estimates for one run on one GPU, at {FLOPS / 1e12:.0f} TFLOP/s and {DECODE_RATE:,} images per second.",
)

# %% [markdown]
# The papers average over seeds, which multiplies these hours. `-p precision bfloat16` should cut the long runs severalfold,
# until decoding is the bottleneck. OCO's `-p positions 16` removes most of its decoder's work, at
# [no cost that we could measure](oco_findings.ipynb#speed).
