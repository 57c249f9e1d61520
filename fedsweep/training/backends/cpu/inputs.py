"""The kernels that fetch a block of 16 examples from the dataset, and augment and standardise them.

The augmentation is that of ``fedsweep.data.augment``, with the same random numbers. Once they are
gathered, the images are in lanes, with shape (channels, height, width, 16).
"""

import math
from typing import Annotated, Any

import numpy as np

from fedsweep.data.augment import CROP_PADDING, DRAWS, GREY, HUE, JITTER, random_bits
from fedsweep.training.backends.cpu.compiler import Floats, Ints, Longs, inlined, kernel
from fedsweep.training.backends.cpu.layout import LANES, Plane, round_up
from fedsweep.training.backends.cpu.vectors import (
    at_least,
    at_most,
    load,
    rounded,
    splat,
    store,
    where,
)

_random_bits = inlined(random_bits)


def gathered_size(shape: tuple[int, ...]) -> int:
    """Return the count of numbers in an example of this shape, rounded up to a multiple of 16."""
    return round_up(math.prod(shape), LANES)


@kernel
def draw_augmentation(width: int) -> Any:
    """Return a kernel that draws the random numbers for augmenting 16 images of this width."""

    def run(
        origin: Annotated[Longs, 2],
        draws: Annotated[Floats, DRAWS * LANES],
        shifts: Annotated[Ints, LANES],
    ) -> None:
        """Fill ``draws``, (DRAWS, 16), and each crop's offset in memory, which ``gather`` needs.

        ``origin`` holds the batch's key and the block's position in the batch. The first two draws
        are the crop's shift down and across, in pixels. The others are uniform in [0, 1).
        """
        for n in range(LANES):
            for d in range(DRAWS):
                draws[d * LANES + n] = _random_bits(origin[0], (origin[1] + n) * DRAWS + d) / 2**24
            for index in (n, LANES + n):
                draws[index] = int(draws[index] * np.float32(2 * CROP_PADDING + 1)) - CROP_PADDING
            shifts[n] = int(draws[n]) * width + int(draws[LANES + n])

    return run


