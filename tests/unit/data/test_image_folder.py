"""Image folders in common layouts and encodings load the same pixels, or are rejected with the cause."""

from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import CHANNELS_LAST_PIXELS, LABELS, PIXELS, assert_split_equals, open_test_dataset
from PIL import Image

import epsbench
from epsbench import InputError
from epsbench.data.image_files import FileImages
from epsbench.data.resize_crop import make_center_crop
from support import Linear, get_usage_error, run_json, write_file

GRAY_PIXELS = PIXELS[:, 0]
SYNSETS = ["n01443537", "n01629819", "n01641577"]


def save_image_folder(root, pixels=CHANNELS_LAST_PIXELS, class_names=("cat", "dog", "éléphant rose"), save=None):
    for index, (image, label) in enumerate(zip(pixels, LABELS, strict=True)):
        directory = Path(root, class_names[label])
        directory.mkdir(parents=True, exist_ok=True)
        (save or Image.Image.save)(Image.fromarray(image), directory / f"{index:02}.png")
    return Path(root)


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif)


def save_with_palette(image, path):
    indexed = Image.frombytes("P", image.size, bytes(range(image.width * image.height)))
    indexed.putpalette(image.tobytes())
    indexed.save(path)


SAVE_FUNCTIONS = {
    "rgba": lambda image, path: image.convert("RGBA").save(path),
    "upper case": lambda image, path: image.save(path.with_suffix(".PNG")),
    "palette": save_with_palette,
    "bitmap": lambda image, path: image.save(path.with_suffix(".bmp")),
    "exif rotation": save_with_exif_rotation,
}


@pytest.mark.parametrize("encoding", SAVE_FUNCTIONS)
def test_image_folder_decodes_each_encoding_and_ignores_unrelated_files(encoding):
    root = save_image_folder("my images", save=SAVE_FUNCTIONS[encoding])
    for unrelated_file in (
        ".DS_Store",
        "cat/._00.png",
        "cat/Thumbs.db",
        "README.txt",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
    ):
        (root / unrelated_file).parent.mkdir(exist_ok=True)
        (root / unrelated_file).write_bytes(b"not an image")
    assert_split_equals(open_test_dataset(root).test, PIXELS)


def test_grayscale_images_work_with_one_and_three_channel_models():
    gray = PIXELS[:, 0]
    save_image_folder("gray", gray)
    save_image_folder("16-bit", gray.astype(np.uint16) * 257)
    save_image_folder("gray-as-rgba", gray, save=SAVE_FUNCTIONS["rgba"])
    assert_split_equals(open_test_dataset("16-bit").test, PIXELS[:, :1])
    for channel_count in (1, 3):
        model, images = Linear((channel_count, 6, 9), 3), np.repeat(PIXELS[:, :1], channel_count, axis=1)
        expected = model.compute_survivors(torch.tensor(images) / 255, torch.tensor(LABELS), "linf", 0)
        for name in ("gray", "gray-as-rgba"):
            assert (
                epsbench.run(model=model, dataset=name, attack="clean", progress=False).cells[0]["survivors"]
                == expected
            )


def make_16_bit_saver(suffix, byte_order):
    def save_image(image, path):
        pixels = (np.asarray(image).astype(np.uint16) * 257).astype(f"{byte_order}u2")
        Image.frombytes("I;16B" if byte_order == ">" else "I;16", image.size, pixels.tobytes()).save(
            path.with_suffix(suffix)
        )

    return save_image


@pytest.mark.parametrize(("suffix", "byte_order"), [(".tif", ">"), (".tif", "<"), (".pgm", "<"), (".png", "<")])
def test_16_bit_files_decode_to_8_bit_pixels(suffix, byte_order):
    assert_split_equals(
        open_test_dataset(save_image_folder("images", GRAY_PIXELS, save=make_16_bit_saver(suffix, byte_order))).test,
        PIXELS[:, :1],
    )


@pytest.mark.parametrize("pixels", [CHANNELS_LAST_PIXELS, GRAY_PIXELS], ids=["color", "gray"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, 270)])
def test_rotated_tiff_files_decode_upright(orientation, degrees, compression, pixels):
    def save_image(image, path):
        rotated = image.rotate(degrees, expand=True)
        rotated.save(path.with_suffix(".tif"), tiffinfo={0x0112: orientation}, compression=compression)

    assert_split_equals(
        open_test_dataset(save_image_folder("images", pixels, save=save_image)).test,
        PIXELS if pixels is CHANNELS_LAST_PIXELS else PIXELS[:, :1],
    )


def test_numeric_directory_names_are_class_indices():
    assert_split_equals(
        open_test_dataset(save_image_folder("d", class_names=("10", "2", "7"))).test,
        PIXELS,
        [10] * 4 + [2] * 4 + [7] * 4,
    )


