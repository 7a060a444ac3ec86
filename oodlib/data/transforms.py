"""Lazy image transforms, for control experiments, layer selection and data augmentation."""

import hashlib
import io
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from oodlib._core.validation import check_range
from oodlib.data.images import Images


def reencode(images: Images, size: int, quality: int = 75) -> Images:
    """Centre-crop each image to a square, resize it and compress it as a JPEG.

    Args:
        images: The source images.
        size: The output width and height in pixels.
        quality: The JPEG quality.

    Returns:
        The re-encoded images.
    """
    edit = partial(_encode_square, size=size, quality=quality)
    return images.edited(edit, tag=f"reencode {size} {quality}")


def jigsaw(images: Images, seed: int = 0) -> Images:
    """Cut each image into 3 x 3 tiles and shuffle them.

    Args:
        images: The source images.
        seed: Combined with each image's content to seed its permutation.

    Returns:
        The shuffled images, with width and height rounded down to multiples of 3.
    """
    return images.edited(partial(_shuffle_tiles, seed=seed), tag=f"jigsaw {seed}")


def random_crop(images: Images, size: int, view: int) -> Images:
    """Apply ImageNet's training augmentation: a random resized crop and a horizontal flip.

    The crop covers 8% to 100% of the area, with an aspect ratio from 3/4 to 4/3.

    Args:
        images: The source images.
        size: The output width and height in pixels.
        view: The seed. The same image and ``view`` always give the same crop.

    Returns:
        The augmented images.
    """
    edit = partial(_crop_randomly, size=size, view=view)
    return images.edited(edit, tag=f"random_crop {size} {view}")


def random_flip(images: Images, view: int) -> Images:
    """Flip each image horizontally with probability 0.5.

    Args:
        images: The source images.
        view: The seed. The same image and ``view`` always give the same result.

    Returns:
        The augmented images.
    """
    return images.edited(partial(_flip_randomly, view=view), tag=f"random_flip {view}")


def central_crop(images: Images, share: float) -> Images:
    """Crop the central square of each image.

    Args:
        images: The source images.
        share: The crop size as a fraction of the shorter side, in (0, 1].

    Returns:
        The cropped images, or ``images`` itself if ``share`` is 1.

    Raises:
        ValueError: ``share`` is out of range.
    """
    check_range("share", share, strict=True)
    check_range("share", share, high=1)
    if share == 1:  # the backbone's preprocessing already crops this much
        return images
    return images.edited(partial(_crop_centre, fraction=share), tag=f"central_crop {share}")


def transplant(images: Images, hosts: Images, size: int = 224) -> Images:
    """Composite a soft-edged central disc of each image onto a background image.

    Args:
        images: The foreground images.
        hosts: The background images, paired with ``images`` by index.
        size: The output width and height in pixels.

    Returns:
        The composites, with the ids and labels of ``images``.

    Raises:
        ValueError: ``images`` and ``hosts`` differ in length.
    """
    host_ids = dict(zip(images.ids, hosts.ids, strict=True))
    distance = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, size)] * 2))
    mask = Image.fromarray(np.interp(distance, [0.66, 0.74], [255, 0]).astype(np.uint8))

    def read_composite(name: str) -> Image.Image:
        pair = images.read(name), hosts.read(host_ids[name])
        foreground, background = (ImageOps.fit(image, mask.size) for image in pair)
        return Image.composite(foreground, background, mask)

    def hash_composite(name: str) -> bytes:
        digests = images.fingerprint(name) + hosts.fingerprint(host_ids[name])
        return hashlib.sha256(digests + f"transplant {size}".encode()).digest()

    return replace(images, read=read_composite, fingerprint=hash_composite)


def create_image_generator(image: Image.Image, seed: int) -> np.random.Generator:
    """Return a generator seeded by ``seed`` and the image's pixels, not by index or thread."""
    return np.random.default_rng([seed, zlib.crc32(image.tobytes())])


def apply_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Return the image after a JPEG round trip."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def _flip_randomly(image: Image.Image, view: int) -> Image.Image:
    return ImageOps.mirror(image) if create_image_generator(image, view).random() < 0.5 else image


def _crop_centre(image: Image.Image, fraction: float) -> Image.Image:
    size = max(1, round(fraction * min(image.size)))
    left, top = ((extent - size) // 2 for extent in image.size)
    return image.crop((left, top, left + size, top + size))


def _crop_randomly(image: Image.Image, size: int, view: int) -> Image.Image:
    # torchvision's RandomResizedCrop draws from the global generator, which threads share.
    rng = create_image_generator(image, view)
    areas = image.width * image.height * rng.uniform(0.08, 1, 10)
    ratios = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 10))
    shapes = np.sqrt([areas * ratios, areas / ratios]).T.round().astype(int)
    valid_shapes = shapes[((shapes > 0) & (shapes <= image.size)).all(axis=1)]
    if len(valid_shapes):
        shape = valid_shapes[0]
        corner = rng.integers(image.size - shape + 1)
    else:
        shape = np.minimum(image.size, round(min(image.size) * 4 / 3))
        corner = (image.size - shape) // 2
    left, top, right, bottom = map(int, (*corner, *(corner + shape)))  # Pillow needs Python ints
    image = image.crop((left, top, right, bottom)).resize((size, size), Image.Resampling.BICUBIC)
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


def _encode_square(image: Image.Image, size: int, quality: int) -> Image.Image:
    return apply_jpeg(ImageOps.fit(image, (size, size)), quality)


def _shuffle_tiles(image: Image.Image, seed: int) -> Image.Image:
    height, width = image.height // 3, image.width // 3
    pixels = np.asarray(image)[: 3 * height, : 3 * width]
    tiles = pixels.reshape(3, height, 3, width, 3).swapaxes(1, 2).reshape(9, height, width, 3)
    # Seeded by content, so that the permutation is independent of the image's index.
    shuffled = np.random.default_rng([seed, zlib.crc32(pixels.tobytes())]).permutation(tiles)
    return Image.fromarray(
        shuffled.reshape(3, 3, height, width, 3).swapaxes(1, 2).reshape(pixels.shape)
    )
