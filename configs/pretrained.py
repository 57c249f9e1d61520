"""The model of finetune.yaml: a linear head on a frozen backbone that was trained on ImageNet."""

from typing import Self, cast

import timm
from torch import Tensor, nn


class HeadOnBackbone(nn.Module):
    """Classifies colour images by the features of one of timm's pretrained models."""

    def __init__(self, classes: int, backbone: str = "resnet18.a1_in1k", size: int = 128) -> None:
        """Download the ``backbone`` once, and freeze it. Images are scaled to ``size`` pixels."""
        super().__init__()
        self.resize = nn.Upsample((size, size), mode="bilinear")
        self.backbone = timm.create_model(backbone, pretrained=True, num_classes=0)
        self.backbone.requires_grad_(False)
        self.head = nn.Linear(cast(int, self.backbone.num_features), classes)

    def train(self, mode: bool = True) -> Self:
        """Keep the backbone in evaluation mode, so that its BatchNorm statistics stay fixed too."""
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of a batch of images."""
        return self.head(self.backbone(self.resize(images)))
