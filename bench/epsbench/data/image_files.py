"""Decodes image files into 8-bit pixels."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from epsbench.core.arrays import MAX_PIXELS
from epsbench.core.errors import InputError, format_exception
from epsbench.data.resize_crop import ResizeCrop

_MAX_FILE_PIXELS = 179_000_000
_MAX_DECODER_COUNT = 8
_MIN_PARALLEL_PIXEL_COUNT = 64 * 64  # Smaller images are mostly decoded in Python, where threads only contend.

type OpenFileFn = Callable[[str], IO[bytes]]


def open_image_file(path: str) -> IO[bytes]:
    return Path(path).open("rb")


@dataclass(frozen=True)
class FileImages:
    """An `ImageSource` that decodes the files at `paths` on each read, to `shape` = (channels, height, width)."""

    paths: list[str]
    shape: tuple[int, int, int]
    resize_crop: ResizeCrop | None
    open_file: OpenFileFn = open_image_file
    _fingerprints: dict[int, bytes] = field(default_factory=dict, init=False, repr=False)
    _prefetched: dict[int, Future[np.ndarray]] = field(default_factory=dict, init=False, repr=False)

    def read_pixels(self, indices: Tensor) -> Tensor:
        with _ignore_size_warnings():
            if not self._is_worth_threads:
                return torch.from_numpy(
                    np.stack([self._decode_pixels(self.paths[index]) for index in indices.tolist()])
                )
            futures = [
                self._prefetched.pop(index) if index in self._prefetched else self._submit_decoding(index)
                for index in indices.tolist()
            ]
            return torch.from_numpy(np.stack([future.result() for future in futures]))

    def prefetch_pixels(self, indices: Tensor) -> None:
        """Start to decode the images at `indices` in the background, and cancel any other prefetched image."""
        for index in self._prefetched.keys() - set(indices.tolist()):
            self._prefetched.pop(index).cancel()
        for index in indices.tolist() if self._is_worth_threads else ():
            if index not in self._prefetched:
                self._prefetched[index] = self._submit_decoding(index)

    def read_content_key(self, indices: Tensor) -> bytes:
        with _ignore_size_warnings():
            for index in set(indices.tolist()) - self._fingerprints.keys():
                self._fingerprints[index] = self._compute_fingerprint(self.paths[index])
        return b"".join(self._fingerprints[index] for index in indices.tolist())

    @property
    def _is_worth_threads(self) -> bool:
        return self.shape[1] * self.shape[2] >= _MIN_PARALLEL_PIXEL_COUNT

    def _submit_decoding(self, index: int) -> Future[np.ndarray]:
        return _get_decoders().submit(self._decode_pixels, self.paths[index])

    def _compute_fingerprint(self, path: str) -> bytes:
        """Return the file's digest and preprocessing key. Validate its header, so that most errors are raised early."""
        with _open_image(path, self.open_file) as image, self.open_file(path) as file:
            self._check_size(path, _get_upright_size(image))
            # Big-endian 16-bit files were once decoded incorrectly, so results cached then must not be reused.
            revision = "16-bit" if image.mode == "I;16B" else ""
            digest = hashlib.sha256(file.read()).hexdigest()
        return f"{self.resize_crop.key if self.resize_crop else None}{revision}{digest}".encode()

    def _check_size(self, path: str, size: tuple[int, int]) -> None:
        width, height = size
        if self.resize_crop and self.resize_crop.shorter_side**2 * max(size) / min(size) > _MAX_FILE_PIXELS:
            raise InputError(f"{path} is {width}×{height}, which resizes to over the limit of 179 million pixels")
        if not self.resize_crop and (height, width) != self.shape[1:]:
            raise InputError(
                f"{path} is {width}×{height}, but other images are {self.shape[2]}×{self.shape[1]}; "
                "pass --image-size to resize and crop them all"
            )

    def _decode_pixels(self, path: str) -> np.ndarray:
        with _open_image(path, self.open_file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if _is_16_bit(image):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise InputError(f"{path} has signed or 32-bit pixels, whose range is unknown; save it with 8 bits")
            if image.mode != "RGB":
                image = (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")
            self._check_size(path, image.size)
            pixels = np.asarray(self.resize_crop(image) if self.resize_crop else image).transpose(2, 0, 1)
        if self.shape[0] == 1 and (pixels != pixels[:1]).any():
            raise InputError(f"{path} is a color image, but the model takes grayscale images")
        return pixels[: self.shape[0]]


def infer_shape(
    paths: list[str], resize_crop: ResizeCrop | None, channel_count: int | None, open_file: OpenFileFn
) -> tuple[int, int, int]:
    """Return (channels, height, width) for `paths`. `channel_count` defaults to 1 if all are grayscale, else 3."""

    def is_grayscale(path: str) -> bool:
        with _open_image(path, open_file) as image:
            return image.mode in ("1", "L", "LA") or _is_16_bit(image)

    with _ignore_size_warnings(), _open_image(paths[0], open_file) as image:
        width, height = (resize_crop.width, resize_crop.height) if resize_crop else image.size
        if width * height > MAX_PIXELS:
            raise InputError(f"{width}×{height} is over the limit of 2048×2048; pass a smaller --image-size")
        if not resize_crop:
            width, height = _get_upright_size(image)
        return channel_count or (1 if all(map(is_grayscale, paths)) else 3), height, width


@cache
def _get_decoders() -> ThreadPoolExecutor:
    """Pillow releases the interpreter's lock while it decodes and resizes."""
    return ThreadPoolExecutor(min(_MAX_DECODER_COUNT, os.cpu_count() or 1), "epsbench-decoder")


def _ignore_size_warnings() -> AbstractContextManager[object]:
    """The filters are global, so only the calling thread changes them."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _open_image(path: str, open_file: OpenFileFn) -> Iterator[Image.Image]:
    try:
        # Given a file name, Pillow memory-maps an uncompressed TIFF, and decodes it incorrectly if it is rotated.
        with open_file(path) as file, Image.open(file) as image:
            yield image
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; save it at a smaller size") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({format_exception(error)})") from None


def _is_16_bit(image: Image.Image) -> bool:
    """Return whether `image` has 16-bit pixels. Pillow scales a PGM file of over 8 bits to 16, in the 32-bit mode I."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return (width, height) after the EXIF rotation, which Pillow has already applied to the size of a TIFF."""
    is_transposed = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (image.height, image.width) if is_transposed else image.size
