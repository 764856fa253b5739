"""Wrong preprocessing or a wrong activation is flagged with its correction, and distribution shift is not."""

import copy
from pathlib import Path

import pytest
import torch
from pyautoattack.examples import resnet
from torch import nn
from torchvision.transforms import Normalize
from torchvision.transforms.functional import gaussian_blur

import epsbench
from epsbench.core.torch_files import read_torch_file
from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import Normalized, small_cnn
from support import CHECKPOINT_ARGS, WrappedModel, run_json, run_quietly, train_on_digits

DIGITS_NORMALIZATION = {"mean": 0.305, "std": 0.376}
DISTRIBUTION_SHIFTS = {
    "none": lambda images: images,
    "noise": lambda images: images + 0.25 * torch.randn_like(images),
    "low contrast": lambda images: 0.3 + (images - 0.3) / 4,
    "brighter": lambda images: images + 0.3,
    "darker": lambda images: images / 3,
    "fog": lambda images: 0.4 + images / 2,
    "blur": lambda images: gaussian_blur(images, 3, 1.0),
}


def get_flags(model, images, labels, **options):
    (cell,) = epsbench.evaluate(model, images, labels, eps=0, attack="clean", **options).cells
    flags = [flag for flag in cell["flags"] if "near chance" not in flag]
    assert not (flags and cell["reliable"])
    return " ".join(flags)


@pytest.fixture(scope="module")
def unnormalized_model():
    torch.manual_seed(0)
    return train_on_digits(small_cnn((1, 8, 8), 10), 100)


@pytest.fixture(scope="module")
def model_without_batchnorm():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    return train_on_digits(Normalized(network, [0.305], [0.376]), 200)


def test_missing_normalization_is_flagged_with_suggested_values(robust_model, digits):
    flags = get_flags(robust_model.network, digits.images, digits.labels)
    assert "the preprocessing looks wrong" in flags
    assert "--mean 0.3" in flags


def test_unnecessary_normalization_is_flagged(unnormalized_model, digits):
    assert "omit --mean and --std" in get_flags(
        unnormalized_model, digits.images, digits.labels, **DIGITS_NORMALIZATION
    )


@pytest.mark.parametrize("form", ["buffers", "torchvision", "functional"])
@pytest.mark.parametrize("has_batchnorm", [True, False])
def test_double_normalization_is_flagged(form, has_batchnorm, robust_model, model_without_batchnorm, digits):
    model = robust_model if has_batchnorm else model_without_batchnorm
    if form != "buffers":
        model = WrappedModel(
            model.network, Normalize(0.305, 0.376) if form == "torchvision" else lambda images: (images - 0.305) / 0.376
        )
    flags = get_flags(model, digits.images, digits.labels, **DIGITS_NORMALIZATION)
    assert "already applies its own normalization, with mean 0.305 and std 0.376" in flags
    assert not get_flags(model, digits.images, digits.labels)


def test_model_that_expects_0_to_255_inputs_is_flagged(unnormalized_model, digits):
    model = copy.deepcopy(unnormalized_model)
    model[0].weight.data /= 255
    assert "--mean 0 --std 0.003922" in get_flags(model, digits.images, digits.labels)


def test_wrong_normalization_without_batchnorm_is_flagged_by_accuracy(model_without_batchnorm, digits):
    flags = get_flags(model_without_batchnorm.network, digits.images, digits.labels, mean=1.5, std=0.376)
    assert "accuracy on 128 clean images" in flags


def test_wrong_activation_is_flagged_with_correct_activation(digits):
    torch.manual_seed(0)
    model = small_cnn((1, 8, 8), 10)
    model.load_state_dict(train_on_digits(small_cnn((1, 8, 8), 10, nn.SiLU), 100).state_dict())
    assert "Pass a --model that has SiLU activations" in get_flags(model, digits.images, digits.labels)


