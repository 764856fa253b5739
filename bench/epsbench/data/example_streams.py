"""Turns torch's `Dataset` and `DataLoader`, and Hugging Face's data sets, into streams of images and labels."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, IterableDataset

from epsbench.core.errors import InputError
from epsbench.data.split import TEST_SPLIT_NAMES, TRAIN_SPLIT_NAMES, Dataset
from epsbench.data.spooling import Chunk, open_streams

_IMAGE_KEYS = ("image", "img", "images", "pixel_values", "x", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "fine_label", "target", "y", "cls", "class")


def is_stream_source(value: Any) -> bool:
    """Return whether `value` is one split of examples, or a dict of such splits."""
    if isinstance(value, Mapping):
        return bool(value) and all(map(is_stream_source, value.values()))
    return isinstance(value, DataLoader | torch.utils.data.Dataset) or _is_hugging_face(value)


def open_stream_source(name: str, source: Any, image_limit: int | None) -> Dataset:
    """Open `source`, for which `is_stream_source` holds. A single split is test data."""
    splits = dict(source) if isinstance(source, Mapping) else {"test": source}
    test_names, train_name = (
        list_test_splits(splits, name),
        next((key for key in TRAIN_SPLIT_NAMES if key in splits), None),
    )
    # A hub's test split often has no labels, which it marks as −1.
    test = next((splits[key] for key in test_names if not _is_unlabeled(splits[key])), splits[test_names[0]])
    train = partial(_iterate_chunks, splits[train_name]) if train_name else None
    return open_streams(name, partial(_iterate_chunks, test), train, _get_class_names(test), image_limit)


def list_test_splits(split_names: Iterable[str], dataset_name: str) -> list[str]:
    names = list(split_names)
    if test_names := [name for name in TEST_SPLIT_NAMES if name in names]:
        return test_names
    raise InputError(f"{dataset_name} has the splits {', '.join(names)}, but no test or validation split")


def find_columns(names: Iterable[str]) -> tuple[str, str]:
    """Return the names of the image and the label among `names`."""
    by_lowercase = {str(name).lower(): name for name in names}
    image_key, label_key = (
        next((key for key in keys if key in by_lowercase), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
    )
    if not (image_key and label_key):
        raise InputError(f"the examples have the fields {', '.join(by_lowercase)}; name two of them image and label")
    return by_lowercase[image_key], by_lowercase[label_key]


def convert_example(image: Any, label: Any, directory: Path = Path()) -> Chunk:
    """Return a chunk of one example. A relative path in `image` is resolved against `directory`."""
    if isinstance(image, Mapping):  # Hugging Face stores an image's bytes, its path, or both.
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | Path):
        if not (path := directory / image).is_file():
            raise InputError(f"an example names the missing image {path}")
        image = path.read_bytes()
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        upright.save(buffer := io.BytesIO(), "TIFF")  # It is lossless and fast for every mode.
        image = buffer.getvalue()
    if image is None or label is None:
        raise InputError("an example lacks its image or its label")
    labels = [label] if isinstance(label, str) else np.asarray(label)[None]
    if isinstance(image, bytes):
        return [image], labels
    return image[None] if isinstance(image, torch.Tensor) else np.asarray(image)[None], labels


def _iterate_chunks(source: Any) -> Iterator[Chunk]:
    is_batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    if _is_hugging_face(source):
        source = _disable_decoding(source)
    is_iterable = isinstance(source, DataLoader | IterableDataset) or _is_hugging_face(source)
    for example in source if is_iterable else (source[index] for index in range(len(source))):
        if isinstance(example, Mapping):
            image, label = (example[key] for key in find_columns(example))
        elif isinstance(example, Sequence) and len(example) >= 2:
            image, label = example[:2]
        else:
            raise InputError(f"each example must be a pair (image, label) or a dict, not a {type(example).__name__}")
        yield (image, label) if is_batched or getattr(image, "ndim", 0) == 4 else convert_example(image, label)


def _is_hugging_face(value: Any) -> bool:
    return any(base.__module__.startswith("datasets.") for base in type(value).__mro__) and hasattr(value, "features")


def _disable_decoding(source: Any) -> Any:
    """Return `source` with its images as encoded bytes, unless the user has set a transform or a format."""
    image_key = find_columns(source.features)[0] if source.features else None
    feature: Any = source.features[image_key] if image_key else None
    if type(feature).__name__ != "Image" or getattr(source, "format", {}).get("type"):
        return source
    return source.cast_column(image_key, type(feature)(decode=False))


def _is_unlabeled(source: Any) -> bool:
    return _is_hugging_face(source) and np.array_equal(next(_iterate_chunks(source), ((), ()))[1], [-1])


def _get_class_names(source: Any) -> Sequence[str] | None:
    if _is_hugging_face(source):
        return getattr(source.features[find_columns(source.features)[1]], "names", None) if source.features else None
    dataset = source.dataset if isinstance(source, DataLoader) else source
    names = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    # torchvision numbers numeric and synset directories in sorted order, so they do not tell the model's class count.
    is_descriptive = isinstance(names, list) and all(
        isinstance(name, str) and not name[1:].isdecimal() and not name.isdecimal() for name in names
    )
    return names if is_descriptive else None
