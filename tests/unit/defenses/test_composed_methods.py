"""NuAT, FGSM-PGI and IKL against their formulas, soft labels, and the hooks for features and batches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from epsbench import Batch, Defense, Objective, Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.models.architectures import build_model
from epsbench.training.step import TrainStep
from epsbench_defenses.armor import Armor
from epsbench_defenses.fgsm_pgi import FgsmPgi
from epsbench_defenses.ikl import Ikl
from epsbench_defenses.nuat import split_nuclear_norm

SETUP = Setup(Threat(eps=0.1), 12, (1, 8, 8), 5, 12, 2)
RECIPE = Recipe(crop=0, flip=False, batch_size=12)
CPU = torch.device("cpu")


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return Batch(torch.rand(12, 1, 8, 8) / 2 + 0.25, torch.arange(12) % 5, torch.arange(12))


def make_linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 5))


@pytest.mark.parametrize("shape", [(64, 10), (6, 100)])
def test_nuclear_norm_and_its_gradient_match_the_svd(shape):
    torch.manual_seed(0)
    matrix = (torch.randn(shape) * torch.logspace(0, -3, shape[1])).requires_grad_()
    actual, expected = split_nuclear_norm(matrix).sum(), torch.linalg.matrix_norm(matrix.double(), "nuc")
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, matrix)[0] for each in (actual, expected)), atol=1e-4, rtol=0
    )
    assert split_nuclear_norm(torch.zeros(shape)).sum() == 0


def test_ikl_matches_its_pairwise_formula_with_the_previous_epochs_class_weights(batch):
    objective, (clean, adversarial) = Ikl().objective(SETUP), torch.randn(2, 12, 5)
    objective.start_epoch(0)
    objective.update(batch, batch.images, objective.compute_logit_losses(adversarial, clean, batch.labels))
    objective.start_epoch(1)
    weights = torch.stack([(clean[batch.labels == label] / 4).softmax(dim=1).mean(dim=0) for label in batch.labels])
    gaps = (clean[:, :, None] - clean[:, None]) - (adversarial[:, :, None] - adversarial[:, None])
    expected = F.cross_entropy(clean, batch.labels, reduction="none")
    expected -= 4 * (clean.softmax(dim=1) * adversarial.log_softmax(dim=1)).sum(dim=1)
    expected += 20 / 4 * (weights[:, :, None] * weights[:, None] * gaps.square()).sum(dim=(1, 2))
    torch.testing.assert_close(objective.compute_logit_losses(adversarial, clean, batch.labels), expected)


def test_fgsm_pgi_steps_from_the_stored_perturbation_and_updates_it_by_momentum(batch):
    train_step = TrainStep(make_linear_model(), FgsmPgi(), RECIPE, SETUP, CPU)
    objective, momentum = train_step.objective, 0
    objective.start_epoch(0)
    assert objective.u.abs().eq(0.1).all()
    for _ in range(2):
        start = objective.u.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(train_step.model(batch.images + start), batch.labels), start)
        momentum = gradient / gradient.abs().sum() + 0.3 * momentum
        inputs = objective.perturb(train_step.network, batch)
        torch.testing.assert_close(inputs, batch.images + (start + 0.1 * gradient.sign()).clamp(-0.1, 0.1))
        train_step(batch.images, batch.labels, batch.indices)
        torch.testing.assert_close(objective.u, (start + 0.1 * momentum.sign()).clamp(-0.1, 0.1))


@pytest.mark.parametrize("name", ["natural", "free", "pgd", "trades", "mart", "nuat", "ikl"])
def test_soft_label_gives_the_expected_loss_over_classes(name, batch):
    objective, model = Plugins().defenses[name]().objective(replace(SETUP, label_smoothing=0.1)), make_linear_model()
    inputs, soft_labels = SETUP.threat.random_start(batch.images), torch.randn(12, 5).softmax(dim=1)
    class_losses = [objective.losses(model, replace(batch, labels=torch.full((12,), k)), inputs) for k in range(5)]
    expected = (torch.stack(class_losses, dim=1) * soft_labels).sum(dim=1)
    torch.testing.assert_close(objective.losses(model, replace(batch, labels=soft_labels), inputs), expected)


class FeatureObjective(Objective):
    def transform_batch(self, batch):
        return replace(batch, images=1 - batch.images)

    def perturb(self, net, batch):
        self.frozen_outputs = net.frozen().run_with_features(batch.images)
        return batch.images

    def losses(self, net, batch, inputs):
        return net.run_with_features(inputs)[1].square().sum(dim=1)


class FeatureDefense(Defense):
    name = "features"

    def objective(self, setup):
        return FeatureObjective(setup)


class ArmorFeatures(Armor, FeatureDefense):
    name = "armor-features"


@pytest.mark.parametrize("defense_class", [FeatureDefense, ArmorFeatures])
def test_plugin_transforms_the_batch_and_trains_on_features(defense_class, batch):
    model = build_model("small-cnn", SETUP.shape, 5).eval()
    expected = model(1 - batch.images), model.network[:-1](1 - batch.images)
    train_step = TrainStep(model, defense_class(), RECIPE, SETUP, CPU)
    train_step(batch.images, batch.labels, batch.indices)
    objective = getattr(train_step.objective, "base", train_step.objective)
    torch.testing.assert_close(objective.frozen_outputs, expected)
    assert model.network[0].weight.grad.any() and model.network[-1].weight.grad is None
