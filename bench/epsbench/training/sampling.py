"""Draws the batches of an epoch from the training set and from `recipe.extra_data`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from epsbench.core.recipe import Recipe
from epsbench.data.extra_pool import ExtraPool
from epsbench.data.split import ImageSource, Split, TensorImages, convert_to_float
from epsbench.training.sharding import SingleProcess


class BatchSampler:
    """An epoch has the same batch sizes with extra images as without, so it then covers only part of `data`."""

    def __init__(self, data: Split, recipe: Recipe, device: torch.device, processes: SingleProcess) -> None:
        self.recipe, self.device, self.processes = recipe, device, processes
        self.batch_sizes = list_batch_sizes(len(data), recipe.batch_size)
        self._images: ImageSource = data.images
        if isinstance(data.images, TensorImages):
            self._images = TensorImages(data.images.pixels.to(device))
        self._labels, self._image_indices = data.labels.to(device), data.indices.to(device)
        self._pool = ExtraPool(Path(recipe.extra_data), data.images.shape) if recipe.extra_data else None

    def iterate_batches(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the pixels, labels and example indices of each batch, on the device."""
        permutation = torch.randperm(len(self._labels))[: sum(self.batch_sizes)].to(self.device)
        for indices in permutation.split(self.batch_sizes):
            extra_count = self.recipe.count_extra_images(len(indices))
            parts = [self._read_own_images(indices[extra_count:])] if extra_count < len(indices) else []
            if self._pool and extra_count:
                parts.append(self._draw_extra_images(self._pool, extra_count))
            if self._pool:
                pixels, labels, all_indices = zip(*parts, strict=True)
                yield torch.cat([convert_to_float(each) for each in pixels]), torch.cat(labels), torch.cat(all_indices)
            else:
                yield parts[0]

    def _read_own_images(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def read_pixels(image_indices: Tensor) -> tuple[Tensor]:
            return (self._images.read_pixels(image_indices).to(self.device),)

        # Decoding files is slow, so each process decodes a share of them.
        processes = SingleProcess() if isinstance(self._images, TensorImages) else self.processes
        return processes.run_sharded(read_pixels, self._image_indices[indices])[0], self._labels[indices], indices

    def _draw_extra_images(self, pool: ExtraPool, count: int) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.randint(len(pool), (count,))
        (pixels,) = self.processes.run_sharded(lambda share: (self._copy_to_device(pool.read_pixels(share)),), rows)
        labels = self._copy_to_device(pool.read_labels(rows.numpy()))
        return pixels, labels, self._copy_to_device(rows + len(self._labels))

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` without waiting for the device, so that the next batch is read while it trains."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def list_batch_sizes(example_count: int, batch_size: int) -> list[int]:
    """Return the sizes of an epoch's batches. A last batch of one image is dropped, as BatchNorm needs two."""
    full_batch_count, remainder = divmod(example_count, batch_size)
    batch_sizes = [batch_size] * full_batch_count
    if remainder > 1:
        batch_sizes.append(remainder)
    return batch_sizes
