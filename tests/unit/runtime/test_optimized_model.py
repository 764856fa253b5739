"""`OptimizedModel` computes what the model that it wraps does."""

import copy

import pytest
import torch

from epsbench.core.attack import margin_loss
from epsbench.runtime import selection
from epsbench.runtime.optimized import optimize_model
from support import evaluate_attack


def test_optimized_model_preserves_logits_and_gradients(robust_model, digits):
    inputs = digits.images.clone().requires_grad_()
    expected_logits = robust_model(inputs)
    margin_loss(expected_logits, digits.labels).sum().backward()
    model = optimize_model(copy.deepcopy(robust_model), digits.images[:4], batch_size=50)
    assert model.backend_name == "folded"
    logits, gradient = model.gradient(digits.images, margin_loss, digits.labels)
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-4)
    assert (gradient - inputs.grad).norm() < 0.01 * inputs.grad.norm()


def test_robust_accuracy_in_bfloat16_matches_float32(robust_model, digits, monkeypatch):
    def evaluate(attack):
        settings = {"apgd-ce.iterations": 20} if attack == "apgd-ce" else {}
        return evaluate_attack(robust_model, digits.images, digits.labels, attack, 0.15, set=settings)

    float32_results = {attack: evaluate(attack) for attack in ("race", "pgd-20", "apgd-ce")}
    monkeypatch.setattr(selection, "prefers_bfloat16", lambda device, shape: True)
    model = optimize_model(copy.deepcopy(robust_model), digits.images[:4])
    assert model.exact is not model
    for attack, expected in float32_results.items():
        actual = evaluate(attack)
        # The tolerance is the typical difference between two seeds.
        assert actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.015)
