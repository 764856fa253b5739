"""A batch of labeled images, as attacks and defenses receive it."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """Float32 values in [0, 1], with shape (n, channels, height, width)."""
    labels: Tensor
    """Class indices. In a training with CutMix or mixup, they are probabilities with shape (n, classes)."""
    indices: Tensor
    """Each image's index in its training or test set. Those of `recipe.extra_data` start at `Setup.examples`."""
    source_pixel_indices: Tensor | None = None
    """Each pixel's flat index in the unaugmented image, or height × width for padding. None means no augmentation."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        pixel_indices = None if self.source_pixel_indices is None else self.source_pixel_indices[rows]
        return type(self)(self.images[rows], self.labels[rows], self.indices[rows], pixel_indices)

    def augment(self, stored: Tensor) -> Tensor:
        """Apply each image's crop and flip to its row of `stored`, which is in unaugmented coordinates."""
        return stored if self.source_pixel_indices is None else gather_pixels(stored, self.source_pixel_indices)

    def restore(self, gradient: Tensor) -> Tensor:
        """Map `gradient` back to unaugmented coordinates. This is the adjoint of `augment`."""
        if self.source_pixel_indices is None:
            return gradient
        image_count, channel_count, height, width = gradient.shape
        sums = gradient.new_zeros(image_count, channel_count, height * width + 1)
        sums.scatter_add_(2, self.source_pixel_indices[:, None].expand(-1, channel_count, -1), gradient.flatten(2))
        return sums[..., :-1].unflatten(2, (height, width))


def gather_pixels(images: Tensor, pixel_indices: Tensor) -> Tensor:
    """Return the pixels of `images` at the flat `pixel_indices`. The index height × width selects a zero."""
    image_count, channel_count, height, width = images.shape
    padded = images.new_zeros(image_count, channel_count, height * width + 1)
    padded[..., :-1] = images.flatten(2)
    return padded.gather(2, pixel_indices[:, None].expand(-1, channel_count, -1)).view(images.shape)
