"""The AutoAttack wrapper matches pyautoattack, reports its warnings, and retries in higher precision."""

import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pyautoattack import AutoAttack

from epsbench import Batch, Threat
from epsbench.runtime.optimized import optimize_model
from epsbench_attacks import autoattack
from support import WrappedModel, evaluate_attack, make_linear_problem, run_json

SMALL_BUDGET = {"autoattack.iterations": 5, "autoattack.queries": 200}


def mask_class_gradients(model, label):
    return WrappedModel(
        model, after=lambda logits: logits.detach().where(logits.argmax(dim=1, keepdim=True) == label, logits)
    )


def test_autoattack_and_race_match_pyautoattack_on_robust_model(robust_model, digits):
    images, labels = digits.images[:30], digits.labels[:30]
    reference_attack = AutoAttack(robust_model, eps=0.15, seed=0)
    reference_attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    expected = (reference_attack.run_standard_evaluation(images, labels)[1] == labels).nonzero()[:, 0].tolist()
    assert 7 < len(expected) < 25
    assert evaluate_attack(robust_model, images, labels, "race", 0.15)["survivors"] == expected
    assert (
        evaluate_attack(robust_model, images, labels, "autoattack", 0.15, set={"autoattack.queries": 50})["survivors"]
        == expected
    )


def test_autoattack_and_race_match_stored_reference_results(cifar_directory):
    if "EPSBENCH_REFERENCE_DIR" not in os.environ:
        pytest.skip("set EPSBENCH_REFERENCE_DIR to a directory with model.py, weights.safetensors and autoattack.json")
    reference_directory = Path(os.environ["EPSBENCH_REFERENCE_DIR"])
    expected = json.loads((reference_directory / "autoattack.json").read_text())["survivors"]
    model = [
        "--model",
        f"{reference_directory / 'model.py'}:build",
        "--weights",
        reference_directory / "weights.safetensors",
    ]
    budget = "--set", "autoattack.n=12", "--set", "autoattack.queries=500"
    output = run_json(*model, "--dataset", "cifar10", "--n", 1000, "--attack", "autoattack,race", *budget)
    survivors_by_attack = {evaluation["attack"]: evaluation["survivors"] for evaluation in output["cells"]}
    assert survivors_by_attack["autoattack[queries=500]"] == [index for index in expected if index < 12]
    assert len(set(survivors_by_attack["race"]) ^ set(expected)) <= 1


def test_autoattack_preserves_trace_function():
    def trace_call(frame, event, argument):
        return None

    previous_trace_function = sys.gettrace()
    sys.settrace(trace_call)
    try:
        evaluate_attack(*make_linear_problem(n=4), "apgd-ce", 0.01, set={"apgd-ce.iterations": 2})
        assert sys.gettrace() is trace_call
    finally:
        sys.settrace(previous_trace_function)


def test_autoattack_reports_pyautoattack_warnings_with_logger_disabled(robust_model, digits, monkeypatch):
    monkeypatch.setattr(logging.getLogger("auto-attack"), "disabled", True)
    problem = mask_class_gradients(robust_model, 8), digits.images[:80], digits.labels[:80]
    evaluation = evaluate_attack(*problem, "autoattack", 0.2, set=SMALL_BUDGET)
    assert "AutoAttack warns that some images have zero gradients" in evaluation["flags"]
    assert any("Square misclassified" in flag for flag in evaluation["flags"])
    assert not evaluation["reliable"]


def test_autoattack_dynamic_defense_warning_does_not_carry_over_to_next_model():
    model, images, labels = make_linear_problem(n=10)

    def purify_images(images):
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            return images - 1e-6 * torch.autograd.grad(model(leaf).sum(), leaf)[0]

    settings = {"apgd-ce.iterations": 5}
    evaluation = evaluate_attack(WrappedModel(model, purify_images), images, labels, "apgd-ce", 0.01, set=settings)
    assert "dynamic defense" in evaluation["flags"][0]
    assert not evaluate_attack(model, images, labels, "apgd-ce", 0.01, set=settings)["flags"]


@pytest.mark.parametrize("attack", [autoattack.FabTargeted(iterations=10), autoattack.ApgdTargeted(iterations=10)])
@pytest.mark.parametrize("error", [0.05, -0.002])
def test_autoattack_retries_float16_errors_in_float32(attack, error):
    """As on CUDA, `exact` is not float32. Here it biases the logit of class 0, which is every image's target."""
    linear, images, labels = make_linear_problem(classes=2, n=400)
    batch = Batch(images, labels, torch.arange(400))[(linear(images).argmax(dim=1) == 1) & (labels == 1)]
    model = optimize_model(linear, images[:4])

    def round_logits(points):
        logits = model.reference_model(points)
        return logits + error * logits.detach().abs().amax(dim=1, keepdim=True) * torch.tensor([1, 0]) + max(error, 0)

    half_precision_model = replace(model, function=round_logits, exact_function=round_logits)
    examples = attack.propose(half_precision_model, batch, Threat(eps=0.02)).images
    survivors = model.check_correct(examples, batch.labels).nonzero()[:, 0].tolist()
    assert survivors == linear.compute_survivors(batch.images, batch.labels, "linf", 0.02)
