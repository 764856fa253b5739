"""The inner searches of UDR, ARMOR and the single-step defenses."""

import pytest
import torch
import torch.nn.functional as F

from epsbench import Batch, Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.models.architectures import build_model
from epsbench.runtime.cost import CountingModel, PassCounter
from epsbench.training.step import TrainStep
from epsbench_defenses.searches import SoftBall
from epsbench_defenses.udr import UdrPgd
from support import make_linear_problem

THREAT = Threat(eps=0.1)
SETUP = Setup(THREAT, 64, (1, 8, 8), 10, 64, 1)


@pytest.mark.parametrize(
    ("price", "unlagged_radius", "lagged_radius"), [(0.25, 14, 16), (0.5, 10, 12), (1, 8, 10), (12, 8, 10)]
)
def test_soft_ball_converges_to_expected_radius_under_constant_gradient(price, unlagged_radius, lagged_radius):
    images = torch.full((1, 1, 2, 2), 0.5)
    for is_lagged, expected in ((False, unlagged_radius), (True, lagged_radius)):
        points = SoftBall(Threat(eps="8/255"), 200, 0.25, price, is_lagged)(torch.ones_like, images, images)
        assert 255 * (points - images).mean().item() == pytest.approx(expected, abs=1e-2)


def test_udr_multiplier_follows_mean_perturbation_once_per_period():
    search, images = UdrPgd(period=2, lambda_rate=3).search(THREAT), torch.zeros(1, 1, 2, 2)
    multipliers = []
    for delta in (0.02, 0.04, 0.3, 0.1, 0, 0, 0, 0, 0, 0, 0, 0):
        search.update(images, images + delta)
        multipliers.append(search.price.item())
    assert multipliers[:4] == pytest.approx([1, 1 - 3 * 0.07, 1 - 3 * 0.07, 1 - 3 * 0.07 + 3 * 0.1])
    assert multipliers[-1] == 0


class FrozenNetwork:
    def __init__(self, model):
        self.model = model

    def frozen(self, batch_statistics=False):
        return CountingModel(self.model, PassCounter())


def test_armor_power_cost_search_ascends_cross_entropy_minus_cost():
    model, images, labels = make_linear_problem(n=30)
    threat, batch = Threat(eps=0.02), Batch(images, labels, torch.arange(30))
    defense = Plugins().defenses["armor-udr-pgd"](cost="power", cost_scale=0.5, steps=8, step_size=0.25)
    objective = defense.objective(Setup(threat, 30, (3, 4, 5), 10, 30, 1))
    torch.manual_seed(0)
    actual = objective.perturb(FrozenNetwork(model), batch)
    torch.manual_seed(0)
    expected = threat.random_start(images)
    for _ in range(8):
        cost = (expected.requires_grad_() - images).flatten(1).norm(dim=1) ** 1.5
        value = F.cross_entropy(model(expected), labels, reduction="none") - 0.5 * objective.weighting.mu * cost
        expected = (expected.detach() + 0.005 * torch.autograd.grad(value.sum(), expected)[0].sign()).clamp(0, 1)
    torch.testing.assert_close(actual, expected)
    assert (defense.get_info().version, type(defense)().get_info().version) == (2, 1)


@pytest.mark.parametrize("name", ["fast", "n-fgsm"])
def test_single_step_defense_uses_batch_statistics_when_batchnorm_is_train(name, digits):
    defense = Plugins().defenses[name](batchnorm="train", noise=0, step_size=1)
    train_step = TrainStep(build_model("small-cnn", SETUP.shape, 10), defense, Recipe(), SETUP, torch.device("cpu"))
    batch = digits[:64]
    actual = train_step.objective.perturb(train_step.network, batch)
    assert not train_step.model.network[1].running_mean.any()
    leaf = batch.images.clone().requires_grad_()
    F.cross_entropy(train_step.model(leaf), batch.labels).backward()
    # The log-odds gradient scales each image's loss differently, and batch statistics couple the images' gradients.
    assert torch.isclose(actual, (batch.images + 0.1 * leaf.grad.sign()).clamp(0, 1)).float().mean() > 0.99
