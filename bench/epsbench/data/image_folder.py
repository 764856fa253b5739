"""A directory of labeled image files, streamed from disk."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from epsbench.core.errors import InputError
from epsbench.data.encoded_dataset import DecodeOptions, EncodedDataset
from epsbench.data.image_files import open_image_file
from epsbench.data.label_files import LABEL_FILE_NAMES, find_label_file, read_label_file
from epsbench.data.split import TEST_SPLIT_NAMES, TRAIN_SPLIT_NAMES

_IMAGE_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jpeg",
    ".jfif",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".pnm",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_UNLABELED_DIRECTORY_NAMES = {"images", "imgs", "unknown", "unlabeled", "unlabelled"}


@dataclass(frozen=True)
class _SplitDirectory:
    """Implements `ImageListing`: images in a subdirectory for each class, or listed in a label file."""

    path: Path
    open_file = staticmethod(open_image_file)

    @cached_property
    def class_names(self) -> set[str]:
        if self._labeled_paths is not None:
            return set(self._labeled_paths.values())
        return {_normalize_name(directory) for directory in _list_subdirectories(self.path)}

    @cached_property
    def images(self) -> list[tuple[str, str]]:
        """The path and class name of each image, sorted by class and then by file."""
        if self._labeled_paths is not None:
            return sorted(self._labeled_paths.items(), key=lambda pair: (_get_sort_key(pair[1]), pair[0]))
        images = [
            (path, _normalize_name(directory))
            for directory in _list_subdirectories(self.path)
            for path in _find_images(directory)
        ]
        if not images:
            raise InputError(f"{self.path} has no images in its subdirectories")
        return images

    @cached_property
    def _labeled_paths(self) -> dict[str, str] | None:
        """Each image's class name, or None if there is no label file or the images are in class directories."""
        if {directory.name for directory in _list_subdirectories(self.path)} - {"images"}:
            return None
        label_file = find_label_file(self.path, "val" in self.path.resolve().name.lower())
        paths = {Path(path).name: path for path in _find_images(self.path)} if label_file else {}
        if not (label_file and paths):
            return None
        return {paths[name]: class_name for name, class_name in read_label_file(label_file, list(paths)).items()}


class ImageFolder(EncodedDataset):
    """A data set laid out as `root/CLASS/IMAGE`, which has only test images, or as `root/SPLIT/CLASS/IMAGE`.

    SPLIT is a name such as train, test or val. A split with a label file needs no class directories.
    """

    def __init__(self, root: Path, decode_options: DecodeOptions) -> None:
        super().__init__(root.resolve().name, *_find_splits(root))
        self._apply_decode_options(decode_options)


def _get_sort_key(class_name: str) -> tuple[int, str]:
    """Sort class indices as the names of their classes would be sorted."""
    return (int(class_name), "") if class_name.isdecimal() else (0, class_name)


def _find_splits(root: Path) -> tuple[_SplitDirectory, _SplitDirectory | None]:
    """Return the first labeled test split under `root`, in order of preference, and the training split if any."""
    candidates = {path.name.lower(): _SplitDirectory(path) for path in _list_subdirectories(root)}
    splits = {name: split for name, split in candidates.items() if split.class_names}
    train = next((splits[name] for name in TRAIN_SPLIT_NAMES if name in splits), None)
    test_splits = [splits[name] for name in TEST_SPLIT_NAMES if name in splits]
    if train and not test_splits:
        raise InputError(f"{root} has a train directory, but no test or val directory with class subdirectories")
    test_splits = test_splits or [_SplitDirectory(root)]
    if not test_splits[0].class_names:
        raise InputError(
            f"{root} has no subdirectories; put each class's images in a separate subdirectory, "
            f"or add one of the label files {', '.join(LABEL_FILE_NAMES)}"
        )
    for test in test_splits:
        has_training_classes = train is None or bool(test.class_names & train.class_names)
        if has_training_classes and not {name.lower() for name in test.class_names} <= _UNLABELED_DIRECTORY_NAMES:
            return test, train
    names = ", ".join(sorted(test_splits[0].class_names)[:3])
    expected = "the training classes" if train else "named for classes"
    raise InputError(
        f"{test_splits[0].path} seems to be unlabeled: its subdirectories ({names}) are not {expected}. "
        f"Put each class's images in a subdirectory named for the class, or list them in {LABEL_FILE_NAMES[0]}"
    )


def _normalize_name(path: Path) -> str:
    """Return the name of `path` in Unicode NFC. macOS stores names in NFD, which would change the order of classes."""
    return unicodedata.normalize("NFC", path.name)


def _list_visible_entries(directory: Path) -> list[Path]:
    entries = (path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__")))
    return sorted(entries, key=_normalize_name)


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_visible_entries(directory) if path.is_dir()]


def _find_images(directory: Path) -> Iterator[str]:
    for path in _list_visible_entries(directory):
        if path.is_dir():
            yield from _find_images(path)
        elif path.suffix.lower() in _IMAGE_SUFFIXES:
            yield str(path)
        elif path.suffix.lower() in (".heic", ".heif", ".avif", ".dcm"):
            raise InputError(f"{path} is in an image format that epsbench does not read; convert it to PNG or JPEG")
