"""CIFAR's augmentation on the device, with its own draw for every image.

Draws come from a hash of (batch key, position in the batch) rather than from a generator, so they
are the same on every device, whatever else is in the stack, and replay inside a CUDA graph.
"""

from typing import Any

import torch
from torch import Tensor

CROP_PADDING = 4
JITTER = 0.2
"""Brightness, contrast and saturation are each scaled by a factor within 1 ± JITTER."""
HUE = 0.05
"""The largest turn of the hue circle."""
GREY = (0.2989, 0.587, 0.114)
DRAWS = 7
"""For each image: the crop's top and left, the flip, brightness, contrast, saturation and hue."""


def hashed(key: Any, counter: Any) -> Any:
    """24 random bits of 64-bit integers, be they tensors or a kernel's numbers."""
    low = 0xFFFFFFFF
    x = (key + counter * 0x9E3779B1) & low
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & low
    return (x ^ (x >> 16)) >> 8


def draws(keys: Tensor, batch: int) -> Tensor:
    """Uniform numbers for each image: 32-bit keys (lanes,) to (lanes × batch, DRAWS)."""
    counters = torch.arange(batch * DRAWS, device=keys.device)
    return (hashed(keys[:, None], counters) / 2**24).view(-1, DRAWS)


def crop_and_flip(images: Tensor, rows: Tensor, draw: Tensor) -> Tensor:
    """Fetch, crop and mirror. What lies outside the image is black."""
    _, channels, height, width = images.shape
    shift = (draw[:, :2] * (2 * CROP_PADDING + 1)).long() - CROP_PADDING
    across = torch.arange(width, device=images.device)
    y = torch.arange(height, device=images.device) + shift[:, :1]
    x = torch.where(draw[:, 2:3] < 0.5, width - 1 - across, across) + shift[:, 1:]
    near_y, near_x = y.clamp(0, height - 1), x.clamp(0, width - 1)
    # One index serves all channels. With one for each axis, CUDA would write them all out in full.
    pixels = ((near_y * width)[:, :, None] + near_x[:, None, :]).view(len(rows), 1, -1)
    picked = images.index_select(0, rows).flatten(2).gather(2, pixels.expand(-1, channels, -1))
    inside = (y == near_y)[:, None, :, None] & (x == near_x)[:, None, None, :]
    return picked.view(-1, channels, height, width).mul_(inside)


def jitter(images: Tensor, draw: Tensor, scale: float = 1.0) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order.

    ``scale`` brings the images within [0, 1]. Each pass over them costs a GPU its full size in
    memory traffic, so constants are folded before they meet a pixel.
    """
    brightness, contrast, saturation, hue = (draw[:, 3:, None, None, None] * 2 - 1).unbind(1)
    images = (images * (scale * (1 + JITTER * brightness))).clamp_(0, 1)
    images = _away_from(_grey(images.mean((2, 3), keepdim=True)), images, JITTER * contrast)
    if images.shape[1] != 3:
        return images
    return _turn_hue(_away_from(_grey(images), images, JITTER * saturation), HUE * hue)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * GREY[0]).add_(green, alpha=GREY[1]).add_(blue, alpha=GREY[2])


def _away_from(centre: Tensor, images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp_(centre, -amount).clamp_(0, 1)


def _turn_hue(images: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    low, value = images.aminmax(dim=1, keepdim=True)
    chroma = value - low
    others = torch.where(
        value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4)
    )
    hue = torch.where(value == red, green - blue, others)
    # A channel fades from one to two sixths of the hue circle away from its own colour.
    opposite = 6 * turn - torch.arange(3, 9, 2, device=images.device)[:, None, None]
    distance = torch.addcdiv(opposite, hue, chroma.clamp_min(1e-12)).remainder_(6).sub_(3).abs_()
    return torch.addcmul(value + chroma, distance.clamp_(1, 2), chroma, value=-1)
