"""Reads array files, and validates and converts arrays of common layouts to image and label tensors."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epsbench.core.errors import InputError, format_exception
from epsbench.core.torch_files import Placeholder, is_torch_file, read_torch_file

MAX_ARCHIVE_BYTES = 16 * 2**30
MAX_PIXELS = 2048 * 2048
MAX_CLASSES = 100_000
_CHANNEL_COUNTS = (1, 3, 4)
_UNSUPPORTED_FORMAT_SIGNATURES = {
    b"\x89HDF": "HDF5",
    b"ARROW1": "Arrow",
    b"MATLAB": "MATLAB",
    b"\x1f\x8b": "gzip",
}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz, .npy or `torch.save` file by lowercase name, without executing code.

    A single unnamed array gets the name `x_test`.
    """
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    _reject_unsupported_format(path)
    if is_torch_file(path):
        return _read_tensors(path)
    try:
        byte_count = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                byte_count = sum(entry.file_size for entry in archive.infolist())
                if not all(name.endswith(".npy") for name in archive.namelist()):
                    raise InputError(f"{path} is an archive, not an .npz; extract it and pass the extracted path")
        if byte_count > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"{path} expands to {byte_count / 2**30:.0f} GiB, over the limit of 16 GiB; use an image folder"
            )
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x_test": loaded}
        with loaded:
            return {name.lower(): loaded[name] for name in loaded.files}
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory ({error}); use an image folder") from None
    except Exception as error:
        raise InputError(
            f"{path} is corrupt, or is not a NumPy file of plain arrays ({format_exception(error)})"
        ) from error


def _reject_unsupported_format(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(8)
    formats = [name for signature, name in _UNSUPPORTED_FORMAT_SIGNATURES.items() if header.startswith(signature)]
    if path.suffix.lower() in (".csv", ".tsv", ".pkl", ".pickle", ".tar"):
        formats.append(path.suffix[1:].upper())
    if formats and not header.startswith((b"PK", b"\x93NUMPY")) and not is_torch_file(path):
        raise InputError(
            f"{path} is in the {formats[0]} format, which epsbench does not read. "
            "Save the arrays with numpy.savez(FILE, x_test=images, y_test=labels), or use an image folder"
        )


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    content = read_torch_file(path)
    if isinstance(content, Tensor):
        content = {"x_test": content}
    elif isinstance(content, list | tuple):
        content = {f"arr_{index}": item for index, item in enumerate(content)}
    items = content.items() if isinstance(content, dict) else []
    values = {
        str(name).lower(): item.convert_to_tensor() if isinstance(item, Placeholder) else item for name, item in items
    }
    return {
        name: _convert_to_numpy(value, f"{name} of {path}")
        for name, value in values.items()
        if isinstance(value, Tensor)
    }


def convert_to_images(source: Any, name: str, is_channels_first: bool = False) -> Tensor:
    """Return `source` with shape (n, channels, height, width), as uint8 or as float32 in [0, 1].

    The channel axis is inferred from the shape unless `is_channels_first` is true. `name` is used in error messages.
    """
    array = _convert_to_numpy(source, name)
    if not is_channels_first:
        array = _move_channels_first(array, name, should_prefer_first=isinstance(source, Tensor))
    if array.shape[2] * array.shape[3] > MAX_PIXELS:
        raise InputError(f"{name} has {array.shape[2]}×{array.shape[3]} images, over the limit of 2048×2048")
    minimum, maximum = float(array.min()), float(array.max())
    if not np.isfinite([minimum, maximum]).all():
        raise InputError(f"{name} contains NaN or infinite values")
    # Floats count as 8-bit values only if they are all integers and use the upper half of [0, 255].
    has_integer_values = array.dtype.kind != "f" or (
        maximum > 127 and all(np.array_equal(image, image.round()) for image in array)
    )
    if minimum >= 0 and maximum <= 1:
        array = array.astype(np.float32, copy=False)
    elif minimum >= -1e-6 and maximum <= 1 + 1e-6:
        array = array.clip(0, 1).astype(np.float32)
    elif has_integer_values and minimum >= 0 and maximum <= 255:
        array = array.astype(np.uint8, copy=False)
    else:
        raise InputError(
            f"{name} ranges from {minimum:.4g} to {maximum:.4g}. Images must lie in [0, 1], or be integers in "
            "[0, 255]. If they are normalized, pass the unnormalized images instead, "
            "with --mean and --std (mean= and std= in Python)"
        )
    if array.shape[1] == 4 and array[:, 3].min() == (255 if array.dtype == np.uint8 else 1):
        array = array[:, :3]  # Drop an alpha channel that is fully opaque.
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def convert_to_labels(source: Any, image_count: int, name: str) -> Tensor:
    """Return int64 class indices of shape (image_count,), from a vector, a row, a column or a one-hot matrix."""
    array = _convert_to_numpy(source, name)
    if array.shape == (1, image_count):
        array = array.T
    if array.ndim not in (1, 2) or len(array) != image_count:
        raise InputError(f"{name} has shape {array.shape}, but there are {image_count} images")
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()):
            raise InputError(f"{name} has {array.shape[1]} columns, but its rows are not one-hot")
        array = array.argmax(axis=1)
    values = array.reshape(-1).astype(np.float64)
    is_invalid = ~((values >= 0) & (values < MAX_CLASSES) & (values == values.round()))
    if is_invalid.any():
        raise InputError(
            f"{name} contains {values[is_invalid][0]:g}; labels must be integers from 0 to {MAX_CLASSES - 1}"
        )
    return torch.from_numpy(values.astype(np.int64))


def _convert_to_numpy(source: Any, name: str) -> np.ndarray:
    if isinstance(source, Tensor):
        source = source.detach().to("cpu", torch.float32 if source.is_floating_point() else None).numpy()
    array = np.asarray(source)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} contains {array.dtype} values, not numbers")
    if not array.size:
        raise InputError(f"{name} is empty")
    return array


def _move_channels_first(array: np.ndarray, name: str, should_prefer_first: bool) -> np.ndarray:
    if array.ndim == 3:
        return array[:, None]
    if array.ndim != 4:
        raise InputError(f"{name} has shape {array.shape}, not (n, height, width) with or without a channel axis")
    can_be_first, can_be_last = array.shape[1] in _CHANNEL_COUNTS, array.shape[3] in _CHANNEL_COUNTS
    if can_be_last and not can_be_first and not (should_prefer_first and array.shape[1] == 2):
        return array.transpose(0, 3, 1, 2)
    if should_prefer_first or (can_be_first and not can_be_last):
        return array
    raise InputError(f"{name} has shape {array.shape}, so it is ambiguous whether the channels come first or last")
