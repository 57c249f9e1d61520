"""Computes a 5×5 convolution, ReLU and 2×2 max-pooling for a stack of models, as one product.

The four outputs that a pool compares read one 6×6 patch. So the kernel is shifted to each of the
four positions, multiplied with the patches at stride 2, and the largest of the four is kept: a
quarter of the patches of a plain convolution, and no grouped convolution.

Images are laid out (models, channels, height, width, batch). With the batch last, every copy and
comparison runs over contiguous memory. The backward passes are written out because autograd's for
``unfold`` and ``maximum`` cost more than the products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def patches(images: Tensor) -> Tensor:
    """Cut images into 6×6 patches at stride 2, with a backward pass if one is needed.

    Images of shape (models, channels, height, width, batch) give patches of shape (models, channels
    × 36, height/2 − 2, width/2 − 2, batch).
    """
    return _Patches.apply(images) if images.requires_grad else _unfold(images)


def convolve_pool(unfolded: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """Apply a 5×5 convolution, ReLU and 2×2 max-pooling to images cut up by ``patches``.

    ``unfolded`` has a set of patches for each model, or one set that all share. ``kernels`` is
    (models, outputs, channels, 5, 5) and ``biases`` is (models, outputs). The result is (models,
    outputs, pooled height, pooled width, batch).
    """
    models, outputs = biases.shape
    framed = functional.pad(kernels, (1, 1, 1, 1))
    shifted = torch.stack([framed[..., i : i + 6, j : j + 6] for i in (1, 0) for j in (1, 0)], 1)
    shifted = shifted.view(models, 4 * outputs, -1)
    if len(unfolded) == 1:
        shifted = shifted.view(1, models * 4 * outputs, -1)
    candidates = torch.bmm(shifted, unfolded.flatten(2)).view(models, 2, 2, outputs, -1)
    return _Pool.apply(candidates, biases).view(models, outputs, *unfolded.shape[2:])


def convolve_pool_grouped(images: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """Apply each model's convolution, ReLU and 2×2 max-pooling by one grouped convolution.

    ``images`` is channels-last, of shape (batch, models × channels, height, width), or (batch,
    channels, height, width) if all models share it. ``kernels`` is (models, outputs, channels, 5,
    5). The result is (batch, models × outputs, pooled height, pooled width).
    """
    groups = images.shape[1] // kernels.shape[2]
    out = functional.conv2d(images, kernels.flatten(0, 1), biases.flatten(), groups=groups)
    # max_pool2d would also work out which of the four won.
    out = torch.maximum(out[:, :, 0::2], out[:, :, 1::2])
    return torch.maximum(out[..., 0::2], out[..., 1::2]).relu_()


def _unfold(images: Tensor) -> Tensor:
    """Copy out the images' overlapping 6×6 patches, at a stride of 2 pixels.

    ``images`` is (models, channels, height, width, batch). The result is (models, channels × 36,
    height/2 − 2, width/2 − 2, batch).
    """
    windows = images.unfold(2, 6, 2).unfold(3, 6, 2).permute(0, 1, 5, 6, 2, 3, 4)
    return windows.contiguous().flatten(1, 3)


class _Patches(torch.autograd.Function):
    """Cuts images into patches, with a backward pass that is faster than autograd's."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        """Cut images into overlapping 6×6 patches, at a stride of 2 pixels.

        ``images`` is (models, channels, height, width, batch). The result is (models, channels ×
        36, height/2 − 2, width/2 − 2, batch).
        """
        return _unfold(images)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Return the gradient of images from ``grad``, that of their overlapping 6×6 patches.

        A pixel's gradient is the sum over the patches that hold it. The result has the images'
        shape, (models, channels, height, width, batch).
        """
        models, _, down, across, batch = grad.shape
        # A patch is 3×3 blocks of 2×2 pixels, and within one block position no patches overlap.
        blocks = grad.reshape(models, -1, 3, 2, 3, 2, down, across, batch)
        blocks = blocks.permute(2, 4, 0, 1, 6, 3, 7, 5, 8)
        images = grad.new_zeros(models, blocks.shape[3], down + 2, 2, across + 2, 2, batch)
        for i in range(3):
            for j in range(3):
                images[:, :, i : i + down, :, j : j + across].add_(blocks[i, j])
        return images.view(models, -1, 2 * down + 4, 2 * across + 4, batch)


class _Pool(torch.autograd.Function):
    """Takes the maximum of each 2×2 window, and then applies the bias and ReLU to that alone."""

    @staticmethod
    def forward(ctx: Any, candidates: Tensor, biases: Tensor) -> Tensor:
        """Max-pool a convolution's outputs, add the ``biases``, and apply ReLU.

        ``candidates`` holds the four pixels of each 2×2 window, as (models, 2, 2, outputs,
        positions). The result is (models, outputs, positions).
        """
        upper, lower = candidates.unbind(1)
        columns = torch.maximum(upper, lower)
        left, right = columns.unbind(1)
        pooled = torch.maximum(left, right).add_(biases[..., None]).relu_()
        if any(ctx.needs_input_grad):
            upper_won = torch.ge(upper, lower, out=torch.empty_like(columns))
            left_won = torch.ge(left, right, out=torch.empty_like(pooled))
            ctx.save_for_backward(upper_won, left_won, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the pooling's input and of the biases, from the output's.

        Only the largest pixel of each 2×2 window gets a gradient.
        """
        upper_won, left_won, pooled = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad.contiguous(), pooled, 0)
        candidates = grad.new_empty(len(grad), 2, 2, *grad.shape[1:])
        upper, lower = candidates.unbind(1)
        torch.mul(grad, left_won, out=lower[:, 0])
        torch.sub(grad, lower[:, 0], out=lower[:, 1])
        torch.mul(lower, upper_won, out=upper)
        lower.sub_(upper)
        return candidates, grad.sum(2)
