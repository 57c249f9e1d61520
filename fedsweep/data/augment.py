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
    """Fetch, crop and mirror in one gather. What lies outside the image is black."""
    _, channels, height, width = images.shape
    shift = (draw[:, :2] * (2 * CROP_PADDING + 1)).long() - CROP_PADDING
    across = torch.arange(width, device=images.device)
    y = torch.arange(height, device=images.device) + shift[:, :1]
    x = torch.where(draw[:, 2:3] < 0.5, width - 1 - across, across) + shift[:, 1:]
    near_y, near_x = y.clamp(0, height - 1), x.clamp(0, width - 1)
    picked = images[
        rows[:, None, None, None],
        torch.arange(channels, device=images.device)[:, None, None],
        near_y[:, None, :, None],
        near_x[:, None, None, :],
    ]
    return picked * ((y == near_y)[:, None, :, None] & (x == near_x)[:, None, None, :])


def jitter(images: Tensor, draw: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order, of images within [0, 1]."""
    brightness, contrast, saturation, hue = (draw[:, 3:, None, None, None] * 2 - 1).unbind(1)
    images = (images * (1 + JITTER * brightness)).clamp_(0, 1)
    images = _away_from(_grey(images).mean((2, 3), keepdim=True), images, JITTER * contrast)
    if images.shape[1] != 3:
        return images
    return _turn_hue(_away_from(_grey(images), images, JITTER * saturation), HUE * hue)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _away_from(centre: Tensor, images: Tensor, amount: Tensor) -> Tensor:
    return (images * (1 + amount)).sub_(centre * amount).clamp_(0, 1)


def _turn_hue(images: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp_min(1e-12)
    # Each channel is a trapezium over the hue circle, centred on its own colour.
    offset = sixths + 6 * turn - torch.arange(0, 6, 2, device=images.device)[:, None, None]
    distance = offset.sub_((offset / 6).round_().mul_(6)).abs_()
    return value - distance.sub_(1).clamp_(0, 1).mul_(chroma)
