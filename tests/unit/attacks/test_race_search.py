"""The search engine of `race` and `eps-sweep` handles flat regions, bounds its batches and shares forward passes."""

import copy

import pytest
import torch

from epsbench.runtime.optimized import optimize_model
from support import WrappedModel, evaluate_attack, evaluate_attacks, make_linear_problem


def test_race_and_sweep_perturb_pixels_with_zero_gradient():
    """The model clamps its input above the background value, as robust training on MNIST learns to do."""
    linear, images, _ = make_linear_problem(n=300, shape=(1, 8, 8))
    images = images * (images > 0.5)
    model = WrappedModel(linear, before=lambda inputs: inputs.clamp_min(0.012))
    labels = model(images).argmax(dim=1)
    slopes = (linear.weight[labels, None] - linear.weight).detach()

    def compute_survivors(eps):
        """The margin is separable and monotonic in each pixel, so the worst case is a corner of the ball."""
        worst_points = (images.flatten(1)[:, None] - eps * slopes.sign()).clamp_min(0.012)
        return ((slopes * (worst_points - 0.5)).sum(dim=2) >= 0).all(dim=1).nonzero()[:, 0].tolist()

    assert 100 < len(compute_survivors(0.03)) < 200
    assert len(evaluate_attack(model, images, labels, "cw", 0.03)["survivors"]) > len(compute_survivors(0.03))
    assert evaluate_attack(model, images, labels, "race", 0.03)["survivors"] == compute_survivors(0.03)
    curve = evaluate_attacks(model, images, labels, "eps-sweep", 0.03)[1:]
    assert (
        sum(len(set(evaluation["survivors"]) ^ set(compute_survivors(evaluation["eps"]))) for evaluation in curve) <= 3
    )


@pytest.mark.parametrize("attack", ["race", "eps-sweep"])
def test_low_ranked_class_is_reached_through_pixels_with_zero_gradient(attack):
    """Only the last logit depends on the black half of the image, and only above a threshold. The others are linear."""
    linear, images, _ = make_linear_problem(n=200, shape=(1, 8, 8))
    images[:, :, 4:] = 0
    with torch.no_grad():
        linear.weight[:, 32:] = 0
    threshold = torch.zeros(1, 1, 8, 8).index_fill(2, torch.arange(4, 8), 0.004)

    class ThresholdedModel(torch.nn.Module):
        def forward(self, inputs):
            activation = (inputs - threshold).relu()[:, 0, 4:].mean(dim=(1, 2)) / 0.006
            return linear(inputs) + (20 * activation - 19)[:, None] * torch.eye(10)[9]

    model = ThresholdedModel()
    labels = model(images).argmax(dim=1)
    slopes = (linear.weight[labels, None] - linear.weight).detach()
    margins = (slopes * (images.flatten(1)[:, None] - 0.5 - 0.01 * slopes.sign())).sum(dim=2)
    is_robust_to_linear_classes = (margins[:, :9] >= 0).all(dim=1)
    expected = (is_robust_to_linear_classes & (margins[:, 9] >= 1)).nonzero()[:, 0].tolist()
    assert 20 < len(expected) < is_robust_to_linear_classes.sum() - 5
    settings = {"eps-sweep.eps": "0.01"} if attack == "eps-sweep" else {}
    assert evaluate_attack(model, images, labels, attack, 0.01, set=settings)["survivors"] == expected


def test_race_never_exceeds_model_batch_size():
    model, images, labels = make_linear_problem(classes=50, n=900)
    batch_sizes = []

    def record_batch_size(inputs):
        batch_sizes.append(inputs.shape[0])
        return inputs

    evaluate_attack(WrappedModel(model, before=record_batch_size), images, labels, "race", 0.01)
    assert max(size for size in batch_sizes if isinstance(size, int)) <= 512


def test_gradients_of_all_targets_share_one_forward_pass():
    model, images, labels = make_linear_problem(n=400)
    optimized = optimize_model(copy.deepcopy(model), images[:4])
    targets = torch.tensor([[1, 4, 7]]).expand(400, -1)

    def compute_margin(logits, labels, targets):
        return logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None])

    _, gradients = optimized.gradients(images, compute_margin, labels, targets)
    assert torch.allclose(gradients.flatten(2), model.weight[targets] - model.weight[labels, None], atol=1e-6)
    assert (optimized.state.passes.forward_count, optimized.state.passes.backward_count) == (400, 1200)
