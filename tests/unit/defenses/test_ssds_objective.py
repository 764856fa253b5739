"""The SSDS objective against Algorithm 1 of arXiv:1910.08623."""

import math

import pytest
import torch
import torch.nn.functional as F

from epsbench import Batch, Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.training.step import TrainStep
from support import Linear

PLUGINS, CPU = Plugins(), torch.device("cpu")
SETUP = Setup(Threat(eps=0.1), 4, (1, 2, 2), 3, 4, 2)


@pytest.mark.parametrize("name", ["ssds", "ssds-p"])
def test_ssds_on_linear_model_matches_algorithm_1(name):
    """The reference runs three epochs in float64 with closed-form gradients, in the paper's symbols."""
    eps, lr, c1, c2, p, labels = 0.02, 0.1, 0.03, 0.05, 0.2, torch.tensor([0, 1, 2, 0])
    images = 0.3 + 0.4 * torch.rand(4, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    model, setup = Linear((1, 2, 2), 3), Setup(Threat(eps=eps), 4, (1, 2, 2), 3, 4, 3)
    x, w = images.flatten(1).double(), model.weight.detach().double()
    recipe = Recipe(lr=lr, schedule="step", milestones=(), momentum=0, weight_decay=0, crop=0, flip=False, batch_size=4)
    train_step = TrainStep(model, PLUGINS.defenses[name](alpha0=0.05, c1=c1, c2=c2, decay=p), recipe, setup, CPU)
    u, v, t, multiplier, alpha = torch.zeros_like(x), torch.ones(4).double(), 0.0, 4.0, 0.05
    for k in (1, 2, 3):
        train_step.objective.start_epoch(k - 1)
        train_step(images, labels, torch.arange(4))
        probabilities = ((x + u - 0.5) @ w.T).softmax(dim=1)
        logit_gradient, losses = probabilities - F.one_hot(labels, 3), -probabilities[range(4), labels].log()
        excess = u.abs().amax(dim=1) - eps
        next_u = u + alpha * (logit_gradient @ w - c1 * v[:, None] * u.sign())
        w = w - lr * multiplier * logit_gradient.T @ (x + u - 0.5) / 4
        t += alpha * (multiplier - 1)
        multiplier = max(0, multiplier + c2 * alpha * ((losses - v * excess).mean().item() - t))
        u, v = next_u.clamp(-eps, eps) if name == "ssds-p" else next_u, (v + alpha * excess).clamp_min(0)
        alpha *= math.exp(-k * p)
    objective = train_step.objective
    for actual, expected in ((objective.u.flatten(1), u), (objective.v, v), (model.weight.detach(), w)):
        torch.testing.assert_close(actual.double(), expected, atol=1e-6, rtol=1e-5)
    assert (objective.t.item(), objective.multiplier.item()) == pytest.approx((t, multiplier), rel=1e-5)
    assert (train_step.network.passes.forward_count, train_step.network.passes.backward_count) == (12, 12), (
        "one backward pass per step"
    )


def test_ssds_stores_perturbation_in_unaugmented_coordinates():
    flipped_pixel_indices = torch.tensor([[1, 0, 3, 2]] * 4)
    batch = Batch(torch.full((4, 1, 2, 2), 0.5), torch.zeros(4).long(), torch.arange(4), flipped_pixel_indices)
    objective = PLUGINS.defenses["ssds"](alpha0=1).objective(SETUP)
    inputs = objective.perturb(None, batch)
    (0.1 * inputs[:, 0, 0, 0]).mean().backward()
    with torch.no_grad():
        objective.update(batch, inputs, torch.zeros(4))
    assert objective.u[0].flatten().tolist() == pytest.approx([0, 0.1, 0, 0])
    assert objective.perturb(None, batch)[0].flatten().tolist() == pytest.approx([0.6, 0.5, 0.5, 0.5])
