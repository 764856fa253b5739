"""Copies a stream of examples to a temporary file, which gives random access to it in constant memory."""

import io
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from epsbench.core.arrays import convert_to_images, convert_to_labels
from epsbench.core.errors import InputError, format_exception
from epsbench.core.seeding import fork_seeded_rng
from epsbench.data.class_index import ClassIndex
from epsbench.data.encoded_dataset import EncodedDataset
from epsbench.data.sampling import select_stratified_rows
from epsbench.data.split import Dataset, NoTrainingImagesError, Split, convert_to_float

type Chunk = tuple[Any, Any]
"""Some images and their labels. The images are a list of encoded files, or an array with a first axis of images."""
type Stream = Callable[[], Iterator[Chunk]]

_MIN_PREFIX_LENGTH = 256


def open_streams(
    name: str, test: Stream, train: Stream | None, class_names: Sequence[str] | None, image_limit: int | None
) -> Dataset:
    """Read `test` now, and `train` when it is needed.

    With `image_limit`, the rest of `test` is skipped if its first images are a fair sample and have numeric labels.
    """
    if class_names and len(set(class_names)) < len(class_names):  # Equal names must not merge two classes.
        class_names = [
            f"{each} ({index})" if class_names.count(each) > 1 else each for index, each in enumerate(class_names)
        ]
    can_stop_early = image_limit and (class_names or not train)
    test_spool = _Spool(name, test, class_names, image_limit if can_stop_early else None)
    train_spool = _Spool(f"{name} (train)", train, class_names, None) if train else None
    if test_spool.is_encoded:
        return EncodedDataset(name, test_spool, train_spool, class_names)
    return _PixelDataset(name, test_spool, train_spool, class_names)


class _Spool:
    """Implements `ImageListing` for encoded images, and `ImageSource` for arrays. It reads `stream` on first use."""

    def __init__(self, name: str, stream: Stream, declared_names: Sequence[str] | None, limit: int | None) -> None:
        self._name, self._stream, self._declared_names, self._limit = name, stream, declared_names, limit
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._shapes: set[tuple[int, ...]] = set()

    @cached_property
    def labels(self) -> list[str]:
        """Each image's class name, which for an index without a declared name is its digits."""
        labels: list[str] = []
        limit, has_indices = self._limit, True
        try:
            with fork_seeded_rng("stream"):
                for images, chunk_labels in self._stream():
                    self._write_images(images)
                    has_indices = has_indices and not _are_names(chunk_labels)
                    labels += self._convert_labels(chunk_labels, len(images))
                    if limit and has_indices and len(labels) >= max(limit, _MIN_PREFIX_LENGTH):
                        if _is_fair_sample(labels, limit):
                            break
                        limit = None
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"reading {self._name} failed after {len(labels)} images with {format_exception(error)}"
            ) from error
        self._file.flush()
        if not labels:
            raise InputError(f"{self._name} has no images")
        return labels

    @property
    def is_encoded(self) -> bool:
        return bool(self.labels) and not self._shapes

    @property
    def class_names(self) -> set[str]:
        return set(self.labels)

    @cached_property
    def images(self) -> list[tuple[str, str]]:
        return [(f"{self._name}, row {row}", label) for row, label in enumerate(self.labels)]

    def open_file(self, path: str) -> IO[bytes]:
        return io.BytesIO(self._read_record(int(path.rpartition(" ")[2])))

    @property
    def shape(self) -> tuple[int, int, int]:
        ((channel_count, height, width),) = self._shapes
        return channel_count, height, width

    def read_pixels(self, indices: Tensor) -> Tensor:
        value_count = int(np.prod(self.shape))
        records = [self._read_record(index) for index in indices.tolist()]
        images = [
            torch.frombuffer(bytearray(each), dtype=torch.uint8 if len(each) == value_count else torch.float32)
            for each in records
        ]
        if any(image.is_floating_point() for image in images):
            images = [convert_to_float(image) for image in images]
        return torch.stack(images).view(-1, *self.shape)

    def read_content_key(self, indices: Tensor) -> bytes:
        return b"".join(map(self._read_record, indices.tolist()))

    def _read_record(self, index: int) -> bytes:
        start, stop = self._offsets[index : index + 2]
        return os.pread(self._file.fileno(), stop - start, start)

    def _write_images(self, images: Any) -> None:
        if not (isinstance(images, list) and isinstance(images[0], bytes)):
            images = map(_compress_pixels, self._convert_pixels(images))
        for record in images:
            self._offsets.append(self._offsets[-1] + self._file.write(record))

    def _convert_pixels(self, images: Any) -> Tensor:
        pixels = convert_to_images(images, f"a batch of {self._name}")
        if pixels.is_floating_point() and not torch.as_tensor(images[:1]).is_floating_point():
            pixels = pixels.byte()  # Integers are 8-bit values, even in a batch so dark that none exceeds 1.
        self._shapes.add(tuple(pixels.shape[1:]))
        if len(self._shapes) > 1:
            raise InputError(f"{self._name} has images of shapes {sorted(self._shapes)}; resize them to one shape")
        return pixels

    def _convert_labels(self, labels: Any, image_count: int) -> list[str]:
        if _are_names(labels):
            return list(labels)
        indices = convert_to_labels(labels, image_count, f"a batch of labels of {self._name}").tolist()
        if self._declared_names and max(indices) >= len(self._declared_names):
            raise InputError(f"{self._name} has the label {max(indices)}, but {len(self._declared_names)} class names")
        return [self._declared_names[index] if self._declared_names else str(index) for index in indices]


def _are_names(labels: Any) -> bool:
    return isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels)


def _is_fair_sample(labels: list[str], count: int) -> bool:
    """Return whether a stream that starts with `labels` seems shuffled, so that its first `count` images suffice."""
    indices = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    return bool(indices.any()) and select_stratified_rows(indices, count) is None


def _compress_pixels(image: Tensor) -> memoryview:
    """Return the bytes of `image`, in 8 bits if that loses nothing."""
    values = image.numpy()
    if image.is_floating_point():
        levels = values * 255
        quantized = np.rint(levels, out=levels).astype(np.uint8)
        # This is `convert_to_float` in place. NumPy converts and compares several times as fast as torch.
        if np.array_equal(np.divide(levels, 255, out=levels), values):
            values = quantized
    return values.data.cast("B")


class _PixelDataset:
    def __init__(self, name: str, test: _Spool, train: _Spool | None, declared_names: Sequence[str] | None) -> None:
        self.name, self._test, self._train = name, test, train
        names = declared_names or test.class_names | (train.class_names if train else set())
        index = ClassIndex.from_names(names, declared_names, name)
        self._indices, self.class_count = index.labels, index.class_count
        self.class_names, self.has_known_class_count = index.names, bool(index.names)
        self.test = self._make_split(test)

    @cached_property
    def train(self) -> Split:
        if self._train is None:
            raise NoTrainingImagesError(f"{self.name} has no train split")
        split = self._make_split(self._train)
        if split.images.shape != self.test.images.shape:
            raise InputError(
                f"{self.name} has shape {split.images.shape} for train, and {self.test.images.shape} for test"
            )
        return split

    def _make_split(self, spool: _Spool) -> Split:
        return Split.from_images(spool, torch.tensor([self._indices[label] for label in spool.labels]))
