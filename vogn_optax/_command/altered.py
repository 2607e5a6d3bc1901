"""Test images that are changed: a little, so that they keep their label, or beyond recognition."""

import numpy as np
from scipy import ndimage


def shifted(images: np.ndarray) -> list[np.ndarray]:
    """Noise, blur, rotation, translation, low contrast and salt, for pixels from 0 to 1."""
    rng, step = np.random.default_rng(0), images.shape[2] / 14
    versions = (
        images + 0.25 * rng.normal(size=images.shape),
        ndimage.gaussian_filter(images, (0, step, step, 0)),
        ndimage.rotate(images, 25, (1, 2), reshape=False, order=1, mode="nearest"),
        np.roll(images, round(2 * step), 2),
        0.4 * images + 0.6 * images.mean(),
        np.where(rng.random(images.shape) < 0.1, 1, images),
    )
    return [version.astype(images.dtype) for version in versions]


def unfamiliar(images: np.ndarray) -> list[np.ndarray]:
    """Upside down, transposed, at a quarter and at half of the brightness, and random pixels."""
    noise = np.random.default_rng(0).random(images.shape).astype(images.dtype)
    transposed = images.swapaxes(1, 2).reshape(images.shape)
    return [images[:, ::-1], transposed, images / 4, images / 2, noise]
