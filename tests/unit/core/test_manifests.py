"""The plugin packages' manifests agree with their plugins, and the harness names no plugin itself."""

import ast
from pathlib import Path

import epsbench
from epsbench.core.manifests import get_attack_manifest, get_defense_manifest
from epsbench.core.registry import Plugins
from epsbench.core.roles import ROLE_TRAITS


def test_manifests_name_registered_plugins():
    plugins, manifest = Plugins(), get_attack_manifest()
    names = {manifest.default_attack, *manifest.all_attacks, *manifest.worst_case_attacks, *manifest.sample_attacks}
    for name in names.union(*manifest.compared_attacks):
        assert plugins.get_attack(plugins.parse_attack_name(name)).label == name
    assert not plugins.defenses[get_defense_manifest().natural_defense].uses_threat


def test_manifest_lists_the_attacks_that_take_one_step_by_default():
    attacks = Plugins().attacks
    single_step = {name for name in attacks.list_names() if attacks[name].model_construct().is_single_step}
    assert single_step == get_attack_manifest().single_step_attacks


def test_harness_source_has_no_plugin_name_as_a_string():
    plugins = Plugins()
    names = {*plugins.attacks.list_names(), *plugins.defenses.list_names()} - ROLE_TRAITS.keys()
    names -= {"certify", "corruptions"}  # The harness defines these evaluations.
    for path in Path(epsbench.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        if path.name == "robustbench_zoo.py":
            strings.discard("autoattack")  # The name of a module that RobustBench imports.
        assert not strings & names, path
