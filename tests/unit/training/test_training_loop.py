"""The trainer: the frozen model, pass counts, validation and epoch selection."""

import pytest
import torch

from epsbench import Threat
from epsbench.core.recipe import Recipe
from epsbench.core.records import Cost, Epoch
from epsbench.core.registry import Plugins
from epsbench.data.split import Split, TensorImages
from epsbench.training import loop
from epsbench.training.loop import Trainer
from epsbench.training.validation import detect_catastrophic_overfitting, split_validation

PLUGINS, CPU, THREAT = Plugins(), torch.device("cpu"), Threat(eps=0.1)


def make_trainer(name, data, recipe_overrides=(), **settings):
    recipe = Recipe.parse(
        {"arch": "small-cnn", "epochs": 1, "batch_size": 32, "crop": 1, "validation": 0, **dict(recipe_overrides)}
    )
    split = Split.from_images(TensorImages(data.images), data.labels)
    return Trainer(PLUGINS.defenses[name].parse(settings), recipe, split, 10, THREAT, 0, CPU)


@pytest.mark.parametrize("batchnorm", ["eval", "train"])
def test_inner_search_does_not_update_running_statistics(batchnorm, digits):
    train_step = make_trainer("pgd", digits, steps=2, batchnorm=batchnorm).train_step
    initial_buffers = [buffer.clone() for buffer in train_step.model.buffers()]
    train_step.objective.perturb(train_step.network, digits[:16])
    assert all(map(torch.equal, initial_buffers, train_step.model.buffers()))


def test_frozen_model_has_current_weights_after_training(digits):
    trainer = make_trainer("pgd", digits, steps=1)
    trainer.train_epoch(0)
    actual = trainer.train_step.network.frozen()(digits.images)
    torch.testing.assert_close(actual, trainer.train_step.model.eval()(digits.images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "forward_count", "backward_count"),
    [
        ("natural", 1, 1),
        ("fast", 2, 2),
        ("free", 4, 4),
        ("ssds-alt", 2, 2),
        ("udr-pgd", 11, 11),
        ("armor-trades", 13, 12),
    ],
)
def test_train_epoch_counts_forward_and_backward_passes(name, forward_count, backward_count, digits):
    trainer = make_trainer(name, digits[:40])
    cost = trainer.train_epoch(0).cost
    assert (cost.forward_passes, cost.backward_passes) == (40 * forward_count, 40 * backward_count)
    assert trainer.defense.passes() == forward_count


def test_split_validation_partitions_training_images(digits):
    data = Split.from_images(TensorImages(digits.images), digits.labels)
    train_data, validation_data = split_validation(data, Recipe(validation=30))
    assert len(validation_data) == 30
    assert sorted([*train_data.indices.tolist(), *validation_data.indices.tolist()]) == list(range(360))


def test_fit_keeps_epoch_with_best_robust_accuracy(digits, monkeypatch):
    robust_accuracies, epoch_weights = iter([0.2, 0.5, 0.1]), []

    def mock_validation(model, *arguments):
        epoch_weights.append(next(model.parameters()).detach().clone())
        return 0.9, next(robust_accuracies)

    monkeypatch.setattr(loop, "run_robust_validation", mock_validation)
    result = make_trainer("fgsm", digits, {"epochs": 3, "validation": 20}).fit()
    assert result.kept_epoch == 2
    assert torch.equal(next(result.model.parameters()), epoch_weights[1])
    assert "fell from 50% to 10% in epoch 3; epoch 2 was kept" in detect_catastrophic_overfitting(result.history, 2)[0]


def test_slow_decline_is_not_flagged_as_catastrophic_overfitting():
    history = [Epoch(cost=Cost(), loss=1, clean=0.8, robust=accuracy) for accuracy in (0.3, 0.5, 0.45, 0.4)]
    assert not detect_catastrophic_overfitting(history, 2)


def test_validation_attack_lowers_accuracy_below_clean(digits):
    last_epoch = (
        make_trainer("fgsm", digits, {"epochs": 4, "validation": 36, "crop": 0, "flip": False}).fit().history[-1]
    )
    assert 0.2 < last_epoch.robust < last_epoch.clean
