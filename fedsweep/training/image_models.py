"""Builds the image classifiers that papers on federated learning use, as ordinary modules.

Each function takes the ``shape`` of one image (channels, height, width), the number of ``classes``,
and the kind of normalisation layer: ``batch`` or ``group``.
"""

from collections.abc import Callable
from functools import partial

from torch import nn

_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": partial(nn.GroupNorm, 2),  # Two groups is the usual choice in federated learning.
}
"""For each kind of normalisation, the function that makes a layer for a number of channels."""


def cnn(shape: tuple[int, ...], classes: int, norm: str | None = None) -> nn.Module:
    """Return the network of the FedAvg paper: two convolutions, and a hidden layer of 512 units.

    As in that paper (McMahan et al., 2017), it has no normalisation unless ``norm`` asks for one.
    """
    channels, height, width = shape
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 32), (32, 64)):
        layers.append(nn.Conv2d(inputs, outputs, 5, padding=2))
        if norm:
            layers.append(_NORMS[norm](outputs))
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    features = 64 * (height // 4) * (width // 4)
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(features, 512), nn.ReLU(), nn.Linear(512, classes)
    )


def resnet8(shape: tuple[int, ...], classes: int, norm: str = "batch") -> nn.Module:
    """Return the ResNet for small images that has one residual block at each of three widths."""
    return _small_resnet(shape[0], classes, _NORMS[norm], blocks_per_stage=1)


def resnet20(shape: tuple[int, ...], classes: int, norm: str = "batch") -> nn.Module:
    """Return the ResNet for small images that has three residual blocks at each of three widths."""
    return _small_resnet(shape[0], classes, _NORMS[norm], blocks_per_stage=3)


def resnet18(shape: tuple[int, ...], classes: int, norm: str = "batch") -> nn.Module:
    """Return torchvision's ResNet-18, with a first convolution for the images' channels."""
    from torchvision import models

    module: nn.Module = models.resnet18(num_classes=classes, norm_layer=_NORMS[norm])
    if shape[0] != 3:
        module.conv1 = _initialised(nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False))
    return module


def _small_resnet(
    channels: int, classes: int, norm: Callable[[int], nn.Module], blocks_per_stage: int
) -> nn.Module:
    """Return a ResNet for CIFAR (He et al., 2016), whose stages have 16, 32 and 64 channels.

    Where a block changes the shape, its shortcut is a 1×1 convolution, as in torchvision.
    """
    from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3

    layers = [conv3x3(channels, 16), norm(16), nn.ReLU(inplace=True)]
    width = 16
    for stage_width in (16, 32, 64):
        for _ in range(blocks_per_stage):
            stride, shortcut = 1, None
            if stage_width != width:
                stride = 2
                shortcut = nn.Sequential(conv1x1(width, stage_width, stride), norm(stage_width))
            layers.append(BasicBlock(width, stage_width, stride, shortcut, norm_layer=norm))
            width = stage_width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]
    return _initialised(nn.Sequential(*layers, *head))


def _initialised(module: nn.Module) -> nn.Module:
    """Give a module's convolutions He's initial weights, as torchvision's ResNets have."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return module
