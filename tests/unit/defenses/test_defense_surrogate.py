"""Attacks take their gradients from a defense's `surrogate`."""

import pytest
import torch
from torch import nn

import epsbench
from epsbench_defenses.baselines import Natural
from support import WrappedModel


class Quantized(Natural):
    name = "quantized"

    def wrap(self, model):
        return WrappedModel(model, lambda images: (images * 255 + 0.5).to(torch.uint8) / 255)


class QuantizedWithSurrogate(Quantized):
    name = "with-surrogate"

    def surrogate(self, model):
        return nn.Sequential(model)


def test_surrogate_supplies_gradient_for_non_differentiable_wrapper():
    results = epsbench.run(
        defense=[Quantized, QuantizedWithSurrogate, "natural"], attack="pgd-10", epochs=2, progress=False
    )
    evaluations = {evaluation["model"]: evaluation for evaluation in results.cells if evaluation["attack"] == "pgd-10"}
    assert not evaluations["quantized"]["reliable"]
    assert evaluations["with-surrogate"]["reliable"]
    assert evaluations["with-surrogate"]["accuracy"] == pytest.approx(evaluations["natural"]["accuracy"], abs=0.02)
    assert evaluations["quantized"]["accuracy"] > evaluations["natural"]["accuracy"] + 0.15
