"""Reproducible weights and image files. The stored detectors were fitted on exactly these."""

import io
import struct

import numpy as np
import timm
import torch
from PIL import Image, ImageCms
from safetensors.torch import save_file


def write_weights(path, seed=0, **options):
    """Write a test_resnet whose weights come from NumPy's frozen random stream."""
    generator = np.random.RandomState(seed)
    state = timm.create_model("test_resnet", num_classes=3, **options).state_dict()
    for name in sorted(state):
        if state[name].ndim > 1:
            weight = generator.randn(*state[name].shape) * (2 / state[name][0].numel()) ** 0.5
            state[name] = torch.tensor(weight, dtype=torch.float32)
        elif name.endswith(("weight", "bias")):
            state[name] = torch.full_like(state[name], float(name.endswith("weight")))
    save_file(state, path)
    return path


def create_image(seed, size=(48, 36)):
    pixels = np.random.RandomState(seed).randint(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def write_images(directory, count, seed=0, class_count=0, size=(48, 36)):
    for index in range(count):
        parent = directory / f"class{index % class_count}" if class_count else directory
        parent.mkdir(parents=True, exist_ok=True)
        create_image([seed, index], size).save(parent / f"{index:04}.png")
    return directory


def create_swapped_profile():
    """Return an ICC profile whose red and blue primaries are those of sRGB, exchanged."""
    content = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for index in range(struct.unpack_from(">I", content, 128)[0]):
        start = 132 + 12 * index
        tag = bytes(content[start : start + 4])
        content[start : start + 4] = {b"rXYZ": b"bXYZ", b"bXYZ": b"rXYZ"}.get(tag, tag)
    return ImageCms.ImageCmsProfile(io.BytesIO(content)).tobytes()


def write_queries(directory):
    """Write files whose pixels depend on the decoding: an ICC profile, and 12 bits in 16."""
    write_images(directory, 4, seed=9)
    create_image(90).save(directory / "profiled.png", icc_profile=create_swapped_profile())
    grey = np.asarray(create_image(91).convert("L"), np.uint16)
    Image.fromarray(grey << 4).save(directory / "twelve-bit.png")
    return directory
