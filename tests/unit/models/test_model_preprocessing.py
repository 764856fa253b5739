"""Normalization, resizing and channel conversion leave eps in the pixel units of the data."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from support import (
    CHECKPOINT_ARGS,
    DIGITS_WEIGHTS,
    WrappedModel,
    compute_linear_survivors,
    evaluate_attack,
    make_linear_classifier,
    make_linear_problem,
    run_json,
    run_quietly,
    write_file,
)


def test_mean_and_std_options_match_wrapped_model(robust_model):
    torch.save(robust_model.network.state_dict(), "bare.pt")
    arguments = ["--arch", "small-cnn", "--weights", "bare.pt", "--n", 60, "--eps", 0.15]
    mean, std = robust_model.mean.item(), robust_model.std.item()
    wrapped, with_options = (
        run_json(*CHECKPOINT_ARGS, "--n", 60, "--eps", 0.15),
        run_json(*arguments, "--mean", mean, "--std", std),
    )
    assert [cell["survivors"] for cell in with_options["cells"]] == [cell["survivors"] for cell in wrapped["cells"]]
    misnormalized = run_json(*arguments, "--mean", 2, "--std", 0.1)["cells"][0]
    assert "near chance" in misnormalized["flags"][0]
    assert not misnormalized["reliable"]


def test_small_std_does_not_change_eps():
    model, images, labels = make_linear_problem()
    denormalizing_model = WrappedModel(model, before=lambda inputs: inputs * 0.01 + 0.3)
    actual = evaluate_attack(denormalizing_model, images, labels, "race", 0.01, mean=0.3, std=0.01)
    assert actual["survivors"] == model.compute_survivors(images, labels, "linf", 0.01)


@pytest.mark.parametrize("mode", ["RGB", "P", "RGBA"])
def test_gray_images_in_color_files_load_for_one_channel_model(mode, robust_model, digits):
    pixels = (digits.images[:60, 0] * 255).round().byte()
    for index, (image, label) in enumerate(zip(pixels, digits.labels.tolist(), strict=False)):
        Image.fromarray(image.numpy()).convert(mode).save(write_file(f"images/{label}/{index}.png", ""))
    for label in range(10):
        Path("images", str(label)).mkdir(exist_ok=True)
    expected = (robust_model(pixels[:, None] / 255).argmax(dim=1) == digits.labels[:60]).sum().item() / 60
    assert run_quietly(dataset="images", weights=DIGITS_WEIGHTS, attack="clean").accuracy("clean") == expected


def test_image_size_resizes_inside_model_with_eps_in_data_pixels():
    large, _, _ = make_linear_classifier()
    images = 0.25 + torch.rand(60, 3, 4, 4, generator=torch.Generator().manual_seed(0)) / 2
    # Bilinear interpolation is linear, so the composition is a linear model of the small images.
    basis = nn.functional.interpolate(torch.eye(48).view(48, 3, 4, 4), 8, mode="bilinear").flatten(1)
    small = nn.Sequential(nn.Flatten(), nn.Linear(48, 4)).requires_grad_(False)
    small[1].load_state_dict({"weight": large[1].weight @ basis.T, "bias": large[1].bias})
    labels = small(images).argmax(dim=1)
    expected = compute_linear_survivors(small, images, labels, 0.01)
    assert 10 < len(expected) < 55
    assert evaluate_attack(large, images, labels, "race", 0.01, image_size=8)["survivors"] == expected


def test_weights_trained_on_resized_arrays_store_image_size():
    trained = run_quietly(defense="natural", image_size=12, epochs=1, attack="fgsm", n=60)
    loaded = run_quietly(weights=f"runs/{trained.trainings[0]['weights']}", attack="fgsm", n=60)
    assert trained.records[0].recipe["image_size"] == 12
    assert loaded.cells[1]["survivors"] == trained.cells[1]["survivors"]
