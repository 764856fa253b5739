"""The inputs of every cache key and baseline protocol. tests/unit/planning pins the resulting digests.

| Key | Inputs |
|---|---|
| Training family | Loop version; defense, recipe, threat, training images, class count; custom or initial model |
| Training | Family, seed, version of the attack that selects the epoch |
| Shard | Evaluator version; attack, threat, images, seed; fingerprints of the source and target; a forced backend |
| Protocol | Attack name, version and settings; test images; each trained model's defense, recipe and training images |

A built-in plugin is identified by its name, `version` and settings, and never by its source. A user's plugin adds its
source files, its loaded code and data, and the files that its settings name: see `config.plugin_digests`. A file that
a recipe names is identified by its name and content: see `config.training_inputs`.

format1.json lists the settings that format 1 had. They are always hashed. Any other built-in setting is hashed only
when it differs from its default, so adding a setting changes no existing key. Changing such a default needs a new
`version`.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from epsbench.config.run_config import AttackConfig, ImageRange, TrainingConfig
from epsbench.core.defense import Defense
from epsbench.core.files import compute_digest
from epsbench.core.plugin import Plugin
from epsbench.core.recipe import Recipe
from epsbench.core.records import Evaluation, PluginInfo, Training
from epsbench.core.settings import Settings
from epsbench.core.threats import Threat
from epsbench.core.user_code.locations import is_built_in
from epsbench.evaluation import evaluator
from epsbench.training import loop
from epsbench.training.validation import get_selection_attack

type PluginClasses = Mapping[tuple[str, str], type[Plugin]]
"""Maps a kind, "attack" or "defense", and a plugin's name to its class."""


def compute_family_key(training: TrainingConfig, threat: Threat) -> str:
    """Return the key that all seeds of `training` under `threat` share."""
    defense, recipe, inputs = training.plugin, training.recipe, training.inputs
    # Format 1 hashed the built-in defenses' source. Those digests are now constants, which keeps its trainings valid.
    code_digest = training.code_digest or _load_format1()["defense_sources"].get(defense.name, "")
    return compute_digest(
        loop.VERSION,
        _select_plugin_inputs(type(defense), defense.get_info()),
        code_digest,
        _select_settings(type(recipe), inputs.stored_settings),
        threat if defense.uses_threat else None,
        training.data.sha256,
        training.data.classes,
        *filter(None, [inputs.model_digest]),
    )


def list_training_keys(training: TrainingConfig, family_key: str, seed: int) -> list[str]:
    """Return the current key of a training, followed by its key in format 1 if that differs.

    Format 1 did not hash the version of the attack that selects the epoch. That attack never changes the weights of
    an epoch, so the trainings and checkpoints that are stored under such a key remain usable.
    """
    format1_key = compute_digest(family_key, seed)[:20]
    if not (training.recipe.validation and training.plugin.uses_threat):
        return [format1_key]
    return [compute_digest(family_key, seed, get_selection_attack().version)[:20], format1_key]


def compute_attack_key(attack: AttackConfig, threat: Threat) -> str:
    """Return the part of a shard's key that all shards of `attack` under `threat` share."""
    inputs = _select_plugin_inputs(type(attack.plugin), attack.plugin.get_info())
    forced_backend = [] if attack.backend == "auto" else [attack.backend]
    used_threat = None if attack.plugin.role_traits.is_corruption else threat
    return compute_digest(
        evaluator.VERSION, inputs, attack.code_digest, attack.input_digest, used_threat, *forced_backend
    )


def compute_shard_key(attack_key: str, image_range: ImageRange, seed: int, fingerprints: tuple[str, str]) -> str:
    """`fingerprints` are those of the source model and the target model."""
    return compute_digest(attack_key, image_range.digest, image_range.start, seed, *fingerprints)[:24]


def list_protocols(evaluation: Evaluation, trainings: list[Training | None], classes: PluginClasses) -> list[str]:
    """Return the digest that a baseline stores for `evaluation`, then those of the attack's `comparable_versions`.

    `trainings` has the record of the target and of any source, with None for an external model.
    """
    training_inputs = [_select_training_inputs(training, classes) if training else None for training in trainings]
    attack_class = classes["attack", evaluation.attack.name]
    attack_inputs = _select_plugin_inputs(attack_class, evaluation.attack)
    other_inputs = evaluation.data.sha256, evaluation.n, training_inputs
    return [
        compute_digest(attack_inputs.model_copy(update={"version": version}), *other_inputs)[:16]
        for version in (attack_inputs.version, *attack_class.comparable_versions)
    ]


def _select_training_inputs(training: Training, classes: PluginClasses) -> tuple[PluginInfo, dict[str, Any], str]:
    defense_inputs = _select_plugin_inputs(classes["defense", training.defense.name], training.defense)
    return defense_inputs, _select_settings(Recipe, training.recipe), training.data.sha256


def _select_plugin_inputs(cls: type[Plugin], info: PluginInfo) -> PluginInfo:
    return info.model_copy(update={"settings": _select_settings(cls, info.settings)})


def _select_settings(cls: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without the settings that were added after format 1 and have their default value."""
    defaults = {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for base in reversed(cls.__mro__)
        if issubclass(base, Settings) and is_built_in(base)
        for name, field in base.model_fields.items()
        if name not in _list_format1_settings(base) and not field.is_required()
    }
    return {name: value for name, value in values.items() if name not in defaults or value != defaults[name]}


def _list_format1_settings(cls: type[Settings]) -> set[str]:
    """Return the settings that `cls` had in format 1, or those of all plugins if `cls` has no `name`."""
    format1 = _load_format1()
    if issubclass(cls, Recipe):
        return set(format1["recipe"])
    if "name" in vars(cls):
        return set(format1["defenses" if issubclass(cls, Defense) else "attacks"].get(vars(cls)["name"], ()))
    return set().union(*format1["defenses"].values(), *format1["attacks"].values())


@cache
def _load_format1() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("format1.json").read_bytes())
