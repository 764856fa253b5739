"""A pool of added training images in an .npz, read through a memory map so that its size costs no memory."""

import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from epsbench.core.arrays import convert_to_images, convert_to_labels
from epsbench.core.errors import InputError, format_exception
from epsbench.core.files import compute_digest
from epsbench.data.arrays import standardize_names
from epsbench.data.split import Split, TensorImages, convert_to_float

_SAMPLE_VALUE_COUNT = 2**22
_LABEL_CHUNK_SIZE = 2**18
_MAX_MAPPED_ROW_COUNT = 16
"""Linux may map up to 2 MiB of a file for each scattered row, so the pages are released after this many rows."""
_MAX_TEST_IMAGE_FRACTION = 0.01
_ZIP_NAME_LENGTHS = struct.Struct("<26xHH")
"""The fixed part of a zip entry's local header, which ends with the lengths of its two variable fields."""


class _MappedArray:
    """The .npy entry `info` of an archive. The first read extracts a compressed entry to a temporary file."""

    def __init__(self, path: Path, info: zipfile.ZipInfo) -> None:
        self.path, self.info = path, info
        with zipfile.ZipFile(path) as archive, archive.open(info) as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            self.shape, self._is_fortran_order, self.dtype = read_header(file)
            self._header_size = file.tell()
        self.ndim = len(self.shape)
        self._map: mmap.mmap | None = None

    def read_rows(self, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, np.ndarray) and len(rows) > _MAX_MAPPED_ROW_COUNT:
            chunks = np.split(rows, range(_MAX_MAPPED_ROW_COUNT, len(rows), _MAX_MAPPED_ROW_COUNT))
            return np.concatenate([self.read_rows(chunk) for chunk in chunks])
        if self._map is None:
            self._map = self._open_map()
        order: Any = "F" if self._is_fortran_order else "C"
        values = np.array(np.ndarray(self.shape, self.dtype, self._map, self._offset, order=order)[rows])
        self._map.madvise(mmap.MADV_DONTNEED)  # The pages stay in the system's cache, but leave this process.
        return values

    def _open_map(self) -> mmap.mmap:
        is_compressed = self.info.compress_type != zipfile.ZIP_STORED
        with tempfile.TemporaryFile() if is_compressed else self.path.open("rb") as file:
            self._offset = self._header_size + (self._extract_entry(file) if is_compressed else self._find_entry(file))
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory_map.madvise(mmap.MADV_RANDOM)
        return memory_map

    def _extract_entry(self, file: IO[bytes]) -> int:
        """Write the entry to `file`, and return its offset there."""
        with zipfile.ZipFile(self.path) as archive, archive.open(self.info) as entry:
            shutil.copyfileobj(entry, file)
        file.flush()
        return 0

    def _find_entry(self, file: IO[bytes]) -> int:
        """Return the offset of the entry's content in `file`, which is the archive."""
        file.seek(self.info.header_offset)
        name_lengths = _ZIP_NAME_LENGTHS.unpack(file.read(_ZIP_NAME_LENGTHS.size))
        return file.tell() + sum(name_lengths)


