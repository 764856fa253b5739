"""`race` mitigates gradient masking where it can, and otherwise escalates and marks the result as unreliable."""

import pytest
import torch

import epsbench
from epsbench_attacks.autoattack import ApgdTargeted, Square
from epsbench_attacks.race import masking
from support import WrappedModel, evaluate_attack, evaluate_attacks

EPS = 0.15


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return images.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 3 * gradient.std() * torch.randn_like(gradient)


class IncorrectBackward(NoisyBackward):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(3)


def round_trip_numpy(images):
    return torch.from_numpy(images.detach().cpu().numpy())


MITIGATED_MASKING = {
    "rounded": {"before": lambda images: (images * 4080).round() / 4080},
    "rounded in place": {"before": lambda images: images.mul_(4080).round_().div_(4080)},
    "detached": {"before": lambda images: images.detach()},
    "cast to integers": {"before": lambda images: (images * 4080).round().long() / 4080},
    "outside autograd": {"before": lambda images: round_trip_numpy(images.data)},
    "softmax": {"after": lambda logits: logits.softmax(dim=1)},
    "log softmax": {"after": lambda logits: logits.log_softmax(dim=1)},
    "logits times 1000": {"after": lambda logits: logits * 1000},
    "logits divided by 1000": {"after": lambda logits: logits / 1000},
}


UNMITIGATED_MASKING = {
    "noisy gradient": {"before": NoisyBackward.apply},
    "incorrect gradient": {"before": IncorrectBackward.apply},
    "random": {"before": lambda images: images + 0.03 * torch.randn_like(images)},
    "saturated softmax": {"after": lambda logits: (logits * 1000).softmax(dim=1)},
    "shattered gradient": {"before": lambda images: images + 0.002 * torch.sin(4000 * images)},
    "nan gradient": {"before": lambda images: images + (images * 0).sqrt()},
}


@pytest.fixture
def digits_subset(digits):
    return digits.images[:80], digits.labels[:80]


@pytest.mark.parametrize("wrapper", MITIGATED_MASKING)
def test_race_matches_unmasked_result_when_masking_is_mitigated(wrapper, robust_model, digits_subset):
    unmasked = evaluate_attack(robust_model, *digits_subset, "race", EPS)
    masked = evaluate_attack(WrappedModel(robust_model, **MITIGATED_MASKING[wrapper]), *digits_subset, "race", EPS)
    assert 20 < len(unmasked["survivors"]) < 60
    assert masked["survivors"] == unmasked["survivors"]
    assert masked["reliable"]


@pytest.mark.parametrize("wrapper", UNMITIGATED_MASKING)
def test_race_is_unreliable_when_masking_is_not_mitigated(wrapper, robust_model, digits_subset, monkeypatch):
    # The full escalation takes minutes. The k-winners-take-all test in test_gradient_masking_checks.py runs it.
    monkeypatch.setattr(masking, "Square", lambda queries=None: Square(queries=200))
    monkeypatch.setattr(masking, "ApgdTargeted", lambda: ApgdTargeted(iterations=3))
    results = epsbench.evaluate(WrappedModel(robust_model, **UNMITIGATED_MASKING[wrapper]), *digits_subset, eps=EPS)
    clean, race = results.cells
    assert not race["reliable"]
    assert not results.headlines[0]["reliable"]
    assert race["flags"]
    assert wrapper == "saturated softmax" or race["accuracy"] < clean["accuracy"] - 0.03, (
        "escalation must lower the accuracy"
    )


@pytest.mark.parametrize("attack", ["fgsm", "pgd-5"])
def test_gradient_attacks_flag_masked_gradients(attack, robust_model, digits_subset):
    evaluations = evaluate_attacks(
        WrappedModel(robust_model, **MITIGATED_MASKING["cast to integers"]), *digits_subset, attack, EPS
    )[1:]
    assert all(not evaluation["reliable"] and "gradients vanish" in evaluation["flags"] for evaluation in evaluations)
