"""The same images in every form give the same results, and bad input names its cause."""

import io
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import epsbench
from epsbench.data.encoded_dataset import DecodeOptions
from epsbench.data.factory import open_dataset
from support import compute_linear_survivors, get_usage_error, make_linear_classifier, run_quietly, write_file

NAMES = ["ant", "bee", "cat", "dog"]
MODEL, IMAGES, LABELS = make_linear_classifier()
IMAGES, LABELS = IMAGES[LABELS.argsort(stable=True)], LABELS.sort().values
PIL_IMAGES = [Image.fromarray(each) for each in IMAGES.mul(255).round().byte().permute(0, 2, 3, 1).numpy()]


def encode_image(image):
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def make_hugging_face(labels=LABELS):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"img": PIL_IMAGES, "label": labels.tolist()}, features)


class Examples(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def write_directory():
    for index, (image, label) in enumerate(zip(PIL_IMAGES, LABELS, strict=True)):
        image.save(write_file(f"images/{NAMES[label]}/{index:02}.png", ""))
    return "images"


def write_plain_parquet(**columns):
    columns = {"image": list(map(encode_image, PIL_IMAGES)), "label": [NAMES[each] for each in LABELS]} | columns
    pq.write_table(pa.table({key: value for key, value in columns.items() if value is not None}), "data.parquet")
    return "data.parquet"


def write_repository():
    dataset = make_hugging_face()
    Path("repository/data").mkdir(parents=True)
    for index in range(2):
        dataset.shard(2, index).to_parquet(f"repository/data/validation-0000{index}-of-00002.parquet")
    make_hugging_face(torch.full((48,), -1)).to_parquet("repository/data/test-00000-of-00001.parquet")
    return "repository"


SOURCES = {
    "loader": lambda: DataLoader(TensorDataset(IMAGES, LABELS), batch_size=7),
    "dataset of uint8": lambda: TensorDataset(IMAGES.mul(255).round().byte(), LABELS),
    "iterable of PIL": lambda: Examples(
        [{"image": x, "label": int(y)} for x, y in zip(PIL_IMAGES, LABELS, strict=True)]
    ),
    "directory": write_directory,
    "parquet of bytes": write_plain_parquet,
    "parquet of arrays": lambda: write_plain_parquet(image=[np.asarray(each).tolist() for each in PIL_IMAGES]),
    "repository": write_repository,
    "hf name": lambda: f"hf:{write_repository()}",
    "hf object": make_hugging_face,
    "hf saved": lambda: datasets.DatasetDict(test=make_hugging_face()).save_to_disk("saved") or "saved",
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_gives_the_closed_form_per_image(source, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    results = run_quietly(model=MODEL, dataset=SOURCES[source](), eps=0.005)
    assert results.headlines[0]["survivors"] == compute_linear_survivors(MODEL, IMAGES, LABELS, 0.005) != []
    assert ("| ant | bee |" in results.report.read_text(encoding="utf-8")) == (source not in list(SOURCES)[:3])


def test_stream_ends_early_only_if_it_is_shuffled():
    def count_reads(labels):
        remaining = iter([(IMAGES[0], label) for label in labels])
        cell = epsbench.evaluate(MODEL, Examples(remaining), eps=0, attack="clean", n=40).records[0]
        return len(labels) - len(list(remaining)), np.bincount(cell.outcome.labels).tolist()

    assert count_reads([0, 1, 2, 3] * 150) == (256, [10] * 4)
    assert count_reads(sorted([0, 1, 2, 3] * 150)) == (600, [10] * 4)


def test_training_reads_the_train_split_and_the_generator_is_unchanged():
    splits = {"train": DataLoader(TensorDataset(IMAGES, LABELS), 8, shuffle=True), "val": TensorDataset(IMAGES, LABELS)}
    state = torch.get_rng_state()
    results = run_quietly(defense="natural", attack="clean", dataset=splits, epochs=1)
    assert results.records[0].data.n == 48 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": None}, "name two of them image and label"),
        ({"label": [-1] * 48}, "contains -1"),
        ({"label": [None] + [0] * 47}, "lacks its image or its label"),
        ({"image": [b"text"] * 48}, "row 0 cannot be read as an image"),
        ({"image": ["absent.png"] * 48}, "absent.png"),
    ],
)
def test_bad_parquet_is_rejected(columns, message):
    assert message in get_usage_error("run", "--defense", "pgd", "--dataset", write_plain_parquet(**columns))
    Path("data.parquet").write_bytes(Path("data.parquet").read_bytes()[:-20])
    assert "is not a parquet file" in get_usage_error("run", "--defense", "pgd", "--dataset", "data.parquet")


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([(IMAGES[0] - 0.5, 0)], "pass the unnormalized images"),
        ([(IMAGES[0], 0), (IMAGES[0, :, :6], 1)], "resize them to one shape"),
        ([IMAGES[0]], "must be a pair"),
        ([], "has no images"),
    ],
)
def test_bad_stream_is_rejected(examples, message):
    with pytest.raises(epsbench.InputError, match=message):
        epsbench.evaluate(MODEL, Examples(examples), eps=0.1)


SYNSETS = ["n03000000", "n01000000", "n02000000"]
STEMS = [f"ILSVRC2012_val_0000000{number}" for number in (1, 2, 3)]
DEVKIT = "ILSVRC2012_devkit_t12/data"


@pytest.mark.parametrize(
    ("directory", "label_file", "lines"),
    [
        ("val", "val.txt", [f"{stem}.JPEG {label}" for stem, label in zip(STEMS, (2, 0, 1), strict=True)]),
        ("val", "val/imagenet_2012_validation_synset_labels.txt", SYNSETS),
        ("val", f"{DEVKIT}/ILSVRC2012_validation_ground_truth.txt", ["1", "2", "3"]),
        (
            "ILSVRC/Data/CLS-LOC/val",
            "LOC_val_solution.csv",
            ["ImageId,PredictionString", *(f"{x},{y} 1 2 3 4 " for x, y in zip(STEMS, SYNSETS, strict=True))],
        ),
    ],
)
def test_flat_imagenet_takes_its_labels_from_each_distributed_file(directory, label_file, lines):
    def list_labels():
        split = open_dataset(directory, None, DecodeOptions()).test
        return {Path(path).stem: label for path, label in zip(split.images.paths, split.labels.tolist(), strict=True)}

    for stem in STEMS:
        PIL_IMAGES[0].save(write_file(f"{directory}/{stem}.JPEG", ""), "jpeg")
    write_file(label_file, "").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    if DEVKIT in label_file:
        with pytest.raises(epsbench.InputError, match=r"needs the devkit's meta\.mat"):
            list_labels()
        entries = np.array(list(enumerate(SYNSETS, 1)), [("ILSVRC2012_ID", object), ("WNID", object)])
        scipy.io.savemat(f"{DEVKIT}/meta.mat", {"synsets": entries})
    assert list_labels() == dict(zip(STEMS, (2, 0, 1), strict=True))
    write_file(label_file, "\n".join(lines[:-1]))
    with pytest.raises(epsbench.InputError, match=r"has no line for|has 2 labels"):
        list_labels()
