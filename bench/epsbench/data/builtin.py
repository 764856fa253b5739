"""Loads the built-in data sets, and downloads them if they are missing."""

import filecmp
import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from functools import cached_property
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import torch

from epsbench.core.errors import InputError, format_exception
from epsbench.data.split import Split, TensorImages

_CIFAR10_BINARY_DIRECTORY = "cifar-10-batches-bin"
_CIFAR10_ROW_BYTES = 1 + 3 * 32 * 32  # One label byte, then the pixels.
_TORCHVISION_CLASS_NAMES = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
}
_CLASS_NAMES = {
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
}


class BuiltinDataset:
    has_known_class_count = True

    def __init__(self, name: str, directory: Path) -> None:
        self.name, self.directory = name, directory
        self.class_count = 100 if name == "cifar100" else 10
        self.class_names = tuple(_CLASS_NAMES[name].split(",")) if name in _CLASS_NAMES else None
        """CIFAR-100's are read with its images."""

    @cached_property
    def test(self) -> Split:
        return self._load_split(is_train=False)

    @cached_property
    def train(self) -> Split:
        return self._load_split(is_train=True)

    def _load_split(self, is_train: bool) -> Split:
        binary_directory = (
            self.directory
            if (self.directory / "test_batch.bin").exists()
            else self.directory / _CIFAR10_BINARY_DIRECTORY
        )
        if self.name == "digits":
            images, labels = _load_digits(is_train)
        elif self.name == "cifar10" and binary_directory.is_dir():
            images, labels = _load_cifar10_binary(binary_directory, is_train)
        else:
            images, labels = self._load_with_torchvision(is_train)
        return Split.from_images(
            TensorImages(torch.as_tensor(images).contiguous()), torch.as_tensor(labels).long(), has_standard_order=True
        )

    def _load_with_torchvision(self, is_train: bool) -> tuple[Any, Any]:
        from torchvision import datasets

        dataset_class = getattr(datasets, _TORCHVISION_CLASS_NAMES[self.name])
        root = self._find_root(dataset_class)
        split_name = "train" if is_train else "test"
        options = {"split": split_name} if self.name == "svhn" else {"train": is_train}
        try:
            with redirect_stdout(sys.stderr):
                dataset = _open_without_overwriting(dataset_class, root, options)
        except Exception as error:
            raise InputError(
                f"{self.name} is missing or corrupt in {self.directory} ({format_exception(error)}). "
                "Set --data-dir to a directory that contains it."
            ) from error
        if self.name == "cifar100":
            self.class_names = tuple(dataset.classes)
        if self.name == "svhn":
            return dataset.data, dataset.labels
        return (
            dataset.data[:, None] if dataset.data.ndim == 3 else dataset.data.transpose(0, 3, 1, 2)
        ), dataset.targets

    def _find_root(self, dataset_class: Any) -> Path:
        """Return torchvision's `root` argument: the parent of the data set's directory, or for SVHN that directory."""
        if self.name == "svhn":
            return next(
                (path.parent for path in sorted(self.directory.glob("[Ss][Vv][Hh][Nn]/*_32x32.mat"))), self.directory
            )
        subdirectory_name = getattr(dataset_class, "base_folder", dataset_class.__name__)
        directory = self.directory.resolve()
        directory = directory.parent if directory.name == "raw" else directory
        return directory.parent if directory.name == subdirectory_name else self.directory


def _open_without_overwriting(dataset_class: Any, root: Path, options: dict[str, Any]) -> Any:
    """Open a torchvision data set, downloading it if it is absent.

    torchvision replaces any file whose checksum it does not know, which may be the user's modified version. The
    download is therefore extracted in a staging directory, and only the files that `root` lacks are moved there.
    """
    with suppress(RuntimeError):  # The data set is missing, incomplete or modified.
        return dataset_class(root, **options)
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".epsbench-download-", dir=root) as staging_name:
        staging = Path(staging_name)
        # torchvision skips the download of an archive that is already present.
        archives = (
            [root / dataset_class.filename]
            if hasattr(dataset_class, "tgz_md5")
            else root.glob(f"{dataset_class.__name__}/raw/*.gz")
        )
        for archive in filter(Path.is_file, archives):
            (staging / archive.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(archive, staging / archive.relative_to(root))
        dataset_class(staging, download=True, **options)
        for path in [path for path in staging.rglob("*") if path.is_file()]:
            destination = root / path.relative_to(staging)
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.replace(destination)
            elif path.suffix != ".gz" and not filecmp.cmp(path, destination, shallow=False):
                raise InputError(
                    f"{destination} differs from the official file; move it elsewhere to download the official one"
                )
    return dataset_class(root, **options)


def _load_digits(is_train: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of scikit-learn's digits. Every fifth image belongs to the test split."""
    # The file is read directly, since importing scikit-learn takes seconds in each process.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), np.int64, delimiter=",")
    rows = rows[(np.arange(len(rows)) % 5 != 0) == is_train]
    return (rows[:, :-1].reshape(-1, 1, 8, 8) / 16).astype(np.float32), rows[:, -1].copy()


def _load_cifar10_binary(directory: Path, is_train: bool) -> tuple[np.ndarray, np.ndarray]:
    file_names = [f"data_batch_{number}.bin" for number in range(1, 6)] if is_train else ["test_batch.bin"]
    batches = []
    for path in (directory / name for name in file_names):
        if not path.is_file():
            raise InputError(f"{path} is missing")
        content = np.fromfile(path, np.uint8)
        if len(content) != 10_000 * _CIFAR10_ROW_BYTES:
            raise InputError(f"{path} is corrupt: it has {len(content):,} bytes, not {10_000 * _CIFAR10_ROW_BYTES:,}")
        batches.append(content.reshape(-1, _CIFAR10_ROW_BYTES))
        if batches[-1][:, 0].max() > 9:
            raise InputError(f"{path} is corrupt: it contains labels above 9")
    rows = np.concatenate(batches)
    return rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0].astype(np.int64)
