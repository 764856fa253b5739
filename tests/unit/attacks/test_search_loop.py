"""The loop that the iterative attacks share rarely waits for the device, and trusts only the reference model."""

import copy
from dataclasses import replace

import pytest
import torch

from epsbench import Batch, Threat
from epsbench.core.registry import Plugins
from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.optimized import optimize_model
from epsbench.runtime.sync_counting import count_host_syncs
from support import make_linear_problem


def get_attack(name):
    plugins = Plugins()
    return plugins.get_attack(plugins.parse_attack_name(name))


def propose(name, model, batch, threat):
    with fork_seeded_rng("test"):
        return get_attack(name).propose(model, batch, threat)


def test_sync_counter_counts_each_kind_of_read_once():
    values = torch.arange(4.0)
    reads = [
        values[0].item,
        values.tolist,
        values.numpy,
        values.nonzero,
        lambda: values[values > 1],
        lambda: bool(values[0]),
    ]
    for read in reads:
        with count_host_syncs() as count:
            read()
        assert count.value == 1
    with count_host_syncs() as count:
        values[torch.tensor([1, 2])].where(values[:2] > 0, 0).sum()
    assert count.value == 0


@pytest.mark.parametrize("batch_size", [64, 2048])
@pytest.mark.parametrize("attack", ["race", "eps-sweep", "pgd-20", "cw", "ssds-p", "transfer"])
def test_attack_synchronizes_at_most_once_in_four_gradient_steps(attack, batch_size, robust_model, digits):
    model = optimize_model(robust_model, digits.images[:4], batch_size=batch_size)
    batch = digits[model.check_correct(digits.images, digits.labels)][: 70 if attack == "eps-sweep" else 200]
    with count_host_syncs() as count:
        propose(attack, model, batch, Threat(eps=0.15))
    assert 4 * count.value <= model.state.passes.gradient_step_count


@pytest.mark.parametrize("attack", ["race", "pgd-20"])
def test_result_does_not_depend_on_the_batch_size(attack, robust_model, digits):
    results = []
    for batch_size in (16, 2048):
        model = optimize_model(copy.deepcopy(robust_model), digits.images[:4], batch_size=batch_size)
        batch = digits[model.check_correct(digits.images, digits.labels)][:150]
        results.append(model.check_correct(propose(attack, model, batch, Threat(eps=0.15)).images, batch.labels))
    assert 30 < results[0].sum() < 120
    assert torch.equal(*results)


@pytest.mark.parametrize("attack", ["race", "cw"])
def test_search_continues_on_the_reference_model_after_a_false_success(attack):
    """The search's own function overstates every margin, as a rounding error might, so it stops each row too early."""
    linear, images, _ = make_linear_problem(classes=2, n=200)
    labels, threat = linear(images).argmax(dim=1), Threat(eps=0.01)
    model = optimize_model(copy.deepcopy(linear), images[:4])

    def compute_biased_logits(inputs):
        logits = model.function(inputs)
        return logits - 0.5 * (logits == logits.amax(dim=1, keepdim=True))

    biased = replace(
        model,
        function=compute_biased_logits,
        exact_function=compute_biased_logits,
        float32_function=compute_biased_logits,
    )
    points = propose(attack, biased, Batch(images, labels, torch.arange(200)), threat).images
    expected = linear.compute_survivors(images, labels, "linf", 0.01)
    assert 50 < len(expected) < 190
    assert model.check_correct(points, labels).nonzero()[:, 0].tolist() == expected


def test_pgd_curve_counts_the_images_that_are_correct_at_each_iterate():
    """On a binary linear model, each step of size eps/4 raises the margin until a pixel reaches the ball's boundary."""
    linear, images, _ = make_linear_problem(classes=2, n=300)
    labels, threat = linear(images).argmax(dim=1), Threat(eps=0.01)
    model = optimize_model(copy.deepcopy(linear), images[:4])
    curve = propose("pgd-20", model, Batch(images, labels, torch.arange(300)), threat).robust_count_per_step
    with fork_seeded_rng("test"):
        points = threat.random_start(images)
    direction = (linear.weight[1 - labels] - linear.weight[labels]).detach().sign().view_as(images)
    expected = [
        int(
            (
                linear(threat.project(points + step * threat.radius / 4 * direction, images)).argmax(dim=1) == labels
            ).sum()
        )
        for step in range(20)
    ]
    assert curve == expected
    assert curve[0] > curve[-1]