@kernel
def gather(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a kernel that copies 16 examples of this shape and dtype out of a dataset."""
    length = math.prod(shape)
    size = gathered_size(shape)

    def run(
        examples: Annotated[Any, dtype, length],
        rows: Annotated[Ints, LANES],
        shifts: Annotated[Ints, LANES],
        gathered: Annotated[Any, dtype, LANES * size],
    ) -> None:
        """Set ``gathered[n, i]`` to ``examples[rows[n], i + shifts[n]]``, wherever that exists.

        The shift is the first half of a random crop, which ``crop_and_flip`` completes.
        """
        for n in range(LANES):
            source = examples + rows[n] * length + max(shifts[n], 0)
            target = gathered + n * size + max(-shifts[n], 0)
            for i in range(length - abs(shifts[n])):
                target[i] = source[i]

    return run


@inlined
def _zero_outside(position: Any, side: int, x: Any) -> Any:
    """Return the SIMD vector ``x``, with zeros wherever ``position`` is not in [0, side).

    ``position`` is a vector of pixel coordinates, one for each entry of ``x``, and ``side`` is the
    image's height or width.
    """
    return where(position < 0, 0.0, where(position < side, x, 0.0))


@kernel
def crop_and_flip(shape: tuple[int, ...]) -> Any:
    """Return a kernel that finishes randomly cropping 16 images, and mirrors some of them.

    ``shape`` is (channels, height, width). ``gather`` has already shifted each image by its crop's
    offset, and this kernel blackens the pixels that came from outside the image.
    """
    channels, height, width = shape

    def run(
        draws: Annotated[Floats, DRAWS * LANES],
        x: Annotated[Floats, channels * height * width * LANES],
    ) -> None:
        """Blacken the pixels of ``x`` that came from outside the image, and flip, in place."""
        down, across, flip = load(draws), load(draws + LANES), load(draws + 2 * LANES) < 0.5
        for line in range(channels * height):
            visible = _zero_outside(down + line % height, height, splat(1.0))
            for column in range((width + 1) // 2):
                mirror = width - 1 - column
                left, right = (
                    x + (line * width + column) * LANES,
                    x + (line * width + mirror) * LANES,
                )
                left_value = _zero_outside(across + column, width, visible) * load(left)
                right_value = _zero_outside(across + mirror, width, visible) * load(right)
                store(left, where(flip, right_value, left_value))
                store(right, where(flip, left_value, right_value))

    return run


@inlined
def _clamp_to_unit(x: Any) -> Any:
    """Return the SIMD vector ``x`` with each of its numbers clamped to [0, 1]."""
    return at_most(at_least(x, 0.0), 1.0)


@inlined
def _scale_around(centre: Any, x: Any, change: Any) -> Any:
    """Return ``x`` with its distance from ``centre`` scaled by 1 + change, clamped to [0, 1]."""
    return _clamp_to_unit(x * (1.0 + change) - centre * change)


@inlined
def _grey(red: Any, green: Any, blue: Any) -> Any:
    """Return the grey level of a colour."""
    return GREY[0] * red + GREY[1] * green + GREY[2] * blue


@inlined
def _rotate_hue(red: Any, green: Any, blue: Any, turn: Any) -> Any:
    """Return (red, green, blue) with the hue rotated by ``turn``, a fraction of the full circle."""
    value = at_least(at_least(red, green), blue)
    chroma = value - at_most(at_most(red, green), blue)
    if_not_red = where(value == green, blue - red + 2.0 * chroma, red - green + 4.0 * chroma)
    # This is the new hue in sixths of the circle. Red is at 0, green at 2 and blue at 4.
    sixths = where(value == red, green - blue, if_not_red) / at_least(chroma, 1e-12) + 6.0 * turn
    return (
        value - chroma * _fading(sixths),
        value - chroma * _fading(sixths - 2.0),
        value - chroma * _fading(sixths - 4.0),
    )


@inlined
def _fading(sixths: Any) -> Any:
    """Return the share of the chroma that an RGB channel loses, in converting HSV to RGB.

    ``sixths`` is the distance from the pixel's hue to the channel's own, in sixths of the colour
    circle. The result rises from 0 at a distance of one sixth to 1 at a distance of two.
    """
    distance = sixths - 6.0 * rounded(sixths * (1 / 6))
    return _clamp_to_unit(at_least(distance, 0.0 - distance) - 1.0)


@kernel
def jitter(shape: tuple[int, ...], scale: float) -> Any:
    """Return a kernel that changes 16 images' brightness, contrast, saturation and hue at random.

    ``scale`` is the factor that brings the pixels within [0, 1]. Only images with three channels
    have a saturation and a hue.
    """
    channels = shape[0]
    pixels = shape[1] * shape[2]
    channel_size = pixels * LANES

    def run(
        draws: Annotated[Floats, DRAWS * LANES], x: Annotated[Floats, channels * channel_size]
    ) -> None:
        """Change the images ``x`` in place, and leave their pixels within [0, 1]."""
        brightness = scale * (1.0 + JITTER * (2.0 * load(draws + 3 * LANES) - 1.0))
        contrast = JITTER * (2.0 * load(draws + 4 * LANES) - 1.0)
        saturation = JITTER * (2.0 * load(draws + 5 * LANES) - 1.0)
        turn = HUE * (2.0 * load(draws + 6 * LANES) - 1.0)
        # Change the brightness, and find each image's mean grey level for the contrast.
        mean = splat(0.0)
        for c in range(channels):
            summed = splat(0.0)
            for i in range(c * channel_size, (c + 1) * channel_size, LANES):
                value = _clamp_to_unit(load(x + i) * brightness)
                store(x + i, value)
                summed += value
            mean += summed * ((GREY[c] if channels == 3 else 1 / channels) / pixels)
        if channels != 3:
            for i in range(0, channels * channel_size, LANES):
                store(x + i, _scale_around(mean, load(x + i), contrast))
            return
        for i in range(0, channel_size, LANES):
            red = _scale_around(mean, load(x + i), contrast)
            green = _scale_around(mean, load(x + channel_size + i), contrast)
            blue = _scale_around(mean, load(x + 2 * channel_size + i), contrast)
            grey = _grey(red, green, blue)
            red, green, blue = _rotate_hue(
                _scale_around(grey, red, saturation),
                _scale_around(grey, green, saturation),
                _scale_around(grey, blue, saturation),
                turn,
            )
            store(x + i, red)
            store(x + channel_size + i, green)
            store(x + 2 * channel_size + i, blue)

    return run


@kernel
def standardise(plane: Plane, scale: float) -> Any:
    """Return a kernel that standardises 16 examples, and writes them as the first layer's input.

    The kernel reads numbers in PyTorch's order, and writes them in the layout ``plane``.

    It multiplies each by ``scale``, subtracts its channel's mean, and divides by its channel's
    standard deviation.
    """

    def run(
        raw: Annotated[Floats, plane.channels * plane.height * plane.width * LANES],
        mean: Annotated[Floats, plane.channels],
        inverse_deviation: Annotated[Floats, plane.channels],
        x: Annotated[Floats, plane.size * LANES],
    ) -> None:
        """Fill ``x`` with ``(raw * scale - mean) * inverse_deviation``, channel by channel."""
        for row in range(plane.height):
            for column in range(plane.width):
                for c in range(plane.channels):
                    value = load(raw + ((c * plane.height + row) * plane.width + column) * LANES)
                    index = plane.origin + row * plane.row_stride + column * plane.column_stride + c
                    store(x + index * LANES, (value * scale - mean[c]) * inverse_deviation[c])

    return run
