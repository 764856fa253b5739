"""The `Dataset` protocol and `Split`: labeled images that are in memory or streamed from files."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from epsbench.core.batch import Batch
from epsbench.core.errors import InputError
from epsbench.data.sampling import select_stratified_rows

TEST_SPLIT_NAMES = ("test", "val", "valid", "validation", "testing", "eval")
TRAIN_SPLIT_NAMES = ("train", "training")
_MAX_VALUES_PER_CHUNK = 2**22


class ImageSource(Protocol):
    @property
    def shape(self) -> tuple[int, int, int]: ...

    def read_pixels(self, indices: Tensor) -> Tensor:
        """Return the images at `indices`, as uint8 or as float32 in [0, 1]."""

    def read_content_key(self, indices: Tensor) -> bytes:
        """Return bytes that change whenever one of the images at `indices` changes."""


@dataclass(frozen=True)
class TensorImages:
    pixels: Tensor

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.pixels.shape
        return channels, height, width

    def read_pixels(self, indices: Tensor) -> Tensor:
        return self.pixels.index_select(0, indices)

    def read_content_key(self, indices: Tensor) -> bytes:
        return self.read_pixels(indices).numpy().tobytes()


def convert_to_float(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


@dataclass(frozen=True, eq=False)
class Split:
    """A training or test split, or a subset of one. Row i has the label `labels[i]` and the image `indices[i]`."""

    images: ImageSource
    labels: Tensor
    indices: Tensor
    has_standard_order: bool = False
    """Whether published results use the first n images by convention, as they do for the built-in data sets."""
    _range_cache: dict[tuple[int, int], "Split"] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_images(cls, images: ImageSource, labels: Tensor, has_standard_order: bool = False) -> "Split":
        return cls(images, labels, torch.arange(len(labels)), has_standard_order)

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: Tensor | slice) -> "Split":
        return Split(self.images, self.labels[rows], self.indices[rows], self.has_standard_order)

    def get_range(self, start: int, stop: int) -> "Split":
        """Return the rows in [start, stop). The result is cached, so that its digest is computed only once."""
        return self._range_cache.setdefault((start, stop), self.select_rows(slice(start, stop)))

    def take_subset(self, n: int | None) -> "Split":
        """Return the first `n` images, or a stratified sample of `n` if the order is correlated with the class."""
        if n is None or n >= len(self):
            return self
        rows = None if self.has_standard_order else select_stratified_rows(self.labels, n)
        return self.get_range(0, n) if rows is None else self.select_rows(rows)

    def load_batch(self, device: torch.device | str = "cpu") -> Batch:
        images = convert_to_float(self.images.read_pixels(self.indices)).to(device)
        return Batch(images, self.labels.to(device), self.indices.to(device))

    def split_into_chunks(self) -> list["Split"]:
        """Return consecutive subsets that are each small enough to load into memory."""
        chunk_size = max(1, _MAX_VALUES_PER_CHUNK // torch.Size(self.images.shape).numel())
        return [self.select_rows(slice(start, start + chunk_size)) for start in range(0, len(self), chunk_size)]

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256(repr(self.images.shape).encode())
        hasher.update(torch.stack([self.labels, self.indices]).numpy().tobytes())
        for chunk in self.split_into_chunks():
            hasher.update(self.images.read_content_key(chunk.indices))
        return hasher.hexdigest()


class Dataset(Protocol):
    name: str
    class_count: int
    has_known_class_count: bool
    """False if `class_count` is inferred from integer labels, in which case a model may have more classes."""

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each class index, or None if the data set has no names."""

    @property
    def test(self) -> Split: ...

    @property
    def train(self) -> Split:
        """The training split. Raises NoTrainingImagesError if the data set has none."""


class NoTrainingImagesError(InputError):
    """The data set has only a test split."""
