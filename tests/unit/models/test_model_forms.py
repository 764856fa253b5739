"""Robust accuracy matches the closed form, whatever a model's output format and implementation."""

import warnings
from typing import override

import pytest
import torch
from torch import nn

import epsbench
from epsbench import InputError
from epsbench.runtime.reference import ReferenceModel
from support import WrappedModel, compute_linear_survivors, evaluate_attack, make_linear_classifier, make_linear_problem

EPS = 0.005


class TrainReturnsNone(WrappedModel):
    @override
    def train(self, mode=True):
        super().train(mode)

    @override
    def to(self, *arguments):
        super().to(*arguments)


def subtract_logits(logits):
    return logits[:, 1] - logits[:, 0]


def add_features(model, combine):
    wrapper = WrappedModel(model)
    wrapper.forward = lambda images: combine(model(images), images.flatten(1))
    return wrapper


OUTPUT_FORMS = {
    "squeezed": (4, lambda model: WrappedModel(model, after=torch.squeeze)),
    "squeezed inside": (4, lambda model: WrappedModel(model, before=lambda images: images.flatten(1).squeeze())),
    "trailing dimensions": (4, lambda model: WrappedModel(model, after=lambda logits: logits[:, :, None, None])),
    "train returns None": (4, TrainReturnsNone),
    "numpy": (
        4,
        lambda model: WrappedModel(model, before=lambda images: torch.from_numpy(images.cpu().numpy().clip(0, 1))),
    ),
    "detached numpy": (
        4,
        lambda model: WrappedModel(model, before=lambda inputs: torch.tensor(inputs.detach().cpu().numpy())),
    ),
    "numpy channels last": (
        4,
        lambda model: WrappedModel(
            model,
            before=lambda inputs: torch.from_numpy(inputs.permute(0, 2, 3, 1).detach().numpy() + 0).permute(0, 3, 1, 2),
        ),
    ),
    "logits and features": (4, lambda model: add_features(model, lambda logits, features: (logits, features))),
    "features and logits": (4, lambda model: add_features(model, lambda logits, features: [features, logits])),
    "dictionary": (
        4,
        lambda model: add_features(model, lambda logits, features: {"z": features[:, :2], "out": logits}),
    ),
    "single logit": (2, lambda model: WrappedModel(model, after=lambda logits: subtract_logits(logits)[:, None])),
    "vector of logits": (2, lambda model: WrappedModel(model, after=subtract_logits)),
    "squeezed single logit": (
        2,
        lambda model: WrappedModel(model, after=lambda logits: subtract_logits(logits).squeeze()),
    ),
    "sigmoid": (2, lambda model: WrappedModel(model, after=lambda logits: subtract_logits(logits).sigmoid()[:, None])),
}


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_race_matches_closed_form_for_each_output_form(form):
    class_count, wrap_model = OUTPUT_FORMS[form]
    model, images, labels = make_linear_classifier(class_count, image_count=49)
    expected = compute_linear_survivors(model, images, labels, EPS)
    assert 10 < len(expected) < 45
    clean, race = epsbench.evaluate(wrap_model(model), images, labels, eps=EPS).cells
    assert (clean["accuracy"], race["survivors"], race["reliable"]) == (1, expected, True)


MODEL_WRAPPERS = {
    "in place": lambda model: WrappedModel(model, before=lambda inputs: inputs.sub_(0.25).add_(0.25)),
    "control flow": lambda model: WrappedModel(model, before=lambda inputs: inputs if inputs.sum() > 0 else -inputs),
    "view": lambda model: WrappedModel(model, before=lambda inputs: inputs.view(len(inputs), -1)),
    "tuple": lambda model: WrappedModel(model, after=lambda logits: (logits, logits[:, :, None])),
    "dict": lambda model: WrappedModel(model, after=lambda logits: {"features": logits * 0, "logits": logits}),
    "double": lambda model: model.double(),
    "half": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "parallel": nn.DataParallel,
    "compiled": torch.compile,
}


@pytest.mark.parametrize("form", MODEL_WRAPPERS)
def test_race_matches_closed_form_for_each_model_wrapper(form):
    model, images, labels = make_linear_problem()
    actual = evaluate_attack(MODEL_WRAPPERS[form](model), images, labels, "race", 0.01)
    assert actual["survivors"] == model.compute_survivors(images, labels, "linf", 0.01)
    assert actual["reliable"]


def test_single_logit_within_unit_interval_is_not_treated_as_probability():
    model, images, _ = make_linear_classifier(2)
    logits = subtract_logits(model(images))
    images = images[(logits > 0) & (logits < 0.5)]
    binary = WrappedModel(model, after=subtract_logits)
    assert epsbench.evaluate(binary, images, torch.ones(len(images)), eps=0, attack="clean").accuracy("clean") == 1


def test_model_with_numpy_output_gets_clean_accuracy():
    model, images, labels = make_linear_classifier()
    wrapped = WrappedModel(model, after=lambda logits: logits.numpy())
    assert epsbench.evaluate(wrapped, images, labels, eps=0, attack="clean").accuracy("clean") == 1


def test_two_outputs_of_equal_width_are_rejected_with_advice():
    model, images, labels = make_linear_classifier()
    with pytest.raises(InputError, match=r"shapes \(4, 4\), \(4, 4\).*only the logits"):
        epsbench.evaluate(WrappedModel(model, after=lambda logits: (logits, -logits)), images, labels, eps=EPS)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda logits: (logits, logits + 1), "cannot be told apart"),
        (lambda logits: logits[:, :1], "has 2 classes, but tensors has 10"),
        (lambda logits: logits.argmax(dim=1), "floating-point scores"),
        (lambda logits: logits[:, :4], "has 4 classes"),
        (lambda logits: logits @ torch.ones(3, 3), "fails on a batch of 4×3×4×5"),
    ],
)
def test_unusable_output_is_rejected_with_its_cause(after, message):
    model, images, labels = make_linear_problem()
    with pytest.raises(InputError, match=message):
        epsbench.evaluate(WrappedModel(model, after=after), images, labels, eps=0.01)


def test_batch_dependent_model_is_flagged():
    model, images, labels = make_linear_problem()
    actual = evaluate_attack(
        WrappedModel(model, before=lambda inputs: inputs - inputs.mean(dim=0) + 0.5), images, labels, "fgsm", 0.01
    )
    assert any("other images in its batch" in flag for flag in actual["flags"])


def test_dynamically_quantized_model_is_attacked_through_float_weights():
    model, images, labels = make_linear_classifier(image_count=100)
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, dtype=torch.qint8)
    # Inputs are quantized in steps of about 0.006, which changes each pixel's effective radius by up to half a step.
    min_count, max_count = (len(compute_linear_survivors(model, images, labels, eps)) for eps in (0.017, 0.013))
    assert (
        min_count
        <= len(evaluate_attack(quantized, images, labels, "race", 0.015, device="cpu")["survivors"])
        <= max_count
    )


def test_reference_model_runs_rnn_in_train_mode_without_dropout():
    """cuDNN supports an RNN's backward pass only in train mode."""

    class RowRnn(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(8, 5, num_layers=2, dropout=0.5, batch_first=True)

        def forward(self, images):
            return self.rnn(images[:, 0])[0][:, -1]

    model, images = RowRnn().eval(), torch.rand(4, 1, 8, 8)
    expected, reference = model(images), ReferenceModel(model, images)
    assert (model.rnn.training, reference.is_stochastic) == (True, False)
    torch.testing.assert_close(reference(images), expected)
