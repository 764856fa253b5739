"""A data set of encoded images, such as JPEG files, which are decoded as the run's models need them."""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Protocol, Self

import torch

from epsbench.data.class_index import ClassIndex
from epsbench.data.image_files import FileImages, infer_shape
from epsbench.data.resize_crop import ResizeCrop
from epsbench.data.split import NoTrainingImagesError, Split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodeOptions:
    """The properties of encoded images that a run's models determine. A None is inferred from the files.

    `class_names` is in the order of the model's outputs, and defaults to the data set's own order. `test_files` lists
    the test images that a benchmark's protocol prescribes, in order, each as CLASS/FILE.
    """

    resize_crop: ResizeCrop | None = None
    channel_count: int | None = None
    class_names: tuple[str, ...] | None = None
    test_files: tuple[str, ...] | None = None


class ImageListing(Protocol):
    """The encoded images of one split."""

    @property
    def class_names(self) -> set[str]: ...

    @property
    def images(self) -> list[tuple[str, str]]:
        """The path and the class name of each image, in the order of their indices. There is at least one."""

    def open_file(self, path: str) -> IO[bytes]: ...


class EncodedDataset:
    """`labels` maps each class name to its index. `declared_names` are in the order of those indices."""

    def __init__(
        self, name: str, test: ImageListing, train: ImageListing | None, declared_names: Sequence[str] | None = None
    ) -> None:
        self.name, self._test, self._train, self._declared_names = name, test, train, declared_names
        self._names = set(declared_names or test.class_names | (train.class_names if train else set()))
        self._apply_decode_options(DecodeOptions())

    def with_decode_options(self, decode_options: DecodeOptions) -> Self:
        """Return a view of the same files under `decode_options`. They are not listed again."""
        view = copy.copy(self)
        for cached_name in ("test", "train"):
            vars(view).pop(cached_name, None)
        view._apply_decode_options(decode_options)
        return view

    def _apply_decode_options(self, decode_options: DecodeOptions) -> None:
        index = ClassIndex.from_names(self._names, decode_options.class_names or self._declared_names, self.name)
        self.decode_options, self.labels, self.class_count = decode_options, index.labels, index.class_count
        self.class_names, self.has_known_class_count = index.names, bool(index.names)

    @property
    def has_synset_names(self) -> bool:
        return all(re.fullmatch(r"n\d{8}", name) for name in self.labels)

    @cached_property
    def test(self) -> Split:
        images = self._test.images
        if self.decode_options.test_files:
            # File names are unique in ImageNet, so they identify an image under any form of labels.
            images_by_name = {Path(path).name: (path, class_name) for path, class_name in images}
            names = (Path(name).name for name in self.decode_options.test_files)
            protocol_images = [images_by_name[name] for name in names if name in images_by_name]
            if len(protocol_images) == len(self.decode_options.test_files):
                return self._make_split(self._test, protocol_images, None, has_standard_order=True)
            log.warning(
                "%s has %d of the protocol's %d images, so its own %d images are evaluated instead",
                *(self.name, len(protocol_images), len(self.decode_options.test_files), len(images)),
            )
        return self._make_split(self._test, images, None)

    @cached_property
    def train(self) -> Split:
        if self._train is None:
            raise NoTrainingImagesError(f"{self.name} has no train directory or split beside a test or val one")
        return self._make_split(self._train, self._train.images, self.test.images.shape)

    def _make_split(
        self,
        listing: ImageListing,
        images: list[tuple[str, str]],
        shape: tuple[int, int, int] | None,
        has_standard_order: bool = False,
    ) -> Split:
        paths, resize_crop = [path for path, _ in images], self.decode_options.resize_crop
        shape = shape or infer_shape(paths, resize_crop, self.decode_options.channel_count, listing.open_file)
        return Split.from_images(
            FileImages(paths, shape, resize_crop, listing.open_file),
            labels=torch.tensor([self.labels[class_name] for _, class_name in images]),
            has_standard_order=has_standard_order,
        )
