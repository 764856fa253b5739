"""Reads the corrupted copies of test images from CIFAR-10-C, CIFAR-100-C and ImageNet-C, as they are distributed."""

import glob
import os
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from epsbench.core.arrays import convert_to_labels
from epsbench.core.corruptions import SEVERITIES
from epsbench.core.errors import InputError, format_exception
from epsbench.core.files import compute_digest
from epsbench.data.image_files import FileImages
from epsbench.data.resize_crop import make_plain_resize
from epsbench.data.split import Split

_SEVERITY_COUNT = len(SEVERITIES)


def has_corruption(directory: Path, corruption: str) -> bool:
    return (directory / f"{corruption}.npy").is_file() or (directory / corruption).is_dir()


def open_corrupted_images(
    directory: Path, corruption: str, severity: int, test: Split
) -> "_ArrayImages | _DirectoryImages":
    """Return the copies of the images of `test`, in its order. Raise InputError unless each has one."""
    if (directory / corruption).is_dir():
        return _DirectoryImages(directory / corruption / str(severity), test)
    return _ArrayImages(directory / f"{corruption}.npy", severity, test)


class _ArrayImages:
    """TYPE.npy holds the whole test set once for each severity, and labels.npy is beside it."""

    def __init__(self, path: Path, severity: int, test: Split) -> None:
        self._array, labels = _map_array(path), _map_array(path.with_name("labels.npy"))
        channel_count, height, width = self._shape = test.images.shape
        image_count, remainder = divmod(len(self._array), _SEVERITY_COUNT)
        shapes = [(height, width, channel_count), *([(height, width)] if channel_count == 1 else [])]
        if remainder or self._array.shape[1:] not in shapes or self._array.dtype != np.uint8:
            raise InputError(
                f"{path} holds {self._array.dtype} values of shape {self._array.shape}, but must hold uint8 values of "
                f"shape ({_SEVERITY_COUNT} × the test images, {height}, {width}, {channel_count})"
            )
        if (last_index := int(test.indices.max())) >= image_count:
            raise InputError(f"{path} has {image_count} images per severity, but the run uses test image {last_index}")
        self._rows = test.indices.numpy() + (severity - 1) * image_count
        if len(labels) not in (image_count, len(self._array)):
            raise InputError(f"labels.npy in {path.parent} has {len(labels)} labels for {len(self._array)} images")
        if not convert_to_labels(labels[self._rows % len(labels)], len(test), "labels.npy").equal(test.labels):
            raise InputError(f"labels.npy in {path.parent} differs from the test labels, so it is for another data set")

    def read_pixels(self) -> Tensor:
        channel_count, height, width = self._shape
        return torch.from_numpy(self._array[self._rows]).view(-1, height, width, channel_count).permute(0, 3, 1, 2)

    def compute_digest(self) -> str:
        return compute_digest([zlib.crc32(self._array[rows].copy()) for rows in np.array_split(self._rows, 16)])


class _DirectoryImages:
    """`directory` is TYPE/SEVERITY, and holds CLASS/FILE for each test image. Its images are already cropped."""

    def __init__(self, directory: Path, test: Split) -> None:
        if not isinstance(test.images, FileImages):
            raise InputError(f"{directory.parent} holds image files, so --dataset must be the clean image folder")
        if not directory.is_dir():
            raise InputError(f"no such directory: {directory}")
        clean_paths = [Path(test.images.paths[index]) for index in test.indices.tolist()]
        paths = [_find_copy(directory, path) for path in clean_paths]
        self._images = FileImages(paths, test.images.shape, make_plain_resize(*test.images.shape[1:]))

    def read_pixels(self) -> Tensor:
        return self._images.read_pixels(torch.arange(len(self._images.paths)))

    def compute_digest(self) -> str:
        """Hash sizes and times. Hashing the contents would read 75 times as many files as the test set has."""
        return compute_digest([(each.st_size, each.st_mtime_ns) for each in map(os.stat, self._images.paths)])


def _find_copy(directory: Path, clean_path: Path) -> str:
    """Return the file in `directory` that has the class and the stem of `clean_path`."""
    path = directory / clean_path.parent.name / clean_path.name
    if path.is_file():
        return str(path)
    class_pattern = glob.escape(path.parent.name) if path.parent.is_dir() else "*"
    matches = list(directory.glob(f"{class_pattern}/{glob.escape(path.stem)}.*"))
    if len(matches) != 1:
        raise InputError(f"{directory} has {len(matches)} copies of {path.parent.name}/{path.name}, not one")
    return str(matches[0])


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.atleast_1d(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} ({format_exception(error)})") from error