class ExtraPool:
    """The images and labels of the .npz at `path`, which must have `shape` as (channels, height, width)."""

    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        self.path, self.shape = path.expanduser(), shape
        self._images, self._labels = _open_arrays(self.path)
        channel_count, height, width = shape
        layouts: dict[tuple[int, ...], bool] = {(height, width, channel_count): True, shape: False}
        if channel_count == 1:
            layouts[height, width] = False
        if self._images.shape[1:] not in layouts:
            raise InputError(
                f"{self.path} has images of shape {self._images.shape[1:]}, but the data set's have {channel_count} "
                f"channels of {height}×{width} pixels"
            )
        self._is_channels_last = layouts[self._images.shape[1:]]
        if not len(self) or self._labels.shape[:1] != (len(self),):
            raise InputError(f"{self.path} has {len(self)} images, and labels of shape {self._labels.shape}")
        sample_count = min(len(self), max(1, _SAMPLE_VALUE_COUNT // (channel_count * height * width)))
        sample = self._read_images(np.arange(sample_count) * len(self) // sample_count)
        self._sample = convert_to_images(sample, f"the images of {self.path}", is_channels_first=True)

    def __len__(self) -> int:
        return self._images.shape[0]

    def read_pixels(self, indices: Tensor) -> Tensor:
        """Return the images at `indices`, as uint8 or as float32 in [0, 1]."""
        images = self._read_images(indices.numpy())
        max_value = 255 if self._sample.dtype == torch.uint8 else 1
        if images.dtype != np.uint8 and not (images.min() >= -1e-6 and images.max() <= max_value + 1e-6):
            raise InputError(f"{self.path} has an image with values outside [0, {max_value}], or with NaN")
        if max_value == 1:
            return torch.from_numpy(images.astype(np.float32, order="C")).clamp_(0, 1)
        return torch.from_numpy(images.astype(np.uint8, order="C", copy=False))

    def read_labels(self, rows: np.ndarray | slice) -> Tensor:
        labels = self._labels.read_rows(rows)
        return convert_to_labels(labels, len(labels), f"the labels of {self.path}")

    def check_against_data(self, class_count: int, test: Split) -> None:
        """Raise InputError if a label is not below `class_count`, or if the pool's sample has images of `test`."""
        chunk_size = max(1, _LABEL_CHUNK_SIZE // int(np.prod(self._labels.shape[1:])))
        for start in range(0, len(self), chunk_size):
            if (label := int(self.read_labels(slice(start, start + chunk_size)).max())) >= class_count:
                raise InputError(f"{self.path} has the label {label}, but the data set has {class_count} classes")
        if isinstance(test.images, TensorImages):
            sample_hashes = _hash_images(self._sample)
            test_hashes = {
                each for chunk in test.split_into_chunks() for each in _hash_images(chunk.load_batch().images)
            }
            test_image_count = sum(each in test_hashes for each in sample_hashes)
            if test_image_count > _MAX_TEST_IMAGE_FRACTION * len(sample_hashes):
                raise InputError(
                    f"{test_image_count} of {len(sample_hashes)} sampled images of {self.path} are in the test set, "
                    "so training on it would inflate every accuracy"
                )

    def compute_digest(self) -> str:
        """Hash the checksums that the archive stores for both arrays and a sample of images, which reads few pages."""
        entries = [(array.info.CRC, array.info.file_size) for array in (self._images, self._labels)]
        return compute_digest(entries, zlib.crc32(self._sample.numpy()))

    def _read_images(self, rows: np.ndarray) -> np.ndarray:
        images = self._images.read_rows(rows)
        return images.transpose(0, 3, 1, 2) if self._is_channels_last else images.reshape(len(rows), *self.shape)


def _hash_images(images: Tensor) -> list[int]:
    return [hash(image.tobytes()) for image in convert_to_float(images).mul(255).round().byte().numpy()]


def _open_arrays(path: Path) -> tuple[_MappedArray, _MappedArray]:
    """Return the training images and labels of `path`, or its only pair of them."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {Path(info.filename).stem.lower(): _MappedArray(path, info) for info in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, zlib.error) as error:
        raise InputError(
            f"{path} is corrupt or is not an .npz ({format_exception(error)}); "
            "write it with numpy.savez(FILE, image=images, label=labels)"
        ) from error
    named = standardize_names(arrays)
    for split in ("train", "test"):
        pair = named.get(f"x_{split}"), named.get(f"y_{split}")
        if pair[0] and pair[1]:
            if any(array.dtype.kind not in "biuf" or not array.ndim for array in pair if array):
                raise InputError(f"the images and labels of {path} must be arrays of numbers")
            return pair[0], pair[1]
    raise InputError(f"{path} contains {', '.join(arrays) or 'nothing'}; name its arrays image and label")
