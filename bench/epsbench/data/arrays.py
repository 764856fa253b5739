"""A data set from a file of arrays, or from arrays in memory."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from epsbench.core.arrays import convert_to_images, convert_to_labels, read_arrays
from epsbench.core.errors import InputError
from epsbench.data.split import NoTrainingImagesError, Split, TensorImages

_IMAGE_WORDS = ("x", "xs", "image", "images", "img", "imgs", "data", "inputs")
_LABEL_WORDS = ("y", "ys", "label", "labels", "target", "targets")
_SPLIT_WORDS = {"test": ("test", "", "val", "valid", "validation"), "train": ("train",)}
"""The words that mark an array's split, in order of preference. An array name without one means test data."""


def read_array_dataset(path: Path) -> "ArrayDataset":
    """Open an .npz or `torch.save` file, or an .npy of images with an .npy of labels in the same directory."""
    arrays = read_arrays(path)
    if path.suffix.lower() == ".npy" and list(arrays) == ["x_test"]:
        arrays["y_test"] = read_arrays(_find_label_file(path))["x_test"]
    return ArrayDataset(path.name, arrays)


def _find_label_file(path: Path) -> Path:
    """Return the sibling of `path` whose name has a label word in place of the image word, or else labels.npy."""
    image_word_pattern = re.compile(rf"(?<![a-z])({'|'.join(_IMAGE_WORDS)})(?![a-z])")
    stem = path.stem.lower()
    label_stems = {
        f"{stem[: match.start()]}{word}{stem[match.end() :]}"
        for match in image_word_pattern.finditer(stem)
        for word in _LABEL_WORDS
    }
    siblings = [sibling for sibling in sorted(path.parent.glob("*.npy")) if sibling.name != path.name]
    matches = [sibling for sibling in siblings if sibling.stem.lower() in label_stems]
    matches = matches or [sibling for sibling in siblings if sibling.stem.lower() == "labels"]
    if len(matches) != 1:
        match_names = ", ".join(match.name for match in matches) or "none"
        raise InputError(
            f"{path} contains one array, so it needs exactly one label file in the same directory "
            f"(found {match_names}). Name the two files like set_data.npy and "
            "set_labels.npy, or combine them with numpy.savez(FILE.npz, x_test=images, y_test=labels)"
        )
    return matches[0]


def standardize_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arrays` with x_test, y_test, x_train and y_train in place of other common names, such as test_images."""
    standardized = dict(arrays)
    name_words = {name: frozenset(re.split(r"[\s_.-]+", name.lower())) for name in arrays}
    for split, split_words in _SPLIT_WORDS.items():
        for split_word in split_words:
            image_keys, label_keys = (
                [name for name in arrays for word in kind_words if name_words[name] == {word, split_word} - {""}]
                for kind_words in (_IMAGE_WORDS, _LABEL_WORDS)
            )
            if len(image_keys) == len(label_keys) == 1 and not {f"x_{split}", f"y_{split}"} & standardized.keys():
                standardized |= {f"x_{split}": arrays[image_keys[0]], f"y_{split}": arrays[label_keys[0]]}
    if len(standardized) == 2 and not {"x_test", "y_test"} & standardized.keys():
        # Two arrays with unrecognized names are told apart by their number of dimensions.
        images, labels = sorted(arrays.values(), key=np.ndim, reverse=True)
        if np.ndim(images) > 2 >= np.ndim(labels) and not any("train" in name.lower() for name in arrays):
            standardized |= {"x_test": images, "y_test": labels}
    return standardized


class ArrayDataset:
    has_known_class_count = False
    class_names = None

    def __init__(self, name: str, arrays: Mapping[str, Any]) -> None:
        self.name, arrays = name, standardize_names(arrays)
        self.has_adversarial_examples = "indices" in arrays
        """Whether `--save-examples` wrote the file."""
        self.test = self._make_split(arrays, "test")
        self._train = self._make_split(arrays, "train") if {"x_train", "y_train"} & arrays.keys() else None
        if self._train and self._train.images.shape != self.test.images.shape:
            raise InputError(
                f"{name}: x_train's images have shape {self._train.images.shape}, "
                f"but x_test's have shape {self.test.images.shape}"
            )
        self.class_count = max(2, *(int(split.labels.max()) + 1 for split in (self.test, self._train) if split))

    @property
    def train(self) -> Split:
        if self._train is None:
            raise NoTrainingImagesError(f"{self.name} has no x_train and y_train to train on")
        return self._train

    def _make_split(self, arrays: Mapping[str, Any], split_name: str) -> Split:
        image_key, label_key = f"x_{split_name}", f"y_{split_name}"
        if missing_keys := [key for key in (image_key, label_key) if key not in arrays]:
            raise InputError(
                f"{self.name} has no {' or '.join(missing_keys)}; it contains {', '.join(arrays) or 'nothing'}. "
                f"Name the images {image_key} and the labels {label_key}"
            )
        images = convert_to_images(arrays[image_key], f"{image_key} of {self.name}")
        labels = convert_to_labels(arrays[label_key], len(images), f"{label_key} of {self.name}")
        return Split.from_images(TensorImages(images), labels)
