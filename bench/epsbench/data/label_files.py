"""Reads the labels of a flat directory of images, in the forms that ImageNet and Tiny ImageNet are distributed in."""

import re
from collections.abc import Sequence
from pathlib import Path

from epsbench.core.errors import InputError, format_exception

_GROUND_TRUTH_NAME = "ILSVRC2012_validation_ground_truth.txt"
_DEVKIT_DIRECTORY = "ILSVRC2012_devkit_t12/data"
LABEL_FILE_NAMES = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    "val.txt",
    "imagenet_2012_validation_synset_labels.txt",
    _GROUND_TRUTH_NAME,
)
_KAGGLE_DIRECTORY = "ILSVRC/Data/CLS-LOC/val"


def find_label_file(directory: Path, is_validation_split: bool) -> Path | None:
    """Return the label file in `directory`. That of a validation split may also be beside it, or in a devkit there."""
    directory = directory.resolve()
    locations = [directory]
    if is_validation_split:
        locations += [directory.parent, directory.parent / _DEVKIT_DIRECTORY]
        if directory.match(_KAGGLE_DIRECTORY):
            locations.append(directory.parents[3])
    return next((path for each in locations for name in LABEL_FILE_NAMES if (path := each / name).is_file()), None)


def read_label_file(path: Path, image_names: Sequence[str]) -> dict[str, str]:
    """Return the class name of each of `image_names`. Raise InputError unless `path` labels exactly those."""
    lines = enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1)
    rows = [
        (number, line, fields)
        for number, line in lines
        if (fields := [field.strip('"') for field in re.split(r"[\s,;]+", line.strip()) if field])
        and not line.lstrip().startswith("#")
    ]
    if path.name in LABEL_FILE_NAMES[-2:]:
        return _read_ordered_labels(path, [fields[0] for *_, fields in rows], image_names)
    stems = {Path(name).stem: name for name in image_names}
    labels: dict[str, str] = {}
    for index, (number, line, fields) in enumerate(rows):
        name = stems.get(Path(fields[0]).stem, Path(fields[0]).name)
        is_header = index == 0 and len(fields) > 1 and name not in stems.values() and not Path(name).suffix
        if len(fields) < 2:
            raise InputError(f"{path}, line {number}: expected an image's file name and its class, not {line!r}")
        if not is_header:
            labels[name] = fields[1]
    if unmatched_name := min(labels.keys() ^ set(image_names), default=None):
        raise InputError(
            f"{path} {'lists the missing image' if unmatched_name in labels else 'has no line for'} {unmatched_name}"
        )
    return labels


def _read_ordered_labels(path: Path, labels: list[str], image_names: Sequence[str]) -> dict[str, str]:
    """The file has one label per line, in the order of the sorted file names."""
    if len(labels) != len(image_names):
        raise InputError(f"{path} has {len(labels):,} labels, but the directory has {len(image_names):,} images")
    if path.name == _GROUND_TRUTH_NAME:
        synsets = _read_devkit_synsets(path.with_name("meta.mat"))
        if unknown_label := next((label for label in labels if label not in synsets), None):
            raise InputError(f"{path} has the label {unknown_label!r}, which meta.mat does not define")
        labels = [synsets[label] for label in labels]
    return dict(zip(sorted(image_names), labels, strict=True))


def _read_devkit_synsets(path: Path) -> dict[str, str]:
    """Map the devkit's class numbers, which are in another order than any model's outputs, to synsets."""
    from scipy.io import loadmat

    try:
        synsets = loadmat(str(path), squeeze_me=True)["synsets"]
        return {str(int(entry["ILSVRC2012_ID"])): str(entry["WNID"]) for entry in synsets}
    except Exception as error:
        raise InputError(
            f"{_GROUND_TRUTH_NAME} numbers the classes in another order than models do, so it needs the devkit's "
            f"meta.mat beside it ({format_exception(error)})"
        ) from error
