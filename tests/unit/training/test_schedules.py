"""The settings that change during a training: the rate, the radius, and the starts of EMA and AWP."""

import pytest
import torch

import epsbench
from epsbench import Threat
from epsbench.core.recipe import Recipe
from epsbench.data.split import Split, TensorImages
from epsbench.training.loop import Trainer
from epsbench_defenses.baselines import Natural
from epsbench_defenses.single_step import Fgsm


def make_trainer(defense, digits, **settings):
    data = Split.from_images(TensorImages(digits.images[:64] / 2 + 0.25), digits.labels[:64])
    recipe = Recipe(arch="small-cnn", epochs=3, batch_size=16, lr=0.02, validation=0, crop=0, **settings)
    return Trainer(defense, recipe, data, 10, Threat(eps=0.16), 0, torch.device("cpu"))


def flatten_weights(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def test_cosine_with_warmup_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 900)
    recipe = Recipe(schedule="cosine", lr_warmup=0.1)
    assert recipe.get_learning_rate(50, 1000) == pytest.approx(0.1, abs=2e-3)
    optimizer.step()
    for step_index in range(100, 1000):
        assert recipe.get_learning_rate(step_index, 1000) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-3)
        scheduler.step()


def test_training_radius_grows_linearly_and_leaves_the_callers_threat_unchanged(digits):
    trainer, radii = make_trainer(Fgsm(), digits, eps_warmup=2), []
    trainer.train_step.objective.update = lambda batch, inputs, _: radii.append(
        (inputs - batch.images).abs().max().item()
    )
    trainer.fit(after_epoch=lambda _: radii.append(-trainer.threat.radius))
    expected = [0.01, 0.03, 0.05, 0.07, -0.16, 0.09, 0.11, 0.13, 0.15, -0.16, 0.16, 0.16, 0.16, 0.16, -0.16]
    assert radii == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "settings", [{"awp": 0.1, "awp_start": 1}, {"weight_averaging": 0.9, "weight_averaging_start": 1}]
)
def test_delayed_setting_has_no_effect_before_its_epoch(settings, digits):
    trainers = make_trainer(Natural(), digits), make_trainer(Natural(**settings), digits)
    for epoch_index, is_equal in enumerate([True, False]):
        for trainer in trainers:
            trainer.train_epoch(epoch_index)
        assert torch.allclose(*(flatten_weights(each.train_step.output_model) for each in trainers)) == is_equal


def test_generalized_cross_entropy_reaches_its_exponent_in_the_last_step(digits):
    trainer, logits, labels = make_trainer(Natural(gce=1), digits), torch.randn(8, 10), torch.arange(8)
    trainer.train_epoch(0)
    probabilities = logits.softmax(dim=1).diagonal()
    objective = trainer.train_step.objective
    torch.testing.assert_close(objective.cross_entropy(logits, labels), 3 * (1 - probabilities ** (1 / 3)))
    trainer.train_epoch(1), trainer.train_epoch(2)
    torch.testing.assert_close(objective.cross_entropy(logits, torch.eye(10)[labels]), 1 - probabilities)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe.eps_warmup": 3}, "eps is never reached"),
        ({"pgd.awp_start": 1}, "no effect while awp=0"),
        ({"pgd.awp": 0.01, "pgd.awp_start": 2}, "must be less than epochs=2"),
        ({"recipe.augmentation": "cutmx"}, "cutmix"),
    ],
)
def test_setting_without_effect_is_rejected(settings, message):
    with pytest.raises(epsbench.InputError, match=message):
        epsbench.plan(defense="pgd", epochs=2, set=settings)
