"""The random networks and images on which backends are checked."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASS_COUNT = 10


class _ResidualBlock(nn.Module):
    """Has ReLU after each convolution's BatchNorm, or with `uses_preactivation` BatchNorm and SiLU before each."""

    def __init__(self, width: int, uses_preactivation: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for _ in range(2):
            conv, norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
            layers += [norm, nn.SiLU(), conv] if uses_preactivation else [conv, norm, nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.layers(inputs)


def build_network(width: int, uses_preactivation: bool, images: Tensor) -> nn.Module:
    """Return a residual network in eval mode, whose BatchNorm layers have the statistics of `images`."""
    network = nn.Sequential(
        nn.Conv2d(3, width, 3, 2, 1),
        _ResidualBlock(width, uses_preactivation),
        _ResidualBlock(width, uses_preactivation),
        nn.AvgPool2d(images.shape[-1] // 4),
        nn.Flatten(),
        nn.Linear(4 * width, CLASS_COUNT),
    ).to(images.device)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.bias, -0.5, 0.5)
    with torch.no_grad():
        network(images)
    return network.eval()


def make_images(image_count: int, image_size: int, device: torch.device) -> Tensor:
    """Return random RGB images with low-frequency content, so that their logits differ after pooling."""
    coarse = F.interpolate(torch.rand(image_count, 3, 2, 2), (image_size, image_size), mode="bilinear")
    return coarse.lerp(torch.rand_like(coarse), 0.3).to(device)
