"""Expands a study's names, grids and overrides into defenses, recipes and attacks with every setting validated."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from epsbench.config.overrides import Overrides
from epsbench.config.study import AttackSpec, DefenseSpec, Study, map_recipe_paths
from epsbench.core.attack import Attack, Clean
from epsbench.core.defense import Defense
from epsbench.core.errors import InputError
from epsbench.core.manifests import get_attack_manifest, get_defense_manifest
from epsbench.core.plugin import PluginSpec, format_label
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.data.factory import resolve_data_directory
from epsbench.evaluation.direct import DirectEvaluation
from epsbench.models.architectures import get_model_builder
from epsbench.models.loading.trainable import is_custom_architecture

MAX_TRAINING_COUNT = 100_000


@dataclass(frozen=True)
class ResolvedDefense:
    """One point of a defense's grid."""

    label: str
    spec: PluginSpec
    plugin: Defense
    recipe: Recipe
    is_implied: bool = False
    """Whether it comes from `all`, and so is skipped under a threat that it does not support."""


@dataclass(frozen=True)
class ResolvedAttack:
    spec: PluginSpec
    plugin: Attack
    image_limit: int | None = None
    is_implied: bool = False
    """Whether it comes from `all`, and so is skipped where it cannot apply."""


@dataclass(frozen=True)
class ResolvedPlugins:
    defenses: list[ResolvedDefense]
    attacks: list[ResolvedAttack]
    """The clean evaluation comes first."""
    recipe: Recipe
    """The study's recipe, without the changes of any one defense."""


def resolve_plugins(study: Study, plugins: Plugins, default_recipe: Recipe) -> ResolvedPlugins:
    """Return the defenses and attacks of `study`. Raise InputError for an unknown name or an invalid setting."""
    overrides = Overrides(study.set)
    recipe_overrides = overrides.consume_settings("recipe", [], Recipe.model_fields)

    def build_recipe(defense_fields: dict[str, Any]) -> Recipe:
        recipe = default_recipe.apply_settings(study.recipe | defense_fields | recipe_overrides)
        if not is_custom_architecture(recipe.arch):
            get_model_builder(recipe.arch)  # Rejects an unknown architecture.
        return recipe

    defenses: dict[str, ResolvedDefense] = {}
    explicit_names = {spec.name for spec in study.defenses}
    for defense_spec in _expand_defense_specs(study, plugins):
        for label, spec, recipe_fields in _expand_grid(defense_spec, study.dataset, plugins, overrides):
            plugin, recipe = plugins.defenses.get_instance(spec), build_recipe(recipe_fields)
            defense = ResolvedDefense(label, spec, plugin, recipe, is_implied=spec.name not in explicit_names)
            existing = defenses.setdefault(label, defense)
            if (existing.plugin, existing.recipe) != (defense.plugin, defense.recipe):
                raise InputError(f"two different defenses are both called {label!r}; give each a label")
    attacks = _resolve_attacks(study, plugins, overrides)
    if any(key.startswith("defense.") for key in study.set):
        # A study's `defense.SETTING` stays valid when --defense selects only defenses that lack the setting.
        settings = {key for name in plugins.defenses.list_names() for key in plugins.defenses[name].model_fields}
        overrides.consume_settings("defense", [], settings)
    overrides.require_all_consumed()
    return ResolvedPlugins(list(defenses.values()), attacks, build_recipe({}))


def _expand_defense_specs(study: Study, plugins: Plugins) -> list[DefenseSpec]:
    """Return the defenses of `study` with `all` expanded, and reject a study with too many trainings."""
    natural_name = get_defense_manifest().natural_defense
    all_names = sorted(plugins.defenses.list_names(), key=lambda name: name != natural_name)
    specs = []
    for spec in study.defenses:
        names = all_names if spec.name == "all" else [spec.name]
        specs += [spec.model_copy(update={"name": name}) for name in names]
    grid_point_count = sum(math.prod(map(len, spec.grid.values())) for spec in specs)
    training_count = grid_point_count * len(study.seeds) * len(study.threats)
    if training_count > MAX_TRAINING_COUNT:
        raise InputError(
            f"the grids, seeds and threats make {training_count:,} trainings, over the limit of {MAX_TRAINING_COUNT:,}"
        )
    return specs


def _expand_grid(
    spec: DefenseSpec, dataset_name: str, plugins: Plugins, overrides: Overrides
) -> Iterator[tuple[str, PluginSpec, dict[str, Any]]]:
    """Yield the label, the defense's settings and the recipe fields of each point of `spec.grid`."""
    cls, label = plugins.defenses[spec.name], spec.label or spec.name
    overridden = overrides.consume_settings("defense", [spec.name, label], cls.model_fields)
    for values in itertools.product(*spec.grid.values()):
        point = {key: value for key, value in zip(spec.grid, values, strict=True) if key not in overridden}
        grid_recipe = {key.removeprefix("recipe."): value for key, value in point.items() if key.startswith("recipe.")}
        grid_settings = {key: value for key, value in point.items() if not key.startswith("recipe.")}
        settings = cls.presets.get(dataset_name, {}) | spec.settings | grid_settings | overridden
        point_label = format_label(label, grid_settings | map_recipe_paths(grid_recipe, lambda path: Path(path.name)))
        yield point_label, PluginSpec(spec.name, settings), spec.recipe | grid_recipe


def _resolve_attacks(study: Study, plugins: Plugins, overrides: Overrides) -> list[ResolvedAttack]:
    """Return one attack for each label. An explicit attack replaces one of the same label that `all` implies."""
    attacks = {Clean.name: ResolvedAttack(PluginSpec(Clean.name), Clean())}
    manifest = get_attack_manifest()
    requests = [
        (spec, name) for spec in study.attacks for name in (manifest.all_attacks if spec.name == "all" else [spec.name])
    ]
    if "attacks" not in study.model_fields_set:
        requests += [(AttackSpec(name="all"), name) for name in manifest.added_default_attacks]
    for spec, name in requests:
        if name != Clean.name:
            for attack in _split_into_parts(_resolve_attack(spec, name, plugins, overrides), study, plugins):
                if not attack.is_implied or attack.plugin.label not in attacks:
                    attacks[attack.plugin.label] = attack
    return list(attacks.values())


def _split_into_parts(attack: ResolvedAttack, study: Study, plugins: Plugins) -> Iterator[ResolvedAttack]:
    """Yield `attack`, or each part of it that has a record of its own."""
    if not isinstance(attack.plugin, DirectEvaluation):
        yield attack
        return
    for settings in attack.plugin.list_parts(study.dataset, resolve_data_directory(study.data_dir)):
        spec = PluginSpec(attack.spec.name, {**attack.spec.settings, **settings})
        yield replace(attack, spec=spec, plugin=plugins.get_attack(spec))


def _resolve_attack(spec: AttackSpec, name: str, plugins: Plugins, overrides: Overrides) -> ResolvedAttack:
    """`name` is `spec.name`, or one of the names that `all` expands to."""
    parsed = plugins.parse_attack_name(name)
    cls = plugins.attacks[parsed.name]
    open_settings = {*cls.model_fields, "n"} - parsed.settings.keys()
    overridden = overrides.consume_settings("attack", [cls.name, name], open_settings)
    image_limit = AttackSpec.parse({"name": name, "n": overridden.pop("n", spec.n)}, name).n
    plugin_spec = PluginSpec(parsed.name, {**spec.settings, **parsed.settings, **overridden})
    return ResolvedAttack(plugin_spec, plugins.get_attack(plugin_spec, name), image_limit, spec.name == "all")
