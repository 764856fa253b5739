"""The cache keys of built-in plugins are pinned, and depend on versions and non-default settings."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from epsbench import Threat
from epsbench.api import build_run_config
from epsbench.config.training_inputs import RecipeInputs
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.planning import cache_keys
from epsbench.planning.planner import build_plan
from epsbench_attacks.gradient import Pgd
from epsbench_attacks.race.attack import Race
from epsbench_defenses import baselines
from support import CHECKPOINT_ARGS, DIGITS_WEIGHTS, run_json, run_quietly, write_file

# The keys of format 1.
TRAINING_KEYS = {
    "natural": "2ed037fa694c198081ce",
    "armor-mart": "f58eb62ea4f30c61a2ef",
    "armor-trades": "3d0e5bdfb6d51cf05868",
    "armor-udr-pgd": "1965b10425035ffde6dc",
    "fast": "6ff08e0736eaea6a38a0",
    "fgsm": "2e71bbef47b06383c787",
    "free": "eef046788c766a267d07",
    "mart": "0219a8329206c52ade01",
    "n-fgsm": "d5f4a5c556791713abd1",
    "pgd": "875e97faaaf7192c2eca",
    "ssds": "77768d2b62f5ab165c01",
    "ssds-alt": "87319db2f08c217c21ae",
    "ssds-p": "86dd08542068887cdfd5",
    "trades": "b39e12cbde41ae0b1304",
    "udr-mart": "60f81cfcd4beba2f11ab",
    "udr-pgd": "91bc949361a320f89ba0",
    "udr-trades": "5b477a6893662772aba8",
}


def list_training_keys(defense, stored_keys=(), **settings):
    config = build_run_config({"defense": defense, "attack": "clean", "set": {"recipe.validation": 100} | settings})
    return {job.model_name: job.key for job in build_plan(config, stored_keys).training_jobs}


def test_stored_trainings_keep_their_format_1_keys():
    assert list_training_keys(list(TRAINING_KEYS), TRAINING_KEYS.values()) == TRAINING_KEYS
    current_key = list_training_keys("pgd")["pgd"]
    assert list_training_keys("pgd", {current_key, TRAINING_KEYS["pgd"]}) == {"pgd": current_key}


def test_shard_keys_are_pinned():
    run_json(*CHECKPOINT_ARGS, "--attack", "pgd-2,race", "--n", 4)
    assert sorted(path.stem for path in Path("runs/shards").iterdir()) == [
        "53d3d149164c0f4b75aff2ac",
        "d92837f73402f8d1cf5845f7",
        "ed9b3c39aa2586b14e829c9d",
    ]


def test_image_folder_digest_is_that_of_format_1():
    for label in range(10):
        Image.new("L", (9, 12), 20 * label).save(write_file(f"images/{label}/a.bmp", ""))
    (record,) = run_quietly(dataset="images", image_size=8, weights=DIGITS_WEIGHTS, attack="clean").records
    assert record.data.sha256[:16] == "e8c6e9215186e2e5"


@pytest.mark.parametrize(("base", "name"), [(Recipe, "recipe"), (baselines.Pgd, "defense"), (Pgd, "attack")])
def test_later_setting_is_hashed_only_when_it_is_not_the_default(base, name):
    extended = type(base.__name__, (base,), {"__module__": base.__module__, "__annotations__": {"new": int}, "new": 1})
    extended.name = getattr(base, "name", None)
    config, threat = build_run_config({"defense": "pgd"}), Threat(eps=0.1)

    def compute_key(settings):
        if name == "attack":
            return cache_keys.compute_attack_key(replace(config.attacks[-1], plugin=settings), threat)
        defense, recipe = (baselines.Pgd(), settings) if name == "recipe" else (settings, Recipe())
        inputs = RecipeInputs(recipe.model_dump(mode="json"), "")
        training = replace(config.trainings[0], plugin=defense, recipe=recipe, inputs=inputs)
        return cache_keys.compute_family_key(training, threat)

    assert compute_key(base()) == compute_key(extended()) != compute_key(extended(new=2))


def test_defaults_of_later_settings_are_pinned():
    """A key omits these at their defaults. To change one, raise the plugin's or the loop's version."""
    format1, plugins = json.loads(Path(cache_keys.__file__).with_name("format1.json").read_text()), Plugins()
    classes = [("recipe", Recipe, format1["recipe"])]
    for kind in ("defenses", "attacks"):
        classes += [(name, getattr(plugins, kind)[name], settings) for name, settings in format1[kind].items()]
    later = {
        f"{name}.{key}": field.default
        for name, cls, settings in classes
        for key, field in cls.model_fields.items()
        if key not in settings
    }
    assert later == {
        "recipe.image_size": None,
        "recipe.optimizer": "sgd",
        "recipe.muon_lr": 0.04,
        "recipe.nesterov": False,
        "recipe.decay_norms": True,
        **{
            f"recipe.{key}": None
            for key in ("initial_weights", "weights_key", "lr_warmup", "extra_data", "mean", "std")
        },
        **{f"{name}.gce": 0 for name in format1["defenses"]},
        **{f"{name}.eot_draws": None for name in format1["attacks"]},
        "recipe.eps_warmup": 0,
        "recipe.augmentation": (),
        "recipe.extra_fraction": 0.7,
        "recipe.world_size": 1,
        **{f"{name}.{key}_start": 0 for name in format1["defenses"] for key in ("awp", "weight_averaging")},
        **{f"{name}.batchnorm": "eval" for name in ("fgsm", "fast", "n-fgsm", "ssds-alt")},
    }


def test_training_key_follows_the_versions_of_the_defense_and_the_selection(monkeypatch):
    original_key = list_training_keys("pgd")["pgd"]
    unvalidated = list_training_keys("pgd", **{"recipe.validation": 0})
    monkeypatch.setattr(Race, "version", Race.version + 1)
    changed = list_training_keys("pgd,natural")
    assert changed["pgd"] not in (original_key, TRAINING_KEYS["pgd"])
    assert changed["natural"] == TRAINING_KEYS["natural"]
    assert list_training_keys("pgd", **{"recipe.validation": 0}) == unvalidated
    monkeypatch.setattr(baselines.Pgd, "version", 2)
    assert list_training_keys("pgd", **{"recipe.validation": 0}) != unvalidated
