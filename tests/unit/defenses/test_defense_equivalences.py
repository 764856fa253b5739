"""With limiting settings, a defense is equivalent to a simpler one."""

import pytest
import torch

from epsbench import Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.data.split import Split, TensorImages
from epsbench.training.loop import Trainer

PLUGINS, CPU, THREAT = Plugins(), torch.device("cpu"), Threat(eps=0.1)


def make_trainer(name, data, recipe_overrides=(), **settings):
    recipe = Recipe.parse(
        {"arch": "small-cnn", "epochs": 1, "batch_size": 32, "crop": 1, "validation": 0, **dict(recipe_overrides)}
    )
    split = Split.from_images(TensorImages(data.images), data.labels)
    return Trainer(PLUGINS.defenses[name].parse(settings), recipe, split, 10, THREAT, 0, CPU)


@pytest.mark.parametrize(
    ("name", "settings", "reference_name", "reference_settings"),
    [
        ("udr-pgd", {"lambda_rate": 0, "steps": 3}, "pgd", {"steps": 3}),
        ("udr-trades", {"lambda_rate": 0, "steps": 3}, "trades", {"steps": 3}),
        ("udr-mart", {"lambda_rate": 0, "steps": 3}, "mart", {"steps": 3}),
        ("trades", {"beta": 0, "steps": 1}, "natural", {}),
        ("armor-trades", {"clean_share": 1, "steps": 1}, "natural", {}),
        ("armor-udr-pgd", {"cost": "hard", "duals": "exact", "radius": 1e-12, "steps": 3}, "pgd", {"steps": 3}),
        ("pgd", {"steps": 1}, "fast", {}),
        ("fast", {"noise": 0, "step_size": 1}, "fgsm", {}),
    ],
)
def test_defense_with_limiting_settings_gives_same_weights_as_simpler_defense(
    name, settings, reference_name, reference_settings, digits
):
    single_batch_recipe = {"batch_size": 64, "lr": 1}
    actual_model = make_trainer(name, digits[:64], single_batch_recipe, **settings).fit().model
    expected_model = make_trainer(reference_name, digits[:64], single_batch_recipe, **reference_settings).fit().model
    for actual, expected in zip(actual_model.parameters(), expected_model.parameters(), strict=True):
        assert (actual - expected).norm() <= 2e-3 * expected.norm()
