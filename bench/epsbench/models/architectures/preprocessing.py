"""Wrappers that resize and normalize images inside the model, so that eps stays in the data's pixel units."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A shape is the channel count, height and width of an image.
type Shape = tuple[int, int, int]


class Normalized(nn.Module):
    """Takes images in [0, 1] and passes (images − `mean`) / `std` to `network`."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)


class ResizingNormalized(Normalized):
    """Resizes images bilinearly to `image_size` × `image_size` pixels before it normalizes them."""

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float], image_size: int) -> None:
        super().__init__(network, mean, std)
        self.image_size = image_size

    def forward(self, images: Tensor) -> Tensor:
        is_downsampled = max(images.shape[2:]) > self.image_size
        return super().forward(
            F.interpolate(images, (self.image_size, self.image_size), mode="bilinear", antialias=is_downsampled)
        )


def add_preprocessing(
    network: nn.Module, mean: Sequence[float], std: Sequence[float], image_size: int | None = None
) -> Normalized:
    """Wrap `network` in a normalization, preceded by a resize if `image_size` is given."""
    return ResizingNormalized(network, mean, std, image_size) if image_size else Normalized(network, mean, std)


def get_network_shape(shape: Shape, image_size: int | None) -> Shape:
    """Return the shape that a network receives for images of `shape` after `add_preprocessing`."""
    return (shape[0], image_size, image_size) if image_size else shape
