"""Built-in data sets load from their official file layouts, and downloads never overwrite the user's files."""

import functools
import hashlib
import http.server
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import LABELS, PIXELS, assert_split_equals
from scipy.io import savemat
from sklearn.datasets import load_digits
from torchvision import datasets

from epsbench.data.builtin import BuiltinDataset
from support import CHECKPOINT_ARGS, get_usage_error, invoke_cli, write_file


def test_cifar10_binary_layout_has_known_labels_and_means(cifar_directory):
    data = BuiltinDataset("cifar10", cifar_directory)
    assert data.test.labels[:5].tolist() == [3, 8, 8, 0, 6]
    assert data.train.labels.bincount().tolist() == [5000] * 10
    means = data.train.images.pixels.sum(dim=(0, 2, 3), dtype=torch.int64) / (255 * 50_000 * 1024)
    assert means.tolist() == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)


def test_digits_match_scikit_learn():
    data, expected = BuiltinDataset("digits", Path()), load_digits()
    is_test = np.arange(len(expected.target)) % 5 == 0
    for split, mask in (data.test, is_test), (data.train, ~is_test):
        batch = split.load_batch()
        assert np.array_equal(batch.images[:, 0].numpy() * 16, expected.images[mask])
        assert np.array_equal(batch.labels.numpy(), expected.target[mask])


def test_corrupt_cifar10_binary_file_is_named():
    Path("data/cifar-10-batches-bin").mkdir(parents=True)
    Path("data/cifar-10-batches-bin/test_batch.bin").write_bytes(bytes(5000))
    assert "test_batch.bin is corrupt" in get_usage_error(
        "run", "--defense", "natural", "--dataset", "cifar10", "--data-dir", "data"
    )


@pytest.fixture
def cifar10_mirror(tmp_path, monkeypatch):
    """Serve a four-image version of CIFAR-10's Python archive locally. Yield the archive's path and its pixels."""
    directory = tmp_path / "server" / datasets.CIFAR10.base_folder
    directory.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)

    def write_pickle(name, content):
        (directory / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((directory / name).read_bytes()).hexdigest()]

    batch, meta = (
        {"data": pixels, "labels": [3, 1, 4, 1]},
        write_pickle("batches.meta", {"label_names": list("0123456789")}),
    )
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [write_pickle("data_batch_1", batch)])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [write_pickle("test_batch", batch)])
    monkeypatch.setattr(datasets.CIFAR10, "meta", datasets.CIFAR10.meta | {"md5": meta[1]})
    archive = directory.with_name("cifar.tar.gz")
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(directory, directory.name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
        yield archive, pixels.reshape(4, 3, 32, 32)
        server.shutdown()


def test_cifar10_is_downloaded_once_into_python_layout(cifar10_mirror):
    archive, pixels = cifar10_mirror
    assert_split_equals(BuiltinDataset("cifar10", Path("data")).test, pixels, [3, 1, 4, 1])
    archive.unlink()
    for directory in ("data", "data/cifar-10-batches-py"):
        assert_split_equals(BuiltinDataset("cifar10", Path(directory)).train, pixels, [3, 1, 4, 1])


def test_failed_download_is_usage_error(cifar10_mirror):
    cifar10_mirror[0].write_bytes(b"<html>")
    result = invoke_cli("run", "--defense", "natural", "--dataset", "cifar10", "--data-dir", "data", status=2)
    assert "cifar10 is missing or corrupt in data" in result.stderr


def test_download_does_not_overwrite_modified_file(cifar10_mirror):
    path = write_file("data/cifar-10-batches-py/test_batch", "relabeled by the user")
    assert "differs from the official file" in get_usage_error(
        "run", *CHECKPOINT_ARGS, "--dataset", "cifar10", "--data-dir", "data"
    )
    assert path.read_text() == "relabeled by the user"


def test_local_archive_is_extracted_without_download(cifar10_mirror):
    archive, pixels = cifar10_mirror
    archive.replace(write_file(f"data/{datasets.CIFAR10.filename}", ""))
    assert_split_equals(BuiltinDataset("cifar10", Path("data")).test, pixels, [3, 1, 4, 1])


@pytest.mark.parametrize(("name", "directory"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_mnist_variants_load_from_idx_files(name, directory):
    raw = Path("data", directory, "raw")
    raw.mkdir(parents=True)
    for split_name in ("train", "t10k"):
        (raw / f"{split_name}-images-idx3-ubyte").write_bytes(
            np.array([2051, 12, 6, 9], ">i4").tobytes() + PIXELS[:, 0].tobytes()
        )
        (raw / f"{split_name}-labels-idx1-ubyte").write_bytes(
            np.array([2049, 12], ">i4").tobytes() + bytes(LABELS.tolist())
        )
    assert_split_equals(BuiltinDataset(name, Path("data")).test, PIXELS[:, :1])


def test_svhn_loads_from_mat_file(monkeypatch):
    savemat("test_32x32.mat", {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.where(LABELS, LABELS, 10)[:, None]})
    checksum = hashlib.md5(Path("test_32x32.mat").read_bytes()).hexdigest()
    monkeypatch.setitem(datasets.SVHN.split_list, "test", ["http://127.0.0.1:1/", "test_32x32.mat", checksum])
    assert_split_equals(BuiltinDataset("svhn", Path()).test, PIXELS)


@pytest.mark.parametrize("data_directory", ["data/SVHN", "data"])
def test_svhn_is_found_in_svhn_subdirectory(data_directory, monkeypatch):
    path = write_file("data/SVHN/test_32x32.mat", "")
    savemat(path, {"X": PIXELS.transpose(2, 3, 1, 0), "y": np.where(LABELS, LABELS, 10)[:, None]})
    checksum = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setitem(datasets.SVHN.split_list, "test", ["http://127.0.0.1:1/", path.name, checksum])
    assert_split_equals(BuiltinDataset("svhn", Path(data_directory)).test, PIXELS)
