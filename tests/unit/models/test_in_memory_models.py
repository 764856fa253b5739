"""`evaluate` works on a copy of an in-memory model, and leaves the caller's state unchanged."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

import epsbench
from support import WrappedModel, evaluate_attack, make_linear_problem


def test_evaluate_leaves_model_images_and_rng_states_unchanged(robust_model, digits):
    model = nn.Sequential(nn.Dropout(0.5), robust_model)
    expected = evaluate_attack(model.eval(), digits.images[:50], digits.labels[:50], "pgd-5", 0.15)["survivors"]
    model.train()
    original_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    images, rng_states = (
        digits.images[:50].clone(),
        (torch.get_rng_state(), np.random.get_state()[1], random.getstate()),
    )
    with torch.no_grad():
        cells = epsbench.evaluate(model, images, digits.labels[:50], eps=0.15, attack="pgd-5,race").cells
    assert cells[1]["survivors"] == expected
    assert all(layer.training for layer in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), original_state, atol=0, rtol=0)
    assert torch.equal(images, digits.images[:50])
    assert torch.equal(rng_states[0], torch.get_rng_state())
    assert (rng_states[1] == np.random.get_state()[1]).all()
    assert rng_states[2] == random.getstate()
    assert not list(Path().iterdir()), "evaluate must not leave files on disk"


def test_models_that_differ_only_in_closure_do_not_share_cached_results():
    model, images, labels = make_linear_problem()
    actual = [
        evaluate_attack(WrappedModel(model, after=after), images, labels, "race", 0.01, out="workspace")
        for after in (lambda logits: logits, lambda logits: -logits)
    ]
    assert actual[0]["accuracy"] > 0.2 > actual[1]["accuracy"]
    assert (
        evaluate_attack(WrappedModel(model, after=lambda logits: logits), images, labels, "race", 0.01, out="workspace")
        == actual[0]
    ), "an identical model must reuse the cached result"


def test_evaluate_matches_closed_form_under_inference_mode():
    model, images, labels = make_linear_problem()
    with torch.inference_mode():
        actual = evaluate_attack(model, images, labels, "race", 0.01)
    assert actual["survivors"] == model.compute_survivors(images, labels, "linf", 0.01)