def test_model_that_rejects_inputs_outside_unit_range_is_not_flagged(robust_model, model_without_batchnorm, digits):
    def check_range(images):
        assert 0 <= images.min() <= images.max() <= 1
        return images

    dark_images, wrong_labels = digits.images / 3, digits.labels.where(digits.indices % 2 == 0, 0)
    assert not get_flags(WrappedModel(robust_model, check_range), dark_images, digits.labels)
    assert not get_flags(WrappedModel(model_without_batchnorm, check_range), digits.images, wrong_labels)
    binary = WrappedModel(robust_model, check_range, lambda logits: logits.softmax(dim=1)[:, 0])
    assert not get_flags(binary, digits.images, digits.labels == 0)


@pytest.mark.parametrize("has_batchnorm", [True, False])
def test_out_of_memory_under_hypothesis_halves_sample_and_still_flags(
    has_batchnorm, robust_model, model_without_batchnorm, digits
):
    def raise_oom_under_hypothesis(inputs):
        # With mean=1.5, the inputs are negative. Only the hypotheses produce positive ones.
        if len(inputs) > 64 and inputs.max() > 0:
            raise torch.OutOfMemoryError("simulated")
        return inputs

    network = (robust_model if has_batchnorm else model_without_batchnorm).network
    model = WrappedModel(network, raise_oom_under_hypothesis)
    assert "the preprocessing looks wrong" in get_flags(model, digits.images, digits.labels, mean=1.5, std=0.376)


def test_mismatch_marks_every_evaluation_unreliable(robust_model):
    torch.save(robust_model.network.state_dict(), "bare.pt")
    output = run_json("--weights", "bare.pt", "--attack", "fgsm", "--n", 40)
    assert not any(cell["reliable"] for cell in output["cells"] + output["headlines"])


@pytest.mark.parametrize("shift", DISTRIBUTION_SHIFTS)
def test_shifted_digits_are_not_flagged(shift, robust_model, unnormalized_model, model_without_batchnorm, digits):
    torch.manual_seed(0)
    images = DISTRIBUTION_SHIFTS[shift](digits.images).clamp(0, 1)
    assert not get_flags(robust_model, images, digits.labels)
    assert not get_flags(robust_model.network, images, digits.labels, **DIGITS_NORMALIZATION)
    assert not get_flags(unnormalized_model, images, digits.labels)
    assert not get_flags(model_without_batchnorm, images, digits.labels)


def test_shifted_cifar10_is_not_flagged_without_batchnorm(cifar_directory):
    torch.manual_seed(0)
    data = BuiltinDataset("cifar10", cifar_directory).test
    train, test = data.get_range(2000, 10_000).load_batch(), data.take_subset(128).load_batch()
    network = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for selection in torch.randint(len(train), (400, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            network((train.images[selection] - 0.48) / 0.25), train.labels[selection]
        ).backward()
        optimizer.step()
    assert "Pass the --mean and --std" in get_flags(network, test.images, test.labels)
    for shift in DISTRIBUTION_SHIFTS.values():
        assert not get_flags(network, shift(test.images).clamp(0, 1), test.labels, mean=0.48, std=0.25)


def test_single_class_small_and_adversarial_samples_are_not_flagged(robust_model, digits):
    for selection in (digits.labels == 1, digits.labels == 8, slice(1), slice(9)):
        assert not get_flags(robust_model, digits.images[selection], digits.labels[selection])
    (path,) = run_json(*CHECKPOINT_ARGS, "--attack", "pgd-5", "--eps", 0.25, "--save-examples")["examples"]
    assert not run_quietly(model=robust_model, dataset=path, attack="clean").records[0].outcome.doubts


def test_naturally_trained_resnet_is_flagged_only_under_wrong_normalization(cifar_directory):
    model, batch = resnet.ResNet18(), BuiltinDataset("cifar10", cifar_directory).test.take_subset(32).load_batch()
    model.load_state_dict(read_torch_file(Path(resnet.__file__).with_name("model_test.pt")))
    torch.manual_seed(0)
    assert not get_flags(model, (batch.images + 0.1 * torch.randn_like(batch.images)).clamp(0, 1), batch.labels)
    assert "omit --mean" in get_flags(model, batch.images, batch.labels, mean=0.48, std=0.25)
