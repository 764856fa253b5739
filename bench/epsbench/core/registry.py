"""One registry for built-in and third-party plugins. A plugin's module is imported when its name is first used."""

import inspect
import re
from collections.abc import Iterable
from importlib.metadata import EntryPoint
from pathlib import Path

from epsbench.core.attack import Attack, Clean
from epsbench.core.defense import Defense
from epsbench.core.errors import InputError, format_exception, make_unknown_name_error
from epsbench.core.manifests import get_attack_manifest, list_entry_points
from epsbench.core.plugin import Plugin, PluginSpec
from epsbench.core.user_code.imports import import_file

_RESERVED_NAMES = ("all", Clean.name, "recipe")


class Registry[P: Plugin]:
    """The installed plugins of one `kind`, "attack" or "defense", and the user's `extra_classes`."""

    def __init__(self, kind: str, extra_classes: Iterable[type[P]]) -> None:
        self.kind = kind
        self._entries: dict[str, EntryPoint | type[P]] = {}
        self._instances: dict[tuple[PluginSpec, str], P] = {}
        for entry in list_entry_points(f"epsbench.{kind}s"):
            self._add_entry(entry.name, entry)
        for cls in extra_classes:
            self._add_entry(cls.name, cls)

    def _add_entry(self, name: str, entry: EntryPoint | type[P]) -> None:
        if not re.fullmatch(r"\w[\w+-]*", name) or name in _RESERVED_NAMES:
            raise InputError(
                f"{name!r} is not a valid {self.kind} name: it must consist of letters, digits, - and _, "
                f"and must not be one of the reserved names {', '.join(_RESERVED_NAMES)}"
            )
        if self._entries.setdefault(name, entry) is not entry:
            raise InputError(f"the {self.kind} name {name!r} is registered twice; rename one")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def list_names(self) -> list[str]:
        return list(self._entries)

    def __getitem__(self, name: str) -> type[P]:
        if name not in self._entries:
            raise make_unknown_name_error(self.kind, name, self._entries)
        entry = self._entries[name]
        try:
            return entry.load() if isinstance(entry, EntryPoint) else entry
        except Exception as error:
            raise InputError(f"loading the {self.kind} {name!r} failed with {format_exception(error)}") from error

    def get_instance(self, spec: PluginSpec, scope: str = "") -> P:
        """Return the plugin that `spec` describes. An error names the invalid setting as `scope`.SETTING.

        Equal specs share one instance, so a plugin that caches a file reads it once.
        """
        key = spec, repr(spec.settings)  # The hash of a spec omits its settings, which need not be hashable.
        if key not in self._instances:
            self._instances[key] = self[spec.name].parse(spec.settings, scope or spec.name)
        return self._instances[key]


class Plugins:
    """The installed plugins, those that `files` define, and the in-memory `classes`."""

    def __init__(self, files: Iterable[Path] = (), classes: Iterable[type[Plugin]] = ()) -> None:
        extras = [*(cls for file in files for cls in load_plugin_classes(file)), *classes]
        self.defenses: Registry[Defense] = Registry("defense", (cls for cls in extras if issubclass(cls, Defense)))
        self.attacks: Registry[Attack] = Registry("attack", (cls for cls in extras if issubclass(cls, Attack)))

    def get_attack(self, spec: PluginSpec, scope: str = "") -> Attack:
        """Return the registered attack that `spec` describes, or the clean evaluation."""
        return Clean() if spec.name == Clean.name else self.attacks.get_instance(spec, scope)

    def parse_attack_name(self, name: str) -> PluginSpec:
        """Return the registered attack that `name` refers to, and the setting that a suffix -K fixes."""
        parameters = get_attack_manifest().name_parameters
        match = re.fullmatch(r"(.+)-(\d+)", name)
        if match and match[1] in parameters and name not in self.attacks:
            return PluginSpec(match[1], {parameters[match[1]]: match[2]})
        return PluginSpec(name)


def load_plugin_classes(file: Path) -> list[type[Plugin]]:
    """Import `file`, and return the defenses and attacks that it defines with a `name`."""
    module = import_file(file)
    classes = [
        cls
        for cls in vars(module).values()
        if inspect.isclass(cls)
        and issubclass(cls, Plugin)
        and cls.__module__ == module.__name__
        and "name" in vars(cls)
    ]
    if not classes:
        raise InputError(f"{file} defines no subclass of epsbench.Defense or epsbench.Attack that has a `name`")
    for cls in classes:
        if inspect.isabstract(cls):
            raise InputError(f"{cls.name} in {file} does not define {', '.join(sorted(cls.__abstractmethods__))}()")
    return classes
