"""An attack during which float16 overflows is repeated in float32, with the same random draws."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from epsbench import Attack, Batch, Threat
from epsbench.core.attack import margin_loss
from epsbench.core.seeding import fork_seeded_rng
from epsbench.evaluation.evaluator import generate_examples
from epsbench.runtime.optimized import optimize_model


class RandomStep(Attack):
    name = "random-step"
    trusts_gradients = False
    rejects_nan: bool = False

    def propose(self, model, batch, threat):
        start = threat.random_start(batch.images).lerp(batch.images, random.random() * np.random.rand())
        _, gradient = model.gradient(start, margin_loss, batch.labels)
        if self.rejects_nan and not gradient.isfinite().all():
            raise ValueError("the gradient is not finite")
        return threat.project(start + threat.radius * threat.direction(gradient) / 2, batch.images)


@pytest.fixture
def model(mock_gpu):
    """Return a model whose hidden layer exceeds float16's range on bright images, but not on the dark probe."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 3)).requires_grad_(False)
    network[1].weight.uniform_(0, 4000)
    network[2].weight.mul_(1e-2)
    return optimize_model(network, torch.rand(4, 1, 8, 8) / 10)


def run_attack(attack, model, brightness):
    images = torch.full((6, 1, 8, 8), brightness)
    batch = Batch(images, model.reference(images).argmax(dim=1), torch.arange(6))
    with fork_seeded_rng("test"):
        return generate_examples(attack, model, batch, Threat(eps=0.05))


@pytest.mark.parametrize("rejects_nan", [False, True])
def test_overflow_repeats_attack_in_float32_from_same_seed(rejects_nan, model, caplog):
    attack = RandomStep(rejects_nan=rejects_nan)
    assert model.can_overflow
    actual, expected = (run_attack(attack, view, brightness=0.9) for view in (model, model.float32))
    assert torch.equal(actual.proposal.images, expected.proposal.images)
    assert actual.proposal.doubts == ()
    assert actual.cost.backward_passes == 2 * expected.cost.backward_passes == 12
    assert caplog.text.count("repeated in float32") == 1


def test_next_shard_returns_to_float16(model):
    run_attack(RandomStep(), model, brightness=0.9)
    assert run_attack(RandomStep(), model, brightness=0.1).cost.backward_passes == 6
