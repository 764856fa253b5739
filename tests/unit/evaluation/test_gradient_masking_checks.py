"""The gradient-masking checks flag discontinuous and partially masked models, and pass differentiable ones."""

import pytest
import torch
from pyautoattack import AutoAttack
from torch import nn

import epsbench
from epsbench import Threat
from epsbench.core.gradient_masking import DISCONTINUITY_WARNING, detect_gradient_masking, measure_discontinuity
from epsbench.models.architectures import ARCHITECTURES, build_model, small_cnn
from epsbench.runtime.optimized import optimize_model
from epsbench_attacks.autoattack import Square
from support import WrappedModel, evaluate_attack, train_on_digits


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def apply_k_winners_take_all(inputs):
    threshold = inputs.flatten(1).quantile(0.88, dim=1, interpolation="lower").detach()
    return inputs * (inputs > threshold.view(-1, 1, 1, 1))


DISCONTINUOUS_ACTIVATIONS = {
    "k-winners-take-all": apply_k_winners_take_all,
    "jump ReLU": lambda inputs: nn.functional.threshold(inputs, 0.8, 0),
    "hard shrinkage": lambda inputs: nn.functional.hardshrink(inputs, 1.0),
    "channel maximum": lambda inputs: inputs * (inputs >= inputs.roll(1, dims=1).maximum(inputs.roll(2, dims=1))),
}


def train_with_activation(function):
    torch.manual_seed(0)
    return train_on_digits(small_cnn((1, 8, 8), 10, lambda: Activation(function)), 100)


@pytest.mark.parametrize("arch", [name for name in ARCHITECTURES if not name.startswith("wrn")] + ["wrn-10-2"])
def test_masking_check_passes_on_differentiable_models(arch, digits):
    torch.manual_seed(0)
    model = build_model(arch, (1, 8, 8), 10)
    if arch == "vgg19":  # Its activations vanish until the BatchNorm statistics have converged.
        for _ in range(20):
            model(digits.images[:8])
    optimized = optimize_model(model, digits.images[:4])
    assert optimized.exact_function is not optimized.reference_model, "BatchNorm must be folded"
    for threat in (Threat(eps="8/255"), Threat(norm="l2", eps=0.5)):
        assert detect_gradient_masking(optimized, digits, threat) is None


@pytest.mark.parametrize("name", DISCONTINUOUS_ACTIVATIONS)
def test_discontinuous_activations_are_detected(name, digits):
    model = train_with_activation(DISCONTINUOUS_ACTIVATIONS[name])
    scores = measure_discontinuity(
        optimize_model(model, digits.images[:4]), digits.images[:8], digits.labels[:8], Threat(eps=0.1)
    )
    assert min(scores) > 0.5
    assert not evaluate_attack(model, digits.images[:30], digits.labels[:30], "pgd-5", 0.05)["reliable"]


@pytest.mark.parametrize("function", [torch.relu, torch.abs, torch.tanh, lambda inputs: inputs.clamp(0, 0.5)])
@pytest.mark.parametrize(
    "threat", [Threat(eps=1e-5), Threat(eps=0.3), Threat(eps=0.9), Threat(norm="l2", eps=3)], ids=str
)
def test_continuous_activations_are_not_flagged_at_any_radius(function, threat, digits):
    model = optimize_model(train_with_activation(function), digits.images[:4])
    assert detect_gradient_masking(model, digits, threat) != DISCONTINUITY_WARNING


def test_discontinuity_score_matches_closed_form_on_staircase_function():
    """The margin is x + floor(8x) / 8, so jumps are 1/2 of its change over length 1/2, and 4/5 over length 1/32."""
    model = WrappedModel(nn.Flatten(), after=lambda x: torch.cat([0 * x, x + (8 * x).floor() / 8], dim=1))
    images = torch.full((2, 1, 1, 1), 0.2)
    scores = measure_discontinuity(optimize_model(model, images), images, torch.zeros(2).long(), Threat(eps=0.5))
    assert list(scores) == pytest.approx([0.5, 0.8], abs=1e-3)


def test_discontinuity_score_is_low_at_fine_scale_for_high_curvature():
    """The first scale samples the sine about once per period, and the second resolves it."""
    model = WrappedModel(nn.Flatten(), after=lambda x: torch.cat([0 * x, x + (170 * x).sin() / 50], dim=1))
    images = torch.linspace(0.45, 0.55, 8).view(8, 1, 1, 1)
    coarse, fine = measure_discontinuity(optimize_model(model, images), images, torch.zeros(8).long(), Threat(eps=0.4))
    assert coarse > 0.5 > 0.05 > fine


def test_race_escalation_matches_autoattack_on_k_winners_take_all(digits, monkeypatch):
    monkeypatch.setattr("epsbench_attacks.race.masking.Square", lambda: Square(queries=500))
    model, batch = train_with_activation(apply_k_winners_take_all), digits[:20]
    reference_attack = AutoAttack(model, eps=0.07, seed=0)
    reference_attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    expected_count = (reference_attack.run_standard_evaluation(batch.images, batch.labels)[1] == batch.labels).sum()
    race = evaluate_attack(model, batch.images, batch.labels, "race", 0.07)
    assert len(race["survivors"]) <= expected_count + 1
    assert not race["reliable"]
    assert "the remaining images were also attacked with apgd-t and square[queries=500]" in race["flags"]


@pytest.mark.parametrize(
    "quantize",
    [
        lambda images: (255 * images).round() / 255,
        lambda images: images + ((255 * images).floor() / 255 - images).detach(),
    ],
)
def test_8_bit_quantization_is_not_flagged_as_discontinuous(quantize, robust_model, digits):
    model = WrappedModel(robust_model, quantize)
    assert evaluate_attack(model, digits.images[:30], digits.labels[:30], "race", "8/255")["reliable"]


def mask_class_gradients(model, label):
    return WrappedModel(
        model, after=lambda logits: logits.detach().where(logits.argmax(dim=1, keepdim=True) == label, logits)
    )


@pytest.mark.parametrize("attack", ["fgsm", "pgd-5", "race", "eps-sweep"])
def test_gradients_that_vanish_for_one_class_are_flagged(attack, robust_model, digits):
    results = epsbench.evaluate(
        mask_class_gradients(robust_model, 8), digits.images[:60], digits.labels[:60], eps=0.12, attack=attack
    )
    assert not results.headlines[0]["reliable"]
