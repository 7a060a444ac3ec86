"""The paper's augmentations, batched and on the device of their input."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import rgb_to_grayscale


class Warp(NamedTuple):
    """Maximum rotation, translation (as a fraction of the image size) and perspective."""

    degrees: float
    translation: float
    perspective: float
    flip: bool


WARPS = {"free": Warp(45, 25 / 224, 0.2, True), "slight": Warp(5, 4 / 224, 0, False)}


def apply_warp(pixels: Tensor, warp: Warp) -> Tensor:
    """Randomly warp (images, 3, size, size) pixels in one resampling, padding with black."""
    count, size = len(pixels), pixels.shape[-1]
    angle = math.radians(warp.degrees) * _draw_uniform(-1, 1, count)
    rotation = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    corners = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]).expand(count, 4, 2)
    source = (corners + 2 * warp.translation * _draw_uniform(-1, 1, count, 1, 2)) @ rotation
    if warp.flip:
        source[..., 0] *= _draw_uniform(-1, 1, count, 1).sign()
    # As in torchvision's RandomPerspective, the corners move inwards with probability 0.5.
    inset = _draw_uniform(0, warp.perspective, count, 4, 2) * (torch.rand(count, 1, 1) < 0.5)
    homographies = compute_homographies(corners * (1 - inset), source).to(pixels.device)

    centres = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    points = functional.pad(torch.cartesian_prod(centres, centres).flip(1), [0, 1], value=1)
    mapped = (points @ homographies.mT).view(count, size, size, 3)
    return functional.grid_sample(pixels, mapped[..., :2] / mapped[..., 2:], align_corners=False)


def compute_homographies(points: Tensor, targets: Tensor) -> Tensor:
    """Return the (count, 3, 3) homographies that map (count, 4, 2) points to their targets."""
    padded = functional.pad(points, [0, 1], value=1)
    rows = [
        torch.cat([padded * (axis == 0), padded * axis, -points * targets[..., axis, None]], 2)
        for axis in (0, 1)
    ]
    solution = torch.linalg.solve(torch.cat(rows, dim=1), targets.mT.flatten(1))
    return functional.pad(solution, [0, 1], value=1).view(-1, 3, 3)


def apply_colour_jitter(pixels: Tensor, strength: float) -> Tensor:
    """Scale each image's brightness, contrast and saturation by up to 1 ± ``strength``."""
    if not strength:
        return pixels
    factors = _draw_uniform(1 - strength, 1 + strength, 3, len(pixels), 1, 1, 1).to(pixels.device)
    for step in torch.randperm(3).tolist():
        grey = rgb_to_grayscale(pixels)
        neutral = (0 * grey, grey.mean(dim=(2, 3), keepdim=True), grey)[step]
        pixels = (neutral + factors[step] * (pixels - neutral)).clamp(0, 1)
    return pixels


def _draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)