def test_class_missing_from_test_split_does_not_shift_labels():
    save_image_folder("d/train", class_names=("a", "b", "c"))
    save_image_folder("d/val", class_names=("a", "c", "c"))
    assert open_test_dataset("d").test.labels.tolist() == [0] * 4 + [2] * 8
    assert run_json("--dataset", "d", "--defense", "fgsm", "--epochs", 1)["trainings"][0]["epochs"] == 1


def test_model_with_different_class_count_is_rejected():
    with pytest.raises(InputError, match="has 7 classes, but d has 3"):
        epsbench.run(model=Linear((3, 6, 9), 7), dataset=save_image_folder("d"))


def test_subset_of_image_folder_covers_every_class():
    model = Linear((3, 6, 9), 3)
    (clean,) = epsbench.run(model=model, dataset=save_image_folder("d"), n=6, attack="clean", progress=False).records
    assert (clean.outcome.indices, clean.outcome.labels) == ([0, 2, 4, 6, 8, 10], [0, 0, 1, 1, 2, 2])


def test_mixed_sizes_require_image_size_and_corrupt_file_is_named():
    root = save_image_folder("d")
    Image.new("RGB", (20, 30)).save(root / "dog" / "tall.jpg")
    assert "tall.jpg is 20×30" in get_usage_error("run", "--dataset", root, "--defense", "natural")
    assert open_test_dataset(root, resize_crop=make_center_crop(5)).test.load_batch().images.shape == (13, 3, 5, 5)
    (root / "dog" / "tall.jpg").write_bytes(b"<html>")
    assert "tall.jpg cannot be read" in get_usage_error(
        "run", "--dataset", root, "--defense", "natural", "--image-size", 5
    )


def test_training_and_testing_directories_are_splits_not_classes():
    save_image_folder("data/Training")
    save_image_folder("data/Testing")
    assert_split_equals(open_test_dataset("data").test, PIXELS)


def save_tiny_imagenet(annotation="{name}\t{synset}\t0\t0\t63\t63\n"):
    lines = []
    for index in reversed(range(len(CHANNELS_LAST_PIXELS))):
        synset, name = SYNSETS[LABELS[index]], f"val_{index:02}.JPEG"
        for directory in (f"train/{synset}", "val", "test"):
            Image.fromarray(CHANNELS_LAST_PIXELS[index]).save(write_file(f"tiny/{directory}/images/{name}", ""), "PNG")
        write_file(f"tiny/train/{synset}/{synset}_boxes.txt", "")
        lines.append(annotation.format(name=name, synset=synset))
    Path("tiny/val/val_annotations.txt").write_bytes("".join(lines).encode())


@pytest.mark.parametrize("annotation", ["{name}\t{synset}\t0\t0\t63\t63\n", "{name} {synset}\r\n\r\n"])
def test_tiny_imagenet_reads_labels_from_annotations(annotation):
    save_tiny_imagenet(annotation)
    for split in (open_test_dataset("tiny").test, open_test_dataset("tiny").train, open_test_dataset("tiny/val").test):
        assert_split_equals(split, PIXELS)
    assert open_test_dataset("tiny").class_count == 3


def test_tiny_imagenet_with_class_directories_ignores_annotations():
    save_tiny_imagenet()
    for path, label in zip(sorted(Path("tiny/val/images").iterdir()), LABELS, strict=True):
        path.replace(write_file(f"tiny/val/{SYNSETS[label]}/{path.name}", ""))
    Path("tiny/val/images").rmdir()
    assert_split_equals(open_test_dataset("tiny").test, PIXELS)


def test_unlabeled_or_incomplete_test_split_is_rejected():
    save_tiny_imagenet()
    Path("tiny/val/images/val_03.JPEG").unlink()
    assert "lists the missing image val_03.JPEG" in get_usage_error("run", "--dataset", "tiny", "--defense", "natural")
    Path("tiny/val/val_annotations.txt").unlink()
    for directory in ("tiny", "tiny/test"):
        assert "seems to be unlabeled" in get_usage_error("run", "--dataset", directory, "--defense", "natural")


def test_prefetching_never_changes_the_pixels_that_are_read():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 64, 64, 3), dtype=np.uint8)
    paths = [f"{index}.png" for index in range(len(pixels))]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    images = FileImages(paths, (3, 64, 64), None)
    for prefetched, indices in ([0, 1, 2, 3], [0, 1]), ([2, 3, 4, 5], [3, 2]), ([0], [5, 0, 0, 4]):
        images.prefetch_pixels(torch.tensor(prefetched))
        assert np.array_equal(images.read_pixels(torch.tensor(indices)).permute(0, 2, 3, 1), pixels[indices])
