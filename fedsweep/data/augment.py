"""Augment images on the device as is usual for CIFAR: a random crop, a flip and colour jitter.

Every image has its own random numbers. They come from a hash of the batch's key and the image's
position in the batch, and not from a generator. So they are the same on every device, they do not
depend on which other models train at the same time, and they can be replayed in a CUDA graph.
"""

from typing import Any

import torch
from torch import Tensor

CROP_PADDING = 4
"""The most pixels by which a crop shifts an image in each direction."""
JITTER = 0.2
"""Brightness, contrast and saturation are each scaled by a factor within 1 ± JITTER."""
HUE = 0.05
"""The largest rotation of the hue, as a fraction of the full circle."""
GREY = (0.2989, 0.587, 0.114)
"""The weights of red, green and blue in a colour's grey level."""
DRAWS = 7
"""The number of random numbers for each image.

In order, they decide the crop's top and left, the flip, brightness, contrast, saturation and hue.
"""


def random_bits(key: Any, counter: Any) -> Any:
    """Hash a key and a counter to a random integer of 24 bits.

    The arguments are 64-bit integers: tensors, or single numbers inside a compiled CPU kernel.
    """
    low_32_bits = 0xFFFFFFFF
    x = (key + counter * 0x9E3779B1) & low_32_bits
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & low_32_bits
    return (x ^ (x >> 16)) >> 8


def draws(keys: Tensor, batch: int) -> Tensor:
    """Return the uniform random numbers in [0, 1) that decide how each image is augmented.

    The result has a row of ``DRAWS`` numbers for each image, (batches × batch, DRAWS). ``keys``
    holds a 32-bit random key for each batch, and ``batch`` is the batch size. Equal keys give equal
    numbers.
    """
    counters = torch.arange(batch * DRAWS, device=keys.device)
    return (random_bits(keys[:, None], counters) / 2**24).view(-1, DRAWS)


def crop_and_flip(images: Tensor, rows: Tensor, draw: Tensor) -> Tensor:
    """Return the chosen images, each shifted at random and mirrored with a probability of a half.

    Pixels that are shifted in from outside an image are black.

    Args:
        images: All images, (images, channels, height, width).
        rows: The indices of the images to return.
        draw: Uniform random numbers for each of those, (len(rows), DRAWS).
    """
    _, channels, height, width = images.shape
    shift = (draw[:, :2] * (2 * CROP_PADDING + 1)).long() - CROP_PADDING
    columns = torch.arange(width, device=images.device)
    # These are the row and the column that each output pixel is taken from.
    y = torch.arange(height, device=images.device) + shift[:, :1]
    x = torch.where(draw[:, 2:3] < 0.5, width - 1 - columns, columns) + shift[:, 1:]
    clamped_y = y.clamp(0, height - 1)
    clamped_x = x.clamp(0, width - 1)
    # One index serves all channels. With one for each axis, CUDA would write them all out in full.
    pixels = ((clamped_y * width)[:, :, None] + clamped_x[:, None, :]).view(len(rows), 1, -1)
    picked = images.index_select(0, rows).flatten(2).gather(2, pixels.expand(-1, channels, -1))
    inside = (y == clamped_y)[:, None, :, None] & (x == clamped_x)[:, None, None, :]
    return picked.view(-1, channels, height, width).mul_(inside)


def jitter(images: Tensor, draw: Tensor, scale: float = 1.0) -> Tensor:
    """Return the images with random changes of brightness, contrast, saturation and hue, in order.

    Only images with three channels have a saturation and a hue. The result lies within [0, 1].

    Args:
        images: The images, (images, channels, height, width).
        draw: Uniform random numbers for each image, (images, DRAWS).
        scale: The factor that brings the pixels within [0, 1].
    """
    brightness, contrast, saturation, hue = (draw[:, 3:, None, None, None] * 2 - 1).unbind(1)
    # Each pass over the images costs a GPU their full size in memory traffic, so constants are
    # multiplied together before they meet a pixel.
    images = (images * (scale * (1 + JITTER * brightness))).clamp_(0, 1)
    images = _scale_around(_grey(images.mean((2, 3), keepdim=True)), images, JITTER * contrast)
    if images.shape[1] != 3:
        return images
    return _rotate_hue(_scale_around(_grey(images), images, JITTER * saturation), HUE * hue)


def _grey(images: Tensor) -> Tensor:
    """Return the grey level of each pixel, (images, 1, height, width)."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * GREY[0]).add_(green, alpha=GREY[1]).add_(blue, alpha=GREY[2])


def _scale_around(centre: Tensor, images: Tensor, change: Tensor) -> Tensor:
    """Scale each pixel's distance from ``centre`` by 1 + change, in place, and clamp to [0, 1]."""
    return images.lerp_(centre, -change).clamp_(0, 1)


def _rotate_hue(images: Tensor, turn: Tensor) -> Tensor:
    """Return RGB images with their hue rotated by ``turn``, a fraction of the full circle."""
    red, green, blue = images.split(1, dim=1)
    lowest, value = images.aminmax(dim=1, keepdim=True)
    chroma = value - lowest
    if_not_red = torch.where(
        value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4)
    )
    # The hue is measured in sixths of the circle. Red is at 0, green at 2 and blue at 4.
    hue_times_chroma = torch.where(value == red, green - blue, if_not_red)
    # A channel fades from one to two sixths of the circle away from its own colour. That distance
    # is found by way of the opposite colours, which lie at 3, 5 and 7.
    offset = 6 * turn - torch.arange(3, 9, 2, device=images.device)[:, None, None]
    distance = torch.addcdiv(offset, hue_times_chroma, chroma.clamp_min(1e-12))
    distance.remainder_(6).sub_(3).abs_()
    return torch.addcmul(value + chroma, distance.clamp_(1, 2), chroma, value=-1)
