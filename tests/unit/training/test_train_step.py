"""The training step: an objective's parameters, AWP, EMA and label smoothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from epsbench import Defense, Objective, Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.models.architectures import build_model
from epsbench.testing import check_defense
from epsbench.training.step import TrainStep
from epsbench_defenses.armor import Armor
from epsbench_defenses.baselines import Natural
from support import Linear

CPU, THREAT = torch.device("cpu"), Threat(eps=0.1)


class OffsetObjective(Objective):
    def __init__(self, setup):
        super().__init__(setup)
        self.offset = nn.Parameter(torch.ones(()))
        self.frozen_scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def losses(self, net, batch, inputs):
        return super().losses(net, batch, inputs) + self.frozen_scale * (self.offset - 3) ** 2


class Offset(Defense):
    name = "offset"

    def objective(self, setup):
        return OffsetObjective(setup)


class ArmorOffset(Armor, Offset):
    name = "armor-offset"


@pytest.mark.parametrize("settings", [{}, {"awp": 0.01}])
def test_objective_parameter_takes_sgd_steps_without_weight_decay(settings, digits):
    recipe = Recipe(lr=0.1, momentum=0, weight_decay=0.5, schedule="step", milestones=(), crop=0, flip=False)
    setup = Setup(THREAT, 64, (1, 8, 8), 10, 64, 2)
    train_step = TrainStep(build_model("small-cnn", setup.shape, 10), Offset(**settings), recipe, setup, CPU)
    for expected in (1.4, 1.72):  # offset ← offset − 0.1 × 2 (offset − 3)
        train_step(digits.images[:64], digits.labels[:64], digits.indices[:64])
        objective = train_step.objective
        assert (objective.offset.item(), objective.frozen_scale.item()) == pytest.approx((expected, 1))


@pytest.mark.parametrize("defense", [Offset, ArmorOffset])
def test_objective_parameter_is_restored_from_checkpoint(defense):
    check_defense(defense)


def test_awp_ema_and_label_smoothing_match_closed_form_on_linear_model():
    images, labels, model = torch.rand(4, 1, 2, 2), torch.tensor([0, 1, 2, 0]), Linear((1, 2, 2), 3)
    features, initial_weight = images.flatten(1) - 0.5, model.weight.detach().clone()

    def compute_gradient(weight):
        return ((features @ weight.T).softmax(dim=1) - (0.7 * F.one_hot(labels, 3) + 0.1)).T @ features / 4

    recipe = Recipe(lr=1, schedule="step", milestones=(), momentum=0, weight_decay=0, crop=0, flip=False, batch_size=4)
    setup = Setup(THREAT, 4, (1, 2, 2), 3, 4, 1, label_smoothing=0.3)
    train_step = TrainStep(model, Natural(awp=0.2, weight_averaging=0.05), recipe, setup, CPU)
    train_step(images, labels, torch.arange(4))
    expected = initial_weight - compute_gradient(
        initial_weight + 0.2 * initial_weight.norm() * F.normalize(compute_gradient(initial_weight), dim=(0, 1))
    )
    torch.testing.assert_close(model.weight.detach(), expected)
    torch.testing.assert_close(train_step.output_model.weight, 0.05 * initial_weight + 0.95 * expected)
