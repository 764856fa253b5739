"""All models of a run must fit the one decoding of an image folder that the run uses."""

from pathlib import Path

import pytest
from PIL import Image
from torch import nn

import epsbench
from epsbench.data import image_folder
from support import run_quietly, write_file


@pytest.fixture(autouse=True)
def synset_images():
    """Write two ImageNet classes of gray images in RGB files."""
    for name in ("n01440764", "n02124075"):
        Image.new("RGB", (4, 4), (90, 90, 90)).save(write_file(f"images/{name}/a.png", ""))


def make_classifier(channel_count, class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(channel_count * 16, class_count))


@pytest.mark.parametrize(
    ("second_model", "message"),
    [((3, 1000), "first: the model has 2 classes, but images has 1000"), ((1, 2), "first: the model fails")],
)
def test_earlier_model_is_rejected_if_a_later_one_changes_the_decoding(second_model, message):
    models = {"first": make_classifier(3, 2), "second": make_classifier(*second_model)}
    with pytest.raises(epsbench.InputError, match=message):
        run_quietly(model=models, dataset="images", attack="clean")
    assert not Path("runs").exists()


def test_image_folder_is_listed_once_although_the_model_changes_its_decoding(monkeypatch):
    listed_directories, find_images = [], image_folder._find_images
    monkeypatch.setattr(image_folder, "_find_images", lambda path: listed_directories.append(path) or find_images(path))
    (record,) = run_quietly(model=make_classifier(1, 1000), dataset="images", attack="clean").records
    assert record.outcome.labels == [0, 285]
    assert [path.name for path in listed_directories] == ["n01440764", "n02124075"]
