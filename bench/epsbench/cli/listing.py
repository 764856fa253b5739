"""`bench list`."""

import inspect
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from epsbench.cli.options import json_option
from epsbench.core.errors import make_unknown_name_error

if TYPE_CHECKING:
    from epsbench.core.plugin import Plugin
    from epsbench.core.registry import Plugins
    from epsbench.core.settings import Settings

type Entry = dict[str, Any]
type Catalog = dict[str, dict[str, Entry]]
"""Maps each kind, such as "defenses", to its entries by name."""


@click.command("list")
@click.argument("topic", required=False)
@click.option("--plugin", multiple=True, metavar="FILE.py", help="Also list the plugins that this file defines.")
@json_option
def list_catalog(topic: str | None, plugin: tuple[str, ...], as_json: bool) -> None:
    """Show defenses, attacks, architectures, data sets and studies, with their settings.

    TOPIC is one of those kinds, or a name, whose settings are then explained: try `bench list pgd`.
    """
    from epsbench.core.registry import Plugins

    plugins = Plugins(map(Path, plugin))
    catalog = _build_catalog(plugins)
    if topic:
        _add_parametric_entry(catalog, topic, plugins)
        catalog = _select_topic(catalog, topic)
    if as_json:
        click.echo(json.dumps(catalog))
        return
    for kind, entries in catalog.items():
        click.secho(kind, bold=True)
        for name, entry in entries.items():
            click.echo(f"  {name:17} {entry['about']}".rstrip())
            for line in _format_settings(entry.get("settings", {}), with_descriptions=name == topic):
                click.echo(line)
        click.echo()


def _build_catalog(plugins: "Plugins") -> Catalog:
    from epsbench.config.study_files import list_built_in_studies, load_study
    from epsbench.data.catalog import BUILTIN_DATASETS
    from epsbench.models.architectures import ARCHITECTURES

    return {
        "defenses": {name: _describe_plugin(plugins.defenses[name]) for name in plugins.defenses.list_names()},
        "attacks": {name: _describe_plugin(plugins.attacks[name]) for name in plugins.attacks.list_names()},
        "architectures": {
            name: {"about": "or any wrn-DEPTH-WIDTH" if name == "wrn-34-10" else ""} for name in ARCHITECTURES
        },
        "datasets": {
            name: {
                "about": f"{defaults.description}. L∞ {defaults.linf}, L2 {defaults.l2}",
                "settings": _describe_settings(defaults.recipe),
            }
            for name, defaults in BUILTIN_DATASETS.items()
        },
        "studies": {name: {"about": load_study(name).title} for name in list_built_in_studies()},
    }


def _add_parametric_entry(catalog: Catalog, topic: str, plugins: "Plugins") -> None:
    """Add `topic` to `catalog` if it is an attack of the form NAME-K, or has the form wrn-DEPTH-WIDTH."""
    from epsbench.models.architectures import get_model_builder

    spec = plugins.parse_attack_name(topic)
    if spec.settings:
        attack = plugins.get_attack(spec, topic)
        catalog["attacks"][topic] = _describe_plugin(type(attack)) | {"settings": _describe_settings(attack)}
    elif match := re.fullmatch(r"wrn-(\d+)-(\d+)(-silu)?", topic):
        get_model_builder(topic)  # Rejects an invalid depth or width.
        catalog["architectures"][topic] = {"about": f"WideResNet of depth {match[1]} and width factor {match[2]}"}


def _select_topic(catalog: Catalog, topic: str) -> Catalog:
    """Return the kind of `catalog` that is named `topic`, or else its entries of that name."""
    if topic in catalog:
        return {topic: catalog[topic]}
    selected = {kind: {topic: entries[topic]} for kind, entries in catalog.items() if topic in entries}
    if not selected:
        names = {name for entries in catalog.values() for name in entries}
        raise make_unknown_name_error("topic", topic, {*catalog, *names})
    return selected


def _describe_plugin(cls: "type[Plugin]") -> Entry:
    summary = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
    return {"about": summary, "settings": _describe_settings(cls.model_construct())}


def _describe_settings(defaults: "Settings") -> dict[str, Entry]:
    values = defaults.model_dump(mode="json")
    return {
        key: {"default": values.get(key, "(required)"), "about": field.description or ""}
        for key, field in type(defaults).model_fields.items()
    }


def _format_settings(settings: dict[str, Entry], with_descriptions: bool) -> list[str]:
    """Return a line for each of `settings`, or else one paragraph without those that every defense has."""
    from epsbench.core.defense import Defense

    if with_descriptions:
        return [f"    {key}={entry['default']}".ljust(30) + f" {entry['about']}" for key, entry in settings.items()]
    text = " ".join(f"{key}={entry['default']}" for key, entry in settings.items() if key not in Defense.model_fields)
    return [click.wrap_text(text, 110, " " * 20, " " * 20)] if text else []
